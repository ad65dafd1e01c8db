"""What a step does to one weight, and the function that does it, clipped and skipped, to many."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.compiler import updating
from guarded.devices import LAZY_DEVICES
from guarded.optim.traced.operators import Effect, Meaning, Untraceable
from guarded.state.selecting import select_lazily

GRADIENT = 1  # the values of a weight are itself, its gradient, its state, and then the results
# Inductor writes a value out again for each use, so its time can double with each instruction.
_LARGEST_EXPRESSION = 16


class TensorForm(NamedTuple):
    """Of a tensor. A shape of None is that of a vector of any length."""

    shape: tuple[int, ...] | None
    stride: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class ValueAt:
    index: int


@dataclasses.dataclass(frozen=True)
class Hyperparameter:
    """A number that is given anew in each step."""

    index: int


@dataclasses.dataclass(frozen=True)
class Instruction:
    meaning: Meaning
    operands: tuple[Any, ...]  # values, hyperparameters and constants
    keywords: tuple[str, ...]  # of the last operands
    target: int  # the value that it makes, or that it replaces if it works in place
    dtype: torch.dtype
    computes_in: torch.dtype | None  # None if it is not elementwise
    is_scalar: bool

    @property
    def reads(self) -> list[int]:
        return [operand.index for operand in self.operands if isinstance(operand, ValueAt)]

    def run(self, values: dict[int, Tensor], numbers: Sequence[Tensor]) -> Tensor:
        given = list(self.operands)
        for place, operand in enumerate(given):
            if isinstance(operand, ValueAt | Hyperparameter):
                tensor = (values if isinstance(operand, ValueAt) else numbers)[operand.index]
                stays = self.computes_in is None or tensor.dtype is torch.bool
                given[place] = tensor if stays else tensor.to(self.computes_in)
        return call(self.meaning, given, self.keywords).to(self.dtype)


def call(meaning: Meaning, operands: Sequence[Any], keywords: Sequence[str]) -> Tensor:
    cut = len(operands) - len(keywords)
    return meaning.function(*operands[:cut], **dict(zip(keywords, operands[cut:], strict=True)))


@dataclasses.dataclass(frozen=True)
class Recipe:
    device: torch.device
    forms: tuple[TensorForm, ...]
    instructions: tuple[Instruction, ...]
    numbers: int

    def __post_init__(self) -> None:
        """A write replaces one value, so any other view of its memory must not be used again."""
        memory, stale = {index: index for index in range(len(self.forms))}, set[int]()
        for instruction in self.instructions:
            target, reads = instruction.target, instruction.reads
            stale_read = stale.intersection(reads)
            if instruction.meaning.in_place:
                stale |= {v for v, owner in memory.items() if owner == memory[target]} - {target}
            else:
                is_view = instruction.meaning.effect is Effect.VIEW
                memory[target] = memory[reads[0]] if is_view else target
            if stale_read or min(stale, default=len(self.forms)) < len(self.forms):
                raise Untraceable("it writes to a tensor through a view")

    @property
    def is_flat(self) -> bool:
        return self.forms[0].shape is None

    @property
    def is_narrow(self) -> bool:
        return any(instruction.dtype.itemsize == 2 for instruction in self.instructions)

    @functools.cached_property
    def written(self) -> list[int]:
        targets = {GRADIENT, *(instruction.target for instruction in self.instructions)}
        return sorted(target for target in targets if target < len(self.forms))

    def apply(self, skip: Tensor, factor: Tensor, row: Tensor, *tensors: Tensor) -> None:
        """`tensors` are those of one weight after another, and `row` holds the hyperparameters."""
        size, numbers = len(self.forms), [row[at] for at in range(self.numbers)]
        is_compiled = self.device.type not in LAZY_DEVICES
        olds = [tensors[start : start + size] for start in range(0, len(tensors), size)]
        news = [dict(enumerate(old)) for old in olds]
        for values in news:
            gradient = values[GRADIENT]
            exact = torch.promote_types(gradient.dtype, torch.float32)
            values[GRADIENT] = (gradient.to(exact) * factor.to(exact)).to(gradient.dtype)
        scalars, sizes = self._scalars(olds, numbers), dict[int, int]()
        for place, instruction in enumerate(self.instructions):
            if place in scalars[0]:
                results = [known[place] for known in scalars]
            else:
                results = [instruction.run(values, numbers) for values in news]
                sizes[instruction.target] = 1 + sum(sizes.get(at, 1) for at in instruction.reads)
            if sizes.get(instruction.target, 1) > _LARGEST_EXPRESSION and is_compiled:
                results, sizes[instruction.target] = updating.computed_now(results), 1
            for values, result in zip(news, results, strict=True):
                values[instruction.target] = result
        if not is_compiled:
            for index, new in [(index, news[0][index].clone()) for index in self.written]:
                select_lazily([tensors[index]], [new], skip == 0)
            return
        pairs = list(zip(olds, news, strict=True))
        # Select, never multiply: NaN times zero is NaN.
        chosen = {
            index: updating.computed_now([torch.where(skip, a[index], b[index]) for a, b in pairs])
            for index in self.written
        }
        for index, results in chosen.items():
            for old, result in zip(olds, results, strict=True):
                old[index].copy_(result)

    def _scalars(
        self, weights: Sequence[Sequence[Tensor]], numbers: Sequence[Tensor]
    ) -> list[dict[int, Tensor]]:
        """For each weight and by the place of the operation, what follows from its counts alone.

        Inductor would otherwise compute a bias correction again for each element.
        """
        found: list[dict[int, Tensor]] = [{} for _ in weights]
        if not self.is_flat:
            return found
        values = [dict(enumerate(tensors)) for tensors in weights]
        made_by, stored = dict[int, int](), set[int]()
        for place, instruction in enumerate(self.instructions):
            if not instruction.is_scalar:
                stored |= {made_by[index] for index in instruction.reads if index in made_by}
                continue
            made_by[instruction.target] = place
            for own, results in zip(values, found, strict=True):
                own[instruction.target] = results[place] = instruction.run(own, numbers)
        places = [(results, place) for results in found for place in sorted(stored)]
        if places and self.device.type not in LAZY_DEVICES:
            copies = updating.computed_now([results[place] for results, place in places])
            for (results, place), copy in zip(places, copies, strict=True):
                results[place] = copy
        return found
