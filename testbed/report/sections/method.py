"""What was run, on which machine, and how to run it again."""

import shlex
from collections.abc import Iterator

from testbed.analysis.statistics import first_repeats
from testbed.core.units import format_duration, format_rate, format_size
from testbed.report import words
from testbed.report.page import Block, Code, Facts, Paragraph, Table
from testbed.report.words import clock_of
from testbed.schema.result import BenchResult, Machine, Measurement, Prediction, Result
from testbed.schema.scenario import Choice, Job, Scenario
from testbed.schema.topology import Topology

HERE = "Run it from the folder that holds this report."
_SEED = {
    "real": "Runs happen in real time, so the seed repeats their order and not their timings.",
    "virtual": "On the virtual clock the seed also repeats the times, except where TCP or chance decides.",
}


def reproduce(stored: Result | Prediction | BenchResult, where: str) -> Iterator[Block]:
    """`where` leads from the report to the result."""
    if command := () if isinstance(stored, Prediction) else stored.command:
        fresh = any(word.partition("=")[0] == "--out" for word in command)
        yield Paragraph("The command that made it" + ", which needs another --out the second time" * fresh + ":")
        yield Code(shlex.join(["testbed", *command]))
    arguments = f"testbed.load_result({where!r}).scenario"
    if isinstance(stored, BenchResult) and not stored.scenario.jobs[0].parallel:
        arguments += f", collective={stored.collective!r}, sizes={[f'{row.bytes}B' for row in stored.rows]}"
    yield Paragraph(
        f"This Python repeats the stored scenario exactly, and needs no file but a trained model's. {HERE}"
    )
    yield Code(f"import testbed\ntestbed.{stored.kind}({arguments})")
    if isinstance(stored, Measurement):
        yield Paragraph(_SEED[stored.clock], "aside")


def method(stored: Result | Prediction | BenchResult) -> Iterator[Block]:
    scenario = stored.scenario
    facts = [("Scenario", ": ".join(filter(None, (scenario.name, scenario.description))))]
    if not isinstance(stored, BenchResult):
        several = len(scenario.jobs) > 1
        facts += [(f"Job {job.name}" if several else "Workload", _job(job)) for job in scenario.jobs]
        facts.append(("Buckets", stored.workload.buckets))
    facts.append(("Network", network(scenario.topology)))
    facts += [(f"Flow {flow.name}", f"{flow.kind}, {flow.source} to {flow.target}") for flow in scenario.background]
    if isinstance(stored, Measurement):
        facts += _measurement(stored, scenario)
    yield Facts(facts)
    if not isinstance(stored, BenchResult):
        rows = [
            [each.name, _choice(each.scheduler), _choice(each.queue), words.knows(each.knows), each.description]
            for each in scenario.policies
        ]
        yield Table(["Policy", "Scheduler", "Queue", "Knows", "Description"], rows)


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


def machine(machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    hardware = f"{machine.processor}, {words.count(machine.cores, 'core')}, {format_size(machine.memory_bytes)}"
    return f"{hardware}, kernel {machine.kernel}; {versions}"


def _job(job: Job) -> str:
    workload = job.workload
    origin = "Really trained, and" if job.training else "With" if workload.estimated else "From"
    return (
        f"{workload.name} on {job.cast}: {words.count(len(workload.layers), 'layer')}, "
        f"{format_size(workload.bytes)}, forward {words.ms(workload.forward_ms)} ms, "
        f"backward {words.ms(workload.backward_ms)} ms. {origin} {workload.source}"
    )


def _measurement(stored: Measurement, scenario: Scenario) -> Iterator[tuple[str, str]]:
    run = scenario.run
    yield "TCP", words.tcp(scenario.tcp, stored)
    repeats = words.count(run.repeats, "repeat")
    if (first := first_repeats(scenario, stored.clock)) < run.repeats:
        repeats = f"{first} repeats, or {run.repeats} where those differed,"
    timed = f"{repeats} of {words.count(run.iterations, 'timed iteration')}"
    yield "Runs", f"{timed}, after {run.warmup} of warm-up, with seed {run.seed}"
    if isinstance(stored, Result):
        yield "Scaling", f"{stored.scaling}. All figures are converted back to the scenario's own time and bytes"
    yield "Clock", f"Measured on {clock_of(stored)}"
    yield "Machine", machine(stored.machine)
    yield "Started", f"{stored.started}, and ran for {format_duration(stored.wall_s)}"


def _choice(choice: Choice) -> str:
    settings = ", ".join(f"{key} = {value}" for key, value in choice.settings.items())
    return f"{choice.name} ({settings})" if settings else choice.name
