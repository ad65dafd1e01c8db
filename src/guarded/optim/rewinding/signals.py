"""What a rank tells the others for the sake of rewinding. It travels in each step's all-reduce."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from guarded.devices import widest_dtype
from guarded.optim.decisions import Notes
from guarded.optim.rewinding.policy import Reason
from guarded.optim.sharing import constant
from guarded.records.verdict import is_capturing
from guarded.runtime import capture


class Said(NamedTuple):
    """By one rank, or by any of them."""

    holds: bool = False  # the step must update nothing
    blames_the_weights: bool = False  # for the last step that failed
    alarm: Reason | None = None

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Said":
        alarms = (reason for reason, flag in zip(Reason, numbers[2:], strict=False) if flag)
        return cls(bool(numbers[0]), bool(numbers[1]), max(alarms, default=None))

    def numbers(self) -> list[float]:
        return list(map(float, [*self[:2], *(self.alarm is reason for reason in Reason)]))


class Signals:
    """They stay in the same memory, so that a captured step reads the present ones."""

    def __init__(self) -> None:
        self._sent: list[float] = []
        self._vector = self.factor = torch.zeros(0, device="cpu")

    def send(self, said: Said, factor: float, device: torch.device) -> None:
        """An operator runs only if something has changed."""
        numbers = [*said.numbers(), factor]
        if is_capturing() and self._vector.device == device and self._sent:
            capture.hold_forever(self._vector, self.factor)
        elif not self._sent or self._vector.device != device:
            self._vector = constant(numbers[:-1], widest_dtype(device), device)
            self.factor, self._sent = constant([factor], torch.float32, device)[0], numbers
        elif numbers != self._sent:
            self._vector.copy_(constant(numbers[:-1], self._vector.dtype, device))
            self.factor.fill_(factor)
            self._sent = numbers

    def notes(self, losses: Sequence[Tensor], count: int | None) -> Notes:
        """With the `count` by which to divide the sum of the `losses`, if ranks share the step."""
        hold = self._vector[:1] if self._sent[0] or is_capturing() else None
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
