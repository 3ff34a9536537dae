import pytest

from testbed.core.errors import InputError
from testbed.topology.placement import place
from tests.topology.support import load


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(2, "packed", 0), (2, "packed", 0)], [("h0", "h1"), ("h2", "h3")]),
        ([(2, "spread", 0), (2, "spread", 0)], [("h0", "h2"), ("h1", "h3")]),
        ([(4, "spread", 0)], [("h0", "h2", "h1", "h3")]),
        ([(2, "packed", 0), (2, ["h2", "h0"], 0)], [("h1", "h3"), ("h2", "h0")]),
        ([(2, ["h0", "h1"], 0), (2, ["h1", "h0"], 0)], [("h0", "h1"), ("h1", "h0")]),
    ],
)
def test_placements(requests, expected):
    assert place(load(flag="dumbbell"), requests) == expected


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ((5, "packed", 0), "has 4 free"),
        ((2, "sprad", 0), "Did you mean 'spread'"),
        ((2, ["h0", "H1"], 0), "Did you mean 'h1'"),
        ((2, ["h0", "h0"], 0), "listed 2 times"),
        ((3, ["h0", "h1"], 0), "list of 3 hosts, not 2"),
        ((2, "spread", 1), "no rail 1"),
    ],
)
def test_refusals(job, message):
    with pytest.raises(InputError, match=message):
        place(load(flag="dumbbell"), [job])


def test_a_rail_must_join_the_hosts():
    ends = ", ".join(f'{{a = "{a}", b = "{b}"}}' for a, b in ["as", "bs", "at", "bu"])
    text = f'kind = "links"\nrate = "1gbit"\nhosts = ["a", "b"]\nswitches = ["s", "t", "u"]\nlinks = [{ends}]'
    with pytest.raises(InputError, match="cannot reach 'b' on rail 1"):
        place(load(text, hosts=2), [(2, "packed", 1)])
