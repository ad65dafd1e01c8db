"""The inputs and random state of a run, as they are kept for a replay."""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.compiler.accelerators import generator_of
from guarded.records.program import Program


class _View(NamedTuple):
    """A tensor whose storage can be held weakly."""

    storage: Any  # or a weak reference to it
    dtype: torch.dtype
    offset: Any
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, value: Tensor) -> "_View":
        place = value.storage_offset(), value.shape, value.stride()
        return cls(value.untyped_storage(), value.dtype, *place)


class _Relaid(NamedTuple):
    copy: Tensor
    strides: tuple[int, ...]  # of the input, on which the graph's views rely


@dataclasses.dataclass(eq=False)
class Kept:
    """The inputs and random state of one run."""

    held: list[Any]
    size: int = 0  # bytes that only a replay would keep alive
    random_states: Mapping[torch.device, Tensor] | None = None
    is_weak: bool = False
    went_back = False  # its backward has run

    @property
    def inputs(self) -> list[Any]:
        return list(map(_restored, self.held))

    def share_saved(self, program: Program, outputs: Sequence[Any]) -> None:
        """Where Inductor saved a copy of an input in another layout, keep that copy alone."""
        for index, position in program.saved_inputs:
            value, saved = self.held[index], outputs[position]
            strides = value.stride()
            if saved.stride() != strides and 0 not in strides:
                self.held[index] = _Relaid(saved, strides)

    def copy(self, indices: Iterable[int]) -> None:
        """For the inputs whose memory will be used again."""
        for index in indices:
            if isinstance(value := _restored(self.held[index]), Tensor):
                self.held[index] = value.detach().clone()

    def hold_weakly(self, indices: Iterable[int]) -> None:
        self.is_weak, self._sizes = True, {}
        for index in indices:
            value = self.held[index]
            if type(value) is Tensor and value.layout is torch.strided:
                value = _View.of(value)
                self._sizes[index] = value.storage.nbytes()
                self.held[index] = value._replace(storage=weakref.ref(value.storage))

    def hold_strongly(self) -> bool:
        """Fails unless someone else has held them all, as a checkpoint holds its inputs."""
        for index, size in self._sizes.items():
            storage = self.held[index].storage()
            if storage is None or storage.nbytes() != size:
                return False
            self.held[index] = self.held[index]._replace(storage=storage)
        self.is_weak = False
        return True


Memory = list[Kept]  # holds one, until that is let go


def _restored(value: Any) -> Any:
    if type(value) is _View:
        empty = torch.empty(0, dtype=value.dtype, device=value.storage.device)
        return empty.set_(value.storage, value.offset, value.shape, value.strides)
    if type(value) is _Relaid:
        return value.copy.new_empty_strided(value.copy.shape, value.strides).copy_(value.copy)
    return value.clone_state() if isinstance(value, torch.Generator) else value


def random_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """A device with no generator is left out. A replay then draws other numbers there."""
    return {d: found.get_state() for d in devices if (found := generator_of(d)) is not None}


def set_random_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if (generator := generator_of(device)) is not None:
            generator.set_state(state)
