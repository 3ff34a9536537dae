"""Top-k's invariants, with the real codec under the real schedulers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.core.actions import Compress
from testbed.runtime.rehearsal import Cluster, Rank
from testbed.runtime.training.compression import CompressedGradients, top_k, top_k_on_device
from testbed.schedulers.topk import selection
from testbed.schedulers.topk.base import EXCHANGES
from testbed.simulator.predict import Simulator
from tests.support import layers_of, policy_of, scenario_of

STEPS = 4
DISTRIBUTIONS = {
    "normal": lambda dice, count: dice.standard_normal(count),
    "ties": lambda dice, count: dice.integers(-3, 4, count),
    "zeros": lambda _, count: np.zeros(count),
    "sparse": lambda dice, count: dice.standard_normal(count) * (dice.random(count) < 0.002),
    "large where it samples": lambda dice, count: dice.random(count) + 9 * (np.arange(count) % 7 == 0),
}


@pytest.mark.parametrize("select", [top_k, top_k_on_device])
@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_selection_is_exact(select, kind):
    count = 7 * selection.SAMPLE
    values = torch.tensor(DISTRIBUTIONS[kind](np.random.default_rng(1), count), dtype=torch.float32)
    ordered = values.abs().sort(descending=True).values
    for keep in (1, 500, 20_000, count // 6, count):
        found = select(values, keep)
        assert len(found.unique()) == keep
        assert torch.equal(values[found].abs().sort(descending=True).values, ordered[:keep])


class Training(Rank):
    """Its gradients are given. They are small multiples of the number of workers, so that all sums are exact."""

    def __init__(self, cluster, plan, rank, iterations, given):
        super().__init__(cluster, plan, rank, iterations)
        self.given, self.parameter = given[rank], torch.zeros(len(given[rank][0]), requires_grad=True)
        self.gradients = CompressedGradients(plan, [[self.parameter]], self, rank)
        self.applied, self.residuals = [], []

    def compute(self, step):
        if isinstance(step, Compress):
            return self.gradients.compress(step)
        if step.phase == "backward":
            self.parameter.grad = self.given[step.iteration]
            self.gradients.fill(0, [True])
        return None

    def send(self, transfer, done):
        self.gradients.send(transfer, lambda _, numbers=(): done(numbers))

    def start(self, transfer, tensor, done):
        self.cluster.arrive(self.rank, transfer, tensor.numpy(), lambda: done(None))

    def apply(self, action):
        self.gradients.apply(action)
        self.applied.append(self.gradients.averages(0)[0][1].clone())
        self.residuals.append(self.gradients.state()[0].clone())


def train(given, seed=0, scheduler="topk", **own):
    scenario = scenario_of(layers_of([4 * given.shape[2]]), workers=len(given), policies=["serial"])
    (plan,) = Simulator(scenario).plans_of(policy_of(scheduler, **own))
    ranks = Cluster(plan, seed, given.shape[1] - 1, lambda *arguments: Training(*arguments, given)).run()
    applied, residuals = (
        torch.stack([torch.stack(getattr(rank, name)) for rank in ranks]) for name in ("applied", "residuals")
    )
    return applied, residuals, ranks


@pytest.mark.parametrize("exchange", EXCHANGES)
@settings(max_examples=25)
@given(
    workers=st.integers(2, 7),
    count=st.integers(1, 40),
    spread=st.sampled_from([0, 1, 50]),
    ratio=st.sampled_from([1e-9, 0.1, 0.5, 1]),
    leader=st.sampled_from(["star", "var"]),
    seed=st.integers(0, 999),
)
def test_nothing_is_lost_and_all_ranks_get_the_same(exchange, workers, count, spread, ratio, leader, seed):
    whole = np.random.default_rng(seed).integers(-spread, spread + 1, (workers, STEPS, count))
    given = torch.tensor(workers * whole, dtype=torch.float32)
    applied, residuals, _ = train(given, seed, exchange=exchange, ratio=ratio, leader=leader)
    assert all(torch.equal(own, applied[0]) for own in applied)
    before = torch.cat([torch.zeros_like(residuals[:, :1]), residuals[:, :-1]], 1)
    sent = given / workers + before - residuals
    torch.testing.assert_close(applied[0], sent.sum(0), atol=1e-3, rtol=0)
    assert ((sent.abs() > 1e-3).sum(2) <= max(1, round(ratio * count))).all()
    if ratio == 1:
        torch.testing.assert_close(applied[0], given.mean(0), atol=1e-3, rtol=0)
        assert not residuals.any()


def test_workers_lead_in_turn_or_by_their_norms():
    given = 3 * torch.diag(torch.tensor([1.0, 5.0, 2.0])).unsqueeze(1).repeat(1, 3, 1)
    for leader, leaders in (("star", [0, 1, 2]), ("var", [1, 1, 2])):
        applied, *_ = train(given, exchange="ring", ratio=0.1, leader=leader)
        assert applied[0].argmax(1).tolist() == leaders


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_gradient_that_is_not_finite_shows_on_all_ranks_and_leaves_every_residual(exchange, poison, rank):
    given = torch.randn(3, STEPS, 30, generator=torch.Generator().manual_seed(0))
    given[rank, 1, 17] = poison
    with pytest.warns(RuntimeWarning, match="GradScaler"):
        applied, residuals, _ = train(given, exchange=exchange, ratio=0.1)
    assert applied.isfinite().all(2).tolist() == [[True, False, True, True]] * 3
    assert torch.equal(residuals[:, 1], residuals[:, 0])
    assert residuals.isfinite().all()


def test_nothing_is_lost_across_switches():
    given = torch.randn(5, 60, 30, generator=torch.Generator().manual_seed(0))
    applied, residuals, ranks = train(given, 3, "topk-flexible", ratio=0.2)
    assert len({choice.exchange for choice in ranks[0].driver.timeline.choices}) > 1
    assert all(torch.equal(own, applied[0]) for own in applied)
    torch.testing.assert_close(applied[0].sum(0) + residuals[:, -1].sum(0), given.mean(0).sum(0), atol=1e-4, rtol=0)


def test_the_gain_is_that_of_what_was_sent():
    given = torch.tensor([[[4.0, 3.0]] * 2, [[0.0, 1.0]] * 2])
    *_, ranks = train(given, 0, "topk-flexible", ratio=0.5, exchanges=["ring"])
    # In the second step the first rank holds (2, 3), and must send the 3. In the first, (2, 1.5) and the 2.
    assert [choice.gain for choice in ranks[0].driver.timeline.choices] == pytest.approx([4 / 6.25, 9 / 13])
    *_, ranks = train(given * torch.tensor([9.0, 1.0]), 0, "topk-flexible", ratio=0.5, exchanges=["tree"])
    assert ranks[0].driver.timeline.choices[1].gain == pytest.approx(9 / 333)
