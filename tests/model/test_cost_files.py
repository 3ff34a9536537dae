import json
import re

import pytest

from testbed.errors import InputError
from testbed.model.cost_files import load_costs

SIZES = (2**16, 2**20, 2**24, 2**28)
LAYOUTS = {
    "new": ("size count type redop root", "sum -1", "#wrong", "0"),
    "unchecked": ("size count type redop root", "sum -1", "#wrong", "N/A"),
    "old": ("size count type redop", "sum", "error", "2e-07"),
    "bare": ("size count type", "", "", ""),
    "oldest": ("bytes N type op", "sum", "res", "0e+00"),
}


def nccl(layout="new", *, workers=4, listed=True, factor=None, sizes=SIZES):
    """A run in which an all-reduce takes 200 µs and 0.1 ns per byte, and twice that in place."""
    head, middle, check, checked = LAYOUTS[layout]
    lines = [f"#  Rank {rank} Pid {70 + rank} on n{rank} device 0" for rank in range(workers if listed else 0)]
    lines.append(f"#  {head}" + f"  time algbw busbw {check}" * 2)
    if layout != "oldest":
        lines.append("#  (B) (elements)" + "  (us) (GB/s) (GB/s)" * 2)
    for size in sizes:
        line = f"  {size} {size // 4} float {middle}"
        for seconds in (2e-4 + size * 1e-10, 4e-4 + size * 2e-10):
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


def load(folder, text):
    (folder / "result.json").write_text(text)
    return load_costs(folder)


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
    **{tag: re.sub(r"(?m)^", tag, nccl()) for tag in ("[1,0]<stdout>:", " 0: ", "[0] ", "(worker pid=7) ")},
}
REFUSED = [
    ("", "neither"),
    ("# Collective test starting: all_gather_perf\n" + nccl(), "line 1: .*all_gather_perf"),
    (nccl().replace("sum -1", "sum 0"), "line 7: .*another collective"),
    (nccl().replace("sum", "none"), "another collective"),
    (nccl().replace(" 16384 ", " 4096 "), "another collective"),
    (nccl(workers=2).replace(" 0\n", " N/A\n"), "sendrecv"),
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


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refuses(tmp_path, text, message):
    with pytest.raises(InputError, match=f"result.json.*{message}"):
        load(tmp_path, text)


def test_a_last_row_cut_anywhere_is_refused(tmp_path):
    text = nccl().rstrip()
    for end in range(text.rindex("\n") + 4, len(text)):
        with pytest.raises(InputError, match=r"line 10: .*cut off"):
            load(tmp_path, text[:end])
