"""A small VGG: convolutions that take the time, then dense layers that hold the parameters.

The data are the handwritten digits of E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as
scikit-learn ships them.
"""

from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from torch import nn

from testbed.runtime.training.task import Setup

_SIDE = 32


def setup(rank: int, workers: int, batch: int = 128) -> Setup:
    layers: list[nn.Module] = []
    for inputs, width in ((1, 32), (32, 64), (64, 128)):
        layers += [
            nn.Conv2d(inputs, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
        ]
        layers.append(nn.MaxPool2d(2))
    layers += [nn.Flatten(), nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    return model, optimizer, _batches(rank, workers, batch), nn.CrossEntropyLoss()


def _batches(rank: int, workers: int, batch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    pixels, digits = (torch.tensor(array[rank::workers]) for array in load_digits(return_X_y=True))
    images = (pixels.float().view(-1, 1, 8, 8) - 5) / 6
    images = nn.functional.interpolate(images, size=_SIDE, mode="bilinear")
    while True:
        chosen = torch.randint(len(digits), (batch,))
        yield images[chosen], digits[chosen]
