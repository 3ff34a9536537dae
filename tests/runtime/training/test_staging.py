"""What the rehearsal of scripts/test-gpu leaves out: the plain CPU, failures, and the moving of a task."""

import queue
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from testbed.core.actions import GRADIENT, NUMBERS, Slice, Transfer
from testbed.runtime.training import staging, task
from testbed.schema.workload import ModelChoice
from tests.gpu import standin

TRANSFER = Transfer("gradients", "all-reduce", (0, 1), 0, (Slice(0, 0, 16),))


@pytest.fixture
def runtime(monkeypatch):
    monkeypatch.setitem(staging.RUNTIMES, "cpu", runtime := standin.Runtime())
    return runtime


def test_on_the_cpu_gloo_gets_the_buffer_itself_at_once():
    flat, lanes, done = torch.zeros(4), mock.Mock(), mock.Mock()
    staging.staging_for({GRADIENT: flat}, lanes, [0, 4]).start(TRANSFER, slice(0, 4), done)
    _, sent, callback = lanes.start.call_args.args
    assert (sent.data_ptr(), callback) == (flat.data_ptr(), done)


def test_numbers_do_not_overtake_gradients_that_have_yet_to_land(runtime):
    begun = queue.SimpleQueue()
    lanes = SimpleNamespace(start=lambda each, *_: begun.put(each.name), tell=lambda each, _: begun.put(each.name))
    own = staging.staging_for({GRADIENT: torch.ones(4)}, lanes, [0, 4])
    with runtime.long_kernel():
        own.publish(GRADIENT, 0)
        own.start(TRANSFER, slice(0, 4), print)
        own.tell(TRANSFER._replace(name="same lane", buffer=NUMBERS), print)
        own.tell(TRANSFER._replace(name="other lane", buffer=NUMBERS, lane=1), print)
        assert begun.get(timeout=60) == "other lane"
    assert [begun.get(timeout=60), begun.get(timeout=60)] == ["gradients", "same lane"]


@pytest.mark.parametrize("failing", [(standin.Event, "synchronize"), (staging.Streams, "upload")])
def test_an_error_of_the_device_ends_the_transfer(runtime, monkeypatch, failing):
    monkeypatch.setattr(*failing, mock.Mock(side_effect=(error := RuntimeError("CUDA error"))))
    lanes, ended = SimpleNamespace(start=lambda _, __, done: done(None)), queue.SimpleQueue()
    staging.staging_for({GRADIENT: torch.ones(4)}, lanes, [0, 4]).start(TRANSFER, slice(0, 4), ended.put)
    assert ended.get(timeout=60) is error


def test_the_state_of_the_optimizer_and_the_loss_moves_with_the_model(monkeypatch):
    """With swapping, a move to the meta device keeps the parameters themselves, as one to a GPU does."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    monkeypatch.setattr(task, "check_model", lambda _: None)
    monkeypatch.setattr("sys.argv", [])
    moved = task.Task(
        ModelChoice(reference="tests.gpu.training:setup"), torch.device("meta"), rank=0, workers=1, seed=0
    )
    states = [moved.optimizer.state[each] for each in moved.model.parameters()]
    assert {(state["sum"].device.type, state["step"].device.type) for state in states} == {("meta", "cpu")}
    assert moved._loss.weight.is_meta
