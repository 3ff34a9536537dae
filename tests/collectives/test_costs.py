import json
import re

import pytest

from testbed.collectives.costs import load_costs
from testbed.core.errors import InputError

SIZES = (2**16, 2**20, 2**24, 2**28)
LAYOUTS = {
    "new": ("size count type redop root", "sum -1", "#wrong", "0"),
    "unchecked": ("size count type redop root", "sum -1", "#wrong", "N/A"),
    "old": ("size count type redop", "sum", "error", "2e-07"),
    "bare": ("size count type", "", "", ""),
    "oldest": ("bytes N type op", "sum", "res", "0e+00"),
}


def nccl(layout="new", *, workers=4, listed=True, factor=None, sizes=SIZES, slower=1):
    """A run in which an all-reduce takes 200 µs and 0.1 ns per byte, and twice that in place."""
    head, middle, check, checked = LAYOUTS[layout]
    lines = [f"#  Rank {rank} Pid {70 + rank} on n{rank} device 0" for rank in range(workers if listed else 0)]
    lines.append(f"#  {head}" + f"  time algbw busbw {check}" * 2)
    if layout != "oldest":
        lines.append("#  (B) (elements)" + "  (us) (GB/s) (GB/s)" * 2)
    for size in sizes:
        line = f"  {size} {size // 4} float {middle}"
        for seconds in (2e-4 + size * 1e-10 * slower, 4e-4 + size * 2e-10):
            time = f"{seconds * 1e3:.4f}" if layout == "oldest" else f"{seconds * 1e6:.1f}"
            algbw = size / seconds / 1e9
            line += f"  {time} {algbw:.2f} {algbw * (factor or 2 - 2 / workers):.2f} {checked}"
        lines.append(line)
    return "\n".join(lines) + "\n"


def bench(**changes):
    rows = [{"bytes": size, "ms": 0.2 + size * 1e-7, "trusted": True} for size in SIZES]
    rows.append({"bytes": 8, "ms": 900, "trusted": False})
    document = {"format": 1, "kind": "bench", "collective": "all-reduce", "workers": 4, "rows": rows}
    return json.dumps(document | changes, indent=1)


def table(row="{size},{ms:.6f}", header="bytes,ms", sizes=SIZES):
    return "\n".join([header, *(row.format(size=size, ms=0.2 + size * 1e-7) for size in sizes)]) + "\n"


def split(text, message):
    """nccl-tests writes each row in three parts, and this message follows the first two."""
    return re.sub(r"(?m)^(  \d+ \d+ float.*?)(  \d.*?)(  \d.*)$", rf"\g<1>{message}\n\g<2>{message}\n\g<3>", text)


def named(name, text):
    return f"# Collective test starting: {name}_perf\n{text}# Avg bus bandwidth : 7.5\n"


def load(folder, text, workers=None):
    (folder / "result.json").write_text(text)
    return load_costs(folder, workers)


READABLE = {
    **{layout: nccl(layout) for layout in LAYOUTS},
    "bench": bench(),
    "no ranks": nccl(listed=False),
    "crlf": nccl().replace("\n", "\r\n"),
    "later output": nccl() + "# Avg bus bandwidth : 7.5\n0\n",
    "twice": nccl() + nccl("old"),
    "empty size": nccl(sizes=(0, *SIZES)),
    "messages": nccl().replace("\n", "\nn0:70:70 [0] NCCL INFO Ring 00 : 0 1 2 3\n"),
    "split row": nccl().replace("sum -1", "sum -1n0:70:70 [0] NCCL INFO Launch\n", 1),
    **{
        f"{layout} rows split by {host}": split(nccl(layout), f"{host}:70:70 [0] NCCL INFO 4096 Bytes -> time 9.5")
        for layout in ("new", "old", "unchecked")
        for host in ("n0", "3f2a9c", "[2025-01-01 10:00:00] gpu-1")
    },
    "rows split by warnings": split(nccl(), "\nn0:70:70 [0] misc/ibvwrap.cc:94 NCCL WARN Got 2 4 events"),
    "rows split by another library": split(nccl(), "libfabric:70:1700000000::core: 3 of 4 are on a rail"),
    "tagged and split": re.sub(r"(?m)^", "(worker pid=7) ", split(nccl(), "n0:70:70 [0] NCCL INFO Launch")),
    "among named tests": named("alltoall", nccl(factor=0.75, slower=3))
    + named("all_reduce", nccl())
    + named("sendrecv", nccl(factor=1, slower=3)[:-9] + "\n"),
    "among unnamed tests": nccl(slower=3, factor=0.75).replace("sum", "none")
    + nccl()
    + nccl("bare", slower=3, factor=0.75)
    + nccl(slower=3, factor=1).replace("sum -1", "sum 0"),
    "colours": re.sub(r"(?m)^", "\x1b[36m(worker pid=7)\x1b[0m ", nccl()),
    "after one rank": nccl(workers=1, slower=0.1) + nccl(),
    **{kind: nccl().replace("float", kind) for kind in ("fp8_e4m3", "f4e2m1", "float32")},
    **{tag: re.sub(r"(?m)^", tag, nccl()) for tag in ("[1,0]<stdout>:", " 0: ", "[0] ", "(worker pid=7) ")},
}
REFUSED = [
    ("", "neither"),
    ("# Collective test starting: all_gather_perf\n" + nccl(), "line 1: .*all_gather_perf"),
    (nccl().replace("sum -1", "sum 0"), "line 7: .*another collective"),
    (nccl().replace("sum", "none"), "another collective"),
    (nccl().replace(" 16384 ", " 4096 "), "another collective"),
    (nccl(workers=2).replace(" 0\n", " N/A\n"), "sendrecv"),
    (nccl("bare", workers=2), "no redop, as in sendrecv"),
    (nccl("old", workers=2).replace("2e-07\n", "N/A\n"), "only out-of-place"),
    (re.sub(r"sum -1.*", "sum -1n0:70:70 [0] NCCL INFO Launch", nccl()), "NCCL's log split the rows"),
    (split(nccl().replace(" 0\n", " 5\n"), "n0:70:70 [0] NCCL INFO Launch"), "reports wrong values"),
    (nccl() + nccl(slower=3), "several runs, in which 256 MiB take from"),
    (nccl(sizes=(8, 64, 512, 4096)), "nothing above 4 KiB"),
    (nccl(sizes=(8, 2**16, 2**20)), "nothing above 1 MiB"),
    (nccl(factor=0.75), "on the 4 ranks"),
    (nccl(factor=0.75, listed=False), "no '# Rank' lines"),
    (nccl(workers=256, listed=False), "no '# Rank' lines"),
    (nccl(workers=1), "one rank"),
    (nccl()[:-2] + "3\n", "line 10: .*wrong values"),
    (nccl("old") + "# Out of bounds values : 2 FAILED\n", "line 11: .*wrong values"),
    (nccl() + nccl(workers=8), "8 ranks follows one on 4"),
    (nccl(sizes=SIZES[:1]), "only one usable size"),
    (nccl().replace("(us)", "(ms)"), "header's units"),
    (bench()[:-9], r"line \d+: damaged"),
    (bench(format=2), "Upgrade"),
    (bench(kind="compare"), "not a result"),
    (bench(collective="broadcast"), "not all-reduce"),
    (bench(workers="4"), "workers"),
    (bench(rows=[]), "no usable size"),
    (bench(rows=[{"bytes": 8, "ms": float("nan"), "trusted": True}]), 'row 1: "ms"'),
]


@pytest.mark.parametrize("name", READABLE)
def test_reads(tmp_path, name):
    costs = load(tmp_path, READABLE[name])
    assert (costs.collective, costs.workers) == ("all-reduce", 4)
    assert (costs.latency_s * 1e6, costs.seconds_per_byte * 1e9) == pytest.approx((200, 0.1), rel=1e-3)
    assert dict(costs.curve) == pytest.approx({size: 2e-4 + size * 1e-10 for size in SIZES}, rel=1e-3)


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refuses(tmp_path, text, message):
    with pytest.raises(InputError, match=f"result.json.*{message}"):
        load(tmp_path, text)


def test_a_last_row_cut_anywhere_is_refused(tmp_path):
    text = nccl().rstrip()
    for end in range(text.rindex("\n") + 4, len(text)):
        with pytest.raises(InputError, match=r"line 10: .*cut off"):
            load(tmp_path, text[:end])


def test_the_workers_choose_among_the_runs_of_a_log(tmp_path):
    log = nccl(workers=2) + nccl(workers=8, slower=2)
    assert load(tmp_path, log, 8).seconds_per_byte == pytest.approx(2e-10, rel=1e-3)
    with pytest.raises(InputError, match="--workers 2 or 8"):
        load(tmp_path, log, 4)


TABLES = {
    "plain": table(),
    "unsorted": table(sizes=SIZES[::-1]),
    "titled": "Times in ms, by bytes\n\n" + table() + "\n# the end\n",
    "more columns": table('x,{ms:.6f},"{size:,}"', "note,MS,Bytes"),
    "european": table("{size};{ms:.3f}", "bytes;ms").replace(".", ","),
    "tabs": table("{size}\t{ms:.3f}", "bytes\tms"),
    "aligned": table("{size:12} {ms:10.4f}", "       bytes         ms"),
    "markdown": table("| {size} | {ms:.4f} |", "| bytes | ms |\n|---|---:|"),
    "tabulate": table("{size:10}  {ms:8.4f}", "     bytes        ms\n----------  --------"),
    "a row commented out": table() + "# 4096,900\n",
    "numpy with spaces": table("{size:.18e} {ms:.18e}", "# bytes ms"),
    "numpy": table("{size:.18e},{ms:.18e}", "# bytes,ms"),
}


@pytest.mark.parametrize("name", TABLES)
def test_reads_a_table(tmp_path, name):
    costs = load(tmp_path, TABLES[name], 6)
    assert costs.workers == 6
    assert dict(costs.curve) == pytest.approx({size: 2e-4 + size * 1e-10 for size in SIZES}, rel=3e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bytes,ms\n", "no usable size"),
        (table() + "4096,\n", "line 6, ms: .*not a number"),
        (table() + "4096,0\n", "line 6, ms: give a number"),
        (table() + "4096,1,5\n", "line 6: .*more cells"),
        (table() + "1.5,3\n", "line 6, bytes: .*whole number"),
        (table() + f"{SIZES[-1]},900\n", "several runs"),
        ("bytes;ms\n1000000;1.200\n9000000;9.200\n", "line 2, ms: .*ambiguous: it could be 1200 or 1.2"),
        (table(header="bytes,us"), "'us'.*milliseconds: convert"),
    ],
)
def test_refuses_a_table(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text, 4)


@pytest.mark.parametrize("rows", ['bytes,ms\n"4,096",1\n8000000,9', "bytes;ms\n4.096;1\n8000000;9"])
def test_a_lone_size_with_a_separator_is_a_whole_number(tmp_path, rows):
    assert dict(load(tmp_path, rows, 4).curve) == pytest.approx({4096: 0.001, 8_000_000: 0.009})


def test_a_table_of_several_tests_gives_only_the_jobs_own(tmp_path):
    text = "collective,workers,bytes,ms\n" + "".join(
        f"{kind},{workers},{size * 10**6},{size * ms}\n"
        for kind, workers, ms in (("all_reduce", 2, 5), ("all_reduce", 4, 6), ("all_gather", 4, 7))
        for size in (1, 8)
    )
    assert dict(load(tmp_path, text, 4).curve) == pytest.approx({10**6: 0.006, 8 * 10**6: 0.048})
    with pytest.raises(InputError, match=r"line 2: workers is '2'.* 8 workers"):
        load(tmp_path, text, 8)


def test_a_step_among_small_sizes_is_no_bandwidth(tmp_path):
    with pytest.raises(InputError, match="nothing above 4 KiB"):
        load(tmp_path, "bytes,ms\n8,0.06\n1024,0.06\n2048,0.07\n4096,0.2\n", 4)
    assert load(tmp_path, "bytes,ms\n8,0.06\n2048,20\n4096,40\n", 4).alone_s(8192) == pytest.approx(0.08)


def test_runs_of_two_networks_are_refused_without_a_size_in_common(tmp_path):
    others = tuple(3 * size for size in SIZES)
    assert len(load(tmp_path, nccl() + nccl(sizes=others)).curve) == 8
    with pytest.raises(InputError, match="several runs"):
        load(tmp_path, nccl(slower=10) + nccl(sizes=others))
    with pytest.raises(InputError, match="several runs"):
        load(tmp_path, nccl(slower=10) + nccl() + nccl(sizes=(8, 16)))
