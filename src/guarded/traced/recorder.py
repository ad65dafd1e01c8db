"""Record the runs of instrumented graphs, and hand them to the safe points."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import engine, frames
from guarded.records.memory import keep
from guarded.records.record import RECORD, Batch
from guarded.records.verdict import Verdict
from guarded.runtime import calls, pending
from guarded.traced import gradients
from guarded.traced.runs import TracedRun
from guarded.traced.source import source_of

_CONSTANTS = {"0": False, "1": True, "n": None, "?": None}


class _Thread(threading.local):
    inputs: Sequence[Any] | None = None
    batched = False


_thread = _Thread()


@contextlib.contextmanager
def given(inputs: Sequence[Any] | None, batched: bool = False) -> Iterator[None]:
    """In eager code, the way in for what an operator cannot take."""
    before = _thread.inputs, _thread.batched
    _thread.inputs, _thread.batched = inputs, batched
    try:
        yield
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
    source, (step, root, _) = source_of(key), calls.join_step()
    streams: dict[str, Iterator[Any]] = {"i": iter(integers), "f": iter(floats)}
    streams["t"] = streams["g"] = iter(tensors)
    values = [next(streams[kind]) if kind in streams else _CONSTANTS[kind] for kind in kinds]
    run = TracedRun(source.programs[False], step, None, source=source, autocast=autocast)
    if not engine.in_backward():  # a recomputation runs outside the call of the whole model
        source.root = None if root is None else weakref.ref(root)
    run.root = source.root
    run.trained = [index for index, kind in enumerate(kinds) if kind == "g"]
    run.computed = [i for i, v in enumerate(values) if isinstance(v, Tensor) and v.grad_fn]
    if engine.in_backward():  # the inputs of a recomputation only look like leaves
        run.computed = [i for i in run.trained if not isinstance(values[i], torch.nn.Parameter)]
    else:
        gradients.close_abandoned(step.thread)
    run.state = [
        value if node.op == "get_attr" or (i in run.trained and i not in run.computed) else None
        for i, (node, value) in enumerate(zip(source.inputs, values, strict=True))
    ]
    run.uses_float16 = torch.float16 in (autocast, *(tensor.dtype for tensor in tensors))
    if _thread.batched:
        run.caveat = "the graph ran under vmap"
    elif _thread.inputs is not None:
        others = zip(kinds, _thread.inputs, values, strict=True)
        _keep(run, [raw if kind == "?" else value for kind, raw, value in others], source.changed)
    elif any(k == "?" and n.op == "placeholder" for k, n in zip(kinds, source.inputs, strict=True)):
        run.caveat = "a compiled graph cannot keep an input that is neither a tensor nor a number"
    else:  # compiled code may use the memory of its activations again
        _keep(run, values, [*source.changed, *range(len(run.program.inputs))])
    ticket = new_ticket()
    setattr(ticket.untyped_storage(), RECORD, run)
    run.context = weakref.ref(ticket.untyped_storage())
    return ticket


def finish(ticket: Tensor, verdict: Tensor, losses: list[int], trains: bool) -> None:
    run: TracedRun = getattr(ticket.untyped_storage(), RECORD)
    source, step = run.source, run.step
    program = run.program = source.programs[trains]
    program.uses_float16 |= run.uses_float16
    run.verdict = Verdict(verdict.clone())
    step.runs.append(weakref.ref(run))
    if engine.in_backward():  # a recomputation, judged the first time
        gradients.join(step.thread)
        return
    ends_step = source.has_gradients or not (trains or engine.in_function_forward())
    run.losses = source.losses if source.has_gradients else losses
    if ends_step and not source.has_gradients:
        run.finals = sorted(program.probed_results)
    step.finished |= ends_step or bool(losses)
    if not trains and not run.arrived():
        run.await_verdict(step.bytes)
    if run.losses or run.finals or program.updates_state or source.has_gradients:
        pending.submit(Batch([run], backward=source.has_gradients, trains=not ends_step))
    if ends_step:
        safe_point = functools.partial(pending.safe_point, step.thread)
        compiled_call = frames.read_stack(sys._getframe())[0]
        if compiled_call is None:
            safe_point()
        else:
            frames.on_return(compiled_call, safe_point)


def enter_backward(key: str, ticket: Tensor, tangents: list[Tensor | None]) -> None:
    source = source_of(key)
    run = getattr(ticket.untyped_storage(), RECORD, None)
    if run is None:
        run = TracedRun(source.programs[True], calls.current_step(), None, source=source)
        run.caveat = "a hook on saved tensors has dropped the record of the forward"
    gradients.enter(run, tangents)


def _keep(run: TracedRun, values: list[Any], fleeting: Sequence[int]) -> None:
    program = run.program
    devices = {torch.device("cpu"), *(v.device for v in values if isinstance(v, Tensor))}
    program.random_devices = [device for device in devices if device.type in ("cpu", "cuda", "xpu")]
    given_bytes = sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))
    run.step.bytes += max(program.footprint, given_bytes)  # a symbolic trace has no footprint
    run.kept = keep(program, values, run.step.bytes)
    if run.kept is not None:
        run.kept.copy(set(fleeting))
