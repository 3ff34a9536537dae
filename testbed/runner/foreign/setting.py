"""The part of a scenario that applies to a foreign command. What cannot apply is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from testbed.errors import InputError
from testbed.queues import make_queue
from testbed.resolve import resolve
from testbed.spec.files import ScenarioFile
from testbed.spec.presets import locate, presets
from testbed.spec.scenario import Policy, Scenario
from testbed.spec.source import Source

_DEFAULT_POLICY = "overlap"
_UNSCALED = "exec cannot scale a foreign script, so choose a --rate that this machine carries"
_ONCE = "exec runs the command once, and the command has its own iterations"
_REFUSED = {"slow": _UNSCALED, "thin": _UNSCALED, "iterations": _ONCE, "warmup": _ONCE, "repeats": _ONCE}


@dataclass(frozen=True)
class Setting:
    scenario: Scenario
    """With one job and one policy. The job's workload means nothing."""
    policy_source: str
    """A preset's name, or an absolute path."""
    notes: tuple[str, ...]


def load_setting(name: str | None, options: Mapping[str, Any]) -> Setting:
    """`options` are as for `resolve`."""
    for key, reason in _REFUSED.items():
        if options.get(key) is not None:
            raise InputError(f"--{key} does not apply: {reason}")
    policies = options.get("policies") or []
    if len(policies) > 1:
        raise InputError("--policy: exec installs one queue, so give one policy")
    scenario = resolve(name, {**options, "policies": policies or (None if name else [_DEFAULT_POLICY])})
    if scenario.run.clock == "virtual":
        raise InputError("exec needs the real clock: on the virtual one, the command's compute would take no time")
    if scenario.jobs[0].parallel:
        raise InputError(f"{name} splits a model, but the command decides that: give only --topology and --workers")
    policy, notes = policies[0] if policies else _DEFAULT_POLICY, []
    path = locate("policy", policy)
    if name:
        source = Source.read(locate("scenario", name))
        file = source.parse(ScenarioFile)
        _refuse(file, source)
        if not policies and "policies" in file.model_fields_set:
            if len(file.policies) > 1:
                raise source.error("exec installs one queue: choose a policy with --policy", "policies")
            path = locate("policy", policy := file.policies[0], source.folder)
        if file.jobs[0].model_fields_set & {"workload", "buckets", "batch", "device_speed"}:
            notes.append("The command takes the place of the scenario's workload and buckets.")
    # Without a list of its own, a scenario has the default policies.
    chosen = next(each for each in scenario.policies if each.name == path.stem)
    return Setting(
        scenario.model_copy(update={"policies": (chosen,)}),
        policy if policy in presets("policy") else str(path.resolve()),
        (*notes, *_policy_notes(chosen)),
    )


def _refuse(file: ScenarioFile, source: Source) -> None:
    if len(file.jobs) > 1:
        raise source.error("exec runs one job: keep one, or use `testbed compare`", "jobs", 1)
    if (job := file.jobs[0]).servers or job.compute_jitter or job.straggler != 1:
        raise source.error(
            "the command decides its own roles and compute: remove servers, jitter and stragglers", "jobs"
        )
    if file.background:
        raise source.error("exec starts no background flows: remove them, or use `testbed compare`", "background")
    for key, reason in _REFUSED.items():
        harmless = key in ("slow", "thin", "repeats") and getattr(file.run, key) == 1
        if key in file.run.model_fields_set and not harmless:
            raise source.error(f"{reason}. Remove this key", "run", key)


def _policy_notes(policy: Policy) -> list[str]:
    notes = []
    if policy.scheduler.name != "overlap":  # which is what DDP does by itself
        notes.append(
            f"Only the queue of {policy.name} is installed. Its scheduler, {policy.scheduler.name}, runs only if "
            "the script calls testbed.wrap(model, optimizer)."
        )
    if make_queue(policy.queue).hint:
        notes.append(f"The queue {policy.queue.name} acts as a FIFO unless the script marks its packets.")
    return notes
