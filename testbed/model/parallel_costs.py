"""Measured bandwidths for the formulas: a `bench` of the same job, or all-reduce costs for each kind of traffic."""

import json
import re
import warnings
from pathlib import Path

from testbed.errors import InputError
from testbed.model.cost_files import load_costs
from testbed.schedulers.parallel.exchanges import exchanges
from testbed.spec.costs import bus_factor
from testbed.spec.parallel import Traffic
from testbed.spec.scenario import Job
from testbed.spec.text import read_text
from testbed.spec.topology import Topology

_NAMED = re.compile(r"(?:^|,)\s*(tp|pp|dp|ep)=")


def load_bandwidths(text: str, job: Job, topology: Topology) -> dict[Traffic, float]:
    """Bytes per second. `text` is a path, or several, as in tp=nvlink.txt,dp=ethernet.txt."""
    assert job.parallel
    found = exchanges(job.parallel, job.workload.layers)
    first, *named = _NAMED.split(text)
    if first or not named:
        return _of_bench(Path(text).expanduser(), job, topology, list(found))
    paths = dict(zip(named[::2], named[1::2], strict=True))
    if absent := paths.keys() - found.keys():
        raise InputError(f"{job.parallel.text} has no {absent.pop()} traffic, only {', '.join(found)}")
    bandwidths = {}
    for traffic, exchange in found.items():
        if traffic in paths:
            costs = load_costs(Path(paths[traffic]).expanduser(), len(exchange.groups[0]))
            if warning := costs.unmeasured(exchange.bytes):
                warnings.warn(warning, stacklevel=1)
            seconds = costs.alone_s(exchange.bytes)
            bandwidths[traffic] = exchange.bytes * bus_factor(costs.collective, costs.workers) / seconds
            if not bandwidths[traffic]:
                raise InputError(f"{paths[traffic]} was measured on one worker, so it tells no bandwidth")
    return bandwidths


def _of_bench(path: Path, job: Job, topology: Topology, wanted: list[Traffic]) -> dict[Traffic, float]:
    assert job.parallel
    advice = f"Give a `testbed bench` of this scenario, or name each file's traffic, as in {wanted[0]}=FILE."
    try:
        text = read_text(path / "result.json" if path.is_dir() else path)
        document = json.loads(text)
        rows = {row["traffic"]: (row["trusted"] is True, float(row["busbw_gbit"])) for row in document["rows"]}
        benched = document["scenario"]["jobs"][0]
        sizes, hosts = tuple(map(tuple, benched["parallel"]["sizes"])), [rank["host"] for rank in benched["ranks"]]
        network, rail = Topology.model_validate(document["scenario"]["topology"]), benched["rail"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise InputError(f"{path} is no bench of a parallel job. {advice}") from None
    if (sizes, tuple(hosts)) != (job.parallel.sizes, job.hosts):
        raise InputError(f"{path} was measured with other parallel sizes or another placement. {advice}")
    if (network.links, network.schedule, rail) != (topology.links, topology.schedule, job.rail):
        raise InputError(f"{path} was measured on other links. {advice}")
    for traffic in wanted:
        trusted, gbit = rows.get(traffic, (False, 0.0))
        if not (trusted and 0 < gbit < 1e9):
            raise InputError(f"{path} has no trusted row for {traffic}: run the bench again on the virtual clock")
    return {traffic: rows[traffic][1] * 1e9 / 8 for traffic in wanted}
