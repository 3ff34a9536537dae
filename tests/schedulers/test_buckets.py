import pytest

from testbed.schedulers.buckets import check_rule, cut
from tests.support import layers_of

MIB = 2**20


@pytest.mark.parametrize(
    ("count", "rule", "expected"),
    [
        (5, "default", [1] * 5),
        (48, "default", [3] * 16),
        (7, "2", [3, 4]),
        (3, "9", [1] * 3),
        (40, "layer", [1] * 40),
    ],
)
def test_layers_in_each_bucket(count, rule, expected):
    assert [bucket.layers for bucket in cut(layers_of([4] * count), rule)] == expected


def test_a_size_fills_from_the_output_side_and_never_splits_a_layer():
    sizes = [1 * MIB, 100 * MIB, 10 * MIB, 20 * MIB, 5 * MIB]
    assert [bucket.bytes // MIB for bucket in cut(layers_of(sizes), "25MiB")] == [1, 110, 25]


@pytest.mark.parametrize("rule", ["0", "-3", "0MB", "many", "2.5", ""])
def test_bad_rules(rule):
    with pytest.raises(ValueError, match="no bucket rule"):
        check_rule(rule)
