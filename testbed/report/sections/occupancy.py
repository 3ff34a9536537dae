"""What the queues did, from captured packets."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from testbed.analysis.capture.stored import capture_path, host_names, link_shares, timestamp_ns
from testbed.analysis.summary import summary_ms
from testbed.core.errors import InputError
from testbed.report.iterations import NoTimelineError, typical_iteration
from testbed.report.page import Block, Chart, Paragraph, Table
from testbed.report.plots.occupancy import Held, draw_occupancy
from testbed.schema.result import PolicyResult, Result

_CAPTION = (
    "Which flow held the link out of {host} when, from captured packets, under the compute of its worker. A flow's "
    "height is its share of the link's rate. Flows are numbered by their bytes in this iteration, "
    "the largest first."
)


def occupancy(result: Result) -> Iterator[Block]:
    policies = [policy for policy in result.policies if any(run.capture for run in policy.runs)]
    if not policies:
        return
    host = next(rank.host for rank in result.scenario.jobs[0].ranks if rank.role != "server")
    strips, gaps = [], []
    for policy in policies:
        try:
            strips.append(_held(result, policy, host))
        except (InputError, NoTimelineError) as reason:
            gaps.append(Paragraph(f"No picture of {policy.name}: {reason}.", "aside"))
    if strips:
        yield Chart("link", _CAPTION.format(host=host), partial(draw_occupancy, strips=strips))
    yield from gaps
    rows = [
        [
            run.policy,
            str(run.repeat),
            *(f"{count:,}" for count in (capture.packets, capture.dropped, capture.left_out)),
            f"{capture.time_change or 0:+z.1%}",
            capture.file,
        ]
        for policy in policies
        for run in policy.runs
        if (capture := run.capture)
    ]
    headers = ["Policy", "Repeat", "Packets", "Dropped", "Beyond the limit", "Time against no capture", "File"]
    yield Table(headers, rows, numeric=range(1, 6))


def _held(result: Result, policy: PolicyResult, host: str) -> Held:
    scenario, times = result.scenario, policy.iteration_ms
    whole = [run for run in policy.runs if run.capture and not run.capture.gaps]
    if not whole or not times:
        raise InputError("its captures lack packets")
    run = min(whole, key=lambda run: abs(summary_ms(run.jobs[0], scenario.steady) - times.median))
    assert run.capture
    iteration = typical_iteration(Path(result.folder), scenario, policy.model_copy(update={"runs": (run,)}))
    rail, host_of = scenario.jobs[0].rail, host_names(scenario.topology)
    links = [phase.ports_of(host)[rail].link for _, phase in scenario.topology.phases]
    shares = link_shares(
        capture_path(result.folder, run.capture),
        lambda address: host_of(address) == host and address.startswith(f"10.{rail}."),
        timestamp_ns(run.capture, run, iteration.start_ms / 1000),
        timestamp_ns(run.capture, run, (iteration.start_ms + iteration.length_ms) / 1000),
        rate_bps=run.scaling.rate_bps(max(link.rate_bps for link in links)),
        mtu=max(link.mtu for link in links),
    )
    return Held(policy.name, iteration, shares, policy.trusted)
