"""Run a command on every rank, and store what comes of it, also if it ends early."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from testbed.backends.lock import machine_lock
from testbed.backends.sandbox import Sandbox
from testbed.errors import RunError
from testbed.results.exec_format import ExecResult
from testbed.results.store import ResultFolder
from testbed.runner.calibrate import calibrate
from testbed.runner.capturing import limit_bytes, receiving
from testbed.runner.clocks import Say, built_sandbox
from testbed.runner.foreign import judge, record, stand_in
from testbed.runner.foreign.environment import check_command, rank_variables, shared_environment
from testbed.runner.foreign.order import GRACE_S, SERVER, Order, Report
from testbed.runner.foreign.output import Output
from testbed.runner.foreign.setting import Setting
from testbed.spec.units import format_size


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
        logs = [cleanup.enter_context(folder.open_log(record.log_name(rank))) for rank in range(len(job.hosts))]
        output = Output(logs, stdout=stdout)
        pcap = folder.capture_name("exec")
        add_packets = cleanup.enter_context(receiving(folder, pcap)) if scenario.run.capture else lambda _: None
        cleanup.enter_context(machine_lock(say))
        began, started = time.monotonic(), datetime.now(UTC)
        with built_sandbox(scenario, say) as sandbox:
            calibration = calibrate(sandbox, scenario)
            change = stand_in.time_change(sandbox, scenario, calibration) if scenario.run.capture else None
            result = record.unfinished(scenario, command, notes, calibration, folder.path, started)
        if doubt := judge.capacity_doubt(scenario, calibration):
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
                save(status="interrupted", exit_status=record.INTERRUPTED)
                raise
            report = Report.model_validate(message["report"])
            if capture := report.links.capture:
                capture = capture.model_copy(update={"file": pcap, "time_change": change})
                report = report.model_copy(update={"links": report.links.model_copy(update={"capture": capture})})
            return save(
                **record.findings(result, scenario, report),
                **record.outcome(result, report.ending, output, timeout_s),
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
