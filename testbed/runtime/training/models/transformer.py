"""A small GPT with tied embeddings. It learns, character by character, the manual that Python's help() shows."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import nn

from testbed.runtime.training.task import Setup

_CHARACTERS, _LENGTH, _WIDTH, _BLOCKS, _HEADS = 128, 64, 128, 4, 4
_WARMUP_STEPS = 10


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(_CHARACTERS, _WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(_LENGTH, _WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(_BLOCKS)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _CHARACTERS, bias=False)
        self.head.weight = self.characters.weight
        nn.init.normal_(self.characters.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.characters(text) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(_LENGTH, device=text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        scores: torch.Tensor = self.head(self.norm(hidden))
        return scores.flatten(0, 1)


def setup(rank: int, workers: int, batch: int = 32) -> Setup:
    model = Transformer()
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARMUP_STEPS, total_iters=_WARMUP_STEPS)
    return model, optimizer, _batches(rank, workers, batch), nn.CrossEntropyLoss(), schedule


def _batches(rank: int, workers: int, batch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    manual = bytearray("\n".join(text for _, text in sorted(topics.items())).encode("ascii", "ignore"))
    windows = torch.frombuffer(manual, dtype=torch.uint8).tensor_split(workers)[rank].unfold(0, _LENGTH + 1, 1)
    while True:
        chosen = windows[torch.randint(len(windows), (batch,))].long()
        yield chosen[:, :-1], chosen[:, 1:].flatten()
