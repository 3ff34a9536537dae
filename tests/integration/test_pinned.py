"""Pins of times and scaling on the virtual clock. tests/pinned/__init__.py says how to record them.

The cases have large transfers, since gloo's races give small collectives more than one steady time. The case
with a long delay has one bucket, since two all-reduces on one connection race too, which costs a round trip.
"""

import shlex

import pytest

from tests.pinned.support import pinned, run_json

pytestmark = pytest.mark.usefixtures("no_report")

SMALL = "compare --workload small.csv --rate 1gbit"
SPLIT = "compare --workload gpt-25m --blocks 2 --hidden 256 --device-speed 0.1tflops --rate 200mbit"
CASES = {
    "defaults": f"{SMALL} --workers 2 --policy serial --policy overlap --policy net-newest --policy app-priority",
    "lanes": f"{SMALL} --workers 3 --policy lanes",
    "servers": f"{SMALL} --workers 2 --servers 2 --policy app-priority",
    "top-k": "compare --workload small.csv --workers 3 --rate 100mbit --topk-ratio 0.05"
    " --policy topk-allgather --policy topk-star",
    "split": f"{SPLIT} --parallel pp2-dp2 --micro-batches 2 --policy overlap",
    "two-jobs": "compare two-jobs.toml --policy job-priority",
    "leaf-spine": f"{SMALL} --workers 4 --topology leaf-spine --policy overlap",
    "delay": f"{SMALL} --workers 3 --buckets 1 --delay 2ms --congestion-control cubic --policy overlap",
    "jitter": f"{SMALL} --workers 3 --compute-jitter 5% --straggler 1.2 --policy net-least-sent",
    "fusion": f"{SMALL} --workers 2 --delay 50us --policy mg-wfbp",
    "deft": "compare --workload small.csv --workers 2 --rate 300mbit --policy deft",
    "bench": "bench --size 64MB --workers 4 --rate 10gbit",
}
PER_UPDATE = {"deft"}
"""These cases keep the pace of compute, and update less often instead."""


@pytest.mark.parametrize("case", CASES)
def test_virtual_clock(case, tmp_path):
    out = shlex.quote(str(tmp_path / "result"))
    result = run_json(f"{CASES[case]} --clock virtual --repeats 1 --iterations 2 --seed 1 --out {out}")
    assert (result["status"], result["clock"]) == ("complete", "virtual")
    times, scaling = {}, {}
    for each in result.get("rows") or result["policies"]:
        name = each.get("name", "bench")
        assert each["trusted"], (name, each["doubts"])
        scaling[name] = each["runs"][0]["scaling"]
        times[name] = (each.get("interval_ms") or each["iteration_ms"])["median"]
        times |= {f"{name} {job['name']}": job["iteration_ms"]["median"] for job in each.get("jobs", [])[1:]}
        if case in PER_UPDATE:
            times[f"{name} per update"] = 1000 / each["updates_per_s"]
    before = pinned("virtual", case, {"ms": times, "scaling": scaling})
    assert scaling == before["scaling"]
    assert times == {
        name: pytest.approx(ms, rel=0.03 if name == "lanes" else 0.005) for name, ms in before["ms"].items()
    }
