"""A GAN and a diffusion model, whose losses say little about how well they do."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

import guarded
from benchmarks.training.loop import Loop, workload
from benchmarks.training.tasks import Digits, perceptron

_DIGITS = Digits()
_MODES, _LATENT = 8, 8


def _ring(rows: int, random: Generator) -> Tensor:
    """Eight Gaussians on a circle."""
    angles = 2 * math.pi / _MODES * torch.randint(_MODES, (rows,), generator=random)
    centres = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    return centres + 0.15 * torch.randn(rows, 2, generator=random)


def sliced_wasserstein(some: Tensor, others: Tensor, random: Generator) -> float:
    directions = F.normalize(torch.randn(some.size(1), 128, generator=random), dim=0)
    first, second = ((points @ directions).sort(0).values for points in (some, others))
    return float((first - second).abs().mean())


@workload
def gan(loop: Loop) -> Callable[[], float]:
    """It is judged by the sliced Wasserstein distance of its samples from real ones."""
    steps, rows = 1000, 128
    nets = {"generator": perceptron(_LATENT, 64, 2), "discriminator": perceptron(2, 64, 1)}
    generate, judge = map(loop.compile, nets.values())
    for_generator, for_discriminator = optimizers = [
        loop.protect(torch.optim.Adam(net.parameters(), betas=(0.5, 0.99)), net, name)
        for name, net in nets.items()
    ]

    def noise(rows: int, random: Generator) -> Tensor:
        return torch.randn(rows, _LATENT, generator=random)

    for step in range(steps):
        for optimizer, rate in zip(optimizers, (1e-3, 4e-3), strict=True):
            optimizer.param_groups[0]["lr"] = rate * min(1, 2 - 2 * step / steps)
        with torch.no_grad():
            fakes = nets["generator"](noise(rows, loop.random))
        real, fake = judge(torch.cat([_ring(rows, loop.random), fakes])).chunk(2)
        loss = F.softplus(-real).mean() + F.softplus(fake).mean()
        loop.step(for_discriminator, guarded.probe_loss(loss))
        loss = F.softplus(-judge(generate(noise(2 * rows, loop.random)))).mean()
        loop.step(for_generator, guarded.probe_loss(loss))

    def distance() -> float:
        random = torch.Generator().manual_seed(0)
        fakes = nets["generator"](noise(4096, random))
        return sliced_wasserstein(fakes, _ring(4096, random), random)

    return distance


class Denoiser(nn.Module):
    """Predicts the noise in an image, under a cosine schedule, and returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.net = perceptron(64 + 2, 192, 64)

    def forward(self, images: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        signal, spread = torch.cos(math.pi / 2 * times), torch.sin(math.pi / 2 * times)
        noisy = signal * images + spread * noise
        guess = spread * noisy + signal * self.net(torch.cat([noisy, signal, spread], 1))
        return F.mse_loss(guess, noise)


def _noised(images: Tensor, random: Generator) -> list[Tensor]:
    images = 2 * images.flatten(1) - 1
    times = torch.rand(len(images), 1, generator=random)
    return [images, times, torch.randn(images.shape, generator=random)]


@workload
def diffusion(loop: Loop) -> Callable[[], float]:
    """On the digits. Batches are small, so the loss depends much on the times that were drawn."""
    steps, rows, model = 1500, 8, Denoiser()
    (images, _), (held_out, _) = _DIGITS.parts
    compiled = loop.compile(model)
    optimizer = loop.protect(torch.optim.AdamW(model.parameters(), 1e-3), model)
    for _ in range(steps):
        picked = torch.randint(len(images), (rows,), generator=loop.random)
        loop.step(optimizer, compiled(*_noised(images[picked], loop.random)))
    batch = _noised(held_out.repeat(8, 1, 1, 1), torch.Generator().manual_seed(0))
    return lambda: float(model(*batch))
