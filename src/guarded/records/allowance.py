"""Keep the inputs of a run for replay, within `replay_bytes`.

A number is a hard limit. By default, inputs are kept until the run's backward is over, since
autograd holds nearly all of them that long anyway. Those that must then wait for a verdict share
an allowance that is small beside the memory of a step.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import engine
from guarded.records.memory import Kept, Memory, random_states
from guarded.records.program import Program
from guarded.records.record import Record, Step

_SHARE_OF_A_STEP, _LEAST_ALLOWANCE = 0.012, 256 * 1024
_SHARE_FOR_SPIKES, _LEAST_FOR_SPIKES = 0.05, 64 * 2**20


def keep(program: Program, inputs: Sequence[Any], step: Step) -> Memory:
    limit = program.options.replay_bytes
    if limit == 0:
        return []
    # A backward's other inputs were saved by the forward, and its replay makes them again.
    held: list[Any] = [None] * len(inputs) if program.backward else list(inputs)
    for index in program.detached:
        value = inputs[index]
        # Its autograd history may come to hold the record that holds it.
        held[index] = value.data if getattr(value, "requires_grad", False) else value
    size = program.varying_bytes
    kept = Kept(held, _measure(held, program.varying) if size is None else size)
    if program.random_devices:
        kept.random_states = random_states(program.random_devices)
    memory = [kept]
    if limit is not None or program.recycles_outputs:
        charge(limit, step, memory)
        if memory and program.recycles_outputs:
            kept.copy(program.varying)
    return memory


def _measure(held: list[Any], indices: Sequence[int]) -> int:
    size = 0
    for index in indices:
        if isinstance(value := held[index], Tensor):
            size += value.numel() * value.element_size()
        elif type(value) is torch.Generator:
            held[index] = value.clone_state()  # a replay must not advance the real one
    return size


def limit_forward(record: Record, outputs: Sequence[Any]) -> None:
    """Its inputs cost nothing only while autograd holds them too."""
    program, memory, step = record.program, record.memory, record.step
    if not memory or step.suspicious:
        return
    kept = memory[0]
    if not program.trains:
        charge(program.options.replay_bytes, step, memory)
    elif engine.saved_tensor_hooks(True) and not record.call.recomputes:
        # Checkpointing and offloading exist to free activations: hold large ones weakly.
        charge(program.options.replay_bytes, step, memory)
        if not memory:
            kept.hold_weakly(program.varying)
            memory.append(kept)
            step.held_weakly += (memory,)
    else:
        kept.share_saved(program, outputs)


def room_in(limit: int | None, step: Step) -> float:
    """The bytes that are still free."""
    history = step.history
    if limit is not None:
        room: float = limit
    elif history.want_finite_steps:
        room = max(_LEAST_FOR_SPIKES, _SHARE_FOR_SPIKES * step.bytes)
    else:
        room = max(_LEAST_ALLOWANCE, _SHARE_OF_A_STEP * step.bytes)
    return room - sum(history.accounts[limit].values())


def count(limit: int | None, step: Step, kept: Kept, size: int) -> None:
    """So many bytes are taken until `kept` is freed."""
    account = step.history.accounts[limit]
    account[weakref.ref(kept, account.pop)] = size


def charge(limit: int | None, step: Step, *cells: Memory) -> None:
    """From now on these inputs live for replay alone. Let go of those that there is no room for."""
    for memory in cells:
        if memory and weakref.ref(memory[0]) not in step.history.accounts[limit]:
            if memory[0].size <= room_in(limit, step):
                count(limit, step, memory[0], memory[0].size)
            else:
                memory.clear()
