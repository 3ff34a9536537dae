"""A command's run as a stored result."""

import signal
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from testbed.backends.machine import describe_machine
from testbed.network.names import job_address
from testbed.results.exec_format import ExecPort, ExecRank, ExecResult
from testbed.results.format import Calibration
from testbed.runner.foreign import judge
from testbed.runner.foreign.order import Ending, Report, exit_status
from testbed.runner.foreign.output import Output
from testbed.spec.scenario import Scenario
from testbed.spec.units import format_duration

TIMED_OUT, INTERRUPTED = 124, 130


def log_name(rank: int) -> str:
    return f"rank{rank}.log"


def unfinished(
    scenario: Scenario,
    command: Sequence[str],
    notes: Sequence[str],
    calibration: Calibration,
    folder: Path,
    started: datetime,
) -> ExecResult:
    job = scenario.jobs[0]
    highest_bps, easy_bps = judge.carried_rates_bps(scenario, calibration)
    return ExecResult(
        status="unfinished",
        started=started.isoformat(timespec="seconds"),
        folder=str(folder),
        setup_s=0,
        wall_s=0,
        calibration=calibration,
        machine=describe_machine(),
        command=tuple(map(_storable, command)),
        ranks=tuple(
            ExecRank(host=host, address=job_address(scenario.topology, host, job.rail), log=log_name(rank))
            for rank, host in enumerate(job.hosts)
        ),
        notes=tuple(map(_storable, notes)),
        highest_rate_gbit=highest_bps / 1e9,
        easy_rate_gbit=easy_bps / 1e9,
        congestion_control=scenario.tcp.congestion_control,
        policy=scenario.policies[0],
        rail=job.rail,
        seed=scenario.run.seed,
        topology=scenario.topology,
    )


def findings(result: ExecResult, scenario: Scenario, report: Report) -> dict[str, object]:
    ending, links = report.ending, report.links
    evidence, doubts = judge.check(scenario, report, result.calibration)
    ports = {
        port.name: ExecPort(
            peer=port.peer,
            sent_bytes=links.ports[port.name].final.sent_bytes,
            drops=links.ports[port.name].final.drops,
            peak_gbit=report.traffic.peak_bps[port.name] / 1e9,
            peak_backlog_bytes=links.ports[port.name].peak_backlog_bytes,
            queue=links.ports[port.name].final,
        )
        for port in scenario.topology.ports
    }
    ranks = tuple(
        rank.model_copy(update={"exit_status": exit_status(code), "stopped": number in ending.stopped})
        for number, (rank, code) in enumerate(zip(result.ranks, ending.codes, strict=True))
    )
    return {
        "failed_rank": ending.failed_rank,
        "run_s": ending.run_s,
        "ranks": ranks,
        "trusted": not doubts,
        "doubts": tuple(doubts),
        "evidence": evidence,
        "ports": ports,
        "wire": links.wire,
        "capture": links.capture,
        "tcp": links.tcp,
    }


def outcome(result: ExecResult, ending: Ending, output: Output, timeout_s: float | None) -> dict[str, object]:
    if ending.cause == "signal":
        return {"status": "interrupted", "exit_status": INTERRUPTED}
    if ending.cause == "timeout":
        late = f"rank{'s' * (len(ending.stopped) > 1)} {', '.join(map(str, ending.stopped))}"
        error = f"{late} still ran after the --timeout of {format_duration(timeout_s or 0)}"
        return {"status": "failed", "exit_status": TIMED_OUT, "error": error}
    if (rank := ending.failed_rank) is None:
        return {"status": "complete", "exit_status": 0}
    code, tail = ending.codes[rank], output.tail(rank)
    how = f"exited with status {code}" if code > 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
    words = "\n    ".join([f"{log_name(rank)} ends with:", *tail]) if tail else "It printed nothing."
    error = f"rank {rank} (host {result.ranks[rank].host}) {how}. {words}"
    return {"status": "failed", "exit_status": exit_status(code), "error": error}


def _storable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
