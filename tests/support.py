"""Builders that many tests share."""

import json
import shlex
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import pytest
from hypothesis import strategies as st

import testbed
from testbed.runtime.trial import Trial, TrialJob
from testbed.schema.scenario import Choice, Policy, Rank
from testbed.schema.workload import Layer, Workload
from testbed.simulator.predict import Simulator
from tests.pinned import support as pinned

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "testbed"]

layer_lists = st.lists(
    st.builds(
        Layer,
        name=st.just("layer"),
        bytes=st.integers(1, 200_000_000),
        forward_ms=st.floats(0, 50),
        backward_ms=st.floats(0, 100),
    ),
    min_size=1,
    max_size=20,
)


def profile(name):
    path = ROOT.parent / "shared" / "profiles" / name
    if not path.exists():
        pytest.skip(f"the public profile {name} is not beside this checkout")
    return path


def layers_of(sizes, forward_ms=10.0, backward_ms=20.0):
    return [
        Layer(name=f"layer{index}", bytes=size, forward_ms=forward_ms, backward_ms=backward_ms)
        for index, size in enumerate(sizes)
    ]


def write_workload(folder, sizes, forward_ms=10.0, backward_ms=20.0):
    path = folder / "model.csv"
    rows = [f"layer{index},{size},{forward_ms},{backward_ms}" for index, size in enumerate(sizes)]
    path.write_text("\n".join(["layer,bytes,forward_ms,backward_ms", *rows]))
    return path


def scenario_of(layers, *, roles=None, custom=None, **options):
    """The default scenario with these layers, and optionally with other roles or a list of Policy objects."""
    scenario = testbed.load_scenario(**({"workers": len(roles)} if roles else {}), **options)
    job = scenario.jobs[0].model_copy(update={"workload": Workload(name="test", source="test", layers=layers)})
    if roles:
        ranks = tuple(Rank(host=rank.host, role=role) for rank, role in zip(job.ranks, roles, strict=True))
        job = job.model_copy(update={"ranks": ranks})
    return scenario.model_copy(update={"jobs": (job,), "policies": tuple(custom or scenario.policies)})


def policy_of(scheduler, queue="fifo", *, role="application", lossless=True, **settings):
    return Policy(
        name=f"{scheduler}-{queue}",
        role=role,
        scheduler=Choice(name=scheduler, settings=settings),
        queue=Choice(name=queue),
        lossless=lossless,
    )


def trial_of(scenario, policy, **fields):
    job = TrialJob(plan=Simulator(scenario).forecast(policy)[0].plan, hosts=scenario.jobs[0].hosts)
    return Trial(jobs=(job,), queue=policy.queue, tcp=scenario.tcp, iterations=2, **fields)


def write_scenario(folder, text, sizes=(1_000_000, 200_000), forward_ms=30, backward_ms=60):
    """The text may name the workload model.csv."""
    write_workload(folder, sizes, forward_ms, backward_ms)
    (folder / "scenario.toml").write_text(text)
    return folder / "scenario.toml"


def named(result):
    return {policy.name: policy for policy in result.policies}


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def run_here(*arguments, cwd="."):
    """As `run`, but in this process, which has its imports and perhaps a guest already. A traceback is raised."""
    with tempfile.TemporaryFile("w+") as errors, redirect_stderr(errors):
        status, output = pinned.run(shlex.join(map(str, arguments)), cwd)
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, status, output, errors.read())


def run_json(*arguments, **options):
    done = run(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
