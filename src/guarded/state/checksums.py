"""Notice when a tensor that is too large to copy in every step begins to change.

A write through `.data` moves no version counter, so the values are compared now and then.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from guarded.compiler.private import version_of
from guarded.passes.readings import widest_dtype
from guarded.records.verdict import Verdict, joined
from guarded.runtime.norms import main_device
from guarded.state.slots import Slot, checksum_of

_EARLY_STEPS, _EVERY = (2, 4, 16), 64


class Checksums:
    def __init__(self) -> None:
        self.slots: dict[Slot, None] = {}
        self._asked: tuple[list[Slot], Verdict] | None = None

    def track(self, slots: list[Slot]) -> None:
        self.slots = dict.fromkeys(slots)
        self.restart([slot for slot in slots if slot.checksum is None])

    def restart(self, slots: Sequence[Slot]) -> None:
        """Their present values are the ones to compare with."""
        for slot in filter(self.slots.__contains__, slots):
            slot.checksum = checksum_of(slot.value)
            slot.version = None if slot.value.is_inference() else version_of(slot.value)

    def changed(self, step: int) -> list[Slot]:
        """After the step of this number, counted from 1.

        The host waits after the first step, and once for each tensor whose version has moved.
        """
        written = [s for s in self.slots if s.version not in (None, _version(s))]
        for slot in written:
            slot.version = None  # ask only once: DDP's broadcast writes equal values in each step
        if step == 1:  # the host has just waited for this step's verdict
            return _differing(list(self.slots), _sums(list(self.slots)).tolist())
        if written:
            return _differing(written, Verdict(_sums(written)).values())
        if self._asked is None and (step in _EARLY_STEPS or step % _EVERY == 0):
            self._asked = list(self.slots), Verdict(_sums(list(self.slots)))
        if self._asked is None or not self._asked[1].arrived():
            return []
        (slots, verdict), self._asked = self._asked, None
        return _differing(slots, verdict.values())


def _sums(slots: list[Slot]) -> Tensor:
    """For each, its checksum from before and its present one."""
    sums: list[Any] = [one for slot in slots for one in (slot.checksum, checksum_of(slot.value))]
    device = main_device(sums)
    return joined(sums, device).to(widest_dtype(device))


def _differing(slots: list[Slot], sums: list[float]) -> list[Slot]:
    return [s for s, old, new in zip(slots, sums[::2], sums[1::2], strict=True) if old != new]


def _version(slot: Slot) -> int | None:
    return None if slot.version is None else version_of(slot.value)
