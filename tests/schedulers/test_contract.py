"""What every registered scheduler must do, with each rank running on its own at its own pace."""

import random
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.model.predict import Model
from testbed.model.simulator import SimulatedJob, Simulation
from testbed.queues.fifo import Fifo
from testbed.schedulers import SCHEDULERS, candidate_plans
from testbed.schedulers.base import Plan
from testbed.schedulers.program import Compute, data_parallel
from testbed.spec.scenario import Choice
from tests.support import layer_lists, scenario_of


def jittered(program, seed):
    dice = random.Random(seed)
    for step in program:
        yield step._replace(seconds=step.seconds * dice.uniform(0, 3)) if isinstance(step, Compute) else step


@pytest.mark.parametrize("name", SCHEDULERS)
@given(layers=layer_lists, buckets=st.sampled_from(["default", "3", "25MiB"]), seed=st.integers(0, 99))
def test_every_byte_is_exchanged_after_its_gradient_and_before_its_next_use(name, layers, buckets, seed):
    scenario = scenario_of(layers, workers=3, buckets=buckets, delay=f"{seed % 2}ms", policies=["serial"])
    model = Model(scenario)
    plan = Plan.model_validate_json(candidate_plans(Choice(name=name), model.situations[0])[-1].model_dump_json())
    assert sum(bucket.layers for bucket in plan.buckets) == len(layers)

    programs = {rank: jittered(data_parallel(plan, rank, warmup=1, iterations=1), seed + rank) for rank in range(3)}
    (timelines,) = Simulation(scenario.topology, [Fifo()], [SimulatedJob(plan, model.routes[0], programs)]).run()
    for timeline in timelines.values():
        computes = {(step.iteration, step.phase, step.bucket): step for step in timeline.computes}
        sent = defaultdict(int)
        for span in timeline.transfers:
            iteration, bucket = map(int, span.name.split("/")[:2])
            sent[iteration, bucket] += span.bytes
            assert span.start_s >= computes[iteration, "backward", bucket].end_s
            assert span.end_s <= computes[iteration + 1, "forward", bucket].start_s
        assert sent == {
            (iteration, index): bucket.bytes for iteration in (0, 1) for index, bucket in enumerate(plan.buckets)
        }
        assert len(timeline.updates_s) == 2
