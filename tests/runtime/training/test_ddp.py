"""The wrapper in DistributedDataParallel's place, on two ranks over loopback."""

import pytest

from tests.runtime.training.ddp_cases import CASES, STEPS
from tests.runtime.training.test_arithmetic import run_cases

AS_A_WHOLE = ("compile, then wrap", "wrap, then compile", "compile() of the model", "compile() of the wrapper")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("ddp"), 2, "cpu", "ddp_cases")


@pytest.mark.parametrize("case", CASES)
def test_it_matches_ddp_bit_for_bit(ranks, case):
    for rank in ranks:
        for key in ("values", "keys", "options"):
            assert rank[case]["own"][key] == rank[case]["stock"][key]


@pytest.mark.parametrize("case", [name for name, (_, deferred) in CASES.items() if deferred])
def test_the_optimizer_is_adopted_and_its_steps_deferred(ranks, case):
    assert ranks[0][case]["own"]["steps"] == [STEPS, STEPS - 3]  # two are traced, and no pass follows the last


@pytest.mark.parametrize("case", [name for name in CASES if "compile" in name])
def test_no_more_is_compiled_than_under_ddp(ranks, case):
    assert ranks[0][case]["own"]["graphs"] == ranks[0][case]["stock"]["graphs"] > 0


def test_a_model_that_is_compiled_as_a_whole_is_told_of_its_barrier(ranks):
    assert {case for case in CASES if "compiled as a whole" in str(ranks[0][case]["warnings"])} == set(AS_A_WHOLE)


def test_what_should_stay_on_its_rank_does(ranks):
    for case in ("require_backward_grad_sync", "ignored parameters and buffers", "init_sync", "a group for each"):
        assert ranks[0][case]["own"]["values"] != ranks[1][case]["own"]["values"]


def test_bucket_cap_mb_gives_the_size_of_the_buckets(ranks):
    assert [ranks[0][case]["own"]["buckets"] for case in ("harmless options", "bucket_cap_mb")] == [3, 2]


@pytest.mark.parametrize("policy", ["ddp", "lanes"])
def test_it_looks_like_ddp_with_the_signature_of_the_model(ranks, policy):
    found = ranks[0][policy]
    assert found["is_ddp"]
    assert found["passed_by_accelerate"]
    assert found["signatures"] == [["inputs", "labels"], ["self", "inputs", "labels"]]
    assert found["saved_alone"] == 3


def test_what_is_not_supported_is_refused_by_name(ranks):
    for name, refusal in ranks[0]["lanes"]["refusals"].items():
        assert f"{name}() is supported only under the policy ddp" in refusal
