"""A loop with the habits of nanoGPT: nano.py FOLDER

It makes the optimizer before DDP, sets `require_backward_grad_sync` and the learning rate by hand, has a disabled
GradScaler, evaluates now and then, and keeps its last checkpoint in a variable.
"""

import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import ACCUMULATE, BATCH, LENGTH, NORM, SAVED_STEP, STEPS, VOCABULARY, WIDTH, tokens, values
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.mix, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH, bias=False),
            nn.Linear(WIDTH, WIDTH),
        )
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x):
        x = x + self.out(
            functional.scaled_dot_product_attention(*self.mix(self.before(x)).chunk(3, -1), is_causal=True)
        )
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.words.weight = self.head.weight

    def forward(self, ids):
        logits = self.head(self.blocks(self.words(ids[:, :-1]) + self.places(torch.arange(LENGTH - 1))))
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def train(plain, folder, clip, resumed=None):
    groups = [
        {
            "params": [each for each in plain.parameters() if (each.dim() > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer, scaler = torch.optim.AdamW(groups), torch.amp.GradScaler("cpu", enabled=False)
    if resumed:
        plain.load_state_dict(resumed["model"])
        optimizer.load_state_dict(resumed["optimizer"])
    model = DDP(plain)
    batches, losses = tokens().view(STEPS, ACCUMULATE, 2, BATCH, LENGTH), []
    for step in range(resumed["step"] if resumed else 0, STEPS):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * math.cos(step / STEPS)
        if step == SAVED_STEP and not resumed and dist.get_rank() == 0:
            model.eval()
            with torch.no_grad():
                losses.append(model(batches[0, 0, 0]).item())
            model.train()
            checkpoint = {"model": plain.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(checkpoint, folder / "checkpoint.pt")
        for micro in range(ACCUMULATE):
            model.require_backward_grad_sync = micro == ACCUMULATE - 1
            loss = model(batches[step, micro, dist.get_rank()]) / ACCUMULATE
            scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        losses.append(loss.item())
    return losses


def run(folder, clip):
    losses = train(trained := Gpt(dist.get_rank()), folder, clip)
    if dist.get_rank() == 0:
        torch.save(trained.state_dict(), folder / "final.pt")
    dist.barrier()
    (reloaded := Gpt(7)).load_state_dict(torch.load(folder / "final.pt"))
    train(resumed := Gpt(8), folder, clip, torch.load(folder / "checkpoint.pt"))
    return {"losses": losses, "trained": values(trained), "reloaded": values(reloaded), "resumed": values(resumed)}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Gpt(0), Path(sys.argv[1]), clip=True)
    dist.destroy_process_group()
