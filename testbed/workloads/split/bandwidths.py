"""Read the bandwidths for a split model's formulas: from a `bench` of the job, or from each traffic's costs."""

import json
import re
import warnings
from pathlib import Path

from testbed.collectives import algorithm_of
from testbed.collectives.costs import load_costs, result_in
from testbed.core.errors import InputError
from testbed.core.text import read_text
from testbed.schema.parallel import Parallel, Traffic
from testbed.schema.scenario import Job
from testbed.schema.topology import Topology
from testbed.workloads.base import Exchange
from testbed.workloads.split.layout import exchanges

_NAMED = re.compile(r"(?:^|,)\s*(tp|pp|dp|hsdp|ep)=")


def with_bandwidths(job: Job, split: Parallel, text: str, topology: Topology) -> Job:
    """The job with its measured bandwidths. `text` is a path, or several, as in tp=nvlink.txt,dp=ethernet.txt."""
    found = exchanges(split, job.workload.layers)
    first, *named = _NAMED.split(text)
    if first or not named:
        bandwidths = _of_bench(Path(text).expanduser(), job, split, topology, list(found))
    else:
        bandwidths = _of_files(dict(zip(named[::2], named[1::2], strict=True)), split, found)
    return job.model_copy(update={"parallel": split.model_copy(update={"measured_bytes_per_s": bandwidths})})


def _of_files(paths: dict[str, str], split: Parallel, found: dict[Traffic, Exchange]) -> dict[Traffic, float]:
    if absent := paths.keys() - found.keys():
        raise InputError(f"{split.text} has no {absent.pop()} traffic, only {', '.join(found)}")
    bandwidths = {}
    for traffic, exchange in found.items():
        if traffic in paths:
            costs = load_costs(Path(paths[traffic]).expanduser(), len(exchange.groups[0]))
            if warning := costs.unmeasured(exchange.bytes):
                warnings.warn(warning, stacklevel=1)
            bus_bytes = exchange.bytes * algorithm_of(costs.collective).bus_factor(costs.workers)
            bandwidths[traffic] = bus_bytes / costs.alone_s(exchange.bytes)
            if not bandwidths[traffic]:
                raise InputError(f"{paths[traffic]} was measured on one worker, so it tells no bandwidth")
    return bandwidths


def _of_bench(
    path: Path, job: Job, split: Parallel, topology: Topology, wanted: list[Traffic]
) -> dict[Traffic, float]:
    advice = f"Give a `testbed bench` of this scenario, or name each file's traffic, as in {wanted[0]}=FILE."
    try:
        document = json.loads(read_text(result_in(path)))
        rows = {row["traffic"]: (row["trusted"] is True, float(row["busbw_gbit"])) for row in document["rows"]}
        benched = document["scenario"]["jobs"][0]
        sizes, hosts = tuple(map(tuple, benched["parallel"]["sizes"])), [rank["host"] for rank in benched["ranks"]]
        zero = bool(benched["parallel"].get("zero"))
        network, rail = Topology.model_validate(document["scenario"]["topology"]), benched["rail"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise InputError(f"{path} is no bench of a parallel job. {advice}") from None
    if (sizes, zero, tuple(hosts)) != (split.sizes, bool(split.zero), job.hosts):
        raise InputError(f"{path} was measured with other parallel sizes or another placement. {advice}")
    if (network.links, network.schedule, rail) != (topology.links, topology.schedule, job.rail):
        raise InputError(f"{path} was measured on other links. {advice}")
    for traffic in wanted:
        trusted, gbit = rows.get(traffic, (False, 0.0))
        if not (trusted and 0 < gbit < 1e9):
            raise InputError(f"{path} has no trusted row for {traffic}: run the bench again on the virtual clock")
    return {traffic: rows[traffic][1] * 1e9 / 8 for traffic in wanted}
