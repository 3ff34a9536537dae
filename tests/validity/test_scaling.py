import pytest

import testbed
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.topology.packets import iteration_at_slowest_s
from testbed.validity.check import Remedy
from testbed.validity.emulation import capacity_used
from testbed.validity.scaling import Scaler, VirtualScaler

TWO_CORES = Calibration(collective_s=0.0019, capacity_bytes_per_s=3.3e9)
GUEST = Calibration(collective_s=2e-4, capacity_bytes_per_s=1e11, round_trip_s=3.5e-5)


def scaler(memory=20e9, **options):
    scenario = testbed.load_scenario(**options)
    return scenario, Scaler(scenario, memory)


@pytest.mark.parametrize("rate", ["100mbit", "1gbit", "10gbit", "100gbit", "400gbit"])
@pytest.mark.parametrize("workload", ["vgg16", "resnet50", "bert", "gpt2"])
def test_every_rate_gets_a_scaling_that_is_carried_and_brief(rate, workload):
    _, chooser = scaler(rate=rate, workload=workload)
    scaling = chooser.choose(TWO_CORES)
    assert capacity_used.predict(chooser.planned(scaling, TWO_CORES)[0]) < capacity_used.limit / 2
    assert chooser.duration_s(scaling, TWO_CORES) < 300


def test_many_collectives_need_slowing():
    assert scaler(workload="bert", buckets="layer")[1].choose(TWO_CORES).slow >= 4
    assert scaler(workers=16)[1].choose(Calibration(collective_s=0.023, capacity_bytes_per_s=3.3e9)).slow >= 8


def test_a_caller_may_lower_an_aim_and_not_raise_it():
    scenario = testbed.load_scenario(policies=["serial"], slow=1)
    usual, lower, higher = (
        Scaler(scenario, 20e9, aims=aims).choose(TWO_CORES).thin
        for aims in ({}, {"capacity_used": 0.01}, {"capacity_used": 0.9})
    )
    assert higher == usual < lower / 10


def test_what_the_user_fixed_stays_and_the_rest_makes_up_for_it():
    chosen = scaler(thin=1)[1].choose(TWO_CORES)
    assert (chosen.thin, chosen.slow) == (1, 12.5)
    assert scaler(slow=5)[1].choose(TWO_CORES) == Scaling(slow=5, thin=2.5)
    assert scaler(slow=1, thin=1)[1].choose(TWO_CORES) == Scaling()


@pytest.mark.parametrize(
    ("fixed", "remedy", "more"),
    [
        ({}, Remedy.EASE, Scaling(slow=4, thin=5)),
        ({}, Remedy.LESS_THIN, Scaling(slow=4, thin=2.5)),
        ({}, Remedy.NONE, None),
        ({"slow": 2}, Remedy.EASE, Scaling(slow=2, thin=10)),
        ({"slow": 2}, Remedy.SLOW, None),
        ({"thin": 5}, Remedy.LESS_THIN, None),
        ({"slow": 2, "thin": 5}, Remedy.EASE, None),
    ],
)
def test_a_retry_changes_only_what_is_automatic_and_can_help(fixed, remedy, more):
    assert scaler(**fixed)[1].more(Scaling(slow=2, thin=5), {remedy}) == more


def test_little_memory_means_more_thinning():
    chooser = scaler(memory=1e9, rate="100mbit", slow=1)[1]
    scaling = chooser.choose(TWO_CORES)
    assert 4 * 553e6 / scaling.thin < 0.5e9


@pytest.mark.parametrize("thin", [1, 2.5, 6.4, 12.5, 32])
def test_the_backlog_scales_exactly(thin):
    packets, size = Scaling(thin=thin).backlog(2**20)
    assert packets * size * thin == pytest.approx(2**20, rel=1e-3)
    assert size <= 2**16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thin": 1, "workers": 64, "workload": "gpt2", "batch": 1, "slow": 1, "memory": 8e9}, "memory"),
        ({"slow": 1000, "thin": 1}, "would take"),
        ({"rate": "1mbit", "thin": 100_000, "slow": 0.01}, "a link would run"),
    ],
)
def test_limits(options, message):
    chooser = scaler(**options)[1]
    with pytest.raises(testbed.InputError, match=message):
        chooser.check(chooser.choose(TWO_CORES), TWO_CORES)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"delay": "50us"}, None),
        ({"delay": "5ms"}, "window"),
        ({"topology": "dumbbell"}, None),
        ({"topology": "leaf-spine", "placement": "spread"}, "wait at a switch"),
        ({"topology": "leaf-spine", "placement": "spread", "policies": ["overlap"]}, "wait at a switch"),
        ({"scenario": "background"}, "buffers"),
    ],
)
def test_nothing_is_thinned_whose_physics_that_would_change(options, reason):
    chooser = scaler(**options)[1]
    if reason:
        assert reason in chooser.load.why_not_thin
        assert chooser.choose(TWO_CORES).thin == 1
    else:
        assert chooser.choose(TWO_CORES).thin > 1


def test_under_a_schedule_packets_are_brief_beside_the_iterations_at_each_rate():
    topology = testbed.load_scenario("topk-c1").topology  # 25 Gbit/s until 0.6 s, then 1
    assert iteration_at_slowest_s(topology, [0, 0.1, 0.2, 0.6, 1.6, 2.6], 0.5) == pytest.approx(1)
    assert iteration_at_slowest_s(topology, [0, 0.01, 0.02, 2.02], 0.5) == pytest.approx(25 * 0.01)
    assert iteration_at_slowest_s(topology, [0, 0.1], 0.1) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("background", "thinned"), [("", True), ('[[background]]\nkind = "ping"\nsource = "h0"\ntarget = "h1"', False)]
)
def test_a_ping_does_not_wait_behind_thinned_packets(tmp_path, background, thinned):
    (file := tmp_path / "scenario.toml").write_text(f'policies = ["overlap"]\n{background}')
    scaling = VirtualScaler(testbed.load_scenario(file), 20e9).choose(GUEST)
    assert (scaling.thin > 2) == thinned


def test_small_packets_are_slowed_well_within_what_is_trusted(tmp_path):
    (file := tmp_path / "scenario.toml").write_text('policies = ["serial"]\n[topology]\nbuffer = "2MB"')
    scaler = VirtualScaler(testbed.load_scenario(file, buckets=1), 20e9)
    guest = GUEST.model_copy(update={"capacity_bytes_per_s": 1.4e10})
    assert capacity_used.predict(scaler.planned(scaler.choose(guest), guest)[0]) <= 0.05


@pytest.mark.parametrize("options", [{"buffer": "500kB"}, {"ecn": "100kB"}])
def test_a_network_that_drops_or_marks_is_slowed_beyond_ten_only_if_it_must_be(options):
    scenario = testbed.load_scenario("equal-layers", compute_time="45ms", rate="10gbit", **options)
    scaler = VirtualScaler(scenario, 20e9)
    guests = (GUEST.model_copy(update={"capacity_bytes_per_s": capacity}) for capacity in (7e9, 2e9))
    assert [scaler.choose(guest).slow for guest in guests] == [10, 32]


def test_only_a_long_steady_comparison_without_a_number_of_iterations_is_shortened():
    def scalers(**options):
        scaler = VirtualScaler(testbed.load_scenario(**options), 20e9)
        return scaler, scaler.shortened()

    large = {"workload": "llama-8b", "workers": 16, "policies": ["serial", "overlap", "lanes", "net-fair"]}
    whole, short = scalers(**large)
    assert (whole.scenario.run.iterations, short.scenario.run.iterations) == (3, 1)
    assert short.choose(GUEST).thin > 2 * whole.choose(GUEST).thin
    for options in ({}, {**large, "iterations": 3}):
        whole, short = scalers(**options)
        assert short is whole
