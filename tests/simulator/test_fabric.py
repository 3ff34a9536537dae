import pytest

from testbed.collectives.routes import Route
from testbed.simulator.fabric import Stream, share


def stream(ports, connection, **fields):
    return Stream(
        Route("push", 2, 1.0, dict.fromkeys(ports, 0.01), 0.01, 0), f"connection {connection}", 1, **fields
    )


def speeds(*streams):
    share(streams)
    return pytest.approx([item.bytes_per_s for item in streams])


def test_max_min_gives_what_one_stream_cannot_use_to_the_others():
    assert speeds(stream("ab", 1), stream("a", 2), stream("a", 3), stream("b", 4)) == [100 / 3] * 3 + [200 / 3]


def test_a_lower_level_gets_only_what_a_window_leaves():
    assert speeds(stream("a", 1, most_bytes_per_s=30), stream("a", 2, level=1)) == [30, 70]


def test_streams_of_one_connection_split_its_share():
    assert speeds(stream("a", 1), stream("a", 1), stream("a", 2)) == [25, 25, 50]


def test_classes_share_by_weight_however_many_connections_they_hold():
    first = [stream("a", connection, group=0, weight=3) for connection in (1, 2, 3)]
    assert speeds(*first, stream("a", 4, group=1)) == [25] * 4
