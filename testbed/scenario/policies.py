"""Read a policy file, and check it against the schedulers and queues that exist."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict

from testbed.core.fields import short_for
from testbed.core.record import Record
from testbed.plugins import Family
from testbed.queues import QUEUE_FAMILY, queue_of
from testbed.queues.base import Fifo
from testbed.scenario.source import Source
from testbed.schedulers import SCHEDULER_FAMILY, scheduler_of
from testbed.schema.scenario import Choice, Policy, PolicyRole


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
    scheduler_choice = choose_scheduler(file.scheduler, source)
    queue_choice = _choose(QUEUE_FAMILY, file.queue, source)
    scheduler, queue = scheduler_of(scheduler_choice), queue_of(queue_choice)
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
        scheduler=scheduler_choice,
        queue=queue_choice,
        knows=tuple(dict.fromkeys(scheduler.knows + queue.knows)),
        lossless=scheduler.lossless,
    )


def choose_scheduler(table: ChoiceTable, source: Source, *within: str | int) -> Choice:
    """Check the scheduler of a policy, or that of the job which is `within` this place of a scenario."""
    choice = _choose(SCHEDULER_FAMILY, table, source, *within)
    source.parse(scheduler_of(choice).Settings, table.model_extra, *within, "scheduler")
    return choice


def _choose(family: Family[Any], table: ChoiceTable, source: Source, *within: str | int) -> Choice:
    with source.blame(*within, family.noun, "name"):
        return family.choose(table.name, source.folder).model_copy(update={"settings": table.model_extra or {}})
