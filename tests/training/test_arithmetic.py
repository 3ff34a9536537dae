"""`wrap` against stock DDP, over loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import ROOT
from tests.training.cases import CASES, IN_LOW_PRECISION, STEPS


def run_cases(folder, workers, device):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    with ExitStack() as cleanup:
        ranks = []
        for rank in range(workers):
            command = [sys.executable, "-m", "tests.training.cases", str(rank), str(workers), folder, device]
            ranks.append(cleanup.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment)))
            cleanup.callback(ranks[-1].kill)
        assert [rank.wait(400) for rank in ranks] == [0] * workers
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(workers)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def two(request, tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("two"), 2, request.param)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("three"), 3, "cpu")


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_bit_for_bit(two, case):
    assert all(found["equal"] for rank in two for found in rank[case].values()), two[0][case]


@pytest.mark.parametrize("case", CASES)
def test_three_ranks_match_within_rounding(three, case):
    errors = [found["error"] for rank in three for found in rank[case].values()]
    assert max(errors) < (0.05 if case in IN_LOW_PRECISION else 1e-4)


@pytest.mark.parametrize("case", [name for name, (*_, deferred) in CASES.items() if deferred])
def test_updates_outlast_the_step(two, case):
    found = two[0][case]["net-fair"]
    assert found["deferred"] >= STEPS - 2
    assert [text for text in found["warnings"] if "needs the queue" not in text] == []


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("clipping", "as global clipping does"),
        ("aliases", "shares a parameter's"),
        ("clipping kept gradients", "shares a parameter's"),
        ("clipping flat gradients", "shares a parameter's"),
        ("an optimizer of one's own", "Normalised is not known"),
    ],
)
def test_a_barrier_is_announced_once(two, case, reason):
    assert sum(reason in text for text in two[0][case]["net-fair"]["warnings"]) == 1


def test_an_absent_queue_is_announced(two):
    warned = {policy for policy, found in two[0]["sgd"].items() if "absent from the interface lo" in str(found)}
    assert warned == {"net-fair", "net-marked"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("unfrozen", "unfrozen"),
        ("converted", "converted"),
        ("twice", "wrapped before"),
        ("copied", "save model.module"),
        ("stale graph", "before the last optimizer.step()"),
        ("past the wrapper", "did not go through the wrapped model"),
        ("different models", "different models"),
    ],
)
def test_what_would_be_wrong_is_refused(two, mistake, message):
    assert all(message in rank[mistake] for rank in two)
