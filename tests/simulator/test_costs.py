"""Plans and predictions from a measured curve."""

import pytest

import testbed
from testbed.collectives.costs import fit, load_costs
from testbed.queues import make_queue
from testbed.schema.costs import Costs
from testbed.schema.scenario import Choice
from testbed.simulator.fabric import Connection, Fabric
from testbed.simulator.predict import Simulator
from tests.collectives.test_costs import nccl
from tests.support import layers_of, named, policy_of, run, scenario_of, write_workload

MIB = 2**20
# As on a cluster whose library changes its algorithm: slow up to 8 MiB, and far faster beyond.
BENT_MS = {16: 0.1, MIB: 0.3, 8 * MIB: 1.5, 32 * MIB: 1.8, 256 * MIB: 4.0, 1024 * MIB: 11.68}


def costs_of(folder, times_ms=BENT_MS):
    (folder / "costs.csv").write_text("bytes,ms\n" + "".join(f"{size},{ms}\n" for size, ms in times_ms.items()))
    return load_costs(folder / "costs.csv", 4)


def scenario_with(costs, sizes, **options):
    return scenario_of(layers_of(sizes, 0.3, 0.6), **options).model_copy(update={"costs": costs})


def test_the_curve_and_not_the_line_decides_the_verdict(tmp_path):
    costs = costs_of(tmp_path)
    prediction = testbed.predict(scenario_with(costs, [8 * MIB] * 8))
    found = named(prediction)
    assert found["serial"].predicted_ms == pytest.approx(8 * (0.9 + 1.5))
    assert found["overlap"].predicted_ms == pytest.approx(8 * 0.3 + 0.6 + 8 * 1.5)
    assert found["app-priority"].predicted_ms < 0.85 * found["overlap"].predicted_ms
    assert prediction.workload.transfer_ms == pytest.approx(8 * 1.4)
    assert prediction.closed_forms.serial_ms == pytest.approx(8 * (0.9 + 1.4))
    assert "interpolated between the 6 sizes" in found["serial"].idealised[0]
    # Many at once hide their start-ups, and make up no bandwidth that was not measured.
    assert found["net-newest"].predicted_ms >= prediction.closed_forms.optimal_ms > 8 * 1.4
    on_the_line = named(testbed.predict(scenario_with(costs.model_copy(update={"curve": ()}), [8 * MIB] * 8)))
    assert on_the_line["app-priority"].predicted_ms > 0.95 * on_the_line["overlap"].predicted_ms


def test_the_rival_may_use_the_large_buckets_that_the_curve_favours(tmp_path):
    found = named(testbed.predict(scenario_with(costs_of(tmp_path), [8 * MIB] * 16, buckets="4")))
    assert found["net-newest"].predicted_ms <= found["overlap"].predicted_ms
    assert found["app-priority"].predicted_ms <= 1.02 * found["net-newest"].predicted_ms


@pytest.mark.parametrize(("size", "ms"), [(MIB, 0.3), (20 * MIB, 1.65), (2048 * MIB, 21.92), (4, 0.1)])
def test_an_all_reduce_takes_what_the_curve_says(tmp_path, size, ms):
    simulator = Simulator(scenario_with(costs_of(tmp_path), [size]))
    assert 1000 * simulator.forecast(policy_of("serial"))[0].iteration_s == pytest.approx(0.9 + ms)
    assert 1000 * simulator.contexts[0].curves[0].alone(size) == pytest.approx(ms, rel=1e-3)


def test_times_that_end_falling_are_extended_at_the_last_speed(tmp_path):
    costs = costs_of(tmp_path, {MIB: 1, 8 * MIB: 7, 16 * MIB: 6})
    assert costs.alone_s(32 * MIB) == pytest.approx(0.012)


def test_a_queue_that_counts_bytes_sees_the_real_ones(tmp_path):
    (routes,) = Simulator(scenario_with(costs_of(tmp_path), [8 * MIB])).routes
    fabric, connection = Fabric([make_queue(Choice(name="least-sent"))]), Connection(0, routes.ring)
    fabric.send(connection, 8 * MIB, lambda: None, 0.0)
    while not fabric.idle:
        fabric.step()
    assert (fabric.now_s, connection.sent_bytes) == pytest.approx((0.0015, 1.5 * 8 * MIB))


def test_only_sizes_beyond_the_curve_bring_a_warning(tmp_path):
    (tmp_path / "nccl.log").write_text(nccl(sizes=(2**16, 2**22, 2**24)))

    def predicted(size):
        workload = write_workload(tmp_path, [size])
        return run("predict", "--workload", workload, "--costs", tmp_path / "nccl.log", "--json")

    beyond, within = predicted(2**26), predicted(2**24)
    assert (beyond.returncode, within.returncode, within.stderr) == (0, 0, "")
    (warning,) = beyond.stderr.splitlines()
    assert warning.startswith("warning: ")
    assert warning.endswith("they extend its last slope, 80 Gbit/s")
    assert "ends at 16 MiB" in warning
    assert "were not measured" in beyond.stdout
    assert "were not measured" not in within.stdout


def test_the_stored_fit_stays_and_a_scenario_without_a_curve_follows_it(tmp_path):
    costs = costs_of(tmp_path)
    line = fit("all-reduce", 4, [(size, ms / 1000) for size, ms in BENT_MS.items()], costs.source)
    stored = Costs.model_validate(costs.model_dump(exclude={"curve"}))
    assert stored == line
    (serial,) = testbed.predict(scenario_with(stored, [8 * MIB], policies=["serial"])).policies
    assert serial.predicted_ms == pytest.approx(0.9 + 1000 * (line.latency_s + line.seconds_per_byte * 8 * MIB))
    assert "what was fitted" in serial.idealised[0]


def test_a_table_is_taken_to_be_of_the_jobs_workers(tmp_path):
    costs_of(tmp_path)
    assert testbed.load_scenario(costs=tmp_path / "costs.csv", workers=6).costs.workers == 6


@pytest.mark.parametrize(("bucket_s", "fewer"), [(0.0, False), (0.001, True)])
def test_the_rival_takes_the_jobs_few_buckets_if_each_costs_processor_time(tmp_path, bucket_s, fewer):
    costs = costs_of(tmp_path, {16: 0.001, 64 * MIB: 6.4})
    scenario = scenario_with(costs, [MIB] * 16, buckets="2")
    (plan,) = Simulator(scenario, bucket_s=bucket_s).plans_of(policy_of("priority"))
    assert len(plan.buckets) == (2 if fewer else 16)
