"""The setup functions of the built-in models, under the names that `--train` takes.

`cnn` and `mlp` learn the handwritten digits of E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as
scikit-learn ships them.
"""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import nn

from testbed.runtime.training.task import Setup

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]

_IMAGE_SIDE = 32
_HELD_OUT = 5
"""One image in this many is kept out of the training of `mlp`, to measure its accuracy."""
_CHARACTERS, _LENGTH, _WIDTH, _BLOCKS, _HEADS = 128, 64, 128, 4, 4
_WARMUP_STEPS = 10


def cnn(rank: int, workers: int, batch: int = 128) -> Setup:
    """A small VGG: convolutions that take the time, then dense layers that hold the parameters."""
    layers: list[nn.Module] = []
    for inputs, width in ((1, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    images, digits = (tensor[rank::workers] for tensor in _digits())
    images = nn.functional.interpolate(images.view(-1, 1, 8, 8), size=_IMAGE_SIDE, mode="bilinear")
    return model, optimizer, _drawn(images, digits, batch), nn.CrossEntropyLoss()


def mlp(rank: int, workers: int, device: torch.device, batch: int = 32) -> Setup:
    """A perceptron that is quick enough to train to the end under every policy."""
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU())
    for inputs, outputs in ((512, 256), (256, 256), (256, 256)):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    for weight in (each for each in model.parameters() if each.dim() > 1):
        nn.init.kaiming_normal_(weight)
    model.append(nn.Linear(256, 10))
    images, digits = _digits()
    held = torch.arange(len(digits)) % _HELD_OUT == 0
    batches = _drawn(images[~held][rank::workers], digits[~held][rank::workers], batch)

    def accuracy(trained: nn.Module) -> float:
        return float((trained(images[held].to(device)).argmax(1).cpu() == digits[held]).float().mean())

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5, weight_decay=5e-4)
    return model, optimizer, batches, nn.CrossEntropyLoss(), None, accuracy


def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    """Images of 64 normalised pixels, and the digits that they show."""
    from sklearn.datasets import load_digits  # it is slow to import, and `transformer` does without

    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    return (pixels.float() - 5) / 6, digits


def _drawn(images: torch.Tensor, digits: torch.Tensor, batch: int) -> Batches:
    while True:
        chosen = torch.randint(len(digits), (batch,))
        yield images[chosen], digits[chosen]


def transformer(rank: int, workers: int, batch: int = 32) -> Setup:
    """A small GPT. It learns, character by character, the manual that Python's help() shows."""
    model = Transformer()
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARMUP_STEPS, total_iters=_WARMUP_STEPS)
    return model, optimizer, _passages(rank, workers, batch), nn.CrossEntropyLoss(), schedule


class Transformer(nn.Module):
    """A decoder whose input and output embeddings are tied."""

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


def _passages(rank: int, workers: int, batch: int) -> Batches:
    manual = bytearray("\n".join(text for _, text in sorted(topics.items())).encode("ascii", "ignore"))
    windows = torch.frombuffer(manual, dtype=torch.uint8).tensor_split(workers)[rank].unfold(0, _LENGTH + 1, 1)
    while True:
        chosen = windows[torch.randint(len(windows), (batch,))].long()
        yield chosen[:, :-1], chosen[:, 1:].flatten()
