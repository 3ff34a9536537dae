"""Refuse to run a scenario that is small enough only for a prediction."""

from testbed.core import limits
from testbed.core.errors import InputError
from testbed.schema.scenario import Scenario


def check_size(scenario: Scenario) -> None:
    """Raise InputError if the scenario has more workers, or a larger network, than can be measured."""
    topology = scenario.topology
    check_workers(max(job.workers for job in scenario.jobs))
    _check("hosts", len(topology.hosts), limits.MAX_HOSTS)
    _check(
        "switches and machines" if topology.machines else "switches", len(topology.switches), limits.MAX_SWITCHES
    )
    _check("links", len(topology.links), limits.MAX_LINKS)


def check_workers(workers: int) -> None:
    _check("workers", workers, limits.MAX_WORKERS)


def _check(what: str, number: int, limit: int) -> None:
    if number > limit:
        raise InputError(
            f"{number:,} {what} are beyond the limit of {limit:,} for a measurement. Use fewer, or simulate them "
            "with `testbed predict` or `testbed sweep --predict`."
        )
