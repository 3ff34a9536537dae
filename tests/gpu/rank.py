"""One rank of scripts/test-gpu. Both run the same checks in the same order, and the first prints them."""

import faulthandler
import itertools
import time
import traceback
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from testbed.core.errors import MachineError
from testbed.runtime.training import staging
from testbed.runtime.training.task import device_for
from tests.gpu import standin, training, transfers
from tests.runtime.training import cases

HANG_S = 100
LONG_KERNEL_CYCLES = 2 * 10**9
"""About a second."""


class Rank:
    """What a check needs to know of where it runs."""

    def __init__(self, number, folder, rehearse):
        self.number, self.folder, self._stores = number, folder, itertools.count()
        self.device = device_for("cpu" if rehearse else "cuda", number)
        self.nccl = standin.register_backend("127.0.0.1") if rehearse else "nccl"
        if rehearse:
            staging.RUNTIMES["cpu"] = runtime = standin.Runtime()
            self.long_kernel = runtime.long_kernel

    @contextmanager
    def long_kernel(self):
        """Queue one on the model's stream. The function that this gives tells any thread whether it has ended."""
        torch.cuda._sleep(LONG_KERNEL_CYCLES)
        event = torch.cuda.current_stream().record_event()

        def has_ended():
            with torch.cuda.device(self.device):
                return event.query()

        yield has_ended

    def store(self):
        return dist.FileStore(str(self.folder / f"store{next(self._stores)}"))

    @contextmanager
    def group(self, backend):
        dist.init_process_group(backend, store=self.store(), rank=self.number, world_size=2)
        try:
            yield
        finally:
            dist.destroy_process_group()


def checks(rank, loops):
    for kind in transfers.KINDS:
        yield f"{kind} waits for its own gradients and for no later kernel", partial(transfers.overlap, rank, kind)
    yield "top-k waits for no later kernel", partial(transfers.top_k, rank)
    yield "delayed gradients add up", partial(transfers.delayed, rank)
    yield "the selection of top-k is exact", partial(transfers.selection, rank)
    yield "module buffers are sent without a wait for the forward pass", partial(transfers.module_buffers, rank)
    if rank.device.type == "cuda":  # before stock DDP, whose threads use GPU 0
        yield "no other GPU is touched", partial(transfers.own_device, rank)
    yield "the ranks of --train equal DDP", partial(training.trainer, rank)
    with rank.group(rank.nccl):
        yield "wrap trains beside NCCL, and says so", partial(training.beside_nccl, rank)
    with rank.group("gloo"):
        for policy in ("net-fair", "app-split", "net-split"):
            yield f"{policy} clips as DDP does", partial(training.clipping, rank, policy)
        for policy in ("net-fair", "net-split", "deft", "topk-star", "topk-allgather"):
            yield f"{policy} survives set_default_device", partial(training.default_device, rank, policy)
        cases.RANK, cases.DEVICE = rank.number, rank.device.type
        for name in loops or cases.CASES:
            yield f"wrap equals DDP: {name}", partial(training.loop, name)


def run(number, folder, options):
    """Return whether all checks passed."""
    if unknown := set(options.loop or ()) - set(cases.CASES):
        raise MachineError(f"there is no loop {unknown.pop()!r}. These exist: {', '.join(cases.CASES)}")
    if not options.rehearse and not torch.cuda.is_available():
        raise MachineError(f"torch {torch.__version__} sees no GPU. With --rehearse, the checks run on the CPU.")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(not options.rehearse, warn_only=True)
    rank, passed = Rank(number, folder, options.rehearse), True
    if number == 0 and not options.rehearse:
        print(f"torch {torch.__version__} on {torch.cuda.device_count()} × {torch.cuda.get_device_name()}")
    for name, check in checks(rank, options.loop):
        began = time.monotonic()
        faulthandler.dump_traceback_later(HANG_S, exit=True)
        try:
            check()
        except AssertionError:  # a check asserts only after its last exchange, so the ranks are still in step
            passed = False
            print(f"FAILED on rank {number}: {name}\n{traceback.format_exc()}", flush=True)
        else:
            if number == 0:
                print(f"ok {time.monotonic() - began:5.1f} s  {name}", flush=True)
    # The other rank may still need this one's connections.
    (store := rank.store()).set(str(number), "")
    store.wait([str(1 - number)])
    return passed
