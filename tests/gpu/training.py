"""Checks of whole training loops on a device: the ranks of `compare --train`, and `wrap`."""

import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import testbed
from testbed.backends import trainer as trainers
from testbed.backends.member import Member, report_file
from testbed.runtime.training.profiler import profile
from testbed.runtime.trial import RankReport, TrainingJob, Trial
from testbed.scenario.policies import load_policy
from testbed.scenario.source import locate
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Job, Rank, RunSettings, Scenario, Tcp
from testbed.schema.topology import Link, Topology
from testbed.schema.workload import ModelChoice
from testbed.simulator.predict import Simulator
from tests.runtime.training import cases

TRIALS = (
    ("serial", "ring", 1),
    ("app-priority", "pipelined-ring", 1),
    ("net-newest", "tree", 2),
    ("app-split", "ring", 1),
    ("net-split", "pipelined-ring", 2),
    ("ddp", "ring", 1),
)
"""Each has a policy, an algorithm and a `slow`."""
STEPS = 6


def network(device):
    """It has buffers, and a layer that is never used."""
    layers = [nn.Linear(9, 64, device=device), nn.BatchNorm1d(64, device=device), nn.Tanh()]
    layers[-1].never = nn.Linear(2, 2, device=device)
    return nn.Sequential(*layers, nn.Linear(64, 3, device=device))


def setup(rank):
    """All is made on the CPU. Adagrad has state from the start, and the loss has weights."""
    model, inputs = network("cpu"), torch.randn(2, 8, 9)[rank]
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    return model, torch.optim.Adagrad(model.parameters(), lr=0.05), [(inputs, inputs[:, :3].argmax(1))], loss


def trials(device):
    profiled = profile(ModelChoice(reference=f"{__name__}:setup", device=device.type), steps=3, threads=1, copies=1)
    hosts, tcp = ("h1", "h2"), Tcp(congestion_control="reno", backlog_bytes=2**20)
    links = tuple(Link(a=host, b="s0", rate_bps=1e9) for host in hosts)
    for name, algorithm, slow in TRIALS:
        policy, ranks = load_policy(locate("policy", name)), tuple(Rank(host=host) for host in hosts)
        job = Job(
            name="job", workload=profiled.workload, ranks=ranks, training=profiled.training, algorithm=algorithm
        )
        scenario = Scenario(
            name="gpu",
            jobs=(job,),
            topology=Topology(name="pair", hosts=hosts, switches=("s0",), links=links),
            tcp=tcp,
            policies=(policy,),
            run=RunSettings(iterations=STEPS, warmup=1, repeats=1, seed=0),
        )
        (plan,) = Simulator(scenario).plans_of(policy)
        own = TrainingJob(plan=plan, hosts=hosts, training=profiled.training, seed=0)
        yield Trial(
            jobs=(own,), queue=policy.queue, tcp=tcp, scaling=Scaling(slow=slow), iterations=STEPS, stall_s=60
        )


def trainer(rank):
    """Profile a model, and train it as the ranks of a comparison do, but over loopback."""
    store, reports = rank.store(), []
    for number, trial in enumerate(trials(rank.device) if rank.number == 0 else ()):
        store.set(f"trial{number}", trial.model_dump_json())
    for number in range(len(TRIALS)):
        (folder := rank.folder / f"trial{number}").mkdir(exist_ok=True)
        member = Member(folder, rank.number, SimpleNamespace(send=lambda _: None, receive=lambda: {"at": 0.0}))
        member.trial = Trial.model_validate_json(store.get(f"trial{number}"))
        with mock.patch("testbed.backends.rank.enter"):  # some containers refuse its scheduling policy
            trainers.run(member, job=0, rank=rank.number, namespace="", address="127.0.0.1")
        reports.append(RankReport.model_validate_json(report_file(folder, rank.number).read_bytes()))
    dist.destroy_process_group()
    stock = reports[-1].training
    assert stock.losses[-1] < stock.losses[0]
    for trial, report in zip(TRIALS, reports, strict=True):
        own = report.training
        assert (own.device, own.losses, own.digest) == (str(rank.device), stock.losses, stock.digest), trial
        assert (len(own.losses_at_s), own.losses_at_s) == (len(own.losses), sorted(own.losses_at_s)), trial


def train(rank, policy, clip=None):
    """Return the trained values and the warnings. Without a policy, stock DDP trains."""
    torch.manual_seed(rank.number)
    net = network(rank.device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if policy:
            model, optimizer = testbed.wrap(net, optimizer, policy)
        else:
            model = DistributedDataParallel(net, find_unused_parameters=True)
        for _ in range(STEPS):
            inputs = torch.randn(8, 9, device=rank.device)
            nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
        if policy:
            model.flush()
    values = torch.cat([each.detach().flatten() for each in net.parameters()]).cpu()
    return values, [str(each.message) for each in caught]


def assert_alike_and_trained(rank, values):
    untrained = torch.manual_seed(0) and network(rank.device)
    (store := rank.store()).set(str(rank.number), repr(values.tolist()))
    assert store.get("0") == store.get("1")
    assert values.isfinite().all()
    assert not torch.equal(values[:9], untrained[0].weight[0].cpu())


def clipping(rank, policy):
    torch.testing.assert_close(train(rank, policy, clip=0.1)[0], train(rank, None, clip=0.1)[0])


def default_device(rank, policy):
    """A tensor that names no device would be on the wrong one, or have no values at all."""
    torch.set_default_device(rank.device if rank.device.type == "cuda" else "meta")
    try:
        values, _ = train(rank, policy, clip=0.1 if "split" in policy else None)
    finally:
        torch.set_default_device(None)
    assert_alike_and_trained(rank, values)


def loop(name):
    found = cases.compare(name)
    assert all(each["equal"] for each in found.values()), found


def beside_nccl(rank):
    """NCCL refuses two ranks on one GPU, but only at their first collective, of which `wrap` needs none."""
    values, said = train(rank, "overlap")
    assert_alike_and_trained(rank, values)
    assert sum(f"backend is {rank.nccl}" in text for text in said) == (rank.number == 0)
