import pytest

from testbed.core.actions import Slice, Transfer, Update
from testbed.runtime.buffers import Buffers, Pool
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


def test_a_message_that_was_cut_short_is_caught(ranks):
    transfer = Transfer("t", "pull", (0, 1), 0, (Slice(0, 0, SIZE),), buffer="activation")
    (sent, _), (received, check) = (rank.stage(transfer) for rank in ranks[:2])
    received[:-1] = sent[:-1]
    check()
    assert ranks[1].wrong == ["the pull t"]


def test_a_pool_lends_the_smallest_array_that_fits():
    pool = Pool()
    small, large = pool.take(100), pool.take(1000)
    pool.give_back(large)
    pool.give_back(small)
    assert pool.take(50) is small
    assert pool.take(50) is large


def test_a_pool_does_not_keep_what_a_growing_message_has_outgrown():
    pool = Pool()
    for count in range(100, 200):
        pool.give_back(pool.take(count))
    assert pool.bytes == 4 * 199
