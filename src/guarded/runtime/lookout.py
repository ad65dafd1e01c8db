"""After a fault in eager code whose step is gone: watch that code for a few steps.

A function mode sees each of the user's calls and runs it under a tracer, which makes the host wait.
It steps aside for compiled calls, so nothing is compiled again.
"""

import collections
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from guarded.blame import advice, marks, places
from guarded.blame.eager.closer import in_eager_code
from guarded.blame.finding import Finding, with_rows
from guarded.blame.tracing import report
from guarded.blame.tracing.calls import ModelTracer
from guarded.compiler import dispatch, engine, frames, targets
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.fault import Fault
from guarded.records.entry import Entry
from guarded.records.outputs import tensors_in
from guarded.records.record import Step, eager_nodes, record_of, records_behind
from guarded.records.verdict import is_capturing
from guarded.runtime import steps

STEPS = 8
_STEPS_OF_A_SAMPLER = 128  # its NaN stays to the end, so the watch must last into the next run
_MOST_CALLS = 50_000  # it may never get the chance to take itself off
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _Tracer(ModelTracer):
    keeps_culprits = True


class _Lookout(torch.overrides.TorchFunctionMode):
    def __init__(self, thread: int, feeds_back: bool) -> None:
        self.thread, self.tracer, self.feeds_back = thread, _Tracer(), feeds_back
        self.steps = _STEPS_OF_A_SAMPLER if feeds_back else STEPS
        self.seen: set[Step] = set()
        self.calls = 0
        self.is_inside = False  # a compiled call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._is_watching():
            return func(*args, **kwargs)
        self.calls += 1
        if func in _BACKWARDS and self._before_backward(tensors_in(args[0])):
            return func(*args, **kwargs)
        with self.tracer:
            return func(*args, **kwargs)

    def around_call(self) -> Callable[[], None]:
        """Dynamo calls this before each compiled call, and the result after it."""
        if threading.get_ident() != self.thread or self.is_inside or engine.in_backward():
            return lambda: None
        dispatch.remove_function_mode(self)
        self.is_inside = True
        _, args, kwargs = dispatch.call_in(frames.innermost_compiled_call())  # type: ignore[arg-type]
        made = [v for v in tensors_in([*args, *kwargs.values()]) if v.grad_fn or self.feeds_back]
        return functools.partial(self._after_call, next(self._births(made), None))

    def _after_call(self, given: Finding | None) -> None:
        self.is_inside = False
        step = steps.current()
        self.seen.add(step)
        if given is not None:
            _leave_word(step, given, self.feeds_back)
        if len(self.seen) > self.steps or self.calls >= _MOST_CALLS or _lookout is not self:
            stop()
        elif not is_capturing():
            dispatch.add_function_mode(self)

    def _is_watching(self) -> bool:
        """Only the user's code: neither an optimizer's nor ours."""
        frame: Any = sys._getframe(2)
        while frame and (name := frame.f_globals.get("__name__", "")).startswith("torch."):
            if name.startswith(("torch.optim", "torch._dynamo", "torch._inductor")):
                return False
            frame = frame.f_back
        is_users = frame is not None and places.is_user_file(frame.f_code.co_filename)
        return is_users and self.calls < _MOST_CALLS and _lookout is self and not is_capturing()

    def _births(self, values: list[Tensor]) -> Iterator[Finding]:
        for dense in (part for value in values for part in dense_parts(value)):
            with dispatch.unobserved():
                mark = self.tracer.read(dense, Callers([]))
                found = (
                    None
                    if mark is None
                    else report.fault_behind(mark, "", self.tracer.ledger.epoch)
                )
            if found is not None and found.phase == "forward":
                yield found

    def _before_backward(self, losses: list[Tensor]) -> bool:
        """Whether it passes through guarded graphs, which must not run under the tracer."""
        starts = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
        owners = {record.step for record in records_behind(*starts)}
        for found in self._births(losses):
            for step in owners:
                _leave_word(step, found)
        for node in eager_nodes(*starts) if owners else ():
            if record_of(node) is None and not hasattr(node, "variable"):
                scene = self.tracer.derivatives.behind(node)
                if scene is not None and scene.number == dispatch.node_number(node):
                    node.register_hook(functools.partial(_after_node, owners, scene))
        return bool(owners)


def _after_node(owners: set[Step], forward: Any, results: Any, given: Any) -> None:
    """The first derivative that makes a non-finite gradient of finite ones."""
    with dispatch.unobserved():
        bad = [codes for codes in map(marks.codes_of, results) if codes is not None]
        if not bad or any(marks.codes_of(gradient) is not None for gradient in given):
            return
        kind: Any = "nan" if max(codes.max() for codes in bad) == marks.NAN else "inf"
        inputs, (place, module, module_type, _) = forward.inputs(), forward.scene
        found = Finding(
            "backward", kind, forward.op, module, module_type, place=place,
            seen=advice.input_rows(inputs), why=advice.why("backward", forward.op, kind, inputs),
            caveat="it is the first derivative to fail, which need not be the one that mattered",
        )  # fmt: skip
    for step in owners:
        _leave_word(step, found)


def _leave_word(step: Step, seen: Finding, made_an_input: bool = False) -> None:
    def witness(found: Finding) -> Finding:
        is_open = found.phase == "outside" and not found.exact
        if not (is_open or (made_an_input and found.phase == "input")):
            return found
        return dataclasses.replace(in_eager_code(seen), reached=found.reached)

    step.witnesses = (witness, *step.witnesses)  # so that the first word is the last to be read


_lookout: _Lookout | None = None
_seen: collections.Counter[object] = collections.Counter()  # faults, by their stretch


def start(entry: Entry, fault: Fault, nth: int = 1) -> Fault:
    """Only at the `nth` fault of a stretch. Returns the fault, with a note if it has started."""
    global _lookout
    stretch = fault.file, fault.line, fault.op
    is_wanted = entry.records[0].program.options.rerun and not entry.captured
    if not is_wanted or _lookout is not None:
        return fault
    _seen[stretch] += 1
    if _seen[stretch] != nth:
        return fault
    _lookout = _Lookout(entry.thread, entry.feeds_back)
    for context in targets.contexts:
        frames.add_hook(context, _lookout.around_call, first=True)
    note = f"that code is watched in the next {_lookout.steps} steps, which make the host wait"
    return with_rows(fault, ("note", note))


def stop() -> None:
    global _lookout
    if (lookout := _lookout) is not None:
        _lookout = None
        dispatch.remove_function_mode(lookout)
        for context in targets.contexts:
            frames.remove_hook(context, lookout.around_call)


def forget() -> None:
    stop()
    _seen.clear()
