"""A sweep's points as they come in, and the stored result that they add up to."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from testbed.analysis.sweep.claims import some_names, studies
from testbed.analysis.sweep.store import job_note
from testbed.experiments.lifecycle import Header
from testbed.experiments.sweep.forecast import predicted_policies
from testbed.experiments.sweep.grid import Grid, Line, fingerprint
from testbed.schedulers import scheduler_of
from testbed.schema.result import Machine, Result, Status
from testbed.schema.scenario import Clock
from testbed.schema.sweep import Basis, Curve, Point, Series, SweepResult


class Origin(NamedTuple):
    """The clock, kernel and machine that measured a point. Only points of like origins are judged together."""

    clock: Clock
    kernel: str
    machine: Machine

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(result.clock, result.kernel, result.machine)

    def is_like(self, other: Self) -> bool:
        if (self.clock, self.kernel) != (other.clock, other.kernel):
            return False
        # A guest's times do not depend on the hardware, but it runs the machine's torch.
        if self.clock == "virtual":
            return self.machine.versions == other.machine.versions
        return self.machine.is_like(other.machine)


class Ledger:
    """Every point of a sweep, with its predictions and whatever has been measured of it."""

    def __init__(self, grid: Grid, basis: Basis, points: list[Point], curves: list[Curve | None]) -> None:
        self._grid = grid
        self._basis = basis
        self._origins: list[Origin] = []
        self._one_repeat = False
        self.earlier: SweepResult | None = None
        """The stored sweep that this one resumes."""
        self.series = tuple(_series(line, curve) for line, curve in zip(grid.lines, curves, strict=True))
        self.points = {point.id: point for point in points}
        self.unreadable: list[str] = []

    def add(self, point_id: str, result: Result, root: Path) -> Point:
        """Enter a measured point. Its predictions become those that its result was stored with."""
        predicted_ms = {policy.name: policy.predicted_ms for policy in result.policies}
        policies = []
        for own, row in zip(
            result.policies, predicted_policies(result.scenario.policies, predicted_ms), strict=True
        ):
            found = {"iteration_ms": own.iteration_ms, "trusted": own.trusted, "doubts": own.doubts}
            if verdict := result.verdict.policies.get(own.name):
                found |= verdict.model_dump(include={"share", "share_low", "share_high", "outcome"})
            policies.append(row.model_copy(update=found))
        changes = {
            "status": "measured",
            "error": None,
            "bounds": result.closed_forms,
            "rival": result.verdict.rival,
            "policies": tuple(policies),
            "trusted": all(policy.trusted for policy in result.policies),
            "folder": Path(result.folder).relative_to(root).as_posix(),
            "machine": self._position(Origin.of(result)),
            "clock": result.clock,
            "kernel": result.kernel,
            "scaling": result.scaling,
            "wall_s": result.wall_s,
            "node": note.node if (note := job_note(Path(result.folder))) else None,
        }
        self._one_repeat |= result.scenario.run.repeats == 1
        self.points[point_id] = self.points[point_id].model_copy(update=changes)
        return self.points[point_id]

    def fail(self, point_id: str, error: str) -> Point:
        """Enter a point that failed. One that was being measured again keeps the figures that it had."""
        failed = self.points[point_id].model_copy(update={"status": "failed", "error": error})
        if self.points[point_id].status != "measured":
            self.points[point_id] = failed
        return failed

    def is_new(self, origin: Origin) -> bool:
        """Whether this origin's clock has earlier points, and they would all be judged apart from it."""
        known = [each for each in self._origins if each.clock == origin.clock]
        return bool(known) and not any(map(origin.is_like, known))

    def result(self, header: Header) -> SweepResult:
        """The sweep as it stands."""
        # Machines count in the order of the points, and not of their arrival, which resuming would change.
        order = list(dict.fromkeys(point.machine for point in self.points.values() if point.machine is not None))
        points = tuple(
            point if point.machine is None else point.model_copy(update={"machine": order.index(point.machine)})
            for point in self.points.values()
        )
        grid, earlier = self._grid, self.earlier
        origins = [self._origins[position] for position in order]
        clocks = {origin.clock for origin in origins}
        return SweepResult(
            basis=self._basis,
            status=_status(header["status"], points),
            name=grid.path.stem,
            description=grid.description,
            command=grid.command,
            started=earlier.started if earlier else header["started"],
            wall_s=header["wall_s"] + (earlier.wall_s if earlier else 0.0),
            folder=header["folder"],
            seed=grid.seed,
            axes={key: axis.values for key, axis in grid.axes.items()},
            machines=tuple(origin.machine for origin in origins),
            clock="both" if len(clocks) > 1 else next(iter(clocks), None),
            kernel=_kernels(origins) or None,
            sentences=tuple(self._sentences(origins)),
            studies=studies(self.series, points, self._basis),
            series=self.series,
            points=points,
        )

    def _position(self, origin: Origin) -> int:
        if not any(map(origin.is_like, self._origins)):
            self._origins.append(origin)
        return next(position for position, known in enumerate(self._origins) if origin.is_like(known))

    def _sentences(self, origins: Collection[Origin]) -> Iterator[str]:
        points = self.points.values()
        counts = Counter(point.status for point in points)
        whole = f"{len(points):,} point{'s' * (len(points) != 1)} in {len(self.series):,} series"
        if self._basis == "predicted":
            yield f"Nothing here was measured. The model predicted {counts['predicted']:,} of {whole}."
        else:
            trusted = sum(bool(point.trusted) for point in points)
            yield f"Of {whole}, {counts['measured']} were measured, and {trusted} of those are wholly trusted."
        yield from _about_origins(origins)
        yield from _cross_check(points)
        if counts["pending"]:
            yield f"Still to run: {counts['pending']}. Give the same command and --out to resume."
        if untrusted := [_with_untrusted(point) for point in points if point.trusted is False]:
            yield f"These times are untrusted, so do not quote them. No claim uses them: {some_names(untrusted)}."
        if failed := [f"{point.name} ({point.error})" for point in points if point.status == "failed"]:
            yield f"Failed: {some_names(failed, 4)}."
        yield from self.unreadable
        if self._one_repeat:
            yield "With one repeat, the intervals cover only one set of connections, and are too narrow to publish."
        if estimated := sorted({each.workload for each in self.series if each.estimated}):
            yield f"Compute times are estimated from FLOPs for {', '.join(estimated)}."
        if any(scheduler_of(policy.scheduler).lane_per_bucket for policy in self._grid.lines[0].scenario.policies):
            yield (
                "The network policies still need the application to give each bucket its own connection (a lane), "
                "and to wait layer by layer in place of a barrier."
            )
        yield "This covers gloo over TCP. RDMA bypasses tc."


def _status(ending: Status, points: Iterable[Point]) -> Status:
    """A sweep has failed if it ran to its end and a point failed. One that an error cut short can be resumed."""
    if ending == "complete" and any(point.status == "failed" for point in points):
        return "failed"
    return "unfinished" if ending == "failed" else ending


def name_clocks(clocks: Collection[Clock]) -> str:
    return "both clocks" if len(clocks) > 1 else f"the {next(iter(clocks))} clock"


def _kernels(origins: Iterable[Origin]) -> str:
    return ", ".join(dict.fromkeys(origin.kernel for origin in origins))


def _about_origins(origins: Collection[Origin]) -> Iterator[str]:
    counts = Counter(origin.clock for origin in origins)
    ran = [
        f"on the {clock} clock, in Linux {_kernels(each for each in origins if each.clock == clock)}"
        for clock in counts
    ]
    if ran:
        yield f"The points ran {', and '.join(ran)}." + " Each clock's points are judged apart." * (len(ran) > 1)
    if counts["real"] > 1:
        yield f"The points come from {counts['real']} unlike machines, and each is judged apart."
    if counts["virtual"] > 1:
        yield f"The guests had {counts['virtual']} unlike kernels or installations, and each is judged apart."


def _cross_check(points: Iterable[Point]) -> Iterator[str]:
    """Compare the trusted times of points that differ only in their clock."""
    times_ms: defaultdict[tuple[str, str], dict[Clock, float]] = defaultdict(dict)
    differences = []
    for point in points:
        for policy in point.policies:
            if point.clock and policy.trusted and policy.iteration_ms:
                pair = times_ms[repr({**point.settings, "clock": None}), policy.name]
                pair[point.clock] = policy.iteration_ms.median
                if len(pair) > 1:
                    differences.append((abs(pair["real"] / pair["virtual"] - 1), policy.name, point.name))
    if differences:
        most, policy_name, name = max(differences)
        yield (
            f"Times that are trusted on both clocks: {len(differences):,}. The clocks differ by a median of "
            f"{statistics.median(each[0] for each in differences):.1%}, and at most by {most:.1%}, "
            f"for {policy_name} at {name}."
        )


def _series(line: Line, curve: Curve | None) -> Series:
    scenario = line.scenario
    job = scenario.jobs[0]
    return Series(
        name=line.name,
        settings=line.settings,
        workload=line.workload_name,
        estimated=job.workload.estimated,
        workers=job.workers,
        servers=job.servers,
        parallel=job.parallel.text if job.parallel else None,
        buckets=job.buckets,
        topology=scenario.topology.name,
        fingerprint=fingerprint(scenario),
        peak_ratio=line.peak_ratio,
        bounded=not scenario.topology.schedule and scenario.costs is None and not job.compute_jitter,
        curve=curve,
    )


def _with_untrusted(point: Point) -> str:
    return f"{point.name} ({', '.join(policy.name for policy in point.policies if not policy.trusted)})"
