from collections import Counter

import pytest

from testbed.queues import QUEUES
from testbed.queues.base import LEVELS
from testbed.queues.newest import Newest


@pytest.mark.parametrize("name", QUEUES)
@pytest.mark.parametrize("flows", [0, 1, 7, 8, 9, 32])
def test_every_flow_gets_a_level_that_htb_has(name, flows):
    levels = QUEUES[name]().levels(flows)
    assert len(levels) == flows
    assert set(levels) <= set(range(LEVELS))


def test_newest_spreads_flows_evenly_with_the_last_on_top():
    levels = Newest().levels(16)
    assert levels == sorted(levels, reverse=True)
    assert Counter(levels) == dict.fromkeys(range(8), 2)
