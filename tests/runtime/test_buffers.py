import pytest

from testbed.core.actions import Slice, Transfer, Update
from testbed.runtime.buffers import Buffers
from testbed.schedulers.base import Plan
from testbed.schedulers.buckets import Bucket

SIZE = 400_000
PLAN = Plan(scheduler="none:none", roles=("worker",) * 3, buckets=(Bucket(1, SIZE, 0, 0),), lanes=((0, 1, 2),))


def iterate(ranks, iteration, pieces, damage=None):
    for rank in ranks:
        rank.add_gradient(iteration, 0)
    for start, stop in pieces:
        transfer = Transfer("t", "all-reduce", (0, 1, 2), 0, (Slice(0, start, stop),))
        parts = [rank.stage(transfer)[0] for rank in ranks]
        total = sum(parts)
        if damage is not None:
            total[damage] += 1
        for part in parts:
            part[:] = total
    for rank in ranks:
        rank.apply(Update(f"u{iteration}", (0,), (iteration,)))
    return [len(rank.wrong) for rank in ranks]


@pytest.fixture(params=[1, 7.3])
def ranks(request):
    return [Buffers(PLAN, rank, thin=request.param) for rank in range(3)]


def test_correct_sums_pass_in_pieces_of_any_size(ranks):
    for iteration in range(30):
        assert iterate(ranks, iteration, [(0, 1001), (1001, SIZE)]) == [0, 0, 0]


def test_one_wrong_value_in_the_first_iteration_is_caught(ranks):
    assert iterate(ranks, 0, [(0, SIZE)], damage=12_345) == [1, 1, 1]


@pytest.mark.parametrize("pieces", [[(0, SIZE - 2000)], [(0, SIZE), (0, 2000)], []])
def test_a_piece_that_is_lost_or_repeated_later_is_caught(ranks, pieces):
    iterate(ranks, 0, [(0, SIZE)])
    assert iterate(ranks, 1, pieces) == [1, 1, 1]
