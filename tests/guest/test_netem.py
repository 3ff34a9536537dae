from testbed.backends.network.wire import has_netem, open_wire
from tests.wire_contract import Contract
from tests.wire_support import Bench, sandboxed


class TestNetem(Contract):
    method = "netem"


@sandboxed
def test_netem_is_chosen():
    bench = Bench()
    assert has_netem()
    with open_wire(bench.middle.path, bench.hops, seed=0) as wire:
        assert wire.report().method == "netem"
