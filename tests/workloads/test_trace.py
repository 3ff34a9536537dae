import gzip
import json
import os
import re
import subprocess
import sys
import threading
import tracemalloc
from itertools import pairwise
from pathlib import Path

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.schedulers.buckets import filled, merge
from testbed.workloads import files
from testbed.workloads.load import load_workload
from testbed.workloads.trace import events
from tests.workloads.gpu_trace import Run

PUBLIC = Path(__file__).parents[3] / "shared" / "profiles" / "kineto" / "resnet50-ddp-a100.json.gz"
TIED_VALUES = [1600, 384, 384, 1]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    def read(content, name="trace.json", **settings):
        data = content if isinstance(content, bytes) else json.dumps({"traceEvents": content}).encode()
        (tmp_path / name).write_bytes(data)
        return load_workload(name, base=tmp_path, **settings)

    return read


def steps_ms(path):
    """The time from the end of each optimizer's step to that of the next."""
    ends = sorted(e["ts"] + e["dur"] for e in load(path) if e["name"].startswith("Optimizer.step"))
    return [(end - start) / 1000 for start, end in pairwise(ends)]


def waits_ms(path):
    """For each all-reduce, the longest time within it in which no operator ran."""
    recorded = load(path)
    edges = [e["ts"] + at * e["dur"] for e in recorded if e.get("cat") == "cpu_op" for at in (0, 1)]
    busy = [(e["ts"], e["ts"] + e["dur"]) for e in recorded if e.get("cat") == "cpu_op"]
    waits = []
    for start, end in sorted((e["ts"], e["ts"] + e["dur"]) for e in recorded if e["name"] == "gloo:all_reduce"):
        gaps = pairwise([start, *sorted(edge for edge in edges if start < edge < end), end])
        idle = [b - a for a, b in gaps if not any(first <= a and b <= last for first, last in busy)]
        waits.append(max(idle, default=0) / 1000)
    return waits


def load(path):
    return json.loads(path.read_text())["traceEvents"]


@pytest.mark.skipif(not PUBLIC.exists(), reason="../shared/profiles is absent")
def test_the_public_trace_gives_its_own_buckets_and_step():
    result = testbed.predict(workload=str(PUBLIC), workers=2, policies="ddp", rate="400gbit")
    workload = result.scenario.jobs[0].workload
    assert (workload.bytes, len(workload.layers), workload.dtype) == (102_228_128, 161, "fp32")
    assert [layer.bytes for layer in workload.layers[:3]] == [4 * 64 * 3 * 7 * 7, 4 * 64, 4 * 64]
    buckets = merge(workload.layers, filled(workload.layers, 25 * 2**20, first_bytes=2**20))[::-1]
    assert [bucket.bytes for bucket in buckets] == [8_196_000, 31_502_336, 26_255_360, 26_550_272, 9_724_160]
    ready_ms = [workload.forward_ms + 1000 * sum(b.backward_s for b in buckets[: at + 1]) for at in range(5)]
    assert ready_ms == pytest.approx([107, 116, 122, 149, 190], abs=3)
    assert result.policies[0].predicted_ms == pytest.approx(222, rel=0.03)
    assert type(result).model_validate_json(result.model_dump_json()).scenario.jobs[0].workload == workload


def test_traces_that_torch_records(tmp_path):
    """One test reads them all, so that they are recorded once however the tests are spread over processes."""
    script = Path(__file__).with_name("record_traces.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True, timeout=300)

    for name in ("plain.json.gz", "closure.json", "checkpointed.json"):
        workload = load_workload(name, base=tmp_path)
        assert [layer.bytes for layer in workload.layers] == [4 * values for values in TIED_VALUES], name
        assert min(min(layer.forward_ms, layer.backward_ms) for layer in workload.layers) > 0, name
        assert (workload.passes, workload.dtype, workload.estimated) == (1, "fp32", False)
        assert workload.optimizer_ms > 0
        assert not re.search("estimated|--clip", workload.source)

    workload = load_workload("accumulated.json", base=tmp_path)
    assert (workload.passes, workload.dtype, workload.bytes) == (3, "bf16", 2 * sum(TIED_VALUES))
    assert workload.compute_ms == pytest.approx(sorted(steps_ms(tmp_path / "accumulated.json"))[1], abs=0.002)
    assert "--clip" in workload.source

    # Rank 1 is late in each step. Its sleep counts as compute, but rank 0's wait for it does not.
    waiting, late = (load_workload(f"ddp{rank}.json", base=tmp_path) for rank in range(2))
    assert (waiting.passes, waiting.bytes) == (late.passes, late.bytes) == (2, 4 * sum(TIED_VALUES))
    assert late.compute_ms > 125
    pairs = zip(steps_ms(tmp_path / "ddp0.json"), waits_ms(tmp_path / "ddp0.json")[1:], strict=True)
    assert waiting.compute_ms <= sorted(step - wait for step, wait in pairs)[1] + 0.1
    assert "waiting for communication" in waiting.source

    refusals = {
        "bare.json": "neither the gradients' shapes.*record_shapes=True",
        "ddp-bare0.json": "neither the gradients' shapes.*record_shapes=True",
        "inference.json": "no gradient.*backward passes",
        "reentrant.json": "use_reentrant=False",
        "double.json": "a type other than fp32",
        "chakra.json": "Chakra",
    }
    for name, message in refusals.items():
        with pytest.raises(InputError, match=message):
            load_workload(name, base=tmp_path)


@pytest.mark.parametrize("shapes", [True, False])
def test_times_are_those_of_the_gpu(read, shapes):
    workload = read(Run(all_reduce_us=9000, shapes=shapes).events)
    assert [layer.bytes for layer in workload.layers] == [2000, 4000, 8000]
    assert [layer.forward_ms for layer in workload.layers] == pytest.approx([4, 1, 2], abs=0.02)
    assert [layer.backward_ms for layer in workload.layers] == pytest.approx([3, 5, 7], abs=0.02)
    assert workload.optimizer_ms == pytest.approx(6, abs=0.02)
    assert workload.dtype == "bf16"
    assert "An estimated 19.0 ms of that was waiting for communication" in workload.source
    assert ("whole bucket" in workload.source) != shapes


@pytest.mark.parametrize("all_reduce_us", [500, 4000, 50_000])
@pytest.mark.parametrize("launch_us", [10, 3000, 9000])
@pytest.mark.parametrize("settings", [{}, {"synchronise": "before the update"}, {"synchronise": False, "queue": 2}])
def test_compute_is_that_of_the_same_run_without_communication(read, all_reduce_us, launch_us, settings):
    workload = read(Run(all_reduce_us=all_reduce_us, launch_us=launch_us, steps=5, **settings).events)
    ideal = Run(all_reduce_us=0, launch_us=launch_us, steps=5, **settings)
    # A trace does not show how long a full queue would still block a CPU that is about as fast as the GPU.
    tolerance = 0.04 if "queue" in settings and launch_us == 3000 else 0.01
    assert workload.compute_ms == pytest.approx(ideal.last_step_ms, rel=tolerance)


def without(pattern):
    run = Run(all_reduce_us=1000).events
    return [event for event in run if not re.search(pattern, f"{event['cat']} {event['name']}")]


def changed(name, at, /, **fields):
    run = Run(all_reduce_us=1000).events
    [event for event in run if event["name"] == name][at].update(fields)
    return run


def test_says_what_it_estimated(read):
    workload = read(without("fwdbwd"))
    assert [layer.forward_ms for layer in workload.layers] == pytest.approx([1.4, 7 / 3, 49 / 15], abs=0.02)
    assert "forward pass is estimated" in workload.source
    workload = read(without("Optimizer"), "other.json")
    assert workload.compute_ms == pytest.approx(28, abs=0.1)
    assert "no optimizer" in workload.source


def test_warns_of_one_step_and_of_other_bytes_on_the_wire(read):
    with pytest.warns(UserWarning, match="only one step"):
        read(Run(all_reduce_us=0, steps=1).events)
    widened = json.dumps({"traceEvents": Run(all_reduce_us=0).events}).replace('"BFloat16"', '"Float"')
    with pytest.warns(UserWarning, match="all-reduced 28,000 bytes"):
        assert read(widened.encode(), "other.json").bytes == 14_000


GRADIENT = "torch::autograd::AccumulateGrad"
WHOLE = json.dumps({"traceEvents": without("^$")})
REFUSED = {
    "only the CPU's side.*ProfilerActivity.CUDA": without("kernel|cuda_runtime"),
    "no gradient.*ProfilerActivity.CPU": without("cpu_op"),
    "not the calls that launched them": without("cuda_runtime"),
    "no step of an optimizer": without("user_annotation"),
    "several GPUs": changed("gemm", 3, tid=8, args={"correlation": 1, "device": 1}, dur=20_000),
    "several processes": changed(GRADIENT, 0, pid=5),
    "sharded or split": changed("record_param_comms", 0, name="c10d::_reduce_scatter_base_"),
    "do not all give the same": changed(GRADIENT, 0, args={"Input Dims": [[5]], "Input type": ["float"]}),
    "event 3 is not as": changed("gemm", 0, ts="soon")[:3],
    "event 1 is not as": [7],
    "no gradient": b'[{"name": "add", "ph": "X", "ts": 1, "dur": 1}]',
    "damaged or cut off.*Export": WHOLE[:-500].encode(),
    "gzip file that is damaged": gzip.compress(WHOLE.encode())[:-20],
    "neither a trace.*nor the config.json": b'{"loss": 1}',
    "Chakra's formats": b'{"schema": "1.1.1-chakra.0.0.4", "pid": 1, "nodes": []}',
    "one of Chakra's": b"\x07\n\x050.0.4\x10\x08\x01\x12\x04comp\x18\x04",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(read, message):
    with pytest.raises(InputError, match=f"trace.json.*{message}"):
        read(REFUSED[message])


def test_a_trace_has_its_own_times(read):
    with pytest.raises(InputError, match="a batch would be ignored"):
        read(WHOLE.encode(), batch=2)


@pytest.mark.parametrize(
    "data",
    [WHOLE.encode("utf-8-sig"), WHOLE.encode("utf-16"), WHOLE.encode().replace(b"gemm", b"g\xe9mm")],
    ids=["marked", "wide", "faulty label"],
)
def test_encodings(read, data):
    assert read(data).layers == read(WHOLE.encode(), "plain.json").layers


def test_streams_a_packed_trace_through_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(gzip.compress(WHOLE.encode()),), daemon=True).start()
    assert load_workload(str(pipe)).bytes == 14_000


def test_memory_does_not_grow_with_what_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**16)
    stack = json.dumps({"ph": "X", "cat": "python_function", "name": "f" * 4000, "ts": 1, "dur": 1}) + ","
    (path := tmp_path / "large.json").write_text(WHOLE.replace("[", "[" + stack * 5000, 1))
    tracemalloc.start()
    try:
        assert load_workload(str(path)).bytes == 14_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["MAX_TRACE_BYTES", "MAX_EVENT_BYTES", "MAX_EVENTS", "MAX_THREADS"])
def test_limits(read, monkeypatch, limit):
    monkeypatch.setattr(events, limit, 2)
    with pytest.raises(InputError, match="the limit of"):
        read(WHOLE.encode())


def test_a_trace_is_read_again_only_if_it_has_changed(read, tmp_path):
    first = read(WHOLE.encode())
    assert load_workload("trace.json", base=tmp_path) is first
    assert read(without("fwdbwd")) != first
