"""A small comparison on the real clock, which `auto` falls back to."""

import json
import os
import platform

import pytest

import testbed
from tests.support import named, run, write_workload
from tests.validity.support import assert_sound_but_for_noise

POLICIES = ("--policy", "overlap", "--policy", "net-fair", "--policy", "app-priority")
SIZES, ITERATIONS = [1_200_000, 400_000, 800_000], 3


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    workload = write_workload(tmp_path_factory.mktemp("workload"), SIZES)
    options = ("--workers", 2, "--rate", "100mbit", "--slow", 1, "--thin", 1, "--iterations", ITERATIONS)
    return "compare", "--workload", workload, *POLICIES, *options, "--repeats", 1, "--json"


@pytest.fixture(scope="module")
def compared(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("compare")
    done = run(*command, "--out", folder / "out", env={**os.environ, "TESTBED_CACHE": str(folder / "empty")})
    assert done.returncode == 0, done.stderr
    return done, testbed.load_result(folder / "out")


def test_without_a_kernel_one_line_says_so(compared):
    done, result = compared
    (line,) = [line for line in done.stderr.splitlines() if "clock" in line]
    assert line.startswith("Using the real clock: ")
    assert ("`testbed kernel`" if platform.machine() == "x86_64" else "x86-64") in line
    assert (result.status, result.clock, result.kernel) == ("complete", "real", result.machine.kernel)


def test_the_bytes_and_sums_are_right_and_nothing_beats_the_links(compared):
    _, result = compared
    wire_bytes = sum(SIZES) * 1514 / 1448 * (1 + ITERATIONS)
    for policy in result.policies:
        (only,) = policy.runs
        assert len(only.queues) == 4
        assert all(wire_bytes <= tree.sent_bytes <= 1.05 * wire_bytes for tree in only.queues.values())
        assert only.evidence.updates_checked == 2 * 3 * (1 + ITERATIONS)
        assert_sound_but_for_noise(only)
        assert policy.iteration_ms.median > 0.98 * result.closed_forms.optimal_ms
    assert {len(tree.leaves) for tree in named(result)["net-fair"].runs[0].queues.values()} == {1 + len(SIZES)}


def types_by_key(value, key=""):
    """All items of a list share one key. A null may stand for any type."""
    if value is not None:
        yield key, type(value)
    children = (
        value.items()
        if isinstance(value, dict)
        else [("", each) for each in value]
        if isinstance(value, list)
        else ()
    )
    for name, child in children:
        yield from types_by_key(child, f"{key}/{name}")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the virtual clock needs x86-64")
def test_every_stored_key_has_one_type_on_both_clocks(tmp_path, command, compared):
    done = run(*command, "--clock", "virtual", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    real, virtual = (set(types_by_key(json.loads(each.stdout))) for each in (compared[0], done))
    keys = {key for key, _ in real} & {key for key, _ in virtual}
    assert {key for key, _ in real ^ virtual} & keys == set()
    assert {"/clock", "/kernel", "/policies//iteration_ms/median", "/policies//runs//evidence/cpu_steal"} <= keys
    # Only what follows from trust may be missing on either side.
    assert [
        key
        for key, _ in real ^ virtual
        if not key.startswith(("/discarded/", "/verdict/")) and "/doubts/" not in key
    ] == []
