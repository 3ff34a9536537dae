import pytest

import testbed
from testbed.schema.result import Calibration
from testbed.validity.overhead import CapacityUsed
from testbed.validity.virtual_scaling import VirtualScaler

GUEST = Calibration(collective_s=2e-4, capacity_bytes_per_s=1e11, round_trip_s=3.5e-5)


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
    assert CapacityUsed().predict(scaler.planned(scaler.choose(guest), guest)[0]) <= 0.05
