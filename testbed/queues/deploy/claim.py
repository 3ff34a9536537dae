"""Takes over an interface's root qdisc, keeps a queue at work there, and gives the interface back.

Giving back also works from another process and after a crash. A queue may outlive any one job, and a port has room
for only so many flows, so `watch` forgets those that have fallen silent.
"""

import fcntl
import os
import re
import shlex
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, ValidationError

from testbed.core.errors import InputError, MachineError, RunError
from testbed.core.record import Record
from testbed.core.text import write_whole
from testbed.queues.base import Queue
from testbed.queues.deploy import snapshot
from testbed.queues.deploy.interface import Interface, namespace_id
from testbed.queues.tc import htb
from testbed.queues.tc.attachment import Attachment
from testbed.queues.tc.demotion import Demotion
from testbed.queues.tc.netlink import Entry
from testbed.queues.tc.sniffer import MAX_FLOWS
from testbed.schema.queue_tree import Flow, Shaper
from testbed.schema.scaling import MAX_PACKET_BYTES, Scaling

RECORDS = Path("/run/allreduce-testbed")
"""The folder for what is needed to undo a claim. Like the qdiscs, it lasts until the machine is restarted."""
BUFFER_BYTES = 2**27
"""The buffer of each class. TCP holds a host's own senders back long before it is full."""

_CAP_NET_ADMIN = 12
_STOP_S = 10.0
_STEP_S = 0.1
_LOOK_S = 1.0


class _Saved(Record):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    interface: str
    before: tuple[Entry, ...]


class Claim:
    """The right to change one interface, which one process has at a time. Entering changes nothing yet."""

    def __init__(self, interface: Interface, *, force: bool, evict: bool = False) -> None:
        """With `evict`, a watcher that holds the interface is asked to end."""
        self.interface = interface
        self._force = force
        self._evict = evict
        stem = RECORDS / f"net{namespace_id()}-if{interface.number}"
        self._record, self._lock, self._stop = (stem.with_suffix(end) for end in (".json", ".lock", ".stop"))
        self.evicted = False
        self.undo_command = shlex.join(["testbed", "shape", interface.name, "--undo"])

    def __enter__(self) -> Self:
        capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0]
        if not int(capabilities, 16) >> _CAP_NET_ADMIN & 1:
            raise MachineError(f"changing the queue of {self.interface.name} needs root: run it with sudo")
        try:
            RECORDS.mkdir(mode=0o700, exist_ok=True)
            os.chown(RECORDS, os.geteuid(), os.getegid())  # under sudo, `hosts` makes files as its caller
            self._descriptor = os.open(self._lock, os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise MachineError(f"cannot keep what is needed to undo it in {RECORDS}: {error.strerror}") from None
        try:
            self._wait_for_lock()
        except BaseException:
            os.close(self._descriptor)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    @property
    def is_shaped(self) -> bool:
        """Whether there is something to undo."""
        return self._record.exists()

    @property
    def asked_to_stop(self) -> bool:
        return self._stop.exists()

    def check(self) -> None:
        """Raise InputError if the interface must be left alone."""
        name, now = self.interface.name, snapshot.take(self.interface.name)
        if self.interface.carries_default_route() and not self._force:
            raise InputError(
                f"{name} carries this host's default route, so a queue there also limits your login and all other "
                "traffic. Nothing was changed. Name another interface, or give --force"
            )
        if snapshot.is_default(now) or (self.is_shaped and htb.is_ours(now)):
            return
        theirs = f"{name} has a qdisc that somebody else set up ({', '.join(snapshot.kinds(now))})"
        if not self._force:
            raise InputError(f"{theirs}. Nothing was changed. --force replaces it, and keeps a copy to put back")
        if reason := snapshot.why_not_restorable(self.interface, now):
            raise InputError(
                f"{theirs}, and a trial showed that it could not be put back: {reason}. Nothing was changed. "
                f"If it may go, remove it with `tc qdisc del dev {shlex.quote(name)} root`"
            )

    def take(self) -> None:
        """Save what is there, unless that is an earlier queue of the testbed's, and remove it."""
        self.check()
        now = snapshot.take(self.interface.name)
        if not (self.is_shaped and (htb.is_ours(now) or snapshot.is_default(now))):
            saved = _Saved(interface=self.interface.name, before=tuple(now))
            try:
                write_whole(self._record, saved.model_dump_json().encode())
            except OSError as error:
                raise MachineError(f"cannot write {self._record}: {error.strerror}. Nothing was changed") from None
        self._clear()

    def attach(
        self, queue: Queue, rate_bps: float, *, buffer_bytes: int = BUFFER_BYTES, jobs: int = 1
    ) -> Attachment:
        """Start a queue on the interface, once it is taken."""
        shaper = Shaper(rate_bps=rate_bps, buffer_bytes=buffer_bytes, packet_bytes=MAX_PACKET_BYTES)
        attachment = Attachment(queue, shaper, self.interface.name, None, scaling=Scaling(), jobs=jobs)
        try:
            attachment.start()
        except (RunError, OSError) as error:
            needs = f" It needs {queue.needs}, and the nearest policy is {queue.nearest}." if queue.needs else ""
            raise MachineError(f"cannot put the queue on {self.interface.name}: {error}.{needs}") from None
        return attachment

    def give_back(self, *, force: bool = False) -> tuple[str, ...]:
        """Put back what the interface had before, and return the kinds of qdisc that are then there."""
        name, now = self.interface.name, snapshot.take(self.interface.name)
        try:
            before = _Saved.model_validate_json(self._record.read_bytes()).before
        except ValidationError:
            raise InputError(
                f"{self._record} is damaged, so what {name} had before is unknown. Nothing was changed. "
                f"Delete that file, and remove the queue with `tc qdisc del dev {shlex.quote(name)} root`"
            ) from None
        if not (force or htb.is_ours(now) or snapshot.is_default(now) or snapshot.same(now, before)):
            raise InputError(
                f"somebody has put another qdisc on {name} since ({', '.join(snapshot.kinds(now))}), and it is "
                f"left there. `{self.undo_command} --force` replaces it with what was there at first"
            )
        self._clear()
        try:
            snapshot.restore(name, before)
        except RunError as error:
            raise RunError(f"cannot put back the qdisc of {name}: {error}. Its copy is {self._record}") from None
        self._record.unlink()
        return snapshot.kinds(snapshot.take(name))

    def _clear(self) -> None:
        snapshot.clear(self.interface.name)
        with suppress(RunError, OSError), closing(Demotion(self.interface.name)) as demotion:
            demotion.delete()  # most queues have no table

    def _wait_for_lock(self) -> None:
        deadline = time.monotonic() + _STOP_S
        if not self._evict and not self._try_lock():
            raise InputError(
                f"a running testbed has {self.interface.name}. If it is a watcher, `{self.undo_command}` ends it"
            )
        try:
            while not self._try_lock():
                if time.monotonic() > deadline:
                    raise RunError(f"the testbed that has {self.interface.name} does not end: stop it first")
                self._stop.touch()
                self.evicted = True
                time.sleep(0.05)
        finally:
            self._stop.unlink(missing_ok=True)

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def needs_watcher(queue: Queue) -> bool:
    return queue.watches or queue.period_s is not None


def watch(attachment: Attachment, queue: Queue, *, jobs: int, forget_s: float, stop: Callable[[], bool]) -> None:
    """Tend a queue until `stop()` is true. Raise RunError if the queue no longer works."""
    if queue.period_s:  # by the wall clock, so that all hosts rotate together
        attachment.begin(time.monotonic() - time.time() % (queue.period_s * jobs))
    look_s, looked_at = min(_LOOK_S, forget_s), time.monotonic()
    first_seen: dict[tuple[Flow, int], float] = {}  # when each flow's class reached its present count of bytes
    while not stop():
        time.sleep(_STEP_S)
        if attachment.failure:
            raise RunError(f"the watcher failed: {attachment.failure}")
        if time.monotonic() - looked_at >= look_s:
            looked_at = time.monotonic()
            try:
                counts = [(leaf.flow, leaf.sent_bytes) for leaf in attachment.read().leaves if leaf.flow]
            except (LookupError, ValueError):
                raise RunError("something changed the queue's tree") from None
            first_seen = {count: first_seen.get(count, looked_at) for count in counts}
            limit_s = forget_s if len(counts) < MAX_FLOWS / 2 else look_s
            if gone := {flow for (flow, _), since in first_seen.items() if looked_at - since >= limit_s}:
                attachment.forget(gone)
