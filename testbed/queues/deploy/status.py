"""Reads what `testbed shape` has on an interface, from another process and without disturbing it."""

import time
from contextlib import closing, suppress
from typing import NamedTuple

from testbed.core.errors import RunError
from testbed.queues.deploy import snapshot, split
from testbed.queues.deploy.claim import Claim, Notice
from testbed.queues.deploy.interface import Interface
from testbed.queues.tc import htb
from testbed.queues.tc.netlink import QdiscState, Tc
from testbed.schema.queue_tree import TreeState

_TRIES = 5


class Status(NamedTuple):
    interface: str
    has_carrier: bool
    notice: Notice
    is_abandoned: bool
    """Whether the queue needs a watcher, and has lost it."""
    tree: TreeState
    others: QdiscState | None


def read(interface: Interface) -> Status | None:
    """Return None if the interface has no queue of `testbed shape`, or if another qdisc has taken its place."""
    claim = Claim(interface, force=False)
    if not (notice := claim.notice()) or not htb.is_ours(snapshot.take(interface.name)):
        return None
    is_abandoned = notice.needs_watcher and not claim.is_watched
    with closing(Tc(interface.name)) as tc:
        tree = htb.Htb(tc)
        tree.qdisc = notice.qdisc
        for _ in range(_TRIES):
            with suppress(RunError, LookupError):  # the watcher has just added or removed a class
                others = split.others(tc) if notice.sharing else None
                return Status(interface.name, interface.has_carrier(), notice, is_abandoned, tree.read(), others)
            time.sleep(0.02)
    raise RunError(f"cannot read the queue of {interface.name}: something has changed its tree")
