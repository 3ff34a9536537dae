from dataclasses import replace

import pytest

from testbed.validity.judge import judge
from tests.validity.support import assert_only_it_fails, changed, emulated, failed, passed, trained

BUSY = [0.3] * 8 + [0.99] * 2
RANK = "report.jobs.0.1"


@pytest.mark.parametrize(
    ("check_id", "path", "value", "words"),
    [
        ("cpu_saturated", "report.cpu.busy", BUSY, "the CPU was saturated for 20%"),
        ("cpu_steal", "report.cpu.steal", 0.04, "stole 4% of the CPU"),
        ("paused_s", "report.paused_s", 10, "paused for 10 s"),
        ("timers_late", f"{RANK}.late_s", {0: 0.005, 1: 0.005}, "timers were late by 3."),
        ("wrong_sums", f"{RANK}.wrong_sums", ("bucket 2",), "rank 1 had a wrong sum for bucket 2"),
        ("wrong_sums", f"{RANK}.updates_checked", 0, "rank 1 applied no update"),
    ],
)
def test_each_trouble_of_a_replay_fails_its_check(check_id, path, value, words):
    assert_only_it_fails(check_id, words, emulated(), changed(emulated(), path, value))


def test_an_iteration_must_outlast_the_shapers_bursts():
    assert_only_it_fails("real_iteration_s", "really took 4", emulated(), emulated(slow=0.3))


def test_load_steal_and_short_iterations_are_stored_on_the_virtual_clock_and_not_judged():
    run = changed(changed(emulated(slow=0.3, thin=2), "report.cpu.busy", BUSY), "report.cpu.steal", 0.1)
    assert failed(judge(run)) == {"cpu_saturated", "cpu_steal", "real_iteration_s"}
    found = judge(replace(run, clock="virtual"))
    assert found.doubts == ()
    assert not passed(found) & failed(judge(run))
    assert (found.evidence.cpu_saturated, found.evidence.cpu_steal) == (0.2, 0.1)


def slower(buckets):
    return [bucket._replace(forward_s=2 * bucket.forward_s) for bucket in buckets]


@pytest.mark.parametrize(
    ("check_id", "path", "value", "words"),
    [
        ("compute_drift", "trial.jobs.0.plan.buckets", slower, "differed from its profile by -1"),
        ("gloo_waited", "report.jobs.0.0.training.yielded", False, "gloo had to wait"),
        ("different_parameters", f"{RANK}.training.digest", "other", "different parameters"),
    ],
)
def test_each_trouble_of_real_training_fails_its_check(check_id, path, value, words):
    assert_only_it_fails(check_id, words, trained(emulated()), changed(trained(emulated()), path, value))


def test_ranks_that_share_a_core_must_be_paced():
    crowded = changed(trained(emulated(), crowding=1.5), "trial.jobs.0.plan.buckets", slower)
    assert_only_it_fails("crowded", "1.5 ranks computed on each core", trained(emulated()), crowded)
    assert judge(trained(emulated(slow=4), crowding=1.5)).doubts == ()


@pytest.mark.parametrize(("slow", "failures"), [(1, set()), (2, {"cpu_saturated"})])
def test_only_unpaced_training_may_fill_the_cores(slow, failures):
    assert failed(judge(changed(trained(emulated(slow=slow)), "report.cpu.busy", BUSY))) == failures
