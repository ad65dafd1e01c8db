"""Compile a recipe once for all weights that follow it, whatever their number and their sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from guarded.compiler import updating
from guarded.devices import LAZY_DEVICES
from guarded.optim.traced.operators import Untraceable
from guarded.optim.traced.recipes import Recipe

_WIDTH, _WIDTH_ON_A_CPU = 16, 4  # weights in one call; more would take long to compile
_LARGEST_TRIAL = 2**22  # elements
_TRIAL_LENGTH = 37  # fills some vector registers, and leaves a rest


@dataclasses.dataclass(frozen=True)
class Kernel:
    recipe: Recipe
    function: Callable[..., object]
    is_flat: bool  # it takes each tensor as a vector
    width: int
    filler: list[Tensor]  # stands in for the weights that the last call lacks

    def launch(self, controls: Sequence[Tensor], weights: Sequence[Sequence[Tensor]]) -> None:
        for start in range(0, len(weights), self.width):
            tensors = [tensor for some in weights[start : start + self.width] for tensor in some]
            if self.is_flat:
                tensors = [t.as_strided((t.numel(),), (1,)) if t.dim() > 1 else t for t in tensors]
            self.function(*controls, *tensors, *self.filler[len(tensors) :])


@functools.cache
def kernel_for(recipe: Recipe) -> Kernel:
    device = recipe.device
    if device.type in LAZY_DEVICES:  # it compiles whole steps itself
        return Kernel(recipe, recipe.apply, False, 1, [])
    width = 1 if not recipe.is_flat else _WIDTH_ON_A_CPU if device.type == "cpu" else _WIDTH
    row = (padded(recipe.numbers),), (1,), torch.float64
    controls = [((), (), torch.bool), ((), (), torch.float64), row]
    function = updating.compiled(recipe.apply, controls, [recipe.forms] * width, device)
    with torch.inference_mode(False), torch.no_grad():
        tried = _tried(function, recipe, width) if _can_be_tried(recipe) else []
    return Kernel(recipe, function, recipe.is_flat, width, tried if recipe.is_flat else [])


def _can_be_tried(recipe: Recipe) -> bool:
    """Fixed shapes need copies of their full size, and products in half precision drift apart."""
    shape = recipe.forms[0].shape
    return shape is None or (math.prod(shape) <= _LARGEST_TRIAL and not recipe.is_narrow)


def padded(numbers: int) -> int:
    """The length of a row. Inductor copies one that does not start at a multiple of 16 bytes."""
    return max(2, numbers + numbers % 2)


def _tried(function: Callable[..., object], recipe: Recipe, width: int) -> list[Tensor]:
    """Hold the compiled code against the recipe on made-up tensors, and return those.

    Updates in place are where Inductor has gone wrong, and nothing in a run would show it.
    """
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, device="cpu").uniform_(0.25, 0.75, generator=generator)
        return values.to(recipe.device, dtype)

    numbers = drawn((), torch.float64), drawn((padded(recipe.numbers),), torch.float64)
    values = [
        drawn((_TRIAL_LENGTH,) if f.shape is None else f.shape, f.dtype) for f in recipe.forms
    ]

    def laid_out() -> list[Tensor]:
        pairs = zip(values, recipe.forms, strict=True)
        return [value.new_empty_strided(value.shape, f.stride).copy_(value) for value, f in pairs]

    first, tensors = laid_out(), [tensor for _ in range(width) for tensor in laid_out()]
    for skip, tolerance in ((True, 0), (False, 3e-2 if recipe.is_narrow else 1e-3)):
        controls = torch.tensor(skip, device=recipe.device), *numbers
        function(*controls, *tensors)
        recipe.apply(*controls, *first)
        for ours, theirs in zip(tensors, first * width, strict=True):
            if not torch.allclose(ours, theirs, tolerance, tolerance, equal_nan=True):
                raise Untraceable("the compiled code gives other results than the step")
    return tensors
