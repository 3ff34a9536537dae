"""Predictions for bottlenecks, competing jobs, background flows, schedules and hints."""

import json

import pytest

import testbed
from tests.support import layers_of, named, scenario_of, write_scenario

MS_PER_MB = 8 / (1448 / 1514)
"""At 1 Gbit/s."""
JOB = '[[jobs]]\nworkload = "model.csv"\n'


def predict(tmp_path, text, *policies):
    """One tensor of 10 MB, after 100 ms of compute."""
    path = write_scenario(tmp_path, text, [10_000_000], forward_ms=40, backward_ms=60)
    return named(testbed.predict(path, policies=policies or ["serial"], rate="1gbit"))


@pytest.mark.parametrize(("placement", "crossings"), [("packed", 1), ("spread", 2)])
def test_a_ring_shares_a_bottleneck_with_itself(tmp_path, placement, crossings):
    found = predict(tmp_path, f'topology = "dumbbell"\n{JOB}placement = "{placement}"')
    assert found["serial"].predicted_ms == pytest.approx(100 + crossings * 15 * MS_PER_MB)


def test_the_second_rail_is_slower(tmp_path):
    found = predict(tmp_path, f'topology = "dual-rail"\n{JOB}rail = 1')
    assert found["serial"].predicted_ms == pytest.approx(100 + 4 * 15 * MS_PER_MB)


def test_background_flows_take_their_share_unless_the_job_has_priority(tmp_path):
    flows = '[[background]]\nsource = "h0"\ntarget = "h1"\n' * 2
    found = predict(tmp_path, f"{JOB}workers = 2\n{flows}", "overlap", "job-priority")
    assert found["overlap"].predicted_ms == pytest.approx(100 + 3 * 10 * MS_PER_MB)
    assert found["job-priority"].predicted_ms == pytest.approx(100 + 10 * MS_PER_MB)
    assert found["overlap"].jobs[0].alone_ms == pytest.approx(100 + 10 * MS_PER_MB)


def test_jobs_that_take_turns_beat_jobs_that_share(tmp_path):
    jobs = f'{JOB}workers = 2\nplacement = "spread"\n' * 2
    found = predict(tmp_path, f'topology = "dumbbell"\n{jobs}[run]\niterations = 20', "job-fair", "job-priority")
    alone_ms = 100 + 10 * MS_PER_MB
    assert [job.predicted_ms for job in found["job-fair"].jobs] == pytest.approx([100 + 20 * MS_PER_MB] * 2)
    # The second job waits once, and from then on the two are out of step.
    expected = [alone_ms, alone_ms + 10 * MS_PER_MB / 20]
    assert [job.predicted_ms for job in found["job-priority"].jobs] == pytest.approx(expected)
    assert found["job-fair"].predicted_fairness == pytest.approx(1)


@pytest.mark.parametrize(("at", "decides"), [("switches", True), ("hosts", False)])
def test_a_queue_decides_only_where_packets_wait(tmp_path, at, decides):
    (policy := tmp_path / "placed.toml").write_text(
        f'scheduler = "overlap"\n[queue]\nname = "job-priority"\nat = "{at}"'
    )
    jobs = f'{JOB}workers = 2\nplacement = "spread"\n' * 2
    found = predict(tmp_path, f'topology = "dumbbell"\n{jobs}', policy)
    assert found["placed"].predicted_ms == pytest.approx(100 + (10 if decides else 20) * MS_PER_MB)


@pytest.mark.parametrize("warmup", [1, 4])
def test_a_schedule_counts_from_the_first_timed_iteration(tmp_path, warmup):
    text = f'{JOB}workers = 2\n[[topology.schedule]]\nat = "200ms"\nrate = "500mbit"\n[run]\niterations = 2'
    found = predict(tmp_path, f"{text}\nwarmup = {warmup}")
    assert found["serial"].predicted_ms == pytest.approx(100 + 15 * MS_PER_MB)


def test_every_policy_meets_the_whole_schedule(tmp_path):
    text = f'{JOB}workers = 2\n[[topology.schedule]]\nat = "10s"\nrate = "100mbit"\n[run]\niterations = 1'
    # Ten seconds at each rate.
    iterations = 10_000 / (100 + 10 * MS_PER_MB) + 10_000 / (100 + 100 * MS_PER_MB)
    assert predict(tmp_path, text)["serial"].predicted_ms == pytest.approx(20_000 / iterations, rel=0.02)


def test_a_fast_job_is_timed_for_as_long_as_a_slow_one(tmp_path):
    (tmp_path / "slow.csv").write_text("layer,bytes,forward_ms,backward_ms\nall,100000000,0,1000")
    jobs = f'[[jobs]]\nworkload = "slow.csv"\nplacement = ["h0", "h1"]\n{JOB}placement = ["h0", "h1"]'
    fast = predict(tmp_path, jobs, "job-priority")["job-priority"].jobs[1]
    assert fast.predicted_ms > 1.4 * fast.alone_ms


def test_all_policies_are_held_to_one_time_alone(tmp_path):
    path = write_scenario(tmp_path, f"{JOB}{JOB}", [10_000_000] * 4)
    prediction = testbed.predict(path, policies=["overlap", "serial"], rate="1gbit")
    assert "more than under overlap" in prediction.verdict.sentences[1]


def test_flows_elsewhere_change_nothing(tmp_path):
    (policy := tmp_path / "hosts.toml").write_text('scheduler = "lanes"\n[queue]\nname = "newest"\nat = "hosts"')
    flows = "".join(f'[[background]]\nsource = "h{host}"\ntarget = "h6"\n' for host in (4, 5))
    times = [
        testbed.predict(write_scenario(tmp_path, text, [4_500_000] * 8), policies=[policy], rate="500mbit")
        for text in (JOB, JOB + flows)
    ]
    assert times[1].policies[0].predicted_ms == pytest.approx(times[0].policies[0].predicted_ms)


def test_hints_and_bytes_sent_order_the_lanes():
    policies = ["overlap", "net-least-sent", "net-smallest", "net-marked", "app-priority"]
    large_last = testbed.predict(scenario_of(layers_of([1e6] * 3 + [40e6]), rate="1gbit", policies=policies))
    equal = testbed.predict("equal-layers", policies=policies)
    shares = [[verdict.share for verdict in found.verdict.policies.values()] for found in (large_last, equal)]
    assert shares == [pytest.approx([1, 1, 1], abs=0.1), pytest.approx([0, 0, 1], abs=0.1)]
    assert [verdict.model_blind for verdict in equal.verdict.policies.values()] == [True, False, False]
    assert "not model-blind" in " ".join(equal.verdict.sentences)


def test_measured_costs_replace_the_topologys(tmp_path):
    rows = [{"bytes": size, "ms": 2 + size / 1e6, "trusted": True} for size in (10**6, 10**7, 10**8)]
    document = {"format": 1, "kind": "bench", "collective": "all-reduce", "workers": 8, "rows": rows}
    (costs := tmp_path / "costs.json").write_text(json.dumps(document))
    scenario = scenario_of(layers_of([50e6] * 2), workers=8, costs=costs, policies=["serial"])
    assert testbed.predict(scenario).policies[0].predicted_ms == pytest.approx(60 + 2 * 52)
    with pytest.raises(testbed.InputError, match="--workers 8"):
        testbed.predict(costs=costs)
