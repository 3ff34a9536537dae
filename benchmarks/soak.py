"""Break many comparisons at random moments, and check what each leaves behind.

    scripts/soak [--clock virtual|real] [--runs 100] [--seed N] [--fault NAME]...

Each run gets one fault. Afterwards there must be no process, namespace, link or stray file of it, its result must
open and hold the runs that had finished, and the bystanders must be unharmed. All of it happens in namespaces of
the soak's own, so no signal can reach another process of the machine.
"""

import argparse
import json
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from soak_world import DISK, WORK, WORKLOAD, World, processes

import testbed
from testbed.backends.kernel import cache
from testbed.backends.machine import machine_lock
from testbed.backends.network import namespaces as sandbox
from testbed.backends.network.wire import has_netem

OUT = DISK / "out"
RUNS_PER_TURN = 10
"""The runs go two at a time. After this many, the real clock's lock is given up for a moment."""
PATIENCE_S = 60
CLOCKS = ("virtual", "real")
SETUP_S = {"virtual": 10.0, "real": 2.0}
"""Roughly how long it takes to build the network, and to boot the guests before that."""


class Fault(NamedTuple):
    victim: str | None
    """The start of a process's name. The empty one is the command itself, and None is the disk."""
    signal: int
    statuses: set[int]
    named_by: str = ""
    clocks: tuple[str, ...] = CLOCKS


FAULTS = {
    "kill-parent": Fault("", signal.SIGKILL, {-signal.SIGKILL}),
    "kill-rank": Fault("testbed-rank", signal.SIGKILL, {1}, "died of SIGKILL", ("real",)),
    "kill-relay": Fault("testbed-relay", signal.SIGKILL, {1}, "the relay died", ("real",)),
    "kill-guest": Fault("linux-", signal.SIGKILL, {1}, "the guest kernel ended unexpectedly", ("virtual",)),
    # A guest's ranks, its server and its hosts' shells all have this name outside.
    "kill-in-guest": Fault("uml-userspace", signal.SIGKILL, {1}, "killed from outside", ("virtual",)),
    "full-disk": Fault(None, 0, {1, 2}, "No space left on device"),
    "stop-parent": Fault("", signal.SIGTERM, {130, -signal.SIGTERM}),
}


COMMAND = [
    *(sys.executable, "-m", "testbed", "compare", "--workload", WORKLOAD, "--out", OUT),
    *("--workers", "2", "--rate", "100mbit", "--delay", "1ms", "--slow", "1", "--thin", "1"),
    *("--policy", "overlap", "--policy", "net-fair", "--policy", "lanes", "--repeats", "1", "--iterations", "2"),
]


class Run:
    """One comparison, and what it has printed."""

    def __init__(self, world: World, clock: str) -> None:
        self._world = world
        self._clock = clock
        self.text = ""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen([*COMMAND, "--clock", clock], cwd=WORK, start_new_session=True, **pipes)

    def follow(self, seconds: float, until=lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline and not until():
            if select.select([self.process.stderr], [], [], 0.02)[0]:
                self.text += os.read(self.process.stderr.fileno(), 2**16).decode(errors="replace")
                self._world.note_namespaces()

    def victims(self, fault: Fault) -> list[int]:
        if not fault.victim:
            return [self.process.pid]
        return [pid for pid, name in self._world.newcomers().items() if name.startswith(fault.victim)]

    def strike(self, fault: Fault, chance: random.Random) -> bool:
        """Cause the fault, a random while after a random line of progress. False if the run was over by then."""
        moments = [("Building", SETUP_S[self._clock]), ("Scaling", 0.5), ("[1/3]", 0.5), ("[2/3]", 0.4)]
        line, longest_s = chance.choice(moments + ([] if fault.victim else [("", 0.8), ("[3/3]", 0.3)]))
        self.follow(PATIENCE_S, until=lambda: line in self.text)
        self.follow(chance.uniform(0, longest_s))
        self.follow(PATIENCE_S, until=lambda: self.victims(fault))
        self._world.note_namespaces()
        if self.process.poll() is not None:
            return False
        if fault.victim is None:
            self._world.fill_disk()
            return True
        with suppress(ProcessLookupError, IndexError):
            os.kill(chance.choice(self.victims(fault)), fault.signal)
            return True
        return False

    def end(self) -> Iterator[str]:
        self.follow(PATIENCE_S)
        if self.process.poll() is None:
            yield f"ending: it still ran {PATIENCE_S} s after the fault"
            self.process.kill()
            self.process.wait()
        os.set_blocking(self.process.stderr.fileno(), False)
        with self.process.stderr as rest:
            self.text += (rest.read() or b"").decode(errors="replace")


def check_ending(run: Run, fault: Fault) -> Iterator[str]:
    """A fault may come too late to matter. Then the result must be complete, which `check_result` sees to."""
    status = run.process.returncode
    if "Traceback" in run.text:
        yield "ending: a traceback"
    if status and status not in fault.statuses:
        yield f"ending: exit status {status}"
    if status and fault.named_by not in run.text:
        yield f"ending: the error does not say {fault.named_by!r}"


def check_result(run: Run, fault: Fault) -> Iterator[str]:
    status = run.process.returncode
    announced = sum(line.startswith("[") for line in run.text.splitlines())
    # A run is announced just before it is stored.
    least = announced if fault.victim or not status else announced - 1
    files = {path.relative_to(OUT).as_posix() for path in OUT.rglob("*") if path.is_file()}
    try:
        for name in sorted(files - {"result.json"}):
            if name == "report.html":
                if not (OUT / name).read_text().rstrip().endswith("</html>"):
                    yield "result: the report is cut off"
            elif name.startswith("timelines/"):
                json.loads((OUT / name).read_text())
            else:
                yield f"file: {OUT / name}"
        if "result.json" not in files:
            if least > 0:
                yield f"result: none, though {announced} runs had finished"
            return
        result = testbed.load_result(OUT)
    except (ValueError, testbed.InputError) as error:
        yield f"result: {error}"
        return
    runs = [each for policy in result.policies for each in policy.runs]
    if len(runs) < least:
        yield f"result: it holds {len(runs)} of {announced} finished runs"
    if missing := {name for each in runs for job in each.jobs for name in job.timelines} - files:
        yield f"result: it names {sorted(missing)}, which are missing"
    if (result.status == "complete" and len(runs) != 3) or (not status and result.status != "complete"):
        yield f"result: {result.status} with {len(runs)} runs, after exit status {status}"
    if any(each.wire and each.wire.failure and not each.doubts for each in runs):
        yield "result: a run is trusted though its relay failed"


def soak_once(world: World, clock: str, name: str, seed: str) -> dict[str, object]:
    """A run that its fault did not change is checked like any other, and does not count."""
    fault, chance, problems, output = FAULTS[name], random.Random(seed), [], ""
    for attempt in range(1, 11):  # noqa: B007
        run = Run(world, clock)
        struck, struck_at = run.strike(fault, chance), time.monotonic()
        found = list(run.end())
        ended_s = time.monotonic() - struck_at
        found += [*check_ending(run, fault), *check_result(run, fault), *world.check(besides=OUT)]
        problems, output = problems + found, output + run.text * bool(found)
        kept = (OUT / "result.json").exists()
        world.reset()
        if struck and (run.process.returncode or (fault.named_by and fault.named_by in run.text)):
            break
    else:
        problems.append("ending: the fault changed none of ten runs")
    record = {"fault": name, "seed": seed, "problems": problems, "output": output, "ended_s": ended_s}
    return record | {"kept": kept, "attempts": attempt, "namespaces": world.namespaces_noted()}


def work(clock: str, orders: list[tuple[str, str]]) -> None:
    sandbox.enter(lifeline=0)
    assert len(processes()) == 2, "the soak is not alone in its PID namespace"
    world = World()
    for name, seed in orders:
        if name != "kill-relay" or not has_netem():
            print(json.dumps(soak_once(world, clock, name, seed)), flush=True)
    os._exit(0)


@contextmanager
def worker(clock: str, orders: list[tuple[str, str]]) -> Iterator[subprocess.Popen[str]]:
    arguments = [sys.executable, __file__, "--clock", clock, "--work", json.dumps(orders)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
    if process.returncode:
        sys.exit(f"error: the soak itself failed, with status {process.returncode}")


def take_turn(clock: str, orders: list[tuple[str, str]]) -> Iterator[dict]:
    with worker(clock, orders[0::2]) as first, worker(clock, orders[1::2]) as second:
        for process in (first, second):
            yield from map(json.loads, process.stdout)


def summarise(records: list[dict], wanted: int, seconds: float) -> None:
    print("| Fault | Runs | With a stored result | Ended after, median | longest | Problems |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in FAULTS:
        if rows := [record for record in records if record["fault"] == name]:
            times = [row["ended_s"] for row in rows]
            kept, problems = sum(row["kept"] for row in rows), sum(len(row["problems"]) for row in rows)
            ended = f"{statistics.median(times):.1f} s | {max(times):.1f} s"
            print(f"| {name} | {len(rows)} | {kept} | {ended} | {problems} |")
    kinds = [problem.split(":")[0] for record in records for problem in record["problems"]]
    counts = {kind: kinds.count(kind) for kind in ("process", "link", "file", "result", "bystander", "ending")}
    spared = sum(record["attempts"] - 1 for record in records)
    print(f"\n{len(records)} runs in {seconds:.0f} s, and {spared} more that their fault came too late for.")
    if namespaces := sum(record["namespaces"] for record in records):  # a guest's are its own
        print(f"{namespaces} network namespaces were followed to their end.")
    print(f"Problems by kind: {', '.join(f'{kind} {count}' for kind, count in counts.items())}.")
    if len(records) < wanted:
        print("This kernel has netem, so there was no relay to kill.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clock", choices=CLOCKS, default="virtual", help="default: virtual")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the moments and the victims")
    parser.add_argument("--fault", action="append", choices=FAULTS, help="default: each in turn")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    clock = arguments.clock
    if arguments.work is not None:
        work(clock, arguments.work)
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    fitting = [name for name, fault in FAULTS.items() if clock in fault.clocks]
    names = arguments.fault or fitting
    if not set(names) <= set(fitting):
        parser.error(f"the faults of the {clock} clock are {', '.join(fitting)}")
    if clock == "virtual":
        try:
            cache.find()
        except testbed.MachineError as error:
            sys.exit(f"error: {error}")
    orders = [(names[number % len(names)], f"{arguments.seed}-{number}") for number in range(arguments.runs)]
    print(f"Seed {arguments.seed}", file=sys.stderr)
    records, seconds = [], 0.0
    for start in range(0, len(orders), RUNS_PER_TURN):
        with machine_lock(lambda text: print(text, file=sys.stderr)) if clock == "real" else nullcontext():
            began = time.monotonic()
            for record in take_turn(clock, orders[start : start + RUNS_PER_TURN]):
                records.append(record)
                outcome = "; ".join(record["problems"]) or "clean"
                print(f"[{len(records)}/{len(orders)}] {record['fault']}: {outcome}", file=sys.stderr)
                sys.stderr.write(record["output"])
            seconds += time.monotonic() - began
        time.sleep(0.3)
    summarise(records, len(orders), seconds)
    sys.exit(any(record["problems"] for record in records))


if __name__ == "__main__":
    main()
