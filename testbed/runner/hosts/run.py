"""The process that torchrun starts on each host."""

import os
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from testbed import linux
from testbed.backends.fork_server import ForkServer
from testbed.errors import InputError
from testbed.queues.deploy.claim import Claim
from testbed.queues.deploy.interface import find
from testbed.results.format import Result
from testbed.runner.clocks import Say
from testbed.spec.scenario import Scenario

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def take_part(
    name: str | None,
    options: Mapping[str, Any],
    *,
    interface: str | None,
    shape: bool,
    force: bool,
    out: str | None,
    say: Say,
    introduce: Callable[[Scenario], None],
) -> Result | None:
    """Only rank 0 reads the scenario, and only it has a result."""
    rank, size = _place()
    linux.allow_many_files()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # before torch is loaded
    from testbed.backends.hosts.agent import HostAgent, Order
    from testbed.backends.hosts.backend import Cluster
    from testbed.backends.hosts.rendezvous import Rendezvous
    from testbed.backends.hosts.survey import Survey, check_together, survey
    from testbed.runner.hosts.lead import lead
    from testbed.runner.hosts.scenario import for_hosts

    with _deaf():  # torchrun signals the whole group, and it is for this process to end the rank
        fork_server = ForkServer(close=())
    rendezvous, result = Rendezvous(rank, size, socket.gethostname()), None
    with rendezvous.held(), ExitStack() as cleanup:
        if not (interface := interface or os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
            raise InputError("name the interface that leads to the other hosts, with --interface")
        found = find(interface)
        own = survey(found, shaping=shape)
        fork_server.wait_until_ready()
        surveys = [Survey.model_validate(each) for each in rendezvous.gather(own.model_dump(mode="json"))]
        if rank == 0:
            check_together(surveys)
        rendezvous.barrier()
        claim = cleanup.enter_context(Claim(found, force=force)) if shape else None
        if claim:
            if claim.is_shaped:
                raise InputError(f"{interface} has an earlier queue of the testbed's: run `{claim.undo_command}`")
            claim.check()
        rendezvous.barrier()
        if rank == 0:
            introduce(scenario := for_hosts(name, options, surveys, say))
        rendezvous.barrier()  # no host is changed unless all can be
        if claim:
            cleanup.callback(_give_back, claim)
            claim.take()
        agent = HostAgent(rendezvous, fork_server, own.host.address, claim)
        if rank == 0:
            result = lead(scenario, Cluster(scenario, surveys, rendezvous, agent), out, say)
            rendezvous.broadcast(None)
        else:
            while order := rendezvous.broadcast():
                agent.run(Order.model_validate(order))
    return result


def _place() -> tuple[int, int]:
    try:
        rank, size, _ = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        os.environ["MASTER_ADDR"]
    except (KeyError, ValueError):
        raise InputError(
            "start this on every host with torchrun: torchrun --nnodes N --node-rank R --master-addr FIRST_HOST "
            "-m testbed hosts --interface eth1 --rate 10gbit"
        ) from None
    if size < 2:
        raise InputError("it takes at least 2 hosts: raise torchrun's --nnodes")
    return rank, size


def _give_back(claim: Claim) -> None:
    with _deaf():
        if claim.is_shaped:
            claim.give_back()


@contextmanager
def _deaf() -> Iterator[None]:
    """A child that is forked meanwhile stays so."""
    handlers = [signal.signal(ending, signal.SIG_IGN) for ending in _ENDINGS]
    try:
        yield
    finally:
        for ending, handler in zip(_ENDINGS, handlers, strict=True):
            signal.signal(ending, handler)
