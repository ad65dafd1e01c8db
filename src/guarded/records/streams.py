"""Know the stream that made a tensor, and order the work that reads it after that stream's.

Streams and events are those of the device's own module. The generic ones of `torch.accelerator`
set the current device again after each use, and that opens a context on a GPU that has none.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from guarded.compiler import accelerators, dispatch
from guarded.devices import STREAM_DEVICES


class Made(Protocol):
    vector: Any
    stream: Any


def current(device: torch.device) -> Any:
    """None if the device has no streams. It is asked in each graph's run, so it must be cheap."""
    getter, index, known = _streams_of(device)
    if getter is None:
        return None
    if (stream := known.get(handle := getter(index))) is None:
        stream = known[handle] = torch.get_device_module(device).current_stream(device)
    return stream


def of(tensor: Tensor) -> Any:
    """For a tensor that has just been made."""
    return None if tensor.is_cpu or dispatch.is_fake(type(tensor)) else current(tensor.device)


def switched_to(stream: Any) -> contextlib.AbstractContextManager[Any]:
    if stream is None or stream is current(stream.device):
        return contextlib.nullcontext()
    return _on(stream)


@contextlib.contextmanager
def _on(stream: Any) -> Iterator[None]:
    module = torch.get_device_module(stream.device)
    with module.device(stream.device), module.stream(stream):  # the first opens no context
        yield


def are_current(parts: Iterable[Made]) -> bool:
    """Whether the current streams have made them all, as in most programs."""
    last = None
    for part in parts:
        if (stream := part.stream) is not last and stream is not None:
            if stream is not current(stream.device):
                return False
            last = stream
    return True


def take_over(parts: Iterable[Made]) -> None:
    """Let the current streams read these vectors. The device waits if it must, never the host."""
    last = here = None
    for part in parts:
        if (stream := part.stream) is None:
            continue
        if stream is not last:
            last, here = stream, current(stream.device)
            if stream is not here and _can_wait_for(stream):
                here.wait_stream(stream)
        if stream is not here:
            part.vector.record_stream(here)  # or its own stream could use the memory again too soon


def beside(device: torch.device) -> Any:
    """A stream whose work overlaps with all that the current one is given from now on."""
    if (here := current(device)) is None:
        return None
    with torch.get_device_module(device).device(device):
        stream = torch.get_device_module(device).Stream(device)
    stream.wait_stream(here)
    return stream


def new_event(device: torch.device) -> Any:
    return torch.get_device_module(device).Event()


def finish_all(device: torch.device) -> None:
    if device.type in STREAM_DEVICES:
        torch.get_device_module(device).synchronize(device)


def _can_wait_for(stream: Any) -> bool:
    """A capture cannot wait for work outside it. That has ended, since a capture begins by
    waiting for the device."""
    if stream.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return True
    with switched_to(stream):
        return torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=256)
def _streams_of(device: torch.device) -> tuple[Any, int | None, dict[int, Any]]:
    """How to get the handle of the current stream, and the streams by their handles."""
    if device.type not in STREAM_DEVICES:
        return None, None, {}
    return accelerators.raw_stream_getter(device.type), device.index, {}
