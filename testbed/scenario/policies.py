"""Read a policy file, and check it against the schedulers and queues that exist."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import ConfigDict

from testbed.core.errors import suggest
from testbed.core.fields import short_for
from testbed.core.record import Record
from testbed.queues import QUEUES
from testbed.queues.base import Fifo
from testbed.scenario.source import Source
from testbed.schedulers import SCHEDULERS
from testbed.schema.scenario import Choice, Policy, PolicyRole

Registered = TypeVar("Registered")


class ChoiceTable(Record):
    """A scheduler or a queue. The keys beside `name` are its settings, which it checks itself."""

    model_config = ConfigDict(extra="allow")
    name: str


class PolicyFile(Record):
    description: str = ""
    role: PolicyRole | None = None
    scheduler: Annotated[ChoiceTable, short_for("name")]
    queue: Annotated[ChoiceTable, short_for("name")]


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
    # Where the application and a queue both help, the gain is neither's alone.
    usual: PolicyRole = "control"
    if queue is Fifo and scheduler.knows:
        usual = "application"
    elif queue is not Fifo and not (scheduler.knows or scheduler.own_buckets):
        usual = "network"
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
