"""Fit a host model to the times of a probe, and put it into the words of a `[host]` table."""

import textwrap

from testbed.collectives import algorithm_of
from testbed.collectives.routes import Route, Routes, payload_share
from testbed.core.limits import MAX_DELAY_S, MAX_RATE_BPS, MIN_RATE_BPS
from testbed.core.units import format_duration, format_rate
from testbed.schedulers.host_probe import MANY_LANES, HostTimes
from testbed.schema.host import HostModel
from testbed.schema.scenario import Scenario

_RING = "all-reduce"
_CLEARLY_FASTER = 1.15
_CLEARLY_BELOW = 0.9
_SATURATED = 0.75
"""Many lanes have met a limit that they share if each gets less than this share of what each of two lanes got."""
_MOSTLY_STARTING = 0.5
"""Large all-reduces tell nothing of a rate if starting them takes more than this share of their time."""
_SLOW_START_TRIPS = 10
"""Slow start and the ring's own steps may leave a link idle for these round trips and one for each step."""
_LEAST_S = 1e-6
_COMMENT_WIDTH = 100


def ring_route(scenario: Scenario, members: tuple[int, ...] | None = None) -> Route:
    """The route of gloo's ring over the stated links, among these ranks of the first job or else all of them."""
    job = scenario.jobs[0]
    return Routes(scenario.topology, job.hosts, job.rail).of(_RING, members or tuple(range(len(job.ranks))))


def fit_hosts(scenario: Scenario, times: HostTimes, emulator_s: float = 0.0) -> HostModel:
    """The hosts that explain these times on the scenario's links. `emulator_s` of a tiny all-reduce is not theirs.

    The latency and the cost of a piece cannot be measured, and stay as the scenario states them.
    """
    collective_s, step_s = _costs_s(scenario, times, emulator_s)
    start_s = collective_s + _steps(len(scenario.jobs[0].ranks)) * step_s
    flow_limit_bps, host_limit_bps = _limits_bps(scenario, times, start_s)
    stated = scenario.topology.host_model
    return HostModel(
        flow_limit_bps=_rounded_rate(flow_limit_bps),
        host_limit_bps=_rounded_rate(host_limit_bps),
        latency_s=stated.latency_s,
        collective_s=_rounded_time(collective_s),
        step_s=_rounded_time(step_s),
        piece_s=stated.piece_s,
    )


def _steps(ranks: int) -> int:
    return algorithm_of(_RING).round_trips(ranks)


def _costs_s(scenario: Scenario, times: HostTimes, emulator_s: float) -> tuple[float, float]:
    """The cost of a collective and of a step. Whatever the pair took, they add up to the time among all ranks."""
    ranks = len(scenario.jobs[0].ranks)

    def beyond_links_s(route: Route, seconds: float) -> float:
        links_s = route.alone_s(times.tiny_bytes) - route.host_s
        return max(0.0, seconds - links_s - emulator_s * _steps(route.members) / _steps(ranks))

    all_s = beyond_links_s(ring_route(scenario), times.tiny_s)
    if times.pair_s is None:
        return all_s, 0.0
    pair_s = beyond_links_s(ring_route(scenario, (0, ranks - 1)), times.pair_s)
    step_s = min(max(0.0, all_s - pair_s) / (_steps(ranks) - _steps(2)), all_s / _steps(ranks))
    return all_s - _steps(ranks) * step_s, step_s


def _limits_bps(scenario: Scenario, times: HostTimes, start_s: float) -> tuple[float | None, float | None]:
    """The limit of a connection, as payload, and that of a host, with headers. Each is None unless it showed."""
    job, route = scenario.jobs[0], ring_route(scenario)
    waiting_s = start_s + route.timing(times.large_bytes).startup_s

    def payload_bps(at_once: int, seconds: float) -> float | None:
        if max(waiting_s, at_once * start_s) > _MOSTLY_STARTING * seconds:
            return None
        return 8 * at_once * route.payload * times.large_bytes / (seconds - waiting_s)

    one_bps, two_bps = payload_bps(2, times.one_lane_s), payload_bps(2, times.two_lanes_s)
    flow_limit_bps = one_bps if times.one_lane_s > _CLEARLY_FASTER * times.two_lanes_s else None
    many_bps = payload_bps(MANY_LANES, times.many_lanes_s)
    if not (two_bps and many_bps) or many_bps / MANY_LANES > _SATURATED * two_bps / 2:
        return flow_limit_bps, None

    share = payload_share(Routes(scenario.topology, job.hosts, job.rail).path(0, len(job.ranks) - 1))
    carried_bps = max(two_bps, many_bps) / share
    stated_bps = 8 * route.payload / route.seconds_per_byte / share
    # The stored links are already held to a limit that the scenario states, and their own rate is unknown.
    held_bps = scenario.topology.host_model.host_limit_bps
    held = held_bps is not None and stated_bps > _CLEARLY_BELOW * held_bps
    idle_share = (_SLOW_START_TRIPS + _steps(len(job.ranks))) * route.round_trip_s / times.many_lanes_s
    below = carried_bps < (_CLEARLY_BELOW - idle_share) * stated_bps
    return flow_limit_bps, carried_bps if held or below else None


def _rounded_rate(rate_bps: float | None) -> float | None:
    return rate_bps and min(max(float(f"{rate_bps:.3g}"), MIN_RATE_BPS), MAX_RATE_BPS)


def _rounded_time(seconds: float) -> float:
    return min(float(f"{seconds:.3g}"), MAX_DELAY_S) if seconds >= _LEAST_S else 0.0


def host_file(model: HostModel, times: HostTimes, ranks: int, where: str) -> str:
    """The TOML that --host-model reads. `where` completes "Measured", as in "on real hosts"."""
    bits = 8 * algorithm_of(_RING).bus_factor(ranks) * times.large_bytes
    cases = ((2, times.one_lane_s), (2, times.two_lanes_s), (MANY_LANES, times.many_lanes_s))
    one, two, many = (format_rate(float(f"{count * bits / seconds:.3g}")) for count, seconds in cases)
    costs = f"A tiny all-reduce took {format_duration(times.tiny_s)}. The costs leave out the stated delay."
    if times.pair_s is None:
        costs += " Two ranks cannot tell step_cost from collective_cost, so this is their sum, for two ranks only."
    lines = [
        _comment(f"Measured {where}, with gloo's ring among {ranks} ranks. No trust check judged these figures."),
        "[host]",
        _comment(costs),
        _time("collective_cost", model.collective_s),
        *[_time("step_cost", model.step_s)] * (times.pair_s is not None),
        _comment(
            f"One connection carried {one} of payload, two carried {two}, and {MANY_LANES} carried {many}. A "
            "flow_limit is written only if two are clearly faster than one. A host_limit, which counts headers, is "
            "written only if many meet one clearly below the links' own rate."
        ),
    ]
    limits = {"flow_limit": model.flow_limit_bps, "host_limit": model.host_limit_bps}
    lines += [f'{key} = "{format_rate(rate_bps)}"' for key, rate_bps in limits.items() if rate_bps]
    stated = {"piece_cost": model.piece_s, "host_latency": model.latency_s}
    kept = [_time(key, seconds) for key, seconds in stated.items() if seconds]
    unmeasured = "piece_cost and host_latency cannot be measured with all-reduces alone."
    lines += [_comment(unmeasured + " What follows is only as the scenario stated it." * bool(kept)), *kept]
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return textwrap.fill(text, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")


def _time(key: str, seconds: float) -> str:
    return f'{key} = "{format_duration(seconds).replace("µ", "u")}"'
