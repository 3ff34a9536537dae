import pytest

import testbed
from testbed.report.write import write_report
from tests.report.support import AWKWARD, awkward_scenario, stored_result, stored_sweep


@pytest.fixture(scope="session")
def trusted(tmp_path_factory):
    """The folder of the default comparison, with its report."""
    folder = tmp_path_factory.mktemp("trusted")
    stored_result(folder)
    write_report(folder)
    return folder


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    stored_result(folder, awkward_scenario(), doubted=[AWKWARD[4]], status="failed", error=AWKWARD[0])
    write_report(folder)
    return folder


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """A measured sweep, whose second point failed and whose first has an untrusted net-fair."""

    def measure(scenario, out):
        if out.parent.name == "0002":
            raise testbed.RunError("rank 2 died")
        return stored_result(out, scenario, doubted=["net-fair"] * (out.parent.name == "0001"))

    folder = tmp_path_factory.mktemp("swept")
    policies = ["serial", "overlap", "net-fair", "net-newest", "app-priority"]
    stored_sweep(folder, measure, workload=["vgg16", "gpt2"], ratio=[0.5, 0.7, 1], policies=policies)
    write_report(folder)
    return folder
