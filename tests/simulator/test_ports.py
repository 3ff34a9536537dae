import random

from testbed.collectives.routes import Route
from testbed.simulator.fabric import Stream, share
from testbed.simulator.ports import MergedPorts


def route(load):
    return Route("push", 2, 1.0, load, max(load.values()), 0)


def test_ports_are_one_until_a_route_tells_them_apart():
    ports = MergedPorts()
    ring = ports.of(route({f"port{number}": 0.5 for number in range(1000)}))
    assert [*ring.values()] == [0.5]
    flow = ports.of(route({"port7": 0.25, "elsewhere": 0.25}))
    assert [*ring.values()] == [0.5, 0.5]
    assert len(flow) == 2
    assert len(flow.keys() & ring.keys()) == 1


def test_merging_changes_no_speed():
    dice = random.Random(1)
    for _ in range(100):
        loads = ({port: dice.choice((0.01, 0.02)) for port in dice.sample("abcdefgh", 5)} for _ in range(4))
        routes, ports = [*map(route, loads)], MergedPorts()
        plain = [Stream(each, f"connection {at}", 1, level=at // 3) for at, each in enumerate(routes)]
        merged = [
            Stream(each.route, each.connection, 1, level=each.level, merged=ports.of(each.route)) for each in plain
        ]
        share(plain)
        share(merged)
        assert [each.bytes_per_s for each in merged] == [each.bytes_per_s for each in plain]
