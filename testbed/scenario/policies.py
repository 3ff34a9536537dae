"""Read policy files, and check them against the schedulers and queues that exist."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from pydantic import ConfigDict

from testbed.core.errors import InputError, suggest
from testbed.core.fields import short_for
from testbed.core.record import Record
from testbed.queues import QUEUES
from testbed.queues.fifo import Fifo
from testbed.scenario.presets import locate
from testbed.scenario.source import Source
from testbed.schedulers import SCHEDULERS
from testbed.schema.scenario import Choice, Policy, PolicyRole

if TYPE_CHECKING:  # `wrap` reads policies in a training script, which needs nothing of scenarios
    from testbed.scenario.request import Request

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


def load_policies(request: "Request") -> list[Policy]:
    """The policies that a request names, with its top-k ratio in those that have one."""
    policies: dict[str, Policy] = {}
    with request.blame("policies"):
        for name in request.file.policies:
            policy = load_policy(locate("policy", name, request.folder("policies")))
            if policy.name in policies:
                raise InputError(f"two policies are called {policy.name!r}: drop or rename one")
            policies[policy.name] = policy
    if "topk_ratio" in request.flags and not any(map(_has_ratio, policies.values())):
        reason = "no policy here keeps a fixed share of the values: add one, such as --policy topk-star"
        raise request.error(reason, "topk_ratio")
    return [_with_ratio(policy, request.file.topk_ratio) for policy in policies.values()]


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


def _has_ratio(policy: Policy) -> bool:
    return "ratio" in SCHEDULERS[policy.scheduler.name].Settings.model_fields


def _with_ratio(policy: Policy, ratio: float | None) -> Policy:
    if ratio is None or not _has_ratio(policy):
        return policy
    scheduler = Choice(name=policy.scheduler.name, settings={**policy.scheduler.settings, "ratio": ratio})
    return policy.model_copy(update={"scheduler": scheduler})


def _registered(registry: Mapping[str, Registered], table: ChoiceTable, source: Source, key: str) -> Registered:
    if table.name not in registry:
        raise source.error(f"unknown {key} {table.name!r}. {suggest(table.name, registry)}", key, "name")
    return registry[table.name]
