"""Finds a trace's training steps and their passes, and chooses the step that stands for all."""

import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np

from testbed.core.errors import InputError
from testbed.workloads.trace.clock import Clock
from testbed.workloads.trace.events import SETTINGS, Events, Kind, Recording, between, merged


class Pass(NamedTuple):
    """The backward pass of one micro-batch."""

    start: float
    gradients: Events
    """Its gradients as they appear. Each spans its whole step of the backward pass, hooks included."""


class Step(NamedTuple):
    """All from the end of one update to the end of the next."""

    start: float
    end: float
    passes: list[Pass]


def find_steps(recording: Recording, source: str) -> list[Step]:
    """The steps that have the usual number of passes. The recording may have missed some of the first's."""
    passes = _passes(recording)
    pass_ends = np.array([each.gradients["end"][-1] for each in passes])
    marks = recording.of(Kind.OPTIMIZER)["end"]
    if len(marks) and _inside(marks, recording.of(Kind.NODE, Kind.GRADIENT_NODE)).any():
        raise InputError("its optimizer runs inside the backward pass, which the testbed does not model.")
    if not len(marks):
        marks = recording.of(Kind.PROFILER_STEP)["end"]
    # Of several optimizers that follow one pass, the last ends the step.
    ends = {int(np.searchsorted(pass_ends, mark, side="right")): mark for mark in np.sort(marks).tolist()}
    start = ends.pop(0, None) or recording.on_training_threads(Kind.PROFILER_STEP, Kind.ARITHMETIC)["start"].min(
        initial=passes[0].start
    )
    steps, first = [], 0
    for count, end in ends.items():
        steps.append(Step(start, end, passes[first:count]))
        start, first = end, count
    if not steps:
        raise InputError(f"no step of an optimizer follows its backward passes. {SETTINGS}")
    if len({np.nan_to_num(each.gradients["first"]).tobytes() for each in passes[:first]}) > 1:
        raise InputError(
            "its backward passes do not all give the same gradients, as with two models or with layers that are "
            "sometimes skipped. Record only steps that are alike."
        )
    counts = Counter(len(step.passes) for step in steps[1:] or steps)
    usual = counts.most_common(1)[0][0]
    if len(counts) > 1:
        warnings.warn(
            f"{source}: its steps differ in their micro-batches. Only those with {usual} count.", stacklevel=1
        )
    if len(steps) == 1:
        warnings.warn(
            f"{source} has only one step, which may include warming up or lack some micro-batches. Record three.",
            stacklevel=1,
        )
    return [step for step in steps if len(step.passes) == usual]


def typical(steps: list[Step], clock: Clock) -> Step:
    """The step with the median of the compute times. Of an even number, the first is left out."""
    lengths = {step.start: np.ptp(clock.without_waits([step.start, step.end])) for step in steps}
    ranked = sorted(steps[1 - len(steps) % 2 :], key=lambda step: lengths[step.start])
    return ranked[len(ranked) // 2]


def check_kind_of_run(recording: Recording) -> None:
    """Refuse a trace that does not show one process with all of a model's gradients."""
    threads = recording.threads(Kind.GRADIENT)
    if not len(threads) or not len(recording.of(Kind.GRADIENT_NODE)):
        raise InputError(
            "it shows no gradient being accumulated. The trace may be of inference, of the GPU alone, of a CUDA "
            f"graph, or from a profiler other than that of torch 1.10 or newer. {SETTINGS}"
        )
    if len({recording.processes[int(thread)] for thread in threads}) > 1:
        raise InputError("it holds several processes. Give the trace of one rank.")
    if len(recording.of(Kind.SPLIT_CALL)):
        raise InputError(
            "it has reduce-scatters, all-to-alls or sends, so its model is sharded or split, and one rank does not "
            "show the whole. Record the model under DDP or on one device, and give --parallel to split it."
        )


def _passes(recording: Recording) -> list[Pass]:
    """A backward pass is a run of autograd's nodes with no other arithmetic between them."""
    nodes, gradients = recording.of(Kind.GRADIENT_NODE), recording.of(Kind.GRADIENT).copy()
    own = nodes[np.searchsorted(nodes["start"], gradients["start"], side="right") - 1]
    gradients["start"], gradients["end"] = own["start"], own["end"]
    if _inside((own["start"] + own["end"]) / 2, recording.of(Kind.NODE)).any():
        raise InputError(
            "it has one backward pass inside another, where the gradients of activations look like those of "
            "parameters. Record it with use_reentrant=False for activation checkpointing."
        )
    starts, ends = merged(recording.of(Kind.NODE, Kind.GRADIENT_NODE))
    arithmetic = recording.on_training_threads(Kind.ARITHMETIC)["start"]
    apart = np.searchsorted(arithmetic, starts[1:]) > np.searchsorted(arithmetic, ends[:-1], side="right")
    runs = zip(starts[np.append(True, apart)].tolist(), ends[np.append(apart, True)].tolist(), strict=True)
    return [Pass(start, found) for start, end in runs if len(found := between(gradients, start, end))]


def _inside(times: np.ndarray, events: Events) -> np.ndarray:
    starts, ends = merged(events)
    return np.asarray(np.searchsorted(starts, times) > np.searchsorted(ends, times, side="right"))
