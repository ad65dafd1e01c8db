"""Record probes of values and gradients that no graph has probed."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from guarded.blame.eager import stretch
from guarded.compiler import engine
from guarded.compiler.signature import Argument, Signature
from guarded.options import Options
from guarded.passes import graphs, readings
from guarded.passes.plan import Probe, Role
from guarded.records.allowance import charge, keep
from guarded.records.entry import Entry
from guarded.records.program import Program
from guarded.records.record import RECORD, Call, Link, Record, eager_nodes, stand_in
from guarded.runtime import norms


def probe_value(
    value: Tensor, call: Call, options: Options, name: str, module: Any = None
) -> Record:
    """As the run of a graph that only returns it."""
    program, step = _cached(_identity, name, options), call.step
    memory = [] if call.captured else keep(program, [value], step)
    charge(options.replay_bytes, step, memory)
    node: Any = value.grad_fn
    if node is not None:
        # To hold the node of a loss that gets no backward would hold all that it has saved.
        nodes = eager_nodes(node)
        node = stand_in(nodes)
        step.stretch = stretch.of_nodes(nodes) if memory else None
    sources = [(0, *Link(weakref.ref(value), node, from_caller=False))]
    found = readings.pack([readings.peak(value)])
    record = Record(program, call, found, memory, state=[None], module=module, sources=sources)
    step.add(record)
    return record


def probe_gradients(
    leaves: Sequence[Tensor], like: Record, vector: Tensor | None = None, **fields: Any
) -> Record:
    """The gradients of leaves: those in `.grad`, unless `vector` has a reading of each."""
    if vector is None:
        gradients: list[Any] = [leaf.grad for leaf in leaves]
        vector = norms.norms_of(gradients, 2, norms.main_device(gradients))
    float16 = any(r.program.uses_float16 for r in (like, *fields.get("companions", ())))
    program = _cached(_gradients, len(leaves), like.program.options, float16)
    return Record(program, like.call, vector, [], state=leaves, **fields)


def leaves_behind(entry: Entry, starts: Sequence[Any]) -> list[Tensor]:
    """Those that these autograd nodes reach through eager code. Notes if some may be hidden."""
    leaves = []
    for node in engine.upstream(starts, RECORD):
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        elif type(node).__name__ == engine.REENTRANT_CHECKPOINT:
            entry.opaque = True
    return leaves


def _cached(make: Callable[..., Program], *arguments: Any) -> Program:
    try:
        return make(*arguments)
    except TypeError:  # `on_fault` is a callable that cannot be hashed
        return make.__wrapped__(*arguments)  # type: ignore[attr-defined, no-any-return]


@functools.lru_cache(maxsize=64)
def _gradients(count: int, options: Options, float16: bool) -> Program:
    roles = [Role.GRADIENT] * count
    return Program.of_readings(roles, options, backward=True, uses_float16=float16)


@functools.lru_cache(maxsize=64)
def _identity(name: str, options: Options) -> Program:
    gm, [node] = graphs.identity([name])
    signature = Signature(arguments={node: 0}, results=[(0, node)])
    probes = [Probe(node.name, Role.RESULT, 0)]
    return Program(gm, signature, probes, options, arguments=[Argument(f"L['{name}']")])
