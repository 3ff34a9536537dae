from testbed.core.actions import Slice
from testbed.runtime.trial import TrialJob
from testbed.schedulers.base import Plan
from testbed.schedulers.baselines import Overlap
from testbed.schedulers.buckets import Bucket
from testbed.schedulers.priority import Priority

COMMON = {
    "scheduler": "none:none",
    "roles": ("worker",) * 2,
    "buckets": (Bucket(1, 8, 0.1, 0.2),),
    "lanes": ((0, 1),),
}


class Inner(Plan):
    pieces: tuple[Slice, ...]


class Outer(Plan):
    inner: tuple[Plan, ...]


def test_a_plan_reaches_a_rank_as_its_own_class_even_inside_another():
    inner = Inner(**COMMON, rails={1: 1}, pieces=(Slice(0, 0, 8),))
    job = TrialJob(plan=Outer(**COMMON, inner=(inner, Plan(**COMMON))), hosts=("h0", "h1"))
    for arrived in (TrialJob.model_validate_json(job.model_dump_json()), TrialJob(**job.model_dump(mode="json"))):
        assert arrived == job
        assert [type(each) for each in (arrived.plan, *arrived.plan.inner)] == [Outer, Inner, Plan]
        assert arrived.plan.inner[0].pieces[0].stop == 8
    assert Plan.model_validate_json(inner.model_dump_json()) == inner


def test_a_scheduler_that_builds_on_another_inherits_what_it_knows_but_not_its_place():
    class Sooner(Overlap):
        pass

    class Wiser(Priority):
        pass

    assert (Overlap.yardstick, Overlap.needs_wrap, Priority.in_stages) == ("overlap", False, True)
    assert (Sooner.yardstick, Sooner.needs_wrap, Wiser.in_stages) == (None, True, False)
    assert Wiser.knows == Priority.knows != ()
