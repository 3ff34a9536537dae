import pytest
import torch
import torch.distributed as dist

import testbed
from testbed.simulator.predict import Simulator
from tests.support import layers_of, named, scenario_of

SIZES = [3_000_000, 20_000_000, 9_000_000, 400_000, 30_000_000, 900_000, 200_000, 4_000]


def test_its_buckets_are_torchs_own():
    scenario = scenario_of(layers_of(SIZES), policies=["ddp"], buckets="layer")
    tensors = [torch.empty(size // 4) for size in reversed(SIZES)]
    theirs, _ = dist._compute_bucket_assignment_by_size(tensors, [dist._DEFAULT_FIRST_BUCKET_BYTES, 25 * 2**20])
    ours = Simulator(scenario).plans_of(scenario.policies[0])[0].buckets
    assert [bucket.bytes for bucket in reversed(ours)] == [
        sum(tensors[at].nbytes for at in each) for each in theirs
    ]


def test_it_has_a_barrier():
    found = named(testbed.predict(scenario_of(layers_of([30_000_000] * 4), policies=["overlap", "ddp"])))
    assert found["ddp"].predicted_ms == pytest.approx(found["overlap"].predicted_ms)
