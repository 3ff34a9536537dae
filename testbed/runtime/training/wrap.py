"""`testbed.wrap`: a policy's scheduler in an ordinary torchrun script, in DistributedDataParallel's place."""

import math
import os
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from testbed.core.errors import InputError
from testbed.runtime.lanes import interfaces
from testbed.runtime.training.ddp_surface import Wrapper, ddp_arguments, refuse_options
from testbed.runtime.training.parameters import check_model, trainable
from testbed.runtime.training.planning import TRACED_STEPS, SelfPlanning, Sharing, retire_exchanges
from testbed.runtime.training.queue_check import QueueCheck, open_sockets
from testbed.runtime.training.replica import Replica
from testbed.runtime.training.transport import announce_ddp
from testbed.scenario.policies import load_policy
from testbed.scenario.source import locate
from testbed.schedulers import links_to_probe, scheduler_of
from testbed.schedulers.buckets import check_wrap_rule
from testbed.schema.scenario import Policy

__all__ = ["TRACED_STEPS", "ddp_class", "wrap"]

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def wrap(
    model: nn.Module,
    optimizer: AnyOptimizer,
    policy: str | os.PathLike[str] | None = None,
    *,
    buckets: str | int = "default",
    broadcast_buffers: bool = True,
    process_group: dist.ProcessGroup | None = None,
    **ddp_options: Any,
) -> tuple[Wrapper, AnyOptimizer]:
    """Use it in place of DistributedDataParallel, on every rank. Raises InputError for what it cannot support.

    `policy` is a preset or a file: by default that of `testbed exec`, or else net-fair. `buckets="auto"` chooses
    from the model's traced times, and so is not model-blind. All further arguments are DDP's.
    """
    kind = ddp_class(policy, buckets=buckets)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if not broadcast_buffers:  # newer releases of torch warn of the argument, even if it is true
        ddp_options["broadcast_buffers"] = False
    wrapper = kind(model, process_group=process_group, **ddp_options)
    if isinstance(wrapper, Replica):
        wrapper.give_way_to_model()
    return wrapper, optimizer


def ddp_class(policy: str | os.PathLike[str] | None = None, *, buckets: str | int = "default") -> type[Wrapper]:
    """A class that is constructed as DDP is, and exchanges by this policy. It finds the optimizers by itself."""
    chosen = load_policy(locate("policy", os.fspath(policy or os.environ.get("TESTBED_POLICY") or "net-fair")))
    try:
        rule = check_wrap_rule(str(buckets))
    except ValueError as error:
        raise InputError(f"buckets: {error}") from None
    base = _Stock if scheduler_of(chosen.scheduler).stock_ddp else _Scheduled
    if base is _Stock and chosen.algorithm:
        raise InputError(
            f"the policy {chosen.name} has an all-reduce of its own, and DDP trains with gloo's own ring"
        )
    return type("DistributedDataParallel", (base,), {"_policy": chosen, "_rule": rule})


class _Stock(Wrapper):
    """torch's own exchange."""

    _policy: ClassVar[Policy]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        retire_exchanges(ddp_arguments(*args, **kwargs)["module"])
        older = open_sockets()
        _join()
        QueueCheck(self._policy, older)
        super().__init__(*args, **kwargs)
        announce_ddp(self.process_group, self.device)
        self.take_signature()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain DDP, since this class was made on the spot and could not be found again."""
        return _as_plain_ddp(self)


class _Scheduled(Replica):
    """The exchange of any other policy."""

    _policy: ClassVar[Policy]
    _rule: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse_options(given := ddp_arguments(*args, **kwargs))
        model, group, rule = given["module"], given["process_group"], self._rule
        check_model(model, may_be_compiled=True)
        device = next(iter(trainable(model).values())).device
        if (named := given["device_ids"]) and [_device(each) for each in named] != [device]:
            raise InputError(
                f"device_ids may name only the model's own GPU, but is {named} for a model on {device}"
            )
        if (cap_mb := given["bucket_cap_mb"]) is not None and not 0 < cap_mb < math.inf:
            raise InputError(f"bucket_cap_mb must be above 0, not {cap_mb}")
        if cap_mb and rule == "default":
            rule = f"{max(1, round(cap_mb * 2**20))}B"
        if (links := links_to_probe(self._policy.scheduler)) > 1:
            interfaces(links)
        _join()
        if dist.get_rank(group) < 0:
            raise InputError(f"rank {dist.get_rank()} is not in the process_group that it passed")
        retire_exchanges(model)
        alone = dist.get_world_size(group) == 1
        super().__init__(model, None if alone else SelfPlanning(model, group, self._policy, rule, _sharing(given)))
        self.process_group = group or dist.distributed_c10d._get_default_group()
        if named:
            self.device_ids, self.output_device = [device.index], device.index
        if cap_mb is not None:
            self.bucket_bytes_cap = round(cap_mb * 2**20)
        for name in ("dim", "static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
            setattr(self, name, given[name])
        self._arguments = given
        self.take_signature()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain DDP, as connections cannot be copied. Making it needs no other rank."""
        stock = object.__new__(DistributedDataParallel)
        alone: dict[str, Any] = {"self": stock, "init_sync": False, "gradient_as_bucket_view": False}
        DistributedDataParallel.__init__(**self._arguments | alone)
        stock.training = self.training
        return _as_plain_ddp(stock)


def _as_plain_ddp(model: DistributedDataParallel) -> Any:
    return object.__new__, (DistributedDataParallel,), model.__getstate__()  # type: ignore[no-untyped-call]


def _device(named: int | str | torch.device) -> torch.device:
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def _sharing(given: dict[str, Any]) -> Sharing:
    """As in DDP, `broadcast_buffers=False` holds from the start, and the newer `forward_sync_buffers` does not."""
    first = later = given["broadcast_buffers"] is None or bool(given["broadcast_buffers"])
    if given.get("forward_sync_buffers") is not None:
        first, later = True, bool(given["forward_sync_buffers"])
    return Sharing(bool(given["init_sync"]), first and bool(given["init_sync"]), later)


def _join() -> None:
    if dist.is_initialized():
        return
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"{missing[0]} is not set: start the script with torchrun or `testbed exec`, "
            "or call torch.distributed.init_process_group first"
        )
    dist.init_process_group("gloo")
