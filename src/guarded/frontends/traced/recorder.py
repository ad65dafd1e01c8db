"""Record the runs of instrumented graphs, and hand them to the safe points."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import engine, frames
from guarded.frontends.traced import gradients
from guarded.frontends.traced.explaining import explain_forward
from guarded.frontends.traced.replay import Circumstances
from guarded.frontends.traced.source import source_of
from guarded.records.allowance import charge, keep
from guarded.records.entry import Entry
from guarded.records.memory import Memory
from guarded.records.program import Program
from guarded.records.record import RECORD, Call, Record
from guarded.records.verdict import reads_at_once
from guarded.runtime import calls, pending, steps

_CONSTANTS = {"0": False, "1": True, "n": None, "?": None}


class _OpenCalls(threading.local):
    inputs: Sequence[Any] | None = None
    batched = False


_thread = _OpenCalls()


def with_inputs(inputs: Sequence[Any] | None, op: Callable[..., Tensor], *args: Any) -> Tensor:
    """In eager code, the way in for what an operator cannot take. None stands for vmap."""
    before = _thread.inputs, _thread.batched
    _thread.inputs, _thread.batched = inputs, inputs is None
    try:
        return op(*args)
    finally:
        _thread.inputs, _thread.batched = before


def new_ticket() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def begin(
    key: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[float],
    kinds: str,
    autocast: torch.dtype | None,
) -> Tensor:
    source, call = source_of(key), calls.join_eagerly()[0]
    streams: dict[str, Iterator[Any]] = {"i": iter(integers), "f": iter(floats)}
    streams["t"] = streams["g"] = iter(tensors)
    values = [next(streams[kind]) if kind in streams else _CONSTANTS[kind] for kind in kinds]
    trained = [index for index, kind in enumerate(kinds) if kind == "g"]
    if engine.in_backward():
        # A recomputation runs outside the model's call, on inputs that only look like leaves.
        call.root = source.root
        computed = [i for i in trained if not isinstance(values[i], torch.nn.Parameter)]
    else:
        source.root = call.root
        computed = [i for i, v in enumerate(values) if isinstance(v, Tensor) and v.grad_fn]
        gradients.close_abandoned(call.step.thread)
    state = [
        value if node.op == "get_attr" or (i in trained and i not in computed) else None
        for i, (node, value) in enumerate(zip(source.inputs, values, strict=True))
    ]
    program, caveat = source.programs[False, False], None
    memory: Memory = []
    if _thread.batched:
        caveat = "the graph ran under vmap"
    elif _thread.inputs is not None:
        others = zip(kinds, _thread.inputs, values, strict=True)
        values = [raw if kind == "?" else value for kind, raw, value in others]
        memory = _keep(program, call, values, source.changed)
    elif any(k == "?" and n.op == "placeholder" for k, n in zip(kinds, source.inputs, strict=True)):
        caveat = "a compiled graph cannot keep an input that is neither a tensor nor a number"
    else:  # compiled code may use the memory of its activations again
        memory = _keep(program, call, values, [*source.changed, *range(len(program.inputs))])
    float16 = torch.float16 in (autocast, *(tensor.dtype for tensor in tensors))
    how = Circumstances(source, autocast, trained, computed, caveat)
    ticket = new_ticket()
    setattr(ticket.untyped_storage(), RECORD, (call, how, memory, state, float16))
    return ticket


def finish(
    ticket: Tensor, verdict: Tensor, losses: list[int], tangents: list[int], trained: int
) -> None:
    """Of the `trained` results, `losses` have one element, and these places among `tangents`."""
    storage, trains = ticket.untyped_storage(), trained > 0
    call, how, memory, state, float16 = getattr(storage, RECORD)
    source, step = how.source, call.step
    program, readings = source.programs[trains, float16], verdict.clone()
    explain, context = functools.partial(explain_forward, how), weakref.ref(storage)
    record = Record(program, call, readings, memory, state=state, context=context, explain=explain)
    setattr(storage, RECORD, (record, how))
    step.add(record)
    if engine.in_backward():  # a recomputation, judged the first time
        gradients.join(step.thread)
        return
    ends_step = source.has_gradients or not (trains or engine.in_function_forward())
    record.losses = tuple(source.losses if source.has_gradients else losses)
    if trained > 1 and not source.has_gradients:  # a backward will show which of them are used
        record.losses, record.finals = (), losses
        record.numbers = dict(zip(tangents, losses, strict=False))
    if ends_step and not source.has_gradients:
        record.finals = sorted(program.probed_results)
    step.finished |= ends_step or bool(losses)
    if not trains and not reads_at_once(verdict.device):
        charge(program.options.replay_bytes, step, memory)
    if record.losses or record.finals or program.updates_state or source.has_gradients:
        pending.submit(Entry([record], backward=source.has_gradients, trains=not ends_step))
    if ends_step:
        safe_point = functools.partial(pending.safe_point, step.thread, just_ended=step)
        if (compiled_call := frames.outermost_compiled_call()) is None:
            safe_point()
        else:
            frames.on_return(compiled_call, safe_point)


def enter_backward(key: str, ticket: Tensor, tangents: list[Tensor | None]) -> None:
    source = source_of(key)
    record, how = getattr(ticket.untyped_storage(), RECORD, (None, None))
    if record is None or how is None:
        record = Record(source.programs[True, False], Call(steps.current()), None, [])
        caveat = "a hook on saved tensors has dropped the record of the forward"
        how = Circumstances(source, caveat=caveat)
    record.losses += tuple(i for at, i in record.numbers.items() if tangents[at] is not None)
    gradients.enter(record, how, tangents)


def _keep(program: Program, call: Call, values: list[Any], fleeting: Sequence[int]) -> Memory:
    devices = {torch.device("cpu"), *(v.device for v in values if isinstance(v, Tensor))}
    program.random_devices = list(devices)
    given_bytes = sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))
    call.step.bytes += max(program.footprint, given_bytes)  # a symbolic trace has no footprint
    memory = [] if call.captured else keep(program, values, call.step)
    for kept in memory:
        kept.copy(set(fleeting))
    return memory
