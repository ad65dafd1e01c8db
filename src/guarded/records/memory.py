"""Keep the inputs of a run for replay, within `replay_bytes`.

A number is a hard limit. By default, inputs are kept until the run's backward is over, since
autograd holds nearly all of them that long anyway. Those that must then wait for a late verdict
share an allowance that is small beside the memory of a step.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.records.program import Program

_SHARE_OF_A_STEP = 0.012
_LEAST_ALLOWANCE = 256 * 1024
_SHARE_FOR_SPIKES, _LEAST_FOR_SPIKES = 0.05, 64 * 2**20

# Those who may want to replay a finite step, to find the samples behind a spike.
finite_steps_wanted: set["weakref.ref[Any]"] = set()

# By `replay_bytes`: the size of each `Kept` that counts. It leaves when that is freed.
accounts: dict[int | None, dict["weakref.ref[Kept]", int]] = collections.defaultdict(dict)


class _View(NamedTuple):
    """A tensor without its autograd history, which may come to hold the record that holds this."""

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
            strides = value.strides if type(value) is _View else value.stride()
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
            if type(value) is _View:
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


class Invocation(Kept):
    """An outermost call with eager code in it. `held` has the tensors among its arguments."""

    target: Any  # the module or function; None once the arguments have been let go
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    versions: list[int]  # of those tensors
    inference: bool  # it ran under `inference_mode`
    autocast: tuple[str, torch.dtype] | None
    owner: Any = None  # an object that is no module, and in whose attributes the call keeps notes


Memory = list[Kept]  # holds one, until that is let go


def _restored(value: Any) -> Any:
    if type(value) is _View:
        empty = torch.empty(0, dtype=value.dtype, device=value.storage.device)
        return empty.set_(value.storage, value.offset, value.shape, value.strides)
    if type(value) is _Relaid:
        return value.copy.new_empty_strided(value.copy.shape, value.strides).copy_(value.copy)
    return value.clone_state() if isinstance(value, torch.Generator) else value


def keep_finite_steps(owner: object) -> None:
    """For as long as `owner` lives. The default allowance is then larger too."""
    finite_steps_wanted.add(weakref.ref(owner, finite_steps_wanted.discard))


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]  # type: ignore[no-any-return]


def keep(program: Program, inputs: Sequence[Any], step_bytes: int) -> Memory:
    limit = program.options.replay_bytes
    if limit == 0:
        return []
    # A backward's other inputs were saved by the forward, and its replay makes them again.
    held: list[Any] = [None] * len(inputs) if program.backward else list(inputs)
    size = 0
    for index in program.varying:
        value = held[index] = inputs[index]
        if isinstance(value, Tensor):
            size += value.numel() * value.element_size()
            if value.requires_grad and index in program.dense:
                place = value.storage_offset(), value.shape, value.stride()
                held[index] = tuple.__new__(_View, (value.untyped_storage(), value.dtype, *place))
            elif value.requires_grad:
                held[index] = value.detach()
        elif type(value) is torch.Generator:
            held[index] = value.clone_state()  # a replay must not advance the real one
    kept = Kept(held, size)
    if program.random_devices:
        kept.random_states = {d: generator_of(d).get_state() for d in program.random_devices}
    memory = [kept]
    if limit is not None or program.recycles_outputs:
        charge(limit, step_bytes, memory)
        if memory and program.recycles_outputs:
            kept.copy(program.varying)
    return memory


def charge(limit: int | None, step_bytes: int, *cells: Memory) -> None:
    """From now on these inputs live for replay alone. Let go of those that there is no room for."""
    account = accounts[limit]
    room = max(_LEAST_ALLOWANCE, _SHARE_OF_A_STEP * step_bytes) if limit is None else limit
    if limit is None and finite_steps_wanted:
        room = max(_LEAST_FOR_SPIKES, _SHARE_FOR_SPIKES * step_bytes)
    room -= sum(account.values())
    for memory in cells:
        if memory and weakref.ref(memory[0]) not in account:
            if memory[0].size <= room:
                account[weakref.ref(memory[0], account.pop)] = memory[0].size
                room -= memory[0].size
            else:
                memory.clear()
