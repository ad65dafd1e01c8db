"""After a fault in eager code: watch that code until the fault comes back.

A dispatch mode takes notes of its operators, and never makes the host wait. It cannot stay on
between calls, since `inference_mode` and others put back the dispatch keys that they found. So a
function mode turns it on for each of the user's torch calls, and steps aside for compiled calls,
which would be compiled again under it. In a call with graph breaks the dispatch mode stays on.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from guarded.blame import names, places
from guarded.blame.eager import notes
from guarded.blame.eager.notes import Extent, Note, Page, Unplaced, is_plain
from guarded.blame.finding import Finding, with_rows
from guarded.blame.marks import Blank
from guarded.blame.replay import plain_eager
from guarded.compiler import dispatch, engine, frames, targets
from guarded.compiler.private import OpOverload, pytree
from guarded.fault import Fault
from guarded.passes.operators import Form, name_of, public_name, rule_for
from guarded.records.entry import Entry
from guarded.records.outputs import tensors_in
from guarded.records.record import Step, record_of
from guarded.records.verdict import is_capturing
from guarded.runtime import core, steps

STEPS = 1000
FEW_STEPS = 8  # for code with more than so many operators in a forward:
MOST_OPERATORS = 500
_STEPS_AFTER_AN_ANSWER = 3  # so that a fault in every step has its line in every report
_MOST_WATCHES = 3  # for faults that look alike
_PAGES = 4  # how far back a value is followed
_LONGEST_PAGE = 50_000  # operators; the loop has ended, or evaluates in eager code
_MOST_IN_ALL = 2_000_000  # operators; an evaluation may follow the last update, and never end
_SHARE_OF_A_GRAPHS_OPERATOR = 0.1  # it only passes through the mode

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_NOT_NOTED = (Form.UNINITIALISED, Form.COLLECTIVE, Form.WAIT)


@dataclasses.dataclass(eq=False)
class _Notebook:
    """The notes that one step's fault may need. Only that step holds it, as a witness."""

    watch: "weakref.ref[_Watch]"
    pages: list[Page] = dataclasses.field(default_factory=list)
    gradients: list[notes.Handed] = dataclasses.field(default_factory=list)
    root: "weakref.ref[nn.Module] | None" = None

    def __call__(self, found: Finding) -> Finding:
        if not isinstance(found, Unplaced):
            return found
        with plain_eager():
            answer = notes.MarkedPages(self.pages, names.models(self.root)).explain(
                found, self.gradients
            )
        if answer is not None and (watch := self.watch()) is not None:
            watch.last_step = watch.steps_done() + _STEPS_AFTER_AN_ANSWER
        return answer or found


class _Noting(dispatch.UntracedMode):
    """Takes the notes."""

    def __init__(self) -> None:
        super().__init__()
        self.pages = collections.deque([Page()], maxlen=_PAGES)
        self.operators = 0.0  # outside a backward

    @frames.never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        caller, page = frames.eager_caller(), self.pages[-1]
        is_real = not (dispatch.is_tracing() or is_capturing())
        if caller is None or not (is_real and _is_noted(op)) or len(page.results) > _LONGEST_PAGE:
            self.operators += _SHARE_OF_A_GRAPHS_OPERATOR
            return op(*args, **kwargs)
        note = None
        # A tensor that cannot be copied, for its dtype or for lack of memory, only costs its note.
        with dispatch.unobserved(), contextlib.suppress(RuntimeError):
            note = None if op.is_view else self._begin(page, op, caller, args, kwargs)
        result = op(*args, **kwargs)
        with dispatch.unobserved(), contextlib.suppress(RuntimeError):
            page.finish(note, result)
        return result

    def _begin(
        self, page: Page, op: Any, caller: frames.Caller, args: Any, kwargs: Any
    ) -> Note | None:
        """Operands are read anew each time, since graphs and collectives write them unseen."""
        leaves, spec = pytree.tree_flatten((args, kwargs))
        if not all(is_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor)):
            return None
        unread = [kwargs.get("out")]  # what the operator only overwrites, or takes the shape of
        if rule_for(op).form is Form.CONSTANT or name_of(op) == "copy":
            unread += args[:1]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                is_read = not any(leaf is other for other in unread)
                leaves[index] = page.value_of(leaf) if is_read else Blank(leaf.shape, leaf.device)
        note, node = Note(op, caller, leaves, spec), engine.current_node()
        self.operators += node is None
        if node is not None and (caller.place is None or _is_written_by_hand(node)):
            note.derivative_of = places.operator_of_node(node)
            key = dispatch.node_number(node), note.derivative_of.replace("_", "")
            known = (page.forwards[key] for page in tuple(self.pages) if key in page.forwards)
            if (forward := next(known, None)) is not None:
                # A second derivative is blamed on the same operator as the first.
                note.forward = forward.forward or forward
                note.derivative_of = forward.derivative_of or _public_name(forward.op)
        # An operator's node is made just before it runs. One that has none finds another's number
        # here, which the name tells apart.
        key = dispatch.latest_node_number(), _public_name(op).replace("_", "")
        page.forwards.setdefault(key, note)
        return note


class _Watch(torch.overrides.TorchFunctionMode):
    """Turns the notes on around eager code, hands them to its steps, and ends itself."""

    def __init__(self, thread: int, looks_into_calls: bool) -> None:
        self.thread, self.looks_into_calls = thread, looks_into_calls
        self.noting, self.hooks = _Noting(), contextlib.ExitStack()
        self.is_on = False  # this function mode is on the thread's stack
        self.is_inside = False  # a compiled call, with the dispatch mode on
        self.is_over = False
        self.step: weakref.ref[Step] | None = None
        self.is_paused = False  # until the next compiled call
        self.forwards = self.costly_forwards = 0
        self.counted = 0.0  # the operators up to the latest forward
        self.updates: collections.Counter[int] = collections.Counter()  # by id of the optimizer
        self.last_step = STEPS

    def begin(self) -> None:
        self.hooks.enter_context(frames.around_compiled_calls(self._switch))
        self.hooks.callback(register_optimizer_step_post_hook(self._count_update).remove)
        for context in targets.contexts:
            frames.add_hook(context, self._around_guarded_call, first=True)
        self.hooks.callback(self._leave_contexts)
        if self._can_switch() and not frames.count_compiled_calls():
            self._switch(enters=False)

    def end(self) -> None:
        """Where the modes cannot be taken off now, the next compiled call does it."""
        self.is_over, self.noting.pages = True, collections.deque([Page()], maxlen=1)
        if self._has_lost_its_thread() or (
            self._can_switch() and dispatch.remove_function_mode(self)
        ):
            self.is_on = False
        if not (self.is_on or self.is_inside):
            self.hooks.close()

    def has_ended(self) -> bool:
        if self._has_lost_its_thread():
            self.end()
        return self.is_over and not (self.is_on or self.is_inside)

    def steps_done(self) -> int:
        return max(self.updates.values(), default=self.forwards)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_idle = self.is_over or self.is_paused
        if torch.compiler.is_compiling() or is_idle or frames.eager_caller() is None:
            return func(*args, **kwargs)
        if len(self.noting.pages[-1].results) > _LONGEST_PAGE:
            self.is_paused, self.noting.pages = True, collections.deque([Page()], maxlen=_PAGES)
        if func in _BACKWARDS:
            with self._noting_derivatives(tensors_in(args[0])):
                return func(*args, **kwargs)
        dispatch.push_mode(self.noting)
        try:
            return func(*args, **kwargs)
        finally:
            dispatch.pop_mode()

    def _has_lost_its_thread(self) -> bool:
        return all(thread.ident != self.thread for thread in threading.enumerate())

    def _can_switch(self) -> bool:
        """The engine runs a backward with a copy of the thread's modes, and then drops it."""
        return threading.get_ident() == self.thread and not engine.in_backward()

    def _switch(self, enters: bool) -> None:
        """Before and after each outermost compiled call, of any backend."""
        if not self._can_switch():
            return
        if enters:
            self.is_on &= not dispatch.remove_function_mode(self)
            return
        if self.is_inside:
            dispatch.pop_mode()
            self.is_inside = False
        self.is_paused = False
        # By count, not by the mean, which one long evaluation in eager code would raise.
        is_costly = self.costly_forwards > max(FEW_STEPS, self.forwards // 2)
        is_endless = self.noting.operators > _MOST_IN_ALL
        if self.is_over or is_costly or is_endless or self.steps_done() > self.last_step:
            self.end()
        elif not self.is_on:
            dispatch.add_function_mode(self)
            self.is_on = True

    def _around_guarded_call(self) -> Callable[[], None]:
        """Dynamo calls this before each call, and the result before the call's own safe point."""
        if self.is_over or not self._can_switch() or frames.count_compiled_calls() != 1:
            return lambda: None
        if self.looks_into_calls and dispatch.compiles_as_usual():
            dispatch.push_mode(self.noting)
            self.is_inside = True
        return self._after_guarded_call

    def _after_guarded_call(self) -> None:
        step = steps.current()
        if self.step is None or self.step() is not step:
            self.step = weakref.ref(step)
            self.forwards += 1
            self.costly_forwards += self.noting.operators - self.counted > MOST_OPERATORS
            self.counted = self.noting.operators
            self.noting.pages.append(Page())
        self._notebook_of(step)

    def _notebook_of(self, step: Step) -> _Notebook:
        """With the latest pages added."""
        notebook = next((w for w in step.witnesses if isinstance(w, _Notebook)), None)
        if notebook is None:
            notebook = _Notebook(weakref.ref(self))
            step.witnesses = [notebook, *step.witnesses]
        notebook.pages = list(dict.fromkeys([*notebook.pages, *self.noting.pages]))[-2 * _PAGES :]
        runs = (run for reference in step.records[-1:] if (run := reference()))
        notebook.root = next((run.call.root for run in runs), notebook.root)
        return notebook

    def _noting_derivatives(self, losses: list[Tensor]) -> contextlib.ExitStack:
        """Until it is left, the eager nodes behind the losses run with the dispatch mode on."""
        nodes = engine.upstream(loss.grad_fn for loss in losses if loss.grad_fn is not None)
        owners = {run.step for run in map(record_of, nodes) if run} or {steps.current()}
        notebooks, handles = list(map(self._notebook_of, owners)), contextlib.ExitStack()
        for node in nodes:
            if record_of(node) is None and not hasattr(node, "variable"):
                # The engine puts the thread's modes back after each node, so none is popped here.
                handle = node.register_prehook(lambda _: dispatch.push_mode(self.noting))
                handles.callback(handle.remove)
                edges = (edge for edge, _ in node.next_functions)
                takers = [record_of(edge) or getattr(edge, "variable", None) for edge in edges]
                if any(taker is not None for taker in takers):
                    hook = functools.partial(_note_gradients, notebooks, takers)
                    handles.callback(node.register_hook(hook).remove)
        return handles

    def _count_update(self, optimizer: Any, *_: Any) -> None:
        self.updates[id(optimizer)] += not frames.is_inner_step(optimizer)

    def _leave_contexts(self) -> None:
        for context in targets.contexts:
            frames.remove_hook(context, self._around_guarded_call)


def _has_eager_code_in_a_call(step: Step) -> bool:
    return bool(step.invocation) or any(run.program.is_part for run in step.runs())


def _note_gradients(notebooks: list[_Notebook], takers: list[Any], made: Any, _: Any) -> None:
    """The gradients that an eager node hands to a graph or a leaf."""
    for taker, gradient in zip(takers, made, strict=True):
        if taker is not None and gradient is not None and is_plain(gradient):
            for notebook in notebooks:
                notebook.gradients.append((weakref.ref(taker), Extent.of(gradient)))


@functools.cache
def _is_noted(op: Any) -> bool:
    if not isinstance(op, OpOverload) or torch.Tag.inplace_view in op.tags:
        return False
    return rule_for(op).form not in _NOT_NOTED and not name_of(op).startswith("foreach_")


@functools.cache
def _public_name(op: Any) -> str:
    return public_name(name_of(op))


def _is_written_by_hand(node: Any) -> bool:
    """Whether it runs the backward of an autograd.Function, and no checkpoint's forward."""
    return hasattr(node, "apply") and type(node).__name__ != engine.REENTRANT_CHECKPOINT


@dataclasses.dataclass
class _Lookout:
    watch: _Watch | None = None
    faults: collections.Counter[object] = dataclasses.field(default_factory=collections.Counter)


def start(entry: Entry, fault: Fault, nth: int = 1) -> Fault:
    """From the `nth` fault of a kind on. Returns the fault, with a note if a watch has begun."""
    lookout = core.runtime.part(_Lookout)
    is_free = lookout.watch is None or lookout.watch.has_ended()
    if entry.captured or not (is_free and targets.contexts):
        return fault
    alike = fault.phase, fault.kind, fault.op, fault.tensor, fault.line
    lookout.faults[alike] += 1
    if not nth <= lookout.faults[alike] < nth + _MOST_WATCHES:
        return fault
    lookout.watch = _Watch(entry.thread, any(map(_has_eager_code_in_a_call, entry.steps)))
    lookout.watch.begin()
    note = "the eager code is now watched: if it makes this fault again, that report has the line"
    return with_rows(fault, ("note", note))


def stop() -> None:
    if (watch := core.runtime.part(_Lookout).watch) is not None:
        watch.end()
