"""The contract that every registered algorithm keeps. The ranks are threads, with real gloo between them."""

import itertools
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import testbed
from testbed.collectives import ALGORITHMS, ALL_REDUCES, algorithm_of
from testbed.core.actions import Slice, Transfer
from testbed.extend import check
from testbed.runtime import lanes as transports
from testbed.runtime.buffers import Buffers, part_values
from testbed.runtime.lanes import Lanes
from testbed.runtime.replay import Replay
from testbed.schedulers.measuring import BENCH_COLLECTIVES, bench_policy
from testbed.simulator.predict import Simulator
from tests.support import layers_of, scenario_of

SIZE = 48_000
every_algorithm = pytest.mark.parametrize("kind", ALGORITHMS)


def on_each(ranks, work):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(work, ranks))


@pytest.fixture(scope="module", params=[2, 3, 4])
def ends(request):
    """Each rank's end of one lane."""
    store, everyone = dist.HashStore(), tuple(range(request.param))
    options = {"store": store, "address": "127.0.0.1", "seed": 0, "channels": 2, "timeout": timedelta(seconds=20)}
    return on_each(everyone, lambda rank: Lanes([everyone], rank, **options))


def bench_of(kind, workers):
    policy = bench_policy("bench", collective=kind)
    scenario = scenario_of(layers_of([SIZE], 0, 0), workers=workers, delay="1ms")
    return Simulator(scenario.model_copy(update={"policies": (policy,)})), policy


def transfer_of(kind, ranks):
    """Its members begin with the last rank where that is allowed, so that a position is not a rank."""
    algorithm, members = ALGORITHMS[kind], tuple(range(ranks))
    if algorithm.parts(ranks) == 1:
        members = (members[-1], *members[:-1])[: 2 if algorithm.point_to_point else ranks]
    sizes = range(400, 400 * ranks**2 + 1, 400) if algorithm.uneven else [SIZE]
    return Transfer(kind, kind, members, 0, tuple(Slice(0, 0, size) for size in sizes), buffer="message")


def carry(ends, transfer, tensors):
    errors = [Future() for _ in tensors]
    for rank, tensor, error in zip(transfer.members, tensors, errors, strict=True):
        ends[rank].start(transfer, tensor, error.set_result)
    assert [error.result(timeout=30) for error in errors] == [None] * len(errors)


@every_algorithm
@pytest.mark.parametrize("members", [2, 3, 8, 13])
def test_the_edges_carry_what_the_bus_factor_says(kind, members):
    algorithm = ALGORITHMS[kind]
    ranks = range(10, 12 if algorithm.point_to_point else 10 + members)
    sent, received = Counter(), Counter()
    for source, target, payload in algorithm.edges(ranks):
        assert source != target
        sent[source] += payload
        received[target] += payload
    assert {*sent, *received} == {*ranks}
    busiest, least = max(*sent.values(), *received.values()), algorithm.bus_factor(len(ranks)) - 1e-9
    assert algorithm.busiest_port(len(ranks)) == pytest.approx(busiest)
    assert busiest >= least
    assert sent.total() >= least * (len(ranks) - 1)


@pytest.mark.parametrize(
    ("kind", "busbw"), [("all-reduce", 12), ("all-gather", 6), ("reduce-scatter", 6), ("broadcast", 8)]
)
def test_bus_factors_are_those_of_nccl_tests(kind, busbw):
    assert 8 * algorithm_of(kind).bus_factor(4) == pytest.approx(busbw)


@every_algorithm
def test_every_value_of_the_result_is_as_promised(kind, ends):
    transfer, dice = transfer_of(kind, len(ends)), torch.Generator().manual_seed(0)
    sizes = [part_values(transfer, position, 1) for position in range(len(transfer.members))]
    tensors = [torch.randint(1000, (sum(own),), generator=dice).float() for own in sizes]
    before = [tensor.clone().split(own) for tensor, own in zip(tensors, sizes, strict=True)]
    carry(ends, transfer, tensors)
    results = [ALGORITHMS[kind].result(position, len(tensors)) for position in range(len(tensors))]
    assert any(results)
    for tensor, own, result in zip(tensors, sizes, results, strict=True):
        for part, terms in result.items():
            assert torch.equal(tensor.split(own)[part], sum(before[member][at] for member, at in terms))


@every_algorithm
def test_what_an_algorithm_sends_itself_follows_its_edges(kind, ends, monkeypatch):
    """The bytes of gloo's own collectives are counted on emulated links, in tests/integration."""
    transfer, sends, send = transfer_of(kind, len(ends)), [], transports._Transport.send

    def spy(transport, tensor, target, step=0, channel=0):
        sends.append(((transfer.members[transport.position], transfer.members[target]), tensor.nbytes))
        return send(transport, tensor, target, step, channel)

    monkeypatch.setattr(transports._Transport, "send", spy)
    positions = range(len(transfer.members))
    carry(ends, transfer, [torch.zeros(sum(part_values(transfer, position, 1))) for position in positions])
    sent, promised = Counter(), Counter()
    for pair, size in sends:
        sent[pair] += size
    for source, target, payload in ALGORITHMS[kind].edges(transfer.members) if sends else ():
        promised[source, target] += payload * SIZE
    assert sent == pytest.approx(promised)


@every_algorithm
@pytest.mark.parametrize("arrives", [True, False])
def test_replay_finds_a_message_wrong_unless_it_has_arrived(kind, ends, arrives):
    simulator, policy = bench_of("all-reduce", len(ends))
    (plan,), transfer = simulator.plans_of(policy), transfer_of(kind, len(ends))
    ranks = [Buffers(plan, rank, 1) for rank in transfer.members]
    staged = [rank.stage(transfer) for rank in ranks]
    if arrives:
        carry(ends, transfer, [torch.from_numpy(values) for values, _ in staged])
    for _, finish in staged:
        finish()
    assert any(rank.checked for rank in ranks)
    wrong = set(itertools.chain(*(rank.wrong for rank in ranks)))
    assert wrong == (set() if arrives else {f"the {kind} {kind}"})


def cut_short(parts, part):
    parts[part][-1] = 0


def added_twice(parts, part):
    parts[part] *= 2


def swapped(parts, part):
    """The part gets its neighbour's value. If it is the only part, it gets a value that is off by one."""
    parts[part][:] = parts[part - 1][-1] + (len(parts) == 1)


@every_algorithm
@pytest.mark.parametrize("damage", [cut_short, added_twice, swapped])
def test_every_member_finds_a_fault_in_any_part_of_its_result(kind, ends, damage):
    simulator, policy = bench_of("all-reduce", len(ends))
    (plan,), transfer = simulator.plans_of(policy), transfer_of(kind, len(ends))
    members = len(transfer.members)
    results = [list(ALGORITHMS[kind].result(position, members)) for position in range(members)]
    for turn in range(max(map(len, results))):
        ranks = [Buffers(plan, rank, 1) for rank in transfer.members]
        staged = [rank.stage(transfer) for rank in ranks]
        carry(ends, transfer, [torch.from_numpy(values) for values, _ in staged])
        for position, ((values, finish), result) in enumerate(zip(staged, results, strict=True)):
            if result:
                damage(list(torch.from_numpy(values).split(part_values(transfer, position, 1))), result[turn])
            finish()
        assert [bool(rank.wrong) for rank in ranks] == [bool(result) for result in results]


@pytest.mark.parametrize("kind", BENCH_COLLECTIVES)
def test_bench_is_predicted_and_replayed(kind, ends):
    simulator, policy = bench_of(kind, len(ends))
    (forecast,), route = simulator.forecast(policy), simulator.routes[0].of(kind, tuple(range(len(ends))))
    assert forecast.iteration_s == pytest.approx(route.alone_s(SIZE))

    def replay(rank):
        plan, buffers = forecast.plan, Buffers(forecast.plan, rank, 1)
        program = plan.program(rank, warmup=1, iterations=2)
        running = Replay(program, plan.start(rank), ends[rank], buffers, slow=1, on_pause=lambda: running.resume(0))
        running.run(time.monotonic())
        return buffers

    ranks = on_each(range(len(ends)), replay)
    assert ranks[0].checked >= 3
    assert [rank.wrong for rank in ranks] == [[]] * len(ranks)


@pytest.mark.parametrize("kind", ALL_REDUCES.values())
def test_an_all_reduce_passes_the_check_that_plug_ins_get(kind):
    assert check(type(ALGORITHMS[kind])) is None


def test_an_unknown_kind_is_an_error():
    with pytest.raises(testbed.InputError, match="Did you mean 'all-reduce'"):
        Simulator(scenario_of(layers_of([SIZE]))).routes[0].of("allreduce", (0, 1))


def test_a_mistake_in_an_algorithm_ends_its_transfer(ends, monkeypatch):
    monkeypatch.setattr(type(ALGORITHMS["pull"]), "run", lambda *_: lambda: 1 / 0)
    error = Future()
    ends[0].start(transfer_of("pull", len(ends)), torch.zeros(1), error.set_result)
    assert isinstance(error.result(timeout=30), ZeroDivisionError)
