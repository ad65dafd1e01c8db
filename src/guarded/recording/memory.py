"""Keep the inputs of a run for replay, within `replay_bytes`.

A number is a hard limit. By default, inputs are kept until the run's backward is over, since
autograd holds nearly all of them that long anyway. Those that must then wait for a late verdict
share an allowance that is small beside the memory of a step.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.recording.program import Program

_SHARE_OF_A_STEP = 0.012
_LEAST_ALLOWANCE = 256 * 1024


class Kept:
    """The inputs and random state of one run. Counts against the limit for as long as it lives."""

    __slots__ = ("charged", "inputs", "random_states", "size")

    total = 0

    def __init__(self, inputs: list[Any], size: int, devices: Sequence[torch.device]) -> None:
        self.inputs, self.size, self.charged = inputs, size, False
        self.random_states: dict[torch.device, Tensor] = {}
        for device in devices:
            self.random_states[device] = generator_of(device).get_state()

    def charge(self, limit: float) -> bool:
        if not self.charged and Kept.total + self.size <= limit:
            Kept.total += self.size
            self.charged = True
        return self.charged

    def __del__(self) -> None:
        if self.charged:
            type(self).total -= self.size


class Loose:
    """What is kept of a run, with weak references to its activations."""

    def __init__(self, kept: Kept, program: Program, inputs: Sequence[Any]) -> None:
        self.inputs, self.size, self.random_states = (
            list(kept.inputs),
            kept.size,
            kept.random_states,
        )
        self.weak = [index for index in program.varying if isinstance(inputs[index], Tensor)]
        for index in self.weak:
            self.inputs[index] = weakref.ref(inputs[index])

    def firm(self) -> Kept | None:
        """None unless someone else has held them all, as a checkpoint holds its inputs."""
        inputs = list(self.inputs)
        for index in self.weak:
            if (value := inputs[index]()) is None:
                return None
            inputs[index] = value.detach()
        kept = Kept(inputs, self.size, ())
        kept.random_states = self.random_states
        return kept


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]  # type: ignore[no-any-return]


def allowance(program: Program, step_bytes: int) -> float:
    limit = program.options.replay_bytes
    return max(_LEAST_ALLOWANCE, _SHARE_OF_A_STEP * step_bytes) if limit is None else limit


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
    kept = Kept(held, size, program.random_devices)
    if limit is not None or program.recycles_outputs:
        if not kept.charge(allowance(program, step_bytes)):
            return None
        for index in program.varying if program.recycles_outputs else ():
            if isinstance(held[index], Tensor):
                held[index] = held[index].clone()
    return kept
