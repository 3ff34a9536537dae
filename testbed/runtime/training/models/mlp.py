"""A perceptron that is quick enough to train to the end under every policy. Its data are those of `cnn`."""

from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from torch import nn

from testbed.runtime.training.task import Setup

_WIDTH = 512
_HELD_OUT = 5


def setup(rank: int, workers: int, device: torch.device, batch: int = 32) -> Setup:
    model = nn.Sequential(nn.Linear(64, _WIDTH), nn.ReLU())
    for inputs, outputs in ((_WIDTH, _WIDTH // 2), (_WIDTH // 2, _WIDTH // 2), (_WIDTH // 2, _WIDTH // 2)):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    for weight in (each for each in model.parameters() if each.dim() > 1):
        nn.init.kaiming_normal_(weight)
    model.append(nn.Linear(_WIDTH // 2, 10))
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    images, held = (pixels.float() - 5) / 6, torch.arange(len(digits)) % _HELD_OUT == 0

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        own_images, own_digits = images[~held][rank::workers], digits[~held][rank::workers]
        while True:
            chosen = torch.randint(len(own_digits), (batch,))
            yield own_images[chosen], own_digits[chosen]

    def accuracy(trained: nn.Module) -> float:
        return float((trained(images[held].to(device)).argmax(1).cpu() == digits[held]).float().mean())

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5, weight_decay=5e-4)
    return model, optimizer, batches(), nn.CrossEntropyLoss(), None, accuracy
