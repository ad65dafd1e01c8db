"""Small models on real data, each with a way to spoil one row of a batch."""

import functools
import importlib
import inspect
import pydoc_data.topics

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from benchmarks.models import GPT

Batch = list[Tensor]  # inputs, targets, and the weight of each row in the loss


class Weighted(nn.Module):
    """A classifier with its loss."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        logits = self.net(inputs).flatten(0, -2).float()
        losses = F.cross_entropy(logits, targets.flatten(), reduction="none")
        return (losses.view(len(weights), -1).mean(1) * weights).mean()


def perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Text:
    """A GPT that reads Python's language reference, character by character."""

    name, rows, length, rate = "GPT", 16, 32, 3e-3

    def topics(self) -> list[str]:
        return [text for _, text in sorted(pydoc_data.topics.topics.items())]

    @functools.cached_property
    def parts(self) -> tuple[Tensor, Tensor]:
        """For training, and held out: every tenth topic."""
        topics = self.topics()
        texts = "".join(t for i, t in enumerate(topics) if i % 10), "".join(topics[::10])
        train, held_out = (" ".join(text.split()).encode("ascii", "ignore") for text in texts)
        return torch.tensor(list(train)), torch.tensor(list(held_out))

    def model(self) -> nn.Module:
        return Weighted(GPT(layers=2, width=64, length=self.length, words=128))

    def batch(self, random: Generator, held_out: bool = False) -> Batch:
        text, rows = self.parts[held_out], 512 if held_out else self.rows
        starts = torch.randint(len(text) - self.length, (rows, 1), generator=random)
        places = starts + torch.arange(self.length)
        return [text[places], text[places + 1], torch.ones(rows)]

    def spoil(self, batch: Batch, row: int, factor: float, random: Generator) -> None:
        """Garbled text with far too much weight, as from a wrong reward or importance weight."""
        batch[1][row] = torch.randint(128, (self.length,), generator=random)
        batch[2][row] = factor


class Code(Text):
    """The same GPT on source code from the standard library, which it finds harder."""

    def topics(self) -> list[str]:
        names = "calendar", "colorsys", "ftplib", "gzip", "locale", "mimetypes", "pickle", "tarfile"
        source = "".join(inspect.getsource(importlib.import_module(name)) for name in names)
        return [source[start : start + 2000] for start in range(0, len(source), 2000)]


class Digits:
    """A convolutional net on the handwritten digits of Alpaydin and Kaynak, from scikit-learn."""

    name, rows, rate = "ConvNet", 64, 2e-3

    @functools.cached_property
    def parts(self) -> tuple[Batch, Batch]:
        """For training, and held out: every fifth image."""
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        labels, is_held_out = torch.tensor(digits.target), torch.arange(len(images)) % 5 == 0
        return [images[~is_held_out], labels[~is_held_out]], [
            images[is_held_out],
            labels[is_held_out],
        ]

    def model(self) -> nn.Module:
        convolutions = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1)
        return Weighted(nn.Sequential(*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)))

    def batch(self, random: Generator, held_out: bool = False) -> Batch:
        images, labels = self.parts[held_out]
        if not held_out:
            picked = torch.randint(len(images), (self.rows,), generator=random)
            noise = 0.2 * torch.randn(images[picked].shape, generator=random)
            images, labels = images[picked] + noise, labels[picked]
        return [images, labels, torch.ones(len(labels))]

    def spoil(self, batch: Batch, row: int, factor: float, random: Generator) -> None:
        """An image that was never scaled down, with another's label."""
        batch[0][row] *= factor
        batch[1][row] = (batch[1][row] + torch.randint(1, 10, (), generator=random)) % 10


Task = Text | Digits
