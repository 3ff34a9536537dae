"""`testbed.wrap` against stock DDP on distilgpt2, a pretrained model from Hugging Face. It needs transformers.

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node=2 --master-addr=127.0.0.1 benchmarks/pretrained_model.py
testbed profile benchmarks/pretrained_model.py:setup
"""

import hashlib
import tempfile
import warnings
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import testbed
from testbed.runtime.training.guard import Guarded
from testbed.runtime.training.task import Setup

MODEL = "distilbert/distilgpt2"
STEPS, TOKENS = 20, 16


def setup(rank: int, workers: int) -> Setup:
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()  # with dropout
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"], verbose=False)["input_ids"]
    batches = torch.tensor([tokens]).split(TOKENS, dim=1)[rank:-1:workers]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    return model, optimizer, batches, lambda model, batch: model(batch, labels=batch).loss


def digest(model: torch.nn.Module) -> str:
    total = hashlib.sha256()
    for parameter in model.parameters():
        total.update(parameter.detach().numpy().data)
    return total.hexdigest()


def train(policy: str) -> tuple[dict[str, Any], int]:
    """Return what must equal DDP's results, and the number of steps after which an update was still waiting."""
    plain, optimizer, batches, loss_of = setup(dist.get_rank(), dist.get_world_size())
    model, optimizer = testbed.wrap(plain, optimizer, policy=policy)
    torch.manual_seed(dist.get_rank())
    found: dict[str, Any] = {"losses": []}
    deferred = 0
    for step, batch in enumerate(batches[:STEPS], 1):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found["losses"].append(loss.item())
        deferred += all(type(each) is Guarded for each in plain.parameters())
        if step == STEPS // 2:
            found["generate()"] = plain.generate(batch, max_new_tokens=4, pad_token_id=0).tolist()
        if step == STEPS - 2 and dist.get_rank() == 0:
            with tempfile.TemporaryDirectory() as folder:
                plain.save_pretrained(folder)
                found["save_pretrained()"] = digest(AutoModelForCausalLM.from_pretrained(folder))
    return {**found, "parameters": digest(plain)}, deferred


def main() -> None:
    dist.init_process_group("gloo")
    stock, _ = train("ddp")
    if dist.get_rank() == 0:
        print(
            f"ddp: loss {stock['losses'][0]:.4f} at step 1, {stock['losses'][-1]:.4f} at step {STEPS}", flush=True
        )
    for policy in ("net-fair", "app-priority"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found, deferred = train(policy)
        cautions = sum(warning.category is RuntimeWarning for warning in caught)
        verdicts = ", ".join(f"{key} {'equal' if found[key] == stock[key] else 'DIFFERENT'}" for key in stock)
        if dist.get_rank() == 0:
            print(
                f"{policy}: {verdicts}; {deferred} of {STEPS} steps deferred, {cautions} warnings",
                flush=True,
            )
        if found != stock:
            raise SystemExit(f"rank {dist.get_rank()} differs from DDP under {policy}")


if __name__ == "__main__":
    main()
