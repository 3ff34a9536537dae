"""Competing jobs with a start and a scheduler of their own."""

import pytest

import testbed
from testbed.simulator.predict import Simulator
from tests.support import ROOT

START = 'start = "140ms"'


def interleaved_with(second="", first="", start=START):
    text = (ROOT / "scenarios" / "interleaved.toml").read_text().replace(START, f"{start}\n{second}")
    text = text.replace("[[jobs]]", f"[[jobs]]\n{first}", 1)
    return text.replace('"turns.csv"', f"'{ROOT / 'scenarios' / 'turns.csv'}'")


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (path := tmp_path / "jobs.toml").write_text(text)
        return testbed.load_scenario(path, **options)

    return load


def slowdowns(scenario):
    return [job.predicted_ms / job.alone_ms for job in testbed.predict(scenario).policies[0].jobs]


def test_a_shift_lets_jobs_avoid_each_other(load):
    assert min(slowdowns(load(interleaved_with(start="")))) > 1.4
    assert max(slowdowns(load(interleaved_with()))) < 1.05


def test_only_the_difference_between_starts_matters(load):
    both_late = interleaved_with(first='start = "1s"', start='start = "1140ms"')
    assert slowdowns(load(both_late)) == pytest.approx(slowdowns(load(interleaved_with())))


def test_an_early_job_is_not_timed_while_it_is_alone(load):
    scenario = load(interleaved_with(start='start = "5s"'))
    early, late = Simulator(scenario).forecast(scenario.policies[0])
    assert early.timeline.marks_s[0] >= late.timeline.marks_s[0] > 5
    assert min(len(early.timeline.marks_s), len(late.timeline.marks_s)) > scenario.run.iterations


def test_a_job_keeps_its_own_scheduler_under_every_policy(load):
    scenario = load(interleaved_with('scheduler = "serial"'), policies=["overlap", "app-priority"])
    simulator = Simulator(scenario)
    names = [[plan.scheduler_class.__name__ for plan in simulator.plans_of(each)] for each in scenario.policies]
    assert names == [["Overlap", "Serial"], ["Priority", "Serial"]]
    prediction = testbed.predict(scenario)
    first, second = prediction.policies[0].jobs
    assert first.alone_ms == second.alone_ms  # the yardstick is overlap for both
    assert "partly overlap can drift" in " ".join(prediction.policies[0].idealised)
    assert "job2 runs its own scheduler, serial" in " ".join(prediction.verdict.sentences)
    assert testbed.Scenario.model_validate_json(scenario.model_dump_json()) == scenario


@pytest.mark.parametrize(
    ("text", "policies", "reason"),
    [
        (interleaved_with('scheduler = "serail"'), None, r"line \d+.*Did you mean 'serial'"),
        (interleaved_with('scheduler = { name = "serial", size = 1 }'), None, r"line \d+.*size"),
        (interleaved_with('scheduler = "deft"'), None, "deft changes the update"),
        (interleaved_with(first='scheduler = "serial"'), ["app-priority"], "put another job first"),
        (interleaved_with(start='start = "1000s"'), None, "job1 could run over 1,000 untimed"),
        (interleaved_with(start='start = "-1s"'), None, r"line \d+.*start"),
        ('[[jobs]]\nstart = "1s"', None, "there is only one"),
        ('[[jobs]]\nscheduler = "serial"', None, "gets its scheduler from each policy"),
    ],
)
def test_what_makes_no_sense_is_refused(load, text, policies, reason):
    with pytest.raises(testbed.InputError, match=reason):
        load(text, policies=policies)
