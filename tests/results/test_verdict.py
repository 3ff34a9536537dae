import pytest

import testbed
from testbed.results.statistics import Estimate
from testbed.results.verdict import judge

PREDICTION = testbed.predict()
TIMES = {
    "serial": 1400,
    "overlap": 1000,
    "overlap-fair": 1000,
    "lanes": 900,
    "net-fair": 895,
    "net-newest": 720,
    "app-priority": 700,
}


def verdict(changes=None, *, variance=1.0, prediction=PREDICTION):
    times = {name: Estimate(ms, variance, 2) for name, ms in {**TIMES, **(changes or {})}.items() if ms}
    return judge(prediction.scenario, prediction.policies, times, {}, buckets="16 buckets", repeats=3)


def outcomes(result):
    return {name: policy.outcome for name, policy in result.policies.items()}


def test_each_network_policy_has_its_own_outcome_and_controls_have_none():
    result = verdict()
    assert result.rival == "app-priority"
    assert outcomes(result) == {
        "overlap-fair": None,
        "lanes": None,
        "net-fair": "refuted",
        "net-newest": "supported",
    }
    assert result.policies["lanes"].share == pytest.approx(1 / 3)


def test_the_gain_is_split_and_counted_from_serial_too():
    result = verdict()
    newest, fair = result.policies["net-newest"], result.policies["net-fair"]
    assert (newest.share, newest.share_from_serial) == pytest.approx((280 / 300, 680 / 700))
    assert (newest.handoff_ms, newest.queue_ms, newest.queue_adds_nothing) == (100, 180, False)
    assert fair.queue_adds_nothing
    text = " ".join(result.sentences)
    for words in ("adds nothing to TCP's own sharing", "16 buckets", "25 MiB", "RDMA", "its own connection"):
        assert words in text


def test_nothing_to_gain():
    result = verdict({"app-priority": 985})
    assert {(policy.outcome, policy.share) for policy in result.policies.values()} == {
        ("nothing-to-gain", None),
        (None, None),
    }


def test_an_interval_that_spans_one_half_is_inconclusive():
    policy = verdict({"net-fair": 845}, variance=100).policies["net-fair"]
    assert policy.outcome == "inconclusive"
    assert policy.share_low < 0.5 < policy.share < policy.share_high


@pytest.mark.parametrize("absent", ["overlap", "app-priority"])
def test_no_verdict_rests_on_an_untrusted_baseline_or_rival(absent):
    result = verdict({absent: None})
    assert outcomes(result)["net-newest"] == "inconclusive"
    assert all(policy.share is None for policy in result.policies.values())
    assert absent in result.sentences[0]


def test_an_untrusted_policy_spoils_only_its_own_outcome():
    result = verdict({"net-fair": None, "lanes": None})
    assert (result.policies["net-fair"].outcome, result.policies["net-fair"].share) == ("inconclusive", None)
    assert (result.policies["net-newest"].outcome, result.policies["net-newest"].queue_ms) == ("supported", None)


def test_the_rival_is_the_fastest_application_policy(tmp_path):
    path = tmp_path / "tuned.toml"
    path.write_text('queue = "fifo"\n[scheduler]\nname = "priority"\npartition = "4MB"')
    prediction = testbed.predict(policies=[*TIMES, path])
    assert verdict({"tuned": 600}, prediction=prediction).rival == "tuned"
    assert outcomes(verdict(prediction=prediction))["net-newest"] == "inconclusive"


def test_a_queue_that_gains_alone_is_not_said_to_need_lanes():
    text = " ".join(verdict({"overlap-fair": 900}).sentences)
    assert "A queue alone gains" in text
    assert "not enough" not in text


def test_a_prediction_does_not_split_the_gain():
    assert PREDICTION.verdict.policies["net-fair"].queue_adds_nothing is None


@pytest.mark.parametrize("control", [[], ["overlap-fair"]])
def test_a_queue_alone_is_judged_only_if_one_was_timed(control):
    verdict = testbed.predict(policies=["overlap", "net-fair", "app-priority", *control]).verdict
    text = " ".join(verdict.sentences)
    assert ("A queue alone is not enough" in text) == bool(control)
    assert "must give each bucket its own connection" in text
