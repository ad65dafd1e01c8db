"""Keep the inputs of a run for replay, within `replay_bytes`.

A number is a hard limit. By default, inputs are kept until the run's backward is over, since
autograd holds nearly all of them that long anyway. Those that must then wait for a late verdict
share an allowance that is small beside the memory of a step.
"""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.recording.program import Program

_SHARE_OF_A_STEP = 0.012
_LEAST_ALLOWANCE = 256 * 1024


class Account:
    total = 0  # bytes


accounts: dict[int | None, Account] = collections.defaultdict(Account)  # by `replay_bytes`


@dataclasses.dataclass
class _Relaid:
    copy: Tensor
    strides: tuple[int, ...]  # of the input, on which the graph's views rely


def _restored(value: Any) -> Any:
    if isinstance(value, _Relaid):
        return value.copy.new_empty_strided(value.copy.shape, value.strides).copy_(value.copy)
    return value.clone_state() if isinstance(value, torch.Generator) else value


class Kept:
    """The inputs and random state of one run. Counts against the limit for as long as it lives."""

    __slots__ = ("account", "held", "random_states", "size")

    def __init__(self, inputs: list[Any], size: int, devices: Sequence[torch.device]) -> None:
        self.held, self.size = inputs, size
        self.account: Account | None = None
        self.random_states: dict[torch.device, Tensor] = {}
        for device in devices:
            self.random_states[device] = generator_of(device).get_state()

    @property
    def inputs(self) -> list[Any]:
        if not any(isinstance(value, _Relaid | torch.Generator) for value in self.held):
            return self.held
        return list(map(_restored, self.held))

    @inputs.setter
    def inputs(self, values: list[Any]) -> None:
        self.held = values

    def share_saved(self, program: Program, outputs: Sequence[Any]) -> None:
        """Where Inductor saved a copy of an input in another layout, keep that copy alone."""
        for index, position in program.saved_inputs:
            strides, saved = self.held[index].stride(), outputs[position]
            if saved.stride() != strides and 0 not in strides:
                self.held[index] = _Relaid(saved, strides)

    def charge(self, allowed: tuple[Account, float]) -> bool:
        """Whether there is room for it."""
        account, limit = allowed
        if self.account is None and account.total + self.size <= limit:
            account.total += self.size
            self.account = account
        return self.account is not None

    def __del__(self) -> None:
        if self.account is not None:
            self.account.total -= self.size


class Loose:
    """What is kept of a run, with weak references to the memory of its activations."""

    def __init__(self, kept: Kept, program: Program) -> None:
        self.inputs, self.size = list(kept.held), kept.size
        self.random_states = kept.random_states
        self.views = {}
        for index in program.varying:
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
        kept = Kept(inputs, self.size, ())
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
    size = 0
    for index in program.varying:
        value = held[index] = inputs[index]
        if isinstance(value, Tensor):
            size += value.numel() * value.element_size()
            if value.requires_grad:
                held[index] = value.detach()  # the autograd graph will hold this record
        elif type(value) is torch.Generator:
            held[index] = value.clone_state()  # a replay must not advance the real one
    kept = Kept(held, size, program.random_devices)
    if limit is not None or program.recycles_outputs:
        if not kept.charge(allowance(program, step_bytes)):
            return None
        for index in program.varying if program.recycles_outputs else ():
            if isinstance(value := held[index], Tensor):
                held[index] = value.clone()
    return kept
