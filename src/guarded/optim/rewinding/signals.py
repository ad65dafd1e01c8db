"""What a rank tells the others for the sake of rewinding. It travels in each step's all-reduce."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from guarded.devices import widest_dtype
from guarded.optim.decisions import Notes
from guarded.optim.rewinding.rows import Reason
from guarded.optim.sharing import constant
from guarded.records.verdict import is_capturing
from guarded.runtime import capture


class Said(NamedTuple):
    """By one rank, or by any of them. A `Row` ends with these fields."""

    is_held: bool
    blames_the_weights: bool
    follows_a_load: bool
    rate: float  # once it is reduced, that of all ranks together
    alarm: Reason | None

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Said":
        is_held, blames, follows, rate, *flags = numbers
        alarms = (reason for reason, flag in zip(Reason, flags, strict=False) if flag)
        return cls(bool(is_held), bool(blames), bool(follows), rate, max(alarms, default=None))

    def numbers(self) -> list[float]:
        return list(map(float, [*self[:-1], *(self.alarm is reason for reason in Reason)]))


class Signals:
    """They stay in the same memory, so that a captured step reads the present ones."""

    def __init__(self) -> None:
        self._said: Said | None = None
        self._said_factor = 1.0
        self._vector = self.factor = torch.zeros(0, device="cpu")

    def send(self, said: Said, factor: float, device: torch.device) -> None:
        """An operator runs only for a number that has changed."""
        if self._said is None or self._vector.device != device:
            with torch.inference_mode(False):
                self._vector = constant(said.numbers(), widest_dtype(device), device)
                self.factor = constant([factor], torch.float32, device)[0]
        elif is_capturing():
            capture.hold_forever(self._vector, self.factor)
            return
        elif (said, factor) != (self._said, self._said_factor):
            pairs = zip(said.numbers(), self._said.numbers(), strict=True)
            for index, (new, old) in enumerate(pairs):
                if new != old:
                    self._vector[index].fill_(new)
            if factor != self._said_factor:
                self.factor.fill_(factor)
        self._said, self._said_factor = said, factor

    def notes(self, losses: Sequence[Tensor], count: int | None) -> Notes:
        """With the `count` by which to divide the sum of the `losses`, if ranks share the step."""
        assert self._said is not None
        hold = self._vector[:1] if self._said.is_held or is_capturing() else None
        if count is None:
            return Notes([self._vector], hold)
        zero, number = _counts(count, self._vector.device)
        capture.held(number)
        total = losses[0] if len(losses) == 1 else zero
        if len(losses) > 1:
            total = torch.cat(list(losses)).sum(0, keepdim=True)
        return Notes([self._vector, total, number], hold)


@functools.lru_cache(maxsize=256)
def _counts(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    both = constant([0.0, count], widest_dtype(device), device)
    return both[:1], both[1:]
