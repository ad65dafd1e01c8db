"""Inductor's random operators, with the numbers that its kernels draw.

Run eagerly, these operators ignore their seed, so a replay would see another dropout mask.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims

SEEDS = inductor_prims.seeds


def _seeds(count: int, device: torch.device) -> Tensor:
    limits = torch.iinfo(torch.int64)
    return torch.randint(limits.min, limits.max, [count], device=device)


def _random(size: Sequence[int], seed: Tensor, mode: str, **_: Any) -> Tensor:
    return _draw(_random_kernel, size, seed, mode)


def _randint(low: int, high: int, size: Sequence[int], seed: Tensor) -> Tensor:
    return _draw(_randint_kernel, size, seed, low, high)


def _random_kernel(like: Tensor, seed: Tensor, mode: str) -> Any:
    return torch.ops.prims.inductor_random([like.shape[0]], seed, mode)


def _randint_kernel(like: Tensor, seed: Tensor, low: int, high: int) -> Any:
    return torch.ops.prims.inductor_randint(low, high, [like.shape[0]], seed)


@functools.cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Tensor]:
    return torch.compile(kernel, backend="inductor", dynamic=True, fullgraph=True)


def _draw(kernel: Callable[..., Any], size: Sequence[int], seed: Tensor, *args: Any) -> Tensor:
    """A number depends only on the seed and its flat position, so one kernel serves all sizes."""
    count = math.prod(size)
    like = torch.empty(max(count, 2), dtype=torch.bool, device=seed.device)
    return _compiled(kernel)(like, seed.clone(), *args)[:count].view(tuple(size))


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    SEEDS: _seeds,
    inductor_prims.random: _random,
    inductor_prims.randint: _randint,
}
