"""Read a policy file, and check it against the schedulers and queues that exist."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from testbed.core.errors import InputError, suggest
from testbed.queues import QUEUES
from testbed.queues.fifo import Fifo
from testbed.scenario.options import ChoiceTable, PolicyFile
from testbed.scenario.source import Source
from testbed.schedulers import SCHEDULERS
from testbed.schema.scenario import Choice, Policy, PolicyRole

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


def with_ratio(policies: Sequence[Policy], ratio: float, *, required: bool) -> tuple[Policy, ...]:
    """Set it in those whose scheduler has one."""
    takers = {
        policy.name for policy in policies if "ratio" in SCHEDULERS[policy.scheduler.name].Settings.model_fields
    }
    if required and not takers:
        raise InputError("no policy here keeps a fixed share of the values: add one, such as --policy topk-star")

    def changed(policy: Policy) -> Policy:
        scheduler = Choice(name=policy.scheduler.name, settings={**policy.scheduler.settings, "ratio": ratio})
        return policy.model_copy(update={"scheduler": scheduler})

    return tuple(changed(policy) if policy.name in takers else policy for policy in policies)


def _registered(registry: Mapping[str, Registered], table: ChoiceTable, source: Source, key: str) -> Registered:
    if table.name not in registry:
        raise source.error(f"unknown {key} {table.name!r}. {suggest(table.name, registry)}", key, "name")
    return registry[table.name]
