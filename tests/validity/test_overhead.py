from dataclasses import replace

import pytest

import testbed
from testbed.schema.scaling import Scaling
from testbed.validity.judge import judge
from testbed.validity.load import Load
from testbed.validity.overhead import Bursts, CollectiveCost
from testbed.validity.scaling import IDEAL_MACHINE, Scaler
from tests.validity.support import assert_only_it_fails, changed, emulated, failed, sending


@pytest.mark.parametrize(
    ("check_id", "policy", "field", "value", "words"),
    [
        ("capacity_used", "net-fair", "capacity_bytes_per_s", 2e8, "60% of what this CPU can carry"),
        ("collective_cost", "serial", "collective_s", 0.012, "cost per collective"),
    ],
)
def test_a_slow_machine_is_doubted_whatever_the_times_were(check_id, policy, field, value, words):
    assert_only_it_fails(
        check_id, words, emulated(policy), changed(emulated(policy), f"calibration.{field}", value)
    )


def test_many_collectives_are_doubted_even_while_compute_hides_them():
    sound = emulated(rate="2gbit", slow=4)
    sound = changed(sound, "report.jobs.0.0.timeline.computes", lambda steps: [*steps, *steps])
    assert_only_it_fails("collectives_busy", "handling", sound, changed(sound, "calibration.collective_s", 0.04))


def test_the_virtual_processor_may_be_used_far_less():
    run = changed(emulated(), "calibration.capacity_bytes_per_s", 1e9)
    assert (failed(judge(run)), failed(judge(replace(run, clock="virtual")))) == (set(), {"capacity_used"})


def test_whole_packets_delay_a_lane_only_beside_others():
    assert_only_it_fails("packet_grain", "whole packets", emulated(thin=4), emulated(thin=10))
    assert judge(emulated("overlap", thin=10)).doubts == ()


def test_headers_count_only_as_far_as_thinning_added_them():
    assert_only_it_fails("headers", "headers", sending(emulated(), 1.05), sending(emulated(thin=4), 1.05))


def test_a_ping_needs_a_delay_that_dwarfs_the_machines():
    load = Load(emulated().scenario, [])
    load.ping_s = 0.002
    sound = replace(emulated(), load=load)
    assert_only_it_fails("ping_cost", "add 10% to a ping", sound, changed(sound, "calibration.round_trip_s", 2e-4))


def split_scaler(parallel, **options):
    model = {"workload": "gpt-25m", "blocks": 1, "hidden": 256, "micro_batches": 1, "device_speed": "0.1tflops"}
    return Scaler(
        testbed.load_scenario(parallel=parallel, rate="1gbit", policies=["serial"], **model | options), 2**33
    )


def test_bursts_count_only_where_the_links_fall_idle_in_every_block():
    load = Load(emulated().scenario, [])
    load.workloads[0].in_groups = True
    sound = replace(emulated("serial"), load=load)
    large = changed(sound, "trial.largest_packet_bytes", 2**20)
    assert_only_it_fails("bursts", "bursts may shorten", sound, large)
    assert judge(replace(large, load=emulated("serial").load)).doubts == ()


def test_scaling_keeps_the_shapers_bursts_small():
    scaler = split_scaler("tp4", blocks=2)
    (chosen,) = scaler.planned(scaler.choose(IDEAL_MACHINE), IDEAL_MACHINE)
    unscaled = replace(chosen, scaling=Scaling(), packet_bytes=2**16)
    assert 0 < Bursts().share(chosen) <= Bursts.aims["real"] < Bursts().share(unscaled)


def test_every_ranks_copy_of_an_all_gather_counts_as_the_emulators_cost():
    machine = IDEAL_MACHINE.model_copy(update={"capacity_bytes_per_s": 1e12})
    (planned,) = split_scaler("tp4-fsdp2").planned(Scaling(), machine)
    (job,) = planned.jobs
    gathered_bytes = sum(span.bytes for span in job.transfers if span.kind == "all-gather")
    assert gathered_bytes > 0
    assert CollectiveCost().predict(planned) == pytest.approx(8 * gathered_bytes / 1e12 / job.timed_s)
