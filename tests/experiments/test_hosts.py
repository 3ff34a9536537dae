"""What a run on real hosts refuses before it starts."""

import pytest

import testbed
from testbed.backends.survey import check_together
from testbed.experiments.hosts import for_bench_on_hosts, for_hosts
from tests.validity.test_hosts import surveys


def test_the_scenario_takes_the_hosts_own_facts_and_drops_the_queues_that_it_cannot_install():
    said = []
    scenario = for_hosts(None, {"rate": "25gbit", "servers": 1}, surveys(mtu=4000), said.append)
    assert (scenario.jobs[0].workers, scenario.tcp.congestion_control) == (2, "cubic")
    assert {link.mtu for link in scenario.topology.links} == {4000}
    assert {policy.queue.name for policy in scenario.policies} == {"fifo"}
    assert "net-fair" in said[0]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (None, {"rate": None}, "give --rate"),
        (None, {"policies": ["net-fair"]}, "give --shape"),
        (None, {"policies": ["job-fair"]}, "several jobs"),
        (None, {"clock": "virtual"}, "a virtual clock"),
        (None, {"thin": 10}, "--slow or --thin"),
        (None, {"workers": 4}, "started 3 processes"),
        (None, {"congestion_control": "reno"}, "the hosts use cubic"),
        ("take-turns", {"workers": 2}, "several jobs"),
    ],
)
def test_what_needs_the_emulation_is_refused(name, options, words):
    with pytest.raises(testbed.InputError, match=words):
        for_hosts(name, {"rate": "1gbit"} | options, surveys(), print)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tcp": "stock"}, "--tcp: this needs the emulation"),
        ({"gpus_per_machine": 2}, "--gpus-per-machine: this needs the emulation"),
        ({"slow": 2}, "--slow or --thin"),
        ({"servers": 1}, "takes no servers"),
    ],
)
def test_a_bench_refuses_what_either_it_or_real_hosts_cannot_have(options, words):
    with pytest.raises(testbed.InputError, match=words):
        for_bench_on_hosts(None, {"rate": "1gbit"} | options, surveys(), print)


@pytest.mark.parametrize(
    ("last", "words"),
    [({"tcp": {"tcp_congestion_control": "bbr"}}, "cubic and bbr"), ({"boot": "0"}, "one rank on each host")],
)
def test_hosts_that_do_not_go_together_are_refused(last, words):
    check_together(surveys(shaping=True))
    with pytest.raises(testbed.InputError, match=words):
        check_together(surveys(shaping=True, **last))
