"""Measure what all-reduces cost on the emulated links, for the schedulers that plan from that."""

from testbed.backends.base import Backend
from testbed.backends.trial import Trial, TrialJob
from testbed.model.predict import Model
from testbed.schedulers import links_to_probe
from testbed.schedulers.probe import PASSES, Probe, fit_curves
from testbed.spec.curve import CostCurve, probe_sizes
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Choice, Scenario


def jobs_to_probe(scenario: Scenario) -> list[int]:
    """Costs that the user gave stand. Parameter servers carry no all-reduce to measure."""
    wanted = scenario.costs is None and any(links_to_probe(policy.scheduler) for policy in scenario.policies)
    return [number for number, job in enumerate(scenario.jobs) if wanted and not job.servers]


def probe(
    backend: Backend, scenario: Scenario, number: int, scaling: Scaling, packet_bytes: int
) -> tuple[CostCurve, ...]:
    """The job is alone, and the links are as they begin: all passes are warm-up, which no schedule reaches."""
    job, links = scenario.jobs[number], max(links_to_probe(policy.scheduler) for policy in scenario.policies)
    modelled, sizes = Model(scenario).situations[number].curves[:links], probe_sizes(job.workload.bytes)
    plan = Probe.of(job.workers, sizes, [curve.rail for curve in modelled])
    trial = Trial(
        jobs=(TrialJob(plan=plan, hosts=job.hosts, rail=job.rail),),
        queue=Choice(name="fifo"),
        tcp=scenario.tcp,
        scaling=scaling,
        largest_packet_bytes=packet_bytes,
        warmup=PASSES,
        iterations=0,
        stall_s=60 + job.workers + 100 * scaling.slow * max(curve.pair(sizes[-1]) for curve in modelled),
    )
    return fit_curves(plan, backend.run(trial).jobs[0][0].timeline)
