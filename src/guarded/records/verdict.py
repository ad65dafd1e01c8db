"""Bring readings from the device to the host without waiting for them."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import dispatch
from guarded.devices import LAZY_DEVICES, STREAM_DEVICES, moved
from guarded.records import streams

_ARE_LATE = frozenset(STREAM_DEVICES + LAZY_DEVICES)
_MOST_SIZES = 64
_CPU = torch.device("cpu")

clock: Any = None  # set by `guarded.testing.held_back`

_lock = threading.Lock()


class Readings:
    """The numbers of some probes. They reach the host as a part of a verdict."""

    values: list[float] | None = None
    verdict: "Verdict | None" = None
    stream: Any = None  # that made the vector, on a device that has streams

    def __init__(self, vector: Tensor) -> None:
        self.vector: Any = vector  # None where there was nothing to probe
        self.stream = None if vector is None else streams.of(vector)

    def read(self) -> list[float]:
        """Waits unless their verdict has arrived. So does `fired`."""
        if self.vector is None:
            return []
        if self.values is None and reads_at_once(self.vector.device):
            self.values = _numbers_in(self.vector)
        if self.values is None:
            with streams.switched_to(None if self.verdict else self.stream):
                verdict = self.verdict or Verdict(self.vector, [self])
            self.values = verdict.values_of(self.vector)
        return self.values

    def fired(self) -> list[int]:
        if math.isfinite(sum(values := self.read())):
            return []
        return [index for index, value in enumerate(values) if not math.isfinite(value)]


class Verdict:
    """One vector on its way to the host. The only place where a healthy step reads a tensor."""

    _values: list[float] | None = None
    _event: Any = None
    stream: Any = None  # that copies it

    def __init__(self, vector: Tensor, parts: Sequence[Readings] = (), start: int = 0) -> None:
        """The current stream has made `vector`. `parts` lie in it in a row, from `start` on."""
        self._vectors, self._start = [part.vector for part in parts], start
        for part in parts:
            part.verdict = part.verdict or self
        self._host, device = vector, vector.device
        if reads_at_once(device) or (type(vector) is not Tensor and dispatch.is_fake(type(vector))):
            self._values = _numbers_in(vector)
        elif vector.is_cpu or device.type in STREAM_DEVICES:
            self._free = _free_slots(device, vector.dtype, vector.shape[0])
            try:
                self._host, self._event = self._free.pop()
            except IndexError:
                self._host, self._event = _new_slot(vector)
            self._host.copy_(vector, non_blocking=True)
            self.stream = None if vector.is_cpu else streams.current(device)
            self._event.record(clock if self.stream is None else self.stream)

    @classmethod
    def of(cls, values: list[float]) -> "Verdict":
        """One that is on the host already."""
        verdict = cls.__new__(cls)
        verdict._values = values
        return verdict

    def values_of(self, vector: Tensor) -> list[float]:
        start = self._starts[id(vector)]
        return self.values()[start : start + vector.numel()]

    @functools.cached_property
    def _starts(self) -> dict[int, int]:
        starts = itertools.accumulate(map(Tensor.numel, self._vectors), initial=self._start)
        return dict(zip(map(id, self._vectors), starts, strict=False))

    def arrived(self) -> bool:
        """Never true on a lazy device, which would have to run to tell."""
        return self._values is not None or (self._event is not None and self._event.query())

    def values(self) -> list[float]:
        """Waits unless the verdict has arrived."""
        if self._values is None:
            if self._event is not None:
                self._event.synchronize()
            with _lock:
                if self._values is None and self._event is None:
                    self._values = self._host.cpu().tolist()
                elif self._values is None:
                    self._values = self._host.tolist()
                    self._free.append((self._host, self._event))
        return self._values


def joined(vectors: list[Tensor], device: torch.device | None = None) -> Tensor:
    """On `device`, or else on the first accelerator among theirs."""
    is_alike = len(set(map(Tensor.get_device, vectors))) == 1  # twice as fast as `.device`
    if is_alike and (device is None or device == vectors[0].device):
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors)
    device = device or next(vector.device for vector in vectors if not vector.is_cpu)
    return torch.cat([moved(vector, device) for vector in vectors])


def reads_at_once(device: torch.device) -> bool:
    """On a CPU a read is no wait. On a device with no fast path it is the only way to be sure."""
    return clock is None if device == _CPU else device.type not in _ARE_LATE


def is_capturing() -> bool:
    """Whether operators go into a CUDA graph, whose replays run none of our Python."""
    if clock is not None and clock.capturing:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_idle(device: torch.device) -> bool:
    """Whether a read would find nothing to wait for."""
    stream = streams.current(device)
    return reads_at_once(device) if stream is None else stream.query()


def _numbers_in(vector: Tensor) -> list[float]:
    """A fake or a meta tensor has none, and so no fault."""
    if vector.is_meta or (type(vector) is not Tensor and dispatch.is_fake(type(vector))):
        return [0.0] * vector.numel()
    return vector.tolist()


@functools.lru_cache(maxsize=_MOST_SIZES)
def _free_slots(device: torch.device, dtype: torch.dtype, size: int) -> list[tuple[Tensor, Any]]:
    return []


def _new_slot(vector: Tensor) -> tuple[Tensor, Any]:
    """Pinned memory and its event. Both are used again once the verdict has been read."""
    with torch.inference_mode(False):
        host = torch.empty(
            vector.shape, dtype=vector.dtype, device="cpu", pin_memory=not vector.is_cpu
        )
    return host, _Delay() if vector.is_cpu else streams.new_event(vector.device)


class _Delay:
    """An event of the test clock."""

    def record(self, clock: Any) -> None:
        self.clock, self.due = clock, clock.now + clock.delay

    def query(self) -> bool:
        return self.clock.now >= self.due  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        self.clock.waits += self.clock.now < self.due
