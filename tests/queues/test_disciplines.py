import tomllib
from collections import Counter

import pytest
from pydantic import ValidationError

from testbed.extend import check
from testbed.queues import QUEUES
from testbed.queues.base import FlowInfo, tos_of
from testbed.queues.jobs import JobRotate, Jobs
from testbed.queues.priority import LeastSent, Newest
from testbed.queues.tc import htb, options
from testbed.schema.queue_tree import Flow, Leaf, Shaper
from testbed.schema.scaling import Scaling
from tests.support import ROOT

FLOWS = [Flow("10.0.0.254", 40000 + number, "10.0.1.1", 5000) for number in range(9)]
POLICIES = {path.stem: tomllib.loads(path.read_text())["queue"] for path in (ROOT / "policies").glob("*.toml")}


@pytest.mark.parametrize("name", QUEUES)
def test_it_passes_the_check_that_plug_ins_get(name):
    assert check(QUEUES[name]) is None


@pytest.mark.parametrize("name", QUEUES)
def test_the_default_leaf_comes_first_and_the_filters_of_the_rest_read_back(name):
    queue = QUEUES[name]()
    default, *others = queue.leaves(FLOWS if queue.watches else [], FlowInfo(jobs=3))
    assert default == Leaf(flow=None, level=0)
    for leaf in others:
        found = htb.selected([htb.decode(htb.encode(selector, 1))[0] for selector in htb.selectors(leaf)])
        assert (found.flow, found.mark, found.job) == (leaf.flow, leaf.mark, leaf.job)


@pytest.mark.parametrize("name", QUEUES)
@pytest.mark.parametrize("buffer_bytes", [1, 2**40])
def test_qdisc_options_survive_encoding(name, buffer_bytes):
    if qdisc := QUEUES[name]().qdisc(Shaper(rate_bps=1e6, buffer_bytes=buffer_bytes), Scaling(slow=1e5)):
        assert options.same(qdisc, options.decode(qdisc.kind, options.encode(qdisc)))


@pytest.mark.parametrize("name", QUEUES)
def test_every_queue_has_a_policy_and_declares_what_it_uses(name):
    queue = QUEUES[name]
    assert name in {table["name"] for table in POLICIES.values()}
    assert bool(queue.hint) == bool(queue.knows)
    if queue.needs:
        assert QUEUES[POLICIES[queue.nearest]["name"]].needs is None


def test_newest_spreads_flows_evenly_with_the_last_on_top():
    levels = [Newest().place(FlowInfo(position, 16)).level for position in range(16)]
    assert levels == sorted(levels, reverse=True)
    assert Counter(levels) == dict.fromkeys(range(8), 2)


def test_marks_are_class_selectors():
    assert [tos_of(level) for level in (0, 1, 7)] == [0xE0, 0xC0, 0]


def test_least_sent_sinks_on_reaching_a_threshold():
    queue = LeastSent(thresholds=["1kB", "1MB"])
    assert [queue.place(FlowInfo(sent_bytes=sent)).level for sent in (0, 999, 1000, 1e6, 1e12)] == [0, 0, 1, 2, 2]


def test_the_lightest_job_gets_one_quantum():
    assert [leaf.weight for leaf in Jobs(weights=[3, 0.5]).leaves([], FlowInfo(jobs=3))[1:]] == [6, 1, 2]


def test_each_job_leads_in_turn():
    queue = JobRotate(period="100ms")
    assert [queue.leaves([], FlowInfo(jobs=3, now_s=turn * 0.1))[1].job for turn in range(60)] == [0, 1, 2] * 20


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fair", {"at": "spine"}),
        ("jobs", {"weights": [0]}),
        ("jobs", {"weights": [1e9]}),
        ("job-rotate", {"period": "0s"}),
        ("job-rotate", {"period": 1}),
        ("least-sent", {"thresholds": []}),
        ("least-sent", {"thresholds": ["2MB", "1MB"]}),
        ("least-sent", {"thresholds": [f"{size}MB" for size in range(1, 9)]}),
    ],
)
def test_impossible_settings_are_refused(name, settings):
    with pytest.raises(ValidationError):
        QUEUES[name].model_validate(settings)
