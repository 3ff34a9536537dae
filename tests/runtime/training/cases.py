"""Training loops that must come out as under stock DDP. Every rank runs all of them in one process.

python -m tests.runtime.training.cases RANK WORKERS FOLDER DEVICE
"""

import copy
import io
import json
import pickle
import sys
import threading
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import testbed
from testbed.runtime.training.guard import Guarded

STEPS = 20
POLICIES = ("serial", "overlap", "net-fair", "net-marked", "app-priority")
OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adam": lambda groups: torch.optim.Adam(groups, lr=0.01, eps=1e-4, weight_decay=0.01),
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-4),
    "fused": lambda groups: torch.optim.AdamW(groups, lr=torch.tensor(0.01), eps=1e-4, fused=True),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, lr=0.001, eps=1e-4, foreach=True),
    "own": lambda groups: Normalised(groups, lr=0.05),
}


class Normalised(torch.optim.SGD):
    """Its step needs all gradients at once."""

    def step(self):
        gradients = [each.grad for group in self.param_groups for each in group["params"] if each.grad is not None]
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient.div_(norm)
        super().step()


class Net(nn.Module):
    """Declared in another order than it runs, with a tied weight, and parameters that another module uses."""

    def __init__(self, *, norm=False, checkpoints=None):
        super().__init__()
        self.head = nn.Linear(16, 12, bias=False)
        self.borrowed = nn.Linear(16, 16)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        # Before a batch norm, a bias's gradient is rounding error alone, which Adam would magnify.
        self.convolution = nn.Conv2d(2, 2, 3, padding=1, bias=not norm).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.embedding = nn.Embedding(12, 16)
        self.head.weight = self.embedding.weight
        self.scale = nn.Parameter(torch.ones(()))
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.checkpoints = checkpoints
        self.optional = None

    def forward(self, tokens, *, branch=False):
        hidden = self.embedding(tokens) * self.scale
        hidden = self.attention(hidden, hidden, hidden)[0].mean(1)
        hidden = self.convolution(hidden.view(-1, 2, 2, 4)).flatten(1)
        hidden = nn.functional.linear(self.norm(hidden), weight=self.borrowed.weight, bias=self.borrowed.bias)
        if isinstance(self.norm, nn.BatchNorm1d):
            hidden = hidden + self.norm.running_mean.clone()  # so that a buffer decides the gradients too
        for block in self.blocks:
            hidden = block(hidden) if self.checkpoints is None else checkpoint(block, hidden, **self.checkpoints)
        if branch:
            hidden = self.optional(hidden)
        return self.head(self.frozen(hidden))


class Run:
    """One model under one policy, or under stock DDP if there is none."""

    def __init__(
        self, policy, optimizer="sgd", *, unused=False, late_schedule=False, prepare=None, both=None, **net
    ):
        torch.manual_seed(RANK)  # the first rank's values must win
        self.net = Net(**net)
        if unused:
            self.net.optional, self.net.never = nn.Linear(16, 16), nn.Linear(3, 3)
        self.net.to(DEVICE)
        if prepare:
            prepare(self.net)
        matrices = [each for each in self.net.parameters() if each.dim() > 1]
        others = [each for each in self.net.parameters() if each.dim() <= 1]
        self.optimizer = OPTIMIZERS[optimizer]([{"params": matrices}, {"params": others, "weight_decay": 0.0}])
        if not late_schedule:
            self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS + 5)
        if policy:
            self.model, self.optimizer = testbed.wrap(self.net, self.optimizer, policy=policy, **both or {})
        else:
            self.model = DistributedDataParallel(self.net, find_unused_parameters=unused, **both or {})
        if late_schedule:
            self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=STEPS + 5)
        self.seen, self.deferred = [], 0

    def loss(self, model=None, **options):
        tokens = torch.randint(12, (8, 5)).to(DEVICE)
        return nn.functional.cross_entropy((model or self.model)(tokens, **options).float(), tokens[:, 0])

    def backward(self, loss):
        if RANK == 1:
            time.sleep(0.002)  # so that the others' exchanges are still in flight after their step
        loss.backward()
        self.note(loss)

    def step(self):
        self.optimizer.step()
        self.schedule.step()
        self.deferred += any(type(each) is Guarded for each in self.net.parameters())

    def note(self, *values):
        self.seen += [torch.as_tensor(value).detach().double().flatten().cpu().clone() for value in values]

    def outcome(self):
        self.note(*state_values(self.optimizer))
        self.note(*self.model.state_dict().values())
        return torch.cat(self.seen)


def state_values(optimizer):
    return [value for _, state in sorted(optimizer.state_dict()["state"].items()) for value in state.values()]


def plain(run, step):
    run.optimizer.zero_grad()
    run.backward(run.loss())
    run.step()


def zeroing_late(run, step):
    loss = run.loss()
    run.optimizer.zero_grad(set_to_none=False)
    run.backward(loss)
    run.step()


def zeroing_the_model(run, step):
    run.backward(run.loss())
    run.step()
    run.model.zero_grad()


def branching(run, step):
    """On some steps no rank takes the branch, on some one, and on some all."""
    run.optimizer.zero_grad()
    run.backward(run.loss(branch=step % 3 == 2 or step % 3 == RANK == 1))
    run.step()


def accumulating(run, step):
    for part in range(3):
        with run.model.no_sync() if part < 2 else nullcontext():
            run.backward(run.loss(branch=run.net.optional is not None and part == RANK == 0))
    run.step()
    run.optimizer.zero_grad()


def accumulating_with_exchanges(run, step):
    for _ in range(2):
        run.backward(run.loss())
    run.step()
    run.optimizer.zero_grad()


def two_forward_passes(run, step):
    run.optimizer.zero_grad()
    run.backward(run.loss() + run.loss())
    run.step()


def regularising(run, step):
    run.optimizer.zero_grad()
    penalty = sum(each.square().sum() for each in run.net.blocks.parameters())
    run.backward(run.loss() + 0.01 * penalty)
    run.step()


def clipping(run, step):
    run.optimizer.zero_grad()
    run.backward(run.loss())
    run.note(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
    run.step()


def clipping_kept_gradients(run, step):
    run.optimizer.zero_grad(set_to_none=False)
    run.backward(run.loss())
    if step == 0:
        run.kept = [each.grad for each in run.net.parameters() if each.requires_grad]
    for gradient in run.kept:
        gradient.clamp_(-0.01, 0.01)
    run.step()


def scaling_the_loss(run, step):
    if step == 0:
        run.scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
    run.optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = run.loss()
    run.scaler.scale(loss * (torch.inf if step == 5 and RANK == 0 else 1)).backward()
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.note(loss, run.scaler.get_scale())


def with_closure(run, step):
    def closure():
        run.optimizer.zero_grad()
        run.backward(loss := run.loss())
        return loss

    run.note(run.optimizer.step(closure))


def looking(run, step):
    """Each look comes straight after a step."""
    plain(run, step)
    looks = [
        lambda: run.model.state_dict().values(),
        lambda: state_values(run.optimizer),
        lambda: [run.optimizer.state[run.net.scale]["exp_avg"]],
        lambda: copy.deepcopy(run.net).parameters(),
        lambda: pickle.loads(pickle.dumps(run.optimizer)).param_groups[0]["params"],
        lambda: [run.net.scale.item(), run.net.borrowed.weight.data, run.net.scale.grad],
        lambda: [evaluate(run, run.model, torch.no_grad)],
        lambda: [evaluate(run, run.net, torch.inference_mode)],
        lambda: [torch.inference_mode()(run.net.borrowed)(torch.ones(16, device=DEVICE))],
    ]
    run.note(*(value.sum() if torch.is_tensor(value) else value for value in looks[step % len(looks)]()))


def evaluate(run, model, mode):
    run.model.eval()
    with mode():
        loss = run.loss(model).item()
    run.model.train()
    return loss


def averaging_through_aliases(run, step):
    if step == 0:
        run.aliases = [each.detach() for each in run.net.parameters()]
    plain(run, step)
    run.note(*run.aliases)


def averaging(run, step):
    plain(run, step)
    run.note(*run.net.parameters())


def keeping_a_checkpoint(run, step):
    """Its tensors go on showing the model's and the optimizer's values. Each look comes straight after a step."""
    plain(run, step)
    if step == 0:
        run.checkpoint = {"model": run.net.state_dict(), "optimizer": run.optimizer.state_dict()}
    seen = run.checkpoint
    if step % 3 == 0:
        torch.save(seen, file := io.BytesIO())
        seen = torch.load(io.BytesIO(file.getvalue()))
    run.note(seen["model"]["head.weight"] if step % 2 else seen["optimizer"]["state"][0]["exp_avg"])


def keeping_the_state(run, step):
    plain(run, step)
    if step % 5 == 0:
        state, scale = run.optimizer.state, run.net.scale
        run.look = [
            lambda: state[scale]["exp_avg"],
            partial(state[scale].get, "exp_avg"),
            partial(torch.clone, state[scale]["exp_avg"]),
            partial(lambda own: own.tolist(), state[scale]["exp_avg"]),
        ][step // 5]
        state = state if step == 0 else None  # so that each look holds only its own part
    run.note(run.look())


def add(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return hidden + weight


def gradient_of(weight: torch.Tensor) -> torch.Tensor:
    gradient = weight.grad
    assert gradient is not None
    return gradient + 0


def in_a_thread(function):
    found = []
    (thread := threading.Thread(target=lambda: found.append(function()))).start()
    thread.join()
    return found[0]


def reading_past_python(run, step):
    """torch tells a subclass of none of these reads."""
    run.optimizer.zero_grad()
    run.backward(run.loss())
    bias, other = run.net.borrowed.bias, torch.zeros(16, device=DEVICE)
    if step % 7 == 6:
        run.note(torch.jit.script(gradient_of)(bias))
    run.step()
    reads = [
        lambda: torch.tensor(bias),
        lambda: torch.asarray(bias, copy=True),
        lambda: torch.as_tensor(bias, dtype=torch.float64),
        lambda: other.new_tensor(bias),
        lambda: setattr(other, "data", bias) or other,
        lambda: in_a_thread(lambda: torch.jit.script(add)(other, bias)),
        lambda: in_a_thread(bias.clone),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch would rather have `detach` and `clone`
        run.note(reads[step % 7]())


def zeroing_the_plain_model(run, step):
    run.backward(run.loss())
    run.kept = run.net.scale.grad
    run.step()
    run.net.zero_grad(set_to_none=step < 10)
    run.note(run.net.head.weight.grad is None, *[run.kept] * (step % 2))


def restoring(run, step):
    plain(run, step)
    if step == 5:
        run.saved = io.BytesIO()
        torch.save([run.model.state_dict(), run.optimizer.state_dict()], run.saved)
    if step == 12:
        model, optimizer = torch.load(io.BytesIO(run.saved.getvalue()))
        run.optimizer.load_state_dict(optimizer)
        run.model.load_state_dict(model)


def asking_for_gradients(run, step):
    if type(run.model) is DistributedDataParallel:
        run.note(*torch.autograd.grad(run.loss(run.net), [run.net.scale]))
    else:
        run.note(*torch.autograd.grad(run.loss(), [run.net.scale]))
    plain(run, step)


def clipping_flat_gradients(run, step):
    if step == 0:
        parameters = list(run.net.blocks.parameters())
        run.flat = torch.zeros(sum(each.numel() for each in parameters), device=DEVICE)
        for each, part in zip(parameters, run.flat.split([each.numel() for each in parameters]), strict=True):
            each.grad = part.view_as(each)
    run.optimizer.zero_grad(set_to_none=False)
    run.backward(run.loss())
    run.flat.clamp_(-0.01, 0.01)
    run.step()


def hooking_gradients(run, step):
    def clamp(parameter):
        parameter.grad.clamp_(-0.001, 0.001)

    if step == 5:
        for each in run.optimizer.param_groups[0]["params"]:
            if each.requires_grad:
                each.register_post_accumulate_grad_hook(clamp)
    plain(run, step)


def calibrating_first(run, step):
    if step == 0:
        with torch.no_grad():
            run.loss(run.net)
    plain(run, step)


def probing_on_one_rank(run, step):
    if RANK == 0:
        with run.model.no_sync():
            run.backward(run.loss(run.net))
    plain(run, step)


def evaluating_on_one_rank(run, step):
    plain(run, step)
    if RANK == 0 and step % 3 == 0:
        run.note(evaluate(run, run.net, torch.no_grad))


def transforming(run, step):
    plain(run, step)
    run.note(torch.func.jacrev(run.net.borrowed)(torch.ones(16, device=DEVICE)))


def changing_the_optimizer(run, step):
    """It hands some parameters to a second optimizer, and later takes them back as a new group."""
    if step == 0:
        run.second = torch.optim.Adam([run.optimizer.param_groups[1]["params"].pop()], eps=1e-4)
        run.optimizer.register_step_post_hook(lambda *_: run.note(run.net.scale))
    if step == 10:
        run.optimizer.add_param_group({"params": run.second.param_groups[0]["params"], "lr": 0.01})
    run.backward(run.loss())
    run.optimizer.step()
    if step < 10:
        run.second.step()
    for each in run.net.parameters():
        each.grad = None


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(16, 16), nn.GRU(16, 16)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))

    def forward(self, hidden):
        return self.spectral(self.normed(self.gru(self.lstm(hidden)[0])[0]))


class Joined(nn.Module):
    """Its two gradients are parts of one tensor."""

    def __init__(self):
        super().__init__()
        self.halves = nn.ParameterList(torch.randn(8) for _ in range(2))

    def forward(self, hidden):
        return hidden * torch.cat(list(self.halves))


class Residual(nn.Linear):
    """It saves the result of an operation that SGD uses too."""

    def __init__(self):
        super().__init__(16, 16)

    def forward(self, hidden):
        return (super().forward(hidden) + hidden).sin()


class Scripted(nn.Module):
    """A scripted function reads another module's weight, before anything else does."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.block = torch.jit.script(nn.Linear(16, 16))

    def forward(self, hidden):
        return self.block(self.linear(torch.jit.script(add)(hidden, self.linear.bias)))


def with_block(kind):
    return {"prepare": lambda net: net.blocks.append(kind().to(DEVICE))}


OWN_BUFFERS = {
    "norm": True,
    "prepare": lambda net: net.norm.running_mean.fill_(RANK),
    "both": {"broadcast_buffers": False},
}


def saving_all_but_views(context, operation, *_, **__):
    return not operation.is_view and not operation._schema.is_mutable


SELECTIVE = {
    "use_reentrant": False,
    "context_fn": partial(create_selective_checkpoint_contexts, saving_all_but_views),
}


def half_precision_block(net):
    net.blocks[1].to(torch.bfloat16)
    net.blocks[1].register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    net.blocks[1].register_forward_hook(lambda _, inputs, output: output.float())


# Name: the loop, its options, its policies, and whether updates must outlast the step.
CASES = {
    **{name: (plain, {"optimizer": name}, POLICIES, True) for name in ("sgd", "adam", "adamw")},
    **{
        name: (loop, options, ("net-fair",), deferred)
        for name, (loop, options, deferred) in {
            "fused, with a tensor as its rate": (plain, {"optimizer": "fused"}, True),
            "rmsprop": (plain, {"optimizer": "rmsprop"}, True),
            "an optimizer of one's own": (plain, {"optimizer": "own"}, False),
            "a schedule made afterwards": (plain, {"optimizer": "adam", "late_schedule": True}, True),
            "zeroing late": (zeroing_late, {}, True),
            "zeroing the model": (zeroing_the_model, {}, True),
            "unused parameters": (branching, {"optimizer": "adamw", "unused": True}, True),
            "buffers": (plain, {"norm": True}, True),
            "accumulation": (accumulating, {"norm": True}, True),
            "accumulation with unused parameters": (accumulating, {"unused": True}, True),
            "accumulation with exchanges": (accumulating_with_exchanges, {}, True),
            "two forward passes": (two_forward_passes, {}, True),
            "a penalty outside the model": (regularising, {}, True),
            "clipping": (clipping, {"optimizer": "adam"}, False),
            "clipping kept gradients": (clipping_kept_gradients, {}, False),
            "loss scaling": (scaling_the_loss, {}, False),
            "a closure": (with_closure, {}, False),
            "looking while in flight": (looking, {"optimizer": "adam", "norm": True}, True),
            "aliases": (averaging_through_aliases, {}, False),
            "a moving average": (averaging, {}, True),
            "a kept checkpoint": (keeping_a_checkpoint, {"optimizer": "adam"}, True),
            "kept state": (keeping_the_state, {"optimizer": "adam"}, True),
            "reads past Python": (reading_past_python, {}, True),
            "scripted functions and modules": (plain, with_block(Scripted), True),
            "zeroing the plain model": (zeroing_the_plain_model, {}, True),
            "restoring a checkpoint": (restoring, {"optimizer": "adam", "norm": True}, True),
            "autograd.grad": (asking_for_gradients, {}, True),
            "checkpoints": (plain, {"checkpoints": {"use_reentrant": False}}, True),
            "reentrant checkpoints": (plain, {"checkpoints": {"use_reentrant": True}}, True),
            "selective checkpoints": (plain, {"checkpoints": SELECTIVE, **with_block(Residual)}, True),
            "clipping flat gradients": (clipping_flat_gradients, {}, False),
            "gradients of one tensor": (plain, with_block(Joined), True),
            "hooks that change gradients": (hooking_gradients, {}, True),
            "buffers changed before the first pass": (calibrating_first, {"norm": True}, True),
            "each rank's own buffers": (plain, OWN_BUFFERS, True),
            "a backward pass on one rank": (probing_on_one_rank, {}, True),
            "evaluation on one rank": (evaluating_on_one_rank, {"norm": True}, True),
            "torch.func": (transforming, {}, True),
            "two optimizers and a new group": (changing_the_optimizer, {}, False),
            "recurrent and parametrized layers": (plain, with_block(Recurrent), False),
            "mixed types": (plain, {"prepare": half_precision_block}, True),
        }.items()
    },
}
ON_MORE_RANKS = (
    "sgd",
    "unused parameters",
    "accumulation",
    "looking while in flight",
    "loss scaling",
    "mixed types",
)
"""Only the order of the sums differs from two ranks."""
IN_LOW_PRECISION = ("loss scaling", "mixed types")


def compare(name):
    loop, options, policies, _ = CASES[name]
    found = {}
    for policy in (None, *policies):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", DeprecationWarning)  # of TorchScript
            run = Run(policy, **options)
            for step in range(STEPS):
                loop(run, step)
        outcome = run.outcome()
        if policy is None:
            stock = outcome
        else:
            found[policy] = {
                "equal": torch.equal(outcome, stock),
                "error": ((outcome - stock).abs() / (1 + stock.abs())).max().item(),
                "deferred": run.deferred,
                "warnings": [str(warning.message) for warning in caught],
            }
    return found


def refusal(mistake):
    run = Run("lanes", norm=True)
    try:
        for step in range(4):
            plain(run, step)
        mistake(run)
    except testbed.InputError as error:
        return str(error)
    return "it was accepted"


def stale_graph(run):
    loss = run.net.borrowed.bias.sum()
    plain(run, 0)
    loss.backward()


def taking_an_address(run):
    """As a compiled extension does, which neither Python nor the dispatcher sees."""
    try:
        with torch._C.DisableTorchFunction():
            run.net.scale.data_ptr()
    except RuntimeError as error:
        raise testbed.InputError(str(error)) from None


MISTAKES = {
    "an address": taking_an_address,
    "unfrozen": lambda run: (run.net.frozen.requires_grad_(), plain(run, 0)),
    "converted": lambda run: (run.model.double(), plain(run, 0)),
    "twice": lambda run: (testbed.wrap(run.net, run.optimizer), plain(run, 0)),
    "stale graph": stale_graph,
    "past the wrapper": lambda run: run.loss(run.net).backward(),
    "different models": lambda _: testbed.wrap(net := nn.Linear(2, 2 + RANK), torch.optim.SGD(net.parameters())),
}


if __name__ == "__main__":
    RANK, workers, folder, DEVICE = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(DEVICE == "cuda")
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=RANK, world_size=workers)
    results = {name: compare(name) for name in (CASES if workers == 2 else ON_MORE_RANKS)}
    results.update({name: refusal(mistake) for name, mistake in MISTAKES.items() if workers == 2})
    (folder / f"rank{RANK}.json").write_text(json.dumps(results))
