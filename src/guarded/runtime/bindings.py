"""What is worked out once for a graph and the weights that it runs with, and not in each step."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from guarded.compiler import parallel
from guarded.records.program import Program
from guarded.records.record import Call, Record, Step
from guarded.runtime import core

_MOST_BINDINGS = 2**14


class Binding:
    """What is known of one program with one set of weights. It keeps no weight alive."""

    def __init__(self, program: Program, call: Call, module: Any, arguments: Sequence[Any]) -> None:
        self.root, self.module = call.root, module
        self.ids = {index: id(arguments[index]) for index in program.state}
        self.run = Record(program, Call(Step(0, 0, []), call.root), None, [], module=module)
        self.owners: object = None  # the protected optimizers that have been told of it
        self.needs_stamps = True  # see `fused_norms.py`
        self.weight: object = None  # a weak reference, which ends the binding with that weight
        # Learnt from its last call that looked at the stack.
        self.is_whole = False  # it trains, and is all that its compiled call does
        self.is_first = False  # of the graphs in its outermost call
        self.given: Sequence[int] = ()  # the indices of the caller's own arguments, in their order


def known(program: Program, arguments: Sequence[Any]) -> Binding | None:
    """One that needs no look at the stack, since its weights tell which module it serves."""
    runtime = core.runtime
    binding = runtime.bindings.get((program, *map(id, program.state_among(arguments))))
    if binding is None or not binding.is_whole or binding.owners is not runtime.owners:
        return None
    return binding  # type: ignore[no-any-return]


def find(program: Program, call: Call, module: Any, arguments: Sequence[Any]) -> Binding:
    runtime, state = core.runtime, program.state_among(arguments)
    # The binding holds these weak references, so their ids cannot come to mean other modules.
    key = program, *map(id, state), id(call.root), id(module)
    binding: Binding | None = runtime.bindings.get(key)
    if binding is None:
        binding = Binding(program, call, module, arguments)
        if len(runtime.bindings) >= _MOST_BINDINGS:
            return binding
        runtime.bindings[key] = binding
        runtime.census.note(Record(program, call, None, [], state=arguments, module=module))
        if call.root is not None and (root := call.root()) is not None:
            parallel.note_ddps([root])
        if state:
            binding.weight = weakref.ref(state[0], functools.partial(_drop, runtime.bindings, key))
    if state and not call.recomputes:
        runtime.bindings[key[:-2]] = binding
    if binding.owners is not runtime.owners and not call.captured:
        binding.owners = runtime.owners
        with torch.no_grad():
            for owner in runtime.live_owners():
                owner.keeper.meet(program, arguments, call.root)
    if program.trains and not call.recomputes:
        places = {id(arguments[index]): index for index in program.activations}
        binding.given = [places[key] for key in call.given or () if key in places]
        binding.is_first = call.graphs == 0
    return binding


def _drop(bindings: dict[Any, Any], key: tuple[Any, ...], _: object) -> None:
    bindings.pop(key, None)
    bindings.pop(key[:-2], None)


def add_compiled(module: nn.Module) -> None:
    core.runtime.compiled_models[module] = None
    for owner in core.runtime.live_owners():
        owner.keeper.consider([module])
