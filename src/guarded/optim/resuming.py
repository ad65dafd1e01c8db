"""What an optimizer's own state tells of a run whose checkpoint holds no counts of ours."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.optim.sharing import constant
from guarded.runtime.norms import norms_of

_MEAN_SQUARES = ("exp_avg_sq", "square_avg")
_MOMENTA = ("momentum_buffer", "exp_avg")


def steps_taken(optimizer: Optimizer) -> int:
    """0 for one that does not count, as SGD. This waits."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    numbers = [float(c) for c in counts if isinstance(c, int | float) or _is_scalar(c)]  # type: ignore[arg-type]
    return int(max(filter(math.isfinite, numbers), default=0))


def usual_square(
    optimizers: Sequence[Optimizer], copies: dict[int, int], steps: int, device: torch.device
) -> Tensor:
    """This rank's share of the square of the gradients' recent norm, roughly, and after clipping.

    `copies` has the ids of the parameters that count, each with the number of ranks that hold it.
    """
    squares: list[tuple[Tensor, float]] = []
    momenta: list[tuple[Tensor, float]] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in (p for p in group["params"] if id(p) in copies):
                state, share = optimizer.state.get(parameter) or {}, 1 / copies[id(parameter)]
                if (value := _first(state, _MEAN_SQUARES)) is not None:
                    squares.append((value, share / _warmed_up(group, steps)))
                elif (value := _first(state, ["sum"])) is not None:
                    squares.append((value, share / max(steps, 1)))
                elif (value := _first(state, _MOMENTA)) is not None:
                    momenta.append((value, share))
    total = norms_of([], 2, device).new_zeros(1)
    for found, p in ((squares, 1), (momenta, 2)):
        if found:
            sums = norms_of([value for value, _ in found], p, device) ** p
            total = total + (sums * constant([w for _, w in found], sums.dtype, device)).sum()
    return total


def _warmed_up(group: dict[str, Any], steps: int) -> float:
    """A moving average starts from 0, and has reached this share of its level."""
    decay = group["betas"][1] if "betas" in group else group.get("alpha", 0)
    return 1 - decay**steps if isinstance(decay, float) and steps and decay < 1 else 1.0


def _first(state: Any, keys: Sequence[str]) -> Tensor | None:
    values = map(state.get, keys) if isinstance(state, dict) else ()
    return next((v for v in values if isinstance(v, Tensor) and v.is_floating_point()), None)


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
