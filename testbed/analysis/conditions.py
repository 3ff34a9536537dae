"""The conditions under which a verdict holds, in words: clipping, the hosts that were assumed, and their TCP."""

import re
from collections.abc import Iterator

from testbed.core.text import listed
from testbed.core.units import format_duration, format_rate, format_size
from testbed.schedulers import traits_of
from testbed.schema.host import HostModel
from testbed.schema.scenario import Scenario, Tcp
from testbed.workloads import workload_of

_BOUNDS_PACED_SOCKETS = (6, 16)
"""Earlier kernels do not apply tcp_limit_output_bytes to a socket that paces itself, as one under BBR does."""


def conditions(scenario: Scenario, *, measured: bool) -> Iterator[str]:
    """The sentences that end the verdict of a prediction or an emulation."""
    for number, job in enumerate(scenario.jobs):
        if late_s := scenario.late_s(number):
            yield f"The job {job.name} starts {format_duration(late_s)} after the earliest one."
        if job.scheduler:
            yield f"The job {job.name} runs its own scheduler, {job.scheduler.name}, under every policy."
    host = scenario.topology.host_model
    if host.ideal and scenario.costs and not measured:
        yield "The hosts were assumed to cost nothing but what the measured all-reduces include."
    elif host.ideal:
        yield (
            "The hosts were assumed to be ideal: no collective costs them time, and one connection can fill a "
            "link. --host-model gives them a real cluster's costs."
        )
    else:
        yield f"The hosts were modelled with {describe_hosts(host)}."
    if host.piece_s and any(traits_of(each.scheduler).lane_per_bucket for each in scenario.policies):
        yield "Only schedulers that cut and order tensors pay for pieces. The waits of lanes were taken to be free."
    if measured and scenario.tcp.congestion_control != "reno" and (window := open_window(scenario)):
        yield f"{window}."
    if measured and scenario.tcp.congestion_control == "bbr" and scenario.topology.marks:
        yield "Linux's BBR does not heed ECN, so the marks did not slow its senders."


def describe_clipping(scenario: Scenario) -> Iterator[str]:
    """Tell which policies lose their gain to clipping, if the first job clips and all-reduces whole gradients."""
    if scenario.jobs[0].clip and workload_of(scenario.jobs[0]).replicated:
        text = "Clipping needs the norm of all gradients before any update, so every policy has a barrier"
        if halving := [each.name for each in scenario.policies if traits_of(each.scheduler).clips]:
            text += (
                f", except {listed(halving)}. There the application also sends each all-reduce in two halves, and "
                "the norm waits only for the first"
            )
        yield f"{text}."


def open_window(scenario: Scenario) -> str | None:
    """Say so if the congestion control never comes into play."""
    if scenario.tcp.stock or scenario.topology.signals_congestion:
        return None
    return (
        "No link can drop a packet, so each connection starts with a window of 100,000 segments, and this says "
        f"little about {scenario.tcp.congestion_control}. --tcp stock has Linux's own slow start"
    )


def describe_hosts(host: HostModel) -> str:
    """The terms that are not ideal, as a list in words."""
    limits = {"connection": host.flow_limit_bps, "machine": host.host_limit_bps}
    costs = {"collective": host.collective_s, "step of a collective": host.step_s, "scheduled piece": host.piece_s}
    terms = (
        *(f"a limit of {format_rate(rate_bps)} for each {what}" for what, rate_bps in limits.items() if rate_bps),
        *[f"a latency of {format_duration(host.latency_s)}"] * bool(host.latency_s),
        *(f"{format_duration(seconds)} for each {what}" for what, seconds in costs.items() if seconds),
    )
    return listed(terms)


def describe_tcp(tcp: Tcp, kernel: str | None) -> str:
    """Describe the TCP settings that were in force, given the release of the kernel that carried the packets."""
    name, backlog = tcp.congestion_control, f"backlog of {format_size(tcp.backlog_bytes)}"
    if tcp.stock:
        return f"{name}, with Linux's own initial window, pacing and slow start"
    release = re.match(r"(\d+)\.(\d+)", kernel or "")
    if name != "bbr" or (release and (int(release[1]), int(release[2])) >= _BOUNDS_PACED_SOCKETS):
        return f"{name}, with a {backlog} for each connection"
    if release:
        return f"{name}, to which Linux {release[0]} does not apply the scenario's {backlog}: that takes Linux 6.16"
    return f"{name}, whose {backlog} for each connection is in force only from Linux 6.16 on"
