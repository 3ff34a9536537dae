from dataclasses import replace

import pytest

from testbed.validity import judge
from testbed.validity.emulation import Load
from tests.validity.support import assert_only_it_fails, changed, emulated, trained


def test_trained_replicas_must_agree():
    sound = trained(emulated())
    spoilt = changed(sound, "report.jobs.0.1.training.digest", "other")
    assert_only_it_fails("different_parameters", "different parameters", sound, spoilt)


def slower(buckets):
    return [bucket._replace(forward_s=2 * bucket.forward_s) for bucket in buckets]


@pytest.mark.parametrize(
    ("check_id", "path", "value", "words"),
    [
        ("compute_drift", "trial.jobs.0.plan.buckets", slower, "differed from its profile by -1"),
        ("gloo_waited", "report.jobs.0.0.training.yielded", False, "gloo had to wait"),
    ],
)
def test_each_trouble_of_real_training_fails_its_check(check_id, path, value, words):
    assert_only_it_fails(check_id, words, trained(emulated()), changed(trained(emulated()), path, value))


def test_ranks_that_share_a_core_must_be_paced():
    load = Load(emulated().scenario, [])
    load.crowding = 1.5
    crowded = changed(replace(trained(emulated()), load=load), "trial.jobs.0.plan.buckets", slower)
    assert_only_it_fails("crowded", "1.5 ranks computed on each core", trained(emulated()), crowded)
    assert judge(replace(trained(emulated(slow=4)), load=load)).doubts == ()
