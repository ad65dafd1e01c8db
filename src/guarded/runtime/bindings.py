"""What is worked out once for a graph and the weights that it runs with, and not in each step."""

import collections
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from guarded.compiler import frames, parallel, private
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
        self.is_told_by_weights = False  # no other module of its model holds them all
        self.owners: object = None  # the protected optimizers that have been told of it
        self.needs_stamps = True  # see `fused_norms.py`
        self.lives: list[object] = []  # weak references, which end it with a weight or its model
        # Learnt from its last call that looked at the whole stack.
        self.depth = 0  # of the outermost call
        self.is_from_the_top = False  # no function of its compiled call runs eagerly around it
        self.is_whole = False  # it is all that its compiled call does
        self.finals: Sequence[int] = ()  # of that call, if it has no gradients


def known(program: Program, arguments: Sequence[Any]) -> Binding | None:
    """One that needs no look at the stack, since its weights tell which module it serves."""
    runtime = core.runtime
    binding = runtime.bindings.get((program, *map(id, program.state_among(arguments))))
    if binding is None or not binding.is_whole or binding.owners is not runtime.owners:
        return None
    return binding  # type: ignore[no-any-return]


def find(
    program: Program, call: Call, module: Any, arguments: Sequence[Any], depth: int
) -> Binding:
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
        root = None if call.root is None else call.root()
        parallel.note_ddps([] if root is None else [root])
        binding.is_told_by_weights = _has_its_own(module and module(), root, state)
        drop = functools.partial(_drop, runtime.bindings, key)
        binding.lives = [weakref.ref(v, drop) for v in (*state[:1], root) if v is not None]
    if binding.is_told_by_weights and not call.recomputes:
        runtime.bindings[key[:-2]] = binding
    if binding.owners is not runtime.owners and not call.captured:
        binding.owners = runtime.owners
        with torch.no_grad():
            for owner in runtime.live_owners():
                owner.keeper.meet(program, arguments, call.root)
    may_be_whole = not (program.is_part or call.recomputes or call.records)
    if call.frame is not None and may_be_whole:
        binding.depth, binding.is_from_the_top = depth, frames.is_traced_from_the_top(call.frame)
    return binding


def _has_its_own(module: Any, root: nn.Module | None, state: Sequence[Any]) -> bool:
    if root is None or module is None or module is root:
        return bool(state) and module is root
    inside, in_all = _times_held(module), _times_held(root)
    return any(0 < inside[key] == in_all[key] for key in map(id, state))


def _times_held(module: nn.Module) -> collections.Counter[int]:
    tables = (private.parameters_of, private.buffers_of)
    held = (table(part).values() for part in module.modules() for table in tables)
    return collections.Counter(map(id, itertools.chain(*held)))


def _drop(bindings: dict[Any, Any], key: tuple[Any, ...], _: object) -> None:
    bindings.pop(key, None)
    bindings.pop(key[:-2], None)


def add_compiled(module: nn.Module) -> None:
    core.runtime.compiled_models[module] = None
    for owner in core.runtime.live_owners():
        owner.keeper.consider([module])
