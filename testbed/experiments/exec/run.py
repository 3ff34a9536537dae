"""Run a command on every rank, and store what comes of it, also if it ends early.

A command's run as a stored result.

What capturing does to an all-reduce on the command's links. The command itself may not be run twice.
"""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from testbed.analysis.store import ResultFolder
from testbed.backends.base import Backend
from testbed.backends.machine import describe_machine, machine_lock
from testbed.backends.network.names import job_address
from testbed.backends.sandbox import Sandbox
from testbed.core.errors import RunError
from testbed.core.units import format_duration, format_size
from testbed.experiments.calibration import calibrate
from testbed.experiments.capturing import limit_bytes, receiving, with_and_without
from testbed.experiments.clocks import Say, built_sandbox
from testbed.experiments.exec.order import GRACE_S, SERVER, Ending, Order, Report, exit_status, trial_of
from testbed.experiments.exec.setting import Setting, check_command, rank_variables, shared_environment
from testbed.experiments.exec.terminal import Output
from testbed.runtime.trial import TrialJob
from testbed.schedulers.base import PlanContext
from testbed.schedulers.baselines import Serial
from testbed.schema.exec import ExecPort, ExecRank, ExecResult
from testbed.schema.result import Calibration
from testbed.schema.scenario import Choice, Scenario
from testbed.schema.workload import Layer
from testbed.validity.command import CommandRun, capacity_doubt, carried_rates_bps
from testbed.validity.judge import judge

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
    highest_bps, easy_bps = carried_rates_bps(scenario, calibration)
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
    found = judge(
        CommandRun(
            scenario=scenario,
            trial=trial_of(scenario),
            report=links,
            calibration=result.calibration,
            finished=ending.cause == "done",
            run_s=ending.run_s,
            windows=report.traffic.windows,
            peak_bps=report.traffic.hosts_peak_bps,
        )
    )
    evidence, doubts = found.evidence, found.doubts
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
        "checks": found.checks,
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


_ITERATIONS, _ITERATION_S, _MOST_BYTES = 7, 0.15, 2**26


def time_change(backend: Backend, scenario: Scenario, calibration: Calibration) -> float:
    """With no compute between the all-reduces, nothing hides a delay of the packets."""
    job = scenario.jobs[0]
    link_bytes_per_s = min(link.goodput_bytes_per_s for link in scenario.topology.links)
    sent_bytes = _ITERATION_S * min(link_bytes_per_s, calibration.capacity_bytes_per_s / len(job.hosts))
    size = min(max(4096, round(sent_bytes / (2 - 2 / len(job.hosts)))), _MOST_BYTES)
    context = PlanContext(
        layers=(Layer(name="stand-in", bytes=size, forward_ms=0, backward_ms=0),),
        bucket_rule="layer",
        roles=("worker",) * len(job.hosts),
        seconds_per_byte=0,
        alone_s=lambda _: 0,
    )
    fields = {
        "jobs": (TrialJob(plan=Serial.plan(context, None), hosts=job.hosts, rail=job.rail),),
        "queue": Choice(name="fifo"),
        "iterations": _ITERATIONS,
        "stall_s": 60 + len(job.hosts),
    }
    return with_and_without(backend, trial_of(scenario).model_copy(update=fields), lambda _: None, steady=True)[1]


def run_command(
    setting: Setting, command: Sequence[str], *, timeout_s: float | None, out: str | None, stdout: int, say: Say
) -> ExecResult:
    """`stdout` is the descriptor for the ranks' standard output. A command that fails still gives a result."""
    scenario, job = setting.scenario, setting.scenario.jobs[0]
    environment, notes = shared_environment(setting, command)
    check_command(command, environment)
    order = Order(
        mode="command",
        command=list(command),
        environment=environment,
        variables=rank_variables(job.hosts, environment),
        rail=job.rail,
        timeout_s=timeout_s,
    )
    for note in (notes := [*setting.notes, *notes]):
        say(note)
    if scenario.run.capture:
        say(f"Capturing up to {format_size(limit_bytes())}. An all-reduce is timed with and without capture first.")
    with ResultFolder(out, "exec") as folder, ExitStack() as cleanup:
        logs = [cleanup.enter_context(folder.open_log(log_name(rank))) for rank in range(len(job.hosts))]
        output = Output(logs, stdout=stdout)
        pcap = folder.capture_name("exec")
        add_packets = cleanup.enter_context(receiving(folder, pcap)) if scenario.run.capture else lambda _: None
        cleanup.enter_context(machine_lock(say))
        began, started = time.monotonic(), datetime.now(UTC)
        with built_sandbox(scenario, say) as sandbox:
            calibration = calibrate(sandbox, scenario)
            change = time_change(sandbox, scenario, calibration) if scenario.run.capture else None
            result = unfinished(scenario, command, notes, calibration, folder.path, started)
        if doubt := capacity_doubt(scenario, calibration):
            say(f"Timings will be untrusted: {doubt}.")
        say(f"Starting {len(job.hosts)} ranks, with logs in {folder.path}")

        def save(**fields: object) -> ExecResult:
            nonlocal result
            result = result.model_copy(update={**fields, "wall_s": time.monotonic() - began})
            folder.save(result)
            return result

        with Sandbox(main=SERVER) as sandbox:
            order.send(sandbox, scenario)
            sandbox.receive()  # the ranks have started
            try:
                with _forwarding_signals(sandbox):
                    save(setup_s=time.monotonic() - began)
                    while (message := sandbox.receive())["kind"] == "output":
                        output.add(message["rank"], message["stream"], message["data"].encode("latin-1"))
                    output.flush()
                    while message["kind"] == "packets":
                        add_packets(message)
                        message = sandbox.receive()
            except RunError as error:
                save(status="failed", error=str(error))
                raise
            except KeyboardInterrupt:
                save(status="interrupted", exit_status=INTERRUPTED)
                raise
            report = Report.model_validate(message["report"])
            if capture := report.links.capture:
                capture = capture.model_copy(update={"file": pcap, "time_change": change})
                report = report.model_copy(update={"links": report.links.model_copy(update={"capture": capture})})
            return save(
                **findings(result, scenario, report),
                **outcome(result, report.ending, output, timeout_s),
            )


@contextmanager
def _forwarding_signals(sandbox: Sandbox) -> Iterator[None]:
    """The first goes to the ranks, which may have a checkpoint to write. The second ends everything at once."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    heard = [number for number, handler in before.items() if handler != signal.SIG_IGN]

    def forward(number: int, _: object) -> None:
        for each in (*heard, signal.SIGALRM):
            signal.signal(each, signal.default_int_handler)
        signal.alarm(round(2 * GRACE_S))  # in case this process is stuck on output that nobody reads
        sandbox.send("signal", number=number)

    for number in heard:
        signal.signal(number, forward)
    try:
        yield
    finally:
        signal.alarm(0)
        for number in heard:
            signal.signal(number, before[number])
