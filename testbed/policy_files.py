"""Read a policy file, and check it against the schedulers and queues that exist."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from testbed.errors import suggest
from testbed.queues import QUEUES
from testbed.queues.fifo import Fifo
from testbed.schedulers import SCHEDULERS
from testbed.spec.files import ChoiceTable, PolicyFile
from testbed.spec.scenario import Choice, Policy, PolicyRole
from testbed.spec.source import Source

Registered = TypeVar("Registered")


def load_policy(path: Path) -> Policy:
    source = Source.read(path)
    file = source.parse(PolicyFile)
    scheduler = _registered(SCHEDULERS, file.scheduler, source, "scheduler")
    queue = _registered(QUEUES, file.queue, source, "queue")
    source.parse(scheduler.Settings, file.scheduler.model_extra, "scheduler")
    source.parse(queue, file.queue.model_extra, "queue")
    if scheduler.knows and file.role == "network":
        knows = " and ".join(scheduler.knows)
        raise source.error(f"its scheduler knows {knows}, so it cannot count as a network policy", "role")
    usual: PolicyRole = "application" if scheduler.knows else "control" if queue is Fifo else "network"
    return Policy(
        name=path.stem,
        description=file.description,
        role=file.role or usual,
        scheduler=Choice(name=file.scheduler.name, settings=file.scheduler.model_extra or {}),
        queue=Choice(name=file.queue.name, settings=file.queue.model_extra or {}),
        knows=tuple(dict.fromkeys(scheduler.knows + queue.knows)),
        lossless=scheduler.lossless,
    )


def _registered(registry: Mapping[str, Registered], table: ChoiceTable, source: Source, key: str) -> Registered:
    if table.name not in registry:
        raise source.error(f"unknown {key} {table.name!r}. {suggest(table.name, registry)}", key, "name")
    return registry[table.name]
