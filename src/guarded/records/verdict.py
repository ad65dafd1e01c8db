"""Bring readings from the device to the host without waiting for them."""

import dataclasses
import math
import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

LAZY_DEVICES = ("lazy", "xla", "hpu")
_HAVE_EVENTS = ("cuda", "xpu")
_MOST_SIZES = 64
VECTOR, _DEVICE = operator.attrgetter("vector"), operator.attrgetter("device")

clock: Any = None  # set by `guarded.testing.held_back`

_lock = threading.Lock()
_slots: dict[tuple[torch.device, int], list[tuple[Tensor, Any]]] = {}  # free ones, by size


class Readings:
    """The numbers of one record's probes. They reach the host as a part of a verdict."""

    __slots__ = ("clean", "start", "values", "vector", "verdict")

    start: int  # where they lie in the verdict

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector
        self.verdict: Verdict | None = None
        self.values: list[float] | None = None
        self.clean = False  # they were read at once, and no probe has fired
        if clock is None and vector.is_cpu:
            self.values = values = vector.tolist()
            self.clean = math.isfinite(sum(values))

    def read(self) -> list[float]:
        """Waits unless their verdict has arrived. So does `fired`."""
        if self.values is None:
            verdict = self.verdict or Verdict(self.vector, [self])
            self.values = verdict.values()[self.start : self.start + self.vector.shape[0]]
        return self.values

    def fired(self) -> list[int]:
        if self.clean or math.isfinite(sum(values := self.values or self.read())):
            return []
        return [index for index, value in enumerate(values) if not math.isfinite(value)]


class Verdict:
    """One vector on its way to the host. The only place where a healthy step reads a tensor."""

    def __init__(self, vector: Tensor, parts: Sequence[Readings] = (), start: int = 0) -> None:
        """`parts` lie in the vector one after another, from `start` on."""
        self._values: list[float] | None = None
        self._host = vector
        self._event: Any = None
        self._free: list[tuple[Tensor, Any]] = []
        for part in parts:
            if part.verdict is None:
                part.verdict, part.start = self, start
            start += part.vector.shape[0]
        device = vector.device
        if clock is None and device.type == "cpu":
            self._values = vector.tolist()
        elif device.type == "cpu" or device.type in _HAVE_EVENTS:
            if len(_slots) > _MOST_SIZES:
                _slots.clear()
            with _lock:
                self._free = _slots.setdefault((device, vector.shape[0]), [])
                self._host, self._event = self._free.pop() if self._free else _new_slot(vector)
            self._host.copy_(vector, non_blocking=True)
            if device.type == "cpu":
                self._event = _Delay(clock, clock.now + clock.delay)
            else:
                self._event.record(torch.accelerator.current_stream(device))

    @classmethod
    def of(cls, values: list[float]) -> "Verdict":
        """One that is on the host already."""
        verdict = cls.__new__(cls)
        verdict._values = values
        return verdict

    def arrived(self) -> bool:
        """Never true on a lazy device, which would have to run to tell."""
        if self._values is None and self._event is not None and self._event.query():
            self._take()
        return self._values is not None

    def values(self) -> list[float]:
        """Waits unless the verdict has arrived."""
        if self._values is None:
            if self._event is not None:
                self._event.synchronize()
            self._take()
        return self._values  # type: ignore[return-value]

    def _take(self) -> None:
        with _lock:
            if self._values is None:
                self._values = (self._host if self._event else self._host.cpu()).tolist()
                self._free.append((self._host, self._event))


def joined(vectors: Sequence[Tensor], device: torch.device) -> Tensor:
    if set(map(_DEVICE, vectors)) == {device}:
        return vectors[0] if len(vectors) == 1 else torch.cat(list(vectors))
    # A copy to the host must block, or it would be read before it is written.
    return torch.cat([v if v.device == device else v.to(device, None, v.is_cpu) for v in vectors])


def reads_at_once(device: torch.device) -> bool:
    return clock is None and device.type == "cpu"


def is_capturing() -> bool:
    """Whether operators go into a CUDA graph, whose replays run none of our Python."""
    if clock is not None and clock.capturing:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_idle(device: torch.device) -> bool:
    """Whether a read would find nothing to wait for."""
    if device.type in _HAVE_EVENTS:
        return torch.accelerator.current_stream(device).query()
    return reads_at_once(device)


def finish_all_streams(device: torch.device) -> None:
    if device.type in _HAVE_EVENTS:
        torch.accelerator.synchronize(device)


def _new_slot(vector: Tensor) -> tuple[Tensor, Any]:
    """Pinned memory and its event. Both are used again once the verdict has been read."""
    with torch.inference_mode(False):
        host = torch.empty(
            vector.shape, dtype=vector.dtype, device="cpu", pin_memory=not vector.is_cpu
        )
    return host, None if vector.is_cpu else torch.Event(vector.device)


@dataclasses.dataclass
class _Delay:
    """An event of the test clock."""

    clock: Any
    due: int

    def query(self) -> bool:
        return self.clock.now >= self.due  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        self.clock.waits += self.clock.now < self.due
