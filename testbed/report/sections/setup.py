"""What was run, where it ran, and how to run it again."""

import shlex
from collections.abc import Iterator

from pydantic import JsonValue

from testbed.analysis.statistics import first_repeats
from testbed.analysis.verdict import describe_tcp
from testbed.core.units import format_duration, format_rate, format_size
from testbed.report import words
from testbed.report.page import Block, Blocks, Brief, Code, Fact, Facts, Full, InForms, Paragraph, Table, full_if
from testbed.schema.result import (
    BenchResult,
    Machine,
    Measurement,
    PolicyPrediction,
    PolicyResult,
    Prediction,
    RealHosts,
    Result,
)
from testbed.schema.scenario import Choice, Scenario
from testbed.schema.topology import Topology
from testbed.workloads import workload_of

Stored = Result | Prediction | BenchResult

FROM_HERE = "Run it from the folder that holds this report."
_SEED = {
    "real": "Runs happen in real time, so the seed repeats their order and not their timings.",
    "virtual": "On the virtual clock the seed also repeats the times, except where TCP or chance decides.",
}


def setup(stored: Stored) -> Blocks:
    """The scenario and the machine. Before a measurement, the terminal has already shown `introduction`."""
    scenario, measured = stored.scenario, isinstance(stored, Measurement)
    facts = [full_if(measured, _name(scenario))]
    if not isinstance(stored, BenchResult):
        facts += [full_if(measured, fact) for fact in _jobs(scenario)]
        facts.append(Full(("Buckets", stored.workload.buckets)))
    facts.append(Full(("Network, as stated" if _hosts(stored) else "Network", network(scenario.topology))))
    facts += [
        Full((f"Flow {flow.name}", f"{flow.kind}, {flow.source} to {flow.target}")) for flow in scenario.background
    ]
    if isinstance(stored, Prediction):
        facts += map(Brief, _delay(scenario.topology))
    else:
        facts += _measurement(stored)
    yield full_if(_hosts(stored), Facts(facts))
    if not isinstance(stored, BenchResult):
        rows = [
            [each.name, _choice(each.scheduler), _choice(each.queue), words.knows(each.knows), each.description]
            for each in scenario.policies
        ]
        yield Full(Table(["Policy", "Scheduler", "Queue", "Knows", "Description"], rows))
        yield from map(Full, _plans(stored))


def introduction(scenario: Scenario, subject: str | None = None) -> str:
    """The lines that a command says before it measures. A `subject` stands in for the scenario's jobs."""
    topology = scenario.topology
    facts = [*[_name(scenario)] * bool(scenario.description), *_jobs(scenario)] if subject is None else []
    facts += [("Network", network(topology)), *_delay(topology)]
    return "\n".join(f"{line}." for line in [subject, *map(": ".join, facts)] if line)


def network(topology: Topology) -> str:
    links = topology.links
    rates = sorted(link.rate_bps for link in links)
    parts = [f"{topology.name} at {' to '.join(dict.fromkeys(map(format_rate, (rates[0], rates[-1]))))}"]
    if delay_s := max(link.delay_s for link in links):
        parts.append(f"up to {format_duration(delay_s)} of delay on a link")
    if jitter_s := max(link.jitter_s for link in links):
        parts.append(f"up to {format_duration(jitter_s)} of jitter")
    if loss := max(link.loss for link in links):
        parts.append(f"up to {100 * loss:g}% loss")
    if buffers := [link.buffer_bytes for link in links if link.buffer_bytes]:
        parts.append(f"buffers down to {format_size(min(buffers))}")
    if topology.schedule:
        parts.append("changing on a schedule")
    return ", ".join(parts)


def describe_machine(machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    hardware = f"{machine.processor}, {words.count(machine.cores, 'core')}, {format_size(machine.memory_bytes)}"
    return f"{hardware}, kernel {machine.kernel}; {versions}"


def _name(scenario: Scenario) -> Fact:
    return "Scenario", ": ".join(filter(None, (scenario.name, scenario.description)))


def _jobs(scenario: Scenario) -> Iterator[Fact]:
    for job in scenario.jobs:
        layers, workload = job.workload, workload_of(job)
        origin = "Really trained, and" if workload.trains else "With" if layers.estimated else "From"
        text = (
            f"{workload.description}: {words.count(len(layers.layers), 'layer')}, {format_size(layers.bytes)}, "
            f"forward {words.ms(layers.forward_ms)} ms, backward {words.ms(layers.backward_ms)} ms. "
            f"{origin} {layers.source}"
        )
        yield f"Job {job.name}" if len(scenario.jobs) > 1 else "Workload", text


def _delay(topology: Topology) -> Iterator[Fact]:
    """The delay as --delay gives it, which is that of a whole path."""
    first, *others = topology.hosts
    paths = [topology.path(first, host) for host in others if topology.reaches(first, host, 0)]
    if delay_s := max((sum(port.link.delay_s for port in path) for path in paths), default=0):
        yield "Delay", f"up to {format_duration(delay_s)} host to host"


def _measurement(stored: Result | BenchResult) -> Iterator[InForms[Fact]]:
    scenario, run = stored.scenario, stored.scenario.run
    yield Full(("TCP", describe_tcp(scenario.tcp, stored.kernel)))
    repeats = words.count(run.repeats, "repeat")
    if (first := first_repeats(scenario, stored.clock)) < run.repeats:
        repeats = f"{first} repeats, or {run.repeats} where those differed,"
    timed = f"{repeats} of {words.count(run.iterations, 'timed iteration')}"
    yield Full(("Runs", f"{timed}, after {run.warmup} of warm-up, with seed {run.seed}"))
    if not _hosts(stored):
        if isinstance(stored, Result):
            yield (
                "Scaling",
                f"{stored.scaling}. All figures are converted back to the scenario's own time and bytes",
            )
        yield "Clock", f"Measured on the {stored.clock} clock, in Linux {stored.kernel}"
        yield Full(("Machine", describe_machine(stored.machine)))
    yield Full(("Started", f"{stored.started}, and ran for {format_duration(stored.wall_s)}"))


def _choice(choice: Choice) -> str:
    settings = ", ".join(f"{key} = {value}" for key, value in choice.settings.items())
    return f"{choice.name} ({settings})" if settings else choice.name


def _plans(stored: Result | Prediction) -> Iterator[Block]:
    """What the schedulers planned, and the costs that were measured for them before the runs."""
    rows = [
        [policy.name, ", ".join(_setting(*item) for item in stored_plan(policy).items())]
        for policy in stored.policies
    ]
    yield Table(["Policy", "Plan"], rows, folded="What each scheduler planned")
    for job, curves in stored.probed.items() if isinstance(stored, Result) else ():
        for curve in curves:
            of_job = f" of {job}" * (len(stored.scenario.jobs) > 1)
            yield Paragraph(
                f"All-reduces{of_job} on rail {curve.rail}, measured before the runs. Each is the best of "
                "three, and has passed no trust check. "
                f"The fitted start-up time is {words.ms(1000 * curve.startup_s)} ms."
            )
            rows = [
                [format_size(size), *(words.ms(1000 * seconds) for seconds in (alone_s, 2 * alone_s, pair_s))]
                for size, alone_s, pair_s in zip(curve.bytes, curve.alone_s, curve.pair_s, strict=True)
            ]
            yield Table(["Size", "Alone (ms)", "Twice that (ms)", "Two at once (ms)"], rows, numeric=range(4))


def stored_plan(policy: PolicyPrediction) -> dict[str, JsonValue]:
    """The plan that the policy ran with, or else the one that was predicted."""
    return (policy.runs[0].jobs[0].plan if isinstance(policy, PolicyResult) and policy.runs else {}) or policy.plan


def _setting(key: str, value: JsonValue) -> str:
    if key.endswith("_bytes"):
        return f"{key.removesuffix('_bytes')} {format_size(value) if isinstance(value, int) else 'off'}"
    return f"{key.replace('_', ' ')} {f'{value:.3g}' if isinstance(value, float) else value}"


def real_hosts(stored: Result | Prediction) -> Blocks:
    """The hosts of a comparison that was not emulated, and the two limits that matter most to its verdict."""
    if not (hosts := _hosts(stored)):
        return
    yield Paragraph(" ".join(hosts.limits[:2]), "notice")
    rows = [
        [str(rank), host.name, host.interface, host.address, ", ".join(host.qdiscs), describe_machine(host.machine)]
        for rank, host in enumerate(hosts.ranks)
    ]
    headers = ["Rank", "Host", "Interface", "Address", "Its own qdiscs", "Machine"]
    yield Table(headers, rows, numeric=(0,), folded=f"The {words.count(len(rows), 'host')}")


def _hosts(stored: Stored) -> RealHosts | None:
    return stored.hosts if isinstance(stored, Result) else None


def reproduce(stored: Stored, where: str) -> Blocks:
    """The command and the Python that repeat a result. `where` is the path from the report to the result."""
    command = () if isinstance(stored, Prediction) else stored.command
    if hosts := _hosts(stored):
        yield Paragraph("Run this on every host, with its own RANK. The second time it needs another --out.")
        launch = ["torchrun", "--nnodes", str(len(hosts.ranks)), "--node-rank", "RANK"]
        yield Code(shlex.join([*launch, "--master-addr", hosts.ranks[0].address, "-m", "testbed", *command]))
        return
    if command:
        fresh = any(word.partition("=")[0] == "--out" for word in command)
        yield Paragraph("The command that made it" + ", which needs another --out the second time" * fresh + ":")
        yield Code(shlex.join(["testbed", *command]))
    arguments = f"testbed.load_result({where!r}).scenario"
    if isinstance(stored, BenchResult) and not workload_of(stored.scenario.jobs[0]).exchanges:
        arguments += f", collective={stored.collective!r}, sizes={[f'{row.bytes}B' for row in stored.rows]}"
    yield Paragraph(
        f"This Python repeats the stored scenario exactly, and needs no file but a trained model's. {FROM_HERE}"
    )
    yield Code(f"import testbed\ntestbed.{stored.kind}({arguments})")
    if isinstance(stored, Measurement):
        yield Paragraph(_SEED[stored.clock], "aside")
