import pytest

from testbed.core.actions import Slice, Transfer, Update
from testbed.core.errors import RunError
from testbed.schedulers.driver import Dispatcher


def dispatcher_with(log):
    return Dispatcher(*[lambda action: log.append(action.name)] * 2)


def transfer(name, lane=0, after=()):
    return Transfer(name, "all-reduce", (0, 1), lane, (Slice(0, 0, 4),), after)


def test_a_lane_keeps_the_order_of_emission_while_other_lanes_go_ahead():
    dispatcher = dispatcher_with(log := [])
    gate = transfer("gate", lane=1)
    dispatcher.submit([transfer("first", after=("gate",)), transfer("second"), gate])
    assert log == ["gate"]
    dispatcher.transfer_done(gate)
    assert log == ["gate", "first", "second"]


def test_an_update_holds_its_buckets_until_it_is_applied():
    dispatcher = dispatcher_with(log := [])
    dispatcher.submit([Update("update", (3,), (0,), ("sum",)), total := transfer("sum")])
    assert dispatcher.is_held(3)
    assert not dispatcher.is_held(2)
    dispatcher.transfer_done(total)
    assert log == ["sum", "update"]
    assert not dispatcher.is_held(3)
    assert not dispatcher.unfinished


def test_a_name_cannot_be_used_twice():
    with pytest.raises(RunError, match="twice"):
        dispatcher_with([]).submit([transfer("same"), transfer("same")])
