"""The caller's side of `exec`: order a command, a shell or Mininet's CLI from a sandbox, and pass its output on.

A command's run is checked and stored. A shell and the CLI only pass keys and output, as ssh does.
"""

import os
import re
import select
import signal
import termios
import tty
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any, BinaryIO

from testbed.analysis.store import ResultFolder, append
from testbed.backends.base import Backend, network_of
from testbed.backends.machine import describe_machine, machine_lock
from testbed.backends.network.names import host_names, job_address
from testbed.backends.sandbox import Sandbox
from testbed.core.progress import Say
from testbed.core.units import format_duration
from testbed.experiments.capture import (
    capture_limit_bytes,
    describe_limit,
    note_on_capture,
    receiving,
    with_and_without,
)
from testbed.experiments.exec.order import GRACE_S, Caller, Ending, Mode, Order, Report
from testbed.experiments.exec.setting import Setting, check_command, rank_variables, shared_environment
from testbed.experiments.lifecycle import Header, Lifecycle
from testbed.experiments.platforms import bare_all_reduces, built_sandbox, calibrate
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.exec import ExecPort, ExecRank, ExecResult
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Choice, Scenario
from testbed.topology.packets import largest_packet_bytes
from testbed.validity import judge
from testbed.validity.command import CommandRun, capacity_doubt, carried_rates_bps

TIMED_OUT, INTERRUPTED = 124, 130
_SERVER = "testbed.experiments.exec.server:main"
_ASSUMED_ITERATION_S = 1.0
_ITERATIONS, _ITERATION_S, _MOST_BYTES = 7, 0.15, 2**26
"""The all-reduces that show what capturing costs: their number, their length, and their largest size."""
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE_BYTES = 2**16
_TAIL_BYTES, _TAIL_LINES = 2**12, 12
_INPUT_BYTES, _RESIZE_S = 4096, 0.2


def run_command(
    setting: Setting, command: Sequence[str], *, timeout_s: float | None, out: str | None, stdout: int, say: Say
) -> ExecResult:
    """Run the command on every rank, with its output on descriptor `stdout`. One that fails has a result too."""
    scenario, job = setting.scenario, setting.scenario.jobs[0]
    order, notes = _order(setting, "command", say, command, timeout_s=timeout_s)
    if scenario.run.capture:
        say(f"{describe_limit()} An all-reduce is timed with and without capture first.")
    known: dict[str, Any] = {}  # the result's own fields, of which there are none until the ranks have started

    def so_far(header: Header) -> ExecResult | None:
        status = INTERRUPTED if header["status"] == "interrupted" else None
        return ExecResult(**header | {"exit_status": status} | known) if known else None

    with ExitStack() as held:
        folder = held.enter_context(ResultFolder(out, "exec"))
        logs = [held.enter_context(folder.open_log(_log_name(rank))) for rank in range(len(job.hosts))]
        output, pcap = Output(logs, stdout=stdout), folder.capture_name("exec")
        add_packets = held.enter_context(receiving(folder, pcap)) if scenario.run.capture else lambda _: None
        held.enter_context(machine_lock(say))
        lifecycle = Lifecycle(folder, say)
        with built_sandbox(scenario, say) as backend:
            calibration = calibrate(backend, scenario)
            change = _cost_of_capturing(backend, scenario, calibration) if scenario.run.capture else None
        if doubt := capacity_doubt(scenario, calibration):
            say(f"Timings will be untrusted: {doubt}.")
        say(f"Starting {len(job.hosts)} ranks, with logs in {folder.path}")
        sandbox = held.enter_context(Sandbox(main=_SERVER))

        def steps() -> Generator[None, None, None]:
            _send(sandbox, order, scenario)
            sandbox.receive()  # the ranks have started
            with _forwarding_signals(sandbox):
                lifecycle.note_setup(sandbox, calibration, describe_machine())
                known.update(_at_start(scenario, command, notes, calibration))
                yield
                while (message := sandbox.receive())["kind"] == "output":
                    output.add(message["rank"], message["stream"], message["data"].encode("latin-1"))
                output.flush()
                while message["kind"] == "packets":
                    add_packets(message)
                    message = sandbox.receive()
            report = Report.model_validate(message["report"])
            links = note_on_capture(report.links, file=pcap, time_change=change)
            known.update(_findings(scenario, report, links, calibration, known["ranks"]))
            known.update(_outcome(job.hosts, report.ending, output, timeout_s))

        return lifecycle.run(steps(), so_far)


def _order(
    setting: Setting, mode: Mode, say: Say, command: Sequence[str] = (), **more: Any
) -> tuple[Order, list[str]]:
    """Make the order, and tell the user the notes on it, which are returned too."""
    job = setting.scenario.jobs[0]
    environment, notes = shared_environment(setting, command)
    if command:
        check_command(command, environment)
    for note in (notes := [*setting.notes, *notes]):
        say(note)
    variables = rank_variables(job.hosts, environment)
    order = Order(
        mode=mode, command=list(command), environment=environment, variables=variables, rail=job.rail, **more
    )
    return order, notes


def _send(sandbox: Sandbox, order: Order, scenario: Scenario) -> None:
    trial = _trial_of(scenario).model_dump(mode="json")
    sandbox.send("exec", order=asdict(order), caller=asdict(Caller.current()), trial=trial, **network_of(scenario))


def _trial_of(scenario: Scenario) -> Trial:
    """The links' part of a trial. It has no job to replay."""
    return Trial(
        jobs=(),
        queue=scenario.policies[0].queue,
        tcp=scenario.tcp,
        scaling=Scaling(),
        largest_packet_bytes=largest_packet_bytes(scenario.topology, Scaling(), _ASSUMED_ITERATION_S),
        seed=scenario.run.seed,
        stall_s=0,
        capture=scenario.run.capture,
        capture_limit_bytes=capture_limit_bytes() if scenario.run.capture else 0,
    )


def _cost_of_capturing(backend: Backend, scenario: Scenario, calibration: Calibration) -> float:
    """The change that capturing makes to the time of an all-reduce, since the command may not be run twice.

    With no compute between the all-reduces, nothing hides a delay of the packets.
    """
    job = scenario.jobs[0]
    link_bytes_per_s = min(link.goodput_bytes_per_s for link in scenario.topology.links)
    sent_bytes = _ITERATION_S * min(link_bytes_per_s, calibration.capacity_bytes_per_s / len(job.hosts))
    size = min(max(4096, round(sent_bytes / (2 - 2 / len(job.hosts)))), _MOST_BYTES)
    fields = {
        "jobs": (bare_all_reduces(job, [size]),),
        "queue": Choice(name="fifo"),
        "iterations": _ITERATIONS,
        "stall_s": 60 + len(job.hosts),
    }
    return with_and_without(backend, _trial_of(scenario).model_copy(update=fields), lambda _: None, steady=True)[1]


@contextmanager
def _forwarding_signals(sandbox: Sandbox) -> Iterator[None]:
    """The first signal goes to the ranks, which may have a checkpoint to write. The second ends everything."""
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


def _at_start(
    scenario: Scenario, command: Sequence[str], notes: Sequence[str], calibration: Calibration
) -> dict[str, Any]:
    """The fields of the result that are known before the command has done anything."""
    job = scenario.jobs[0]
    highest_bps, easy_bps = carried_rates_bps(scenario, calibration)
    return {
        "command": tuple(map(_storable, command)),
        "ranks": tuple(
            ExecRank(host=host, address=job_address(scenario.topology, host, job.rail), log=_log_name(rank))
            for rank, host in enumerate(job.hosts)
        ),
        "notes": tuple(map(_storable, notes)),
        "highest_rate_gbit": highest_bps / 1e9,
        "easy_rate_gbit": easy_bps / 1e9,
        "congestion_control": scenario.tcp.congestion_control,
        "policy": scenario.policies[0],
        "rail": job.rail,
        "seed": scenario.run.seed,
        "topology": scenario.topology,
    }


def _findings(
    scenario: Scenario, report: Report, links: TrialReport, calibration: Calibration, ranks: Sequence[ExecRank]
) -> dict[str, Any]:
    """The fields of the result that say what the ranks and the links did, and whether to trust it."""
    ending, traffic = report.ending, report.traffic
    run = CommandRun(
        scenario=scenario,
        trial=_trial_of(scenario),
        report=links,
        calibration=calibration,
        finished=ending.cause == "done",
        run_s=ending.run_s,
        windows=traffic.windows,
        peak_bps=traffic.hosts_peak_bps,
    )
    judgement = judge(run)
    return {
        "failed_rank": ending.failed_rank,
        "run_s": ending.run_s,
        "ranks": tuple(
            rank.model_copy(update={"exit_status": _exit_status(code), "stopped": number in ending.stopped})
            for number, (rank, code) in enumerate(zip(ranks, ending.codes, strict=True))
        ),
        "trusted": not judgement.doubts,
        "doubts": judgement.doubts,
        "checks": judgement.checks,
        "evidence": judgement.evidence,
        "ports": {
            port.name: ExecPort(
                peer=port.peer,
                sent_bytes=links.ports[port.name].final.sent_bytes,
                drops=links.ports[port.name].final.drops,
                peak_gbit=traffic.peak_bps[port.name] / 1e9,
                peak_backlog_bytes=links.ports[port.name].peak_backlog_bytes,
                queue=links.ports[port.name].final,
            )
            for port in scenario.topology.ports
        },
        "wire": links.wire,
        "capture": links.capture,
        "tcp": links.tcp,
    }


def _outcome(hosts: Sequence[str], ending: Ending, output: "Output", timeout_s: float | None) -> dict[str, Any]:
    """The fields of the result that say how the command ended."""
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
    words = "\n    ".join([f"{_log_name(rank)} ends with:", *tail]) if tail else "It printed nothing."
    error = f"rank {rank} (host {hosts[rank]}) {how}. {words}"
    return {"status": "failed", "exit_status": _exit_status(code), "error": error}


def _storable(text: str) -> str:
    """An argument need not be valid Unicode, and JSON must be."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _log_name(rank: int) -> str:
    return f"rank{rank}.log"


def _exit_status(code: int) -> int:
    """A process's return code as a shell gives it."""
    return code if code >= 0 else 128 - code


class Output:
    """The ranks' output: whole in a log for each, and live with the rank before each line."""

    def __init__(self, logs: Sequence[BinaryIO], *, stdout: int) -> None:
        """`stdout` is the descriptor that shows the ranks' standard output."""
        self._logs = logs
        self._targets = {1: stdout, 2: 2}
        self._partial: defaultdict[tuple[int, int], bytes] = defaultdict(bytes)
        self._tails = [b""] * len(logs)

    def add(self, rank: int, stream: int, data: bytes) -> None:
        append(self._logs[rank], data)
        self._tails[rank] = (self._tails[rank] + data)[-_TAIL_BYTES:]
        data = self._partial[rank, stream] + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, rest = _LINE.findall(data, 0, end), data[end:]
        if len(rest) > _LONGEST_LINE_BYTES:
            lines, rest = [*lines, rest + b"\n"], b""
        self._partial[rank, stream] = rest
        self._show(rank, stream, lines)

    def flush(self) -> None:
        for (rank, stream), rest in self._partial.items():
            self._show(rank, stream, [rest + b"\n"] if rest else [])
        self._partial.clear()

    def tail(self, rank: int) -> list[str]:
        return self._tails[rank].decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]

    def _show(self, rank: int, stream: int, lines: Sequence[bytes]) -> None:
        with suppress(OSError):  # nobody is reading any more, and the log has it
            _write_all(self._targets[stream], b"".join(b"[%d] %s" % (rank, line) for line in lines))


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def interact(setting: Setting, mode: Mode, say: Say) -> int:
    """Connect the user to a shell or to Mininet's CLI in a sandbox, and return its exit status."""
    order, _ = _order(setting, mode, say, window=_window())
    with machine_lock(say), Sandbox(say, _SERVER) as sandbox:
        _send(sandbox, order, setting.scenario)
        say(_greeting(setting, mode, root=sandbox.receive()["root"]))
        sandbox.send("begin")
        with _raw_terminal() if order.window else nullcontext():
            return _exit_status(_pass_both_ways(sandbox, order.window))


def _greeting(setting: Setting, mode: Mode, *, root: bool) -> str:
    names = host_names(setting.scenario.topology)
    first, second = (names[host] for host in setting.scenario.jobs[0].hosts[:2])
    usage = f"This is {first}. `on {second} [COMMAND]`" if mode == "shell" else f"`{second} COMMAND`"
    return (
        f"Nodes: {', '.join(name if name == node else f'{name} ({node})' for node, name in names.items())}.\n"
        f"{usage} runs on another node, and `exit` ends everything. No timing is checked here."
        + ("\nCommands run as root, because the sandbox was started through sudo." if root else "")
    )


def _pass_both_ways(sandbox: Sandbox, window: list[int] | None) -> int:
    # One piece of input is under way at a time, so this process never blocks while output waits for it.
    wants_input = False
    while True:
        ready = select.select([sandbox.fileno(), *([0] if wants_input else [])], [], [], _RESIZE_S)[0]
        if window and (resized := _window()) and resized != window:
            sandbox.send("resize", window=(window := resized))
        if 0 in ready:
            sandbox.send("input", data=os.read(0, _INPUT_BYTES).decode("latin-1"))
            wants_input = False
        for message in sandbox.read() if sandbox.fileno() in ready else ():
            if message["kind"] == "output":
                _write_all(message["stream"], message["data"].encode("latin-1"))
            elif message["kind"] == "ready":
                wants_input = True
            else:
                return int(message["code"])


def _window() -> list[int] | None:
    return list(termios.tcgetwinsize(0)) if os.isatty(0) else None


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        if os.isatty(0):  # unless it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, before)
