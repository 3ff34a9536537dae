"""The values of a split model's own transfers show any that goes wrong."""

import pytest

import testbed
from testbed.runtime.split import ParallelBuffers
from testbed.simulator.predict import Simulator
from testbed.workloads.split.plan import RankLayout
from testbed.workloads.split.program import all_to_all, own_transfer


@pytest.mark.parametrize("kind", ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "pull"])
def test_a_transfer_that_never_arrived_is_wrong(kind):
    scenario = testbed.load_scenario(workload="gpt-25m", parallel="ep2", workers=2, policies=["serial"])
    (plan,) = Simulator(scenario).plans_of(scenario.policies[0])
    seat, buffers = RankLayout(plan, 1), ParallelBuffers(plan, 1, 100)
    transfer = all_to_all(seat, "0/0/dispatch") if kind == "all-to-all" else own_transfer(seat, 0, "x", kind, 10**6)
    buffers.stage(transfer)[1]()
    assert buffers.wrong == [f"{kind} {transfer.name}"]
