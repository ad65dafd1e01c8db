"""Keep the inputs of a run for replay, within `replay_bytes`.

A number is a hard limit. By default, inputs are kept until the run's backward is over, since
autograd holds nearly all of them that long anyway. Those that must then wait for a late verdict
share an allowance that is small beside the memory of a step.
"""

import collections
import dataclasses
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.records.program import Program

_SHARE_OF_A_STEP = 0.012
_LEAST_ALLOWANCE = 256 * 1024


class Account:
    total = 0  # bytes


accounts: dict[int | None, Account] = collections.defaultdict(Account)  # by `replay_bytes`


@dataclasses.dataclass
class _Relaid:
    copy: Tensor
    strides: tuple[int, ...]  # of the input, on which the graph's views rely


def _bytes(value: Any) -> int:
    value = value.copy if isinstance(value, _Relaid) else value
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0


def _restored(value: Any) -> Any:
    if isinstance(value, _Relaid):
        return value.copy.new_empty_strided(value.copy.shape, value.strides).copy_(value.copy)
    return value.clone_state() if isinstance(value, torch.Generator) else value


class _Charge:
    def __init__(self, account: Account, size: int) -> None:
        self.account, self.size = account, size
        account.total += size

    def __del__(self) -> None:
        self.account.total -= self.size


class Kept:
    """The inputs and random state of one run. Once charged, it counts for as long as it lives."""

    random_states: Mapping[torch.device, Tensor] = types.MappingProxyType({})
    _charge: _Charge | None = None

    def __init__(self, inputs: list[Any], varying: Sequence[int] = ()) -> None:
        self.held, self.varying = inputs, varying

    @property
    def inputs(self) -> list[Any]:
        if not any(isinstance(value, _Relaid | torch.Generator) for value in self.held):
            return self.held
        return list(map(_restored, self.held))

    def share_saved(self, program: Program, outputs: Sequence[Any]) -> None:
        """Where Inductor saved a copy of an input in another layout, keep that copy alone."""
        for index, position in program.saved_inputs:
            strides, saved = self.held[index].stride(), outputs[position]
            if saved.stride() != strides and 0 not in strides:
                self.held[index] = _Relaid(saved, strides)

    def charge(self, allowed: tuple[Account, float]) -> bool:
        """Whether there is room for it."""
        account, limit = allowed
        if self._charge is None:
            size = sum(_bytes(self.held[index]) for index in self.varying)
            if account.total + size <= limit:
                self._charge = _Charge(account, size)
        return self._charge is not None

    def copy(self, indices: Iterable[int]) -> None:
        """For the inputs whose memory will be used again."""
        for index in indices:
            if isinstance(value := self.held[index], Tensor):
                self.held[index] = value.detach().clone()


class Loose:
    """What is kept of a run, with weak references to the memory of its activations."""

    def __init__(self, kept: Kept) -> None:
        self.inputs, self.varying = list(kept.held), kept.varying
        self.random_states = kept.random_states
        self.views = {}
        for index in kept.varying:
            value = self.inputs[index]
            if type(value) is Tensor and value.layout is torch.strided:
                storage, self.inputs[index] = value.untyped_storage(), None
                place = value.storage_offset(), value.shape, value.stride()
                self.views[index] = weakref.ref(storage), storage.nbytes(), value.dtype, place

    def firm(self) -> Kept | None:
        """None unless someone else has held them all, as a checkpoint holds its inputs."""
        inputs = list(self.inputs)
        for index, (reference, size, dtype, place) in self.views.items():
            storage = reference()
            if storage is None or storage.nbytes() != size:
                return None
            inputs[index] = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
        kept = Kept(inputs, self.varying)
        kept.random_states = self.random_states
        return kept


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]  # type: ignore[no-any-return]


def allowance(program: Program, step_bytes: int) -> tuple[Account, float]:
    limit = program.options.replay_bytes
    share = max(_LEAST_ALLOWANCE, _SHARE_OF_A_STEP * step_bytes)
    return accounts[limit], share if limit is None else limit


def keep(program: Program, inputs: Sequence[Any], step_bytes: int) -> Kept | None:
    limit = program.options.replay_bytes
    if limit == 0:
        return None
    # A backward's other inputs were saved by the forward, and its replay makes them again.
    held = [None] * len(inputs) if program.backward else list(inputs)
    for index in program.varying:
        value = held[index] = inputs[index]
        if isinstance(value, Tensor):
            if value.requires_grad:
                held[index] = value.detach()  # the autograd graph will hold this record
        elif type(value) is torch.Generator:
            held[index] = value.clone_state()  # a replay must not advance the real one
    kept = Kept(held, program.varying)
    if program.random_devices:
        kept.random_states = {d: generator_of(d).get_state() for d in program.random_devices}
    if limit is not None or program.recycles_outputs:
        if not kept.charge(allowance(program, step_bytes)):
            return None
        kept.copy(program.varying if program.recycles_outputs else ())
    return kept
