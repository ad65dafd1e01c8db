"""Decide which non-finite values of eager code are faults, and hand those to the runtime."""

import dataclasses
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from guarded.blame import advice, marks, names
from guarded.blame.finding import Finding, describe
from guarded.blame.marks import Mark
from guarded.blame.tracing import report
from guarded.blame.tracing.calls import ModelTracer, label_arguments
from guarded.blame.tracing.logbook import writers
from guarded.compiler import dispatch, engine, frames
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.frames import Callers
from guarded.fault import Fault
from guarded.frontends.anomaly.buffers import BuffersBefore
from guarded.frontends.anomaly.leaves import LeafHooks
from guarded.options import Options
from guarded.passes.plan import Role
from guarded.passes.uninitialised import FILLINGS
from guarded.records.ends import End, is_fault
from guarded.records.entry import Entry
from guarded.records.outputs import tensors_in
from guarded.records.program import Program
from guarded.records.record import Call, Record, Step, record_of
from guarded.records.verdict import Verdict
from guarded.runtime import calls, core, pending, steps


@dataclasses.dataclass
class _Forward:
    frame: FrameType
    first_node: int  # the latest autograd node when it began
    known: list[Mark]  # what was non-finite then
    buffers: list[BuffersBefore] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _SeenBackward:
    hooks: LeafHooks
    bad: dict[int, tuple[str, Mark]] = dataclasses.field(default_factory=dict)  # by id of a leaf
    compiled: bool = False  # it runs a guarded graph whose forward came before the session


class Session(ModelTracer):
    """All that happens on one thread inside its outermost `detect_anomaly`."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.use(options)
        self._thread = threading.get_ident()
        self._root: FrameType | None = None  # the outermost module call
        self._forward: _Forward | None = None
        self._backward: _SeenBackward | None = None
        self._step: Step | None = None
        self._faulty: Step | None = None  # the latest step that was reported
        self._backwards = 0  # how many have begun
        self._saw_scaler = False

    def use(self, options: Options) -> None:
        self.options, self.keeps_culprits = options, options.fault_dir is not None
        self.garbage = FILLINGS[options.uninitialised] if options.uninitialised else None

    def before(self, op: Any, args: Sequence[Any], callers: Callers) -> None:
        if engine.in_backward():
            self._join_backward(args)
            return
        self._join_forward(callers)
        self._saw_scaler = self._saw_scaler or callers.scales_loss()
        if op is torch.ops.aten.ones_like.default and callers.seeds_backward():
            self._judge(args[0], End.LOSS, "the loss")

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        """A hook on every module of every thread."""
        if engine.in_backward() or self not in dispatch.active_modes() or dispatch.is_tracing():
            return
        callers = frames.callers()
        if [callers.outermost_call()] == callers.modules():
            with dispatch.unobserved():
                self._join_forward(callers)
            self._end_forward(result)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a decorated function."""
        with dispatch.unobserved():
            label_arguments(self.logbook, function, args, kwargs)
        backwards, result = self._backwards, function(*args, **kwargs)
        # What a function returns after its own backward is only logged.
        if self._backwards == backwards and self._forward is None and not engine.in_backward():
            self._judge_result(result)
        return result

    def describe_latest_nan(self) -> Fault | None:
        """For another error, which has ended a step before its NaN reached anything."""
        if self.latest_nan is None or (self._step is not None and self._step is self._faulty):
            return None
        with dispatch.unobserved():
            found = report.fault_behind(self.latest_nan, "", self.logbook.epoch)
        return describe(found, self._step.number if self._step else 0)

    def close(self) -> None:
        self._close_backward()
        self._forward = self._root = None

    def _judge_result(self, result: Any) -> bool:
        """Judge the final result of a call, and say whether a backward may follow."""
        values = tensors_in(result)
        trains = any(value.requires_grad for value in values)
        with dispatch.unobserved():
            for value in values:
                if not trains:
                    self._judge(value, End.RESULT, "the result")
                elif value.grad_fn is not None and value.numel() == 1:
                    for mark in self._faults_in(value, End.LOSS):
                        value.register_hook(functools.partial(self._passed_through, mark))
        return trains

    def _passed_through(self, mark: Mark, gradient: Tensor | None) -> None:
        """A backward has come to a non-finite number that a call returned, so that is a loss."""
        if gradient is not None:
            with dispatch.unobserved():
                self._found(mark, "the loss")
            if self not in dispatch.active_modes():  # the backward runs after the context has ended
                _after_backward(self._end_step)

    def _join_forward(self, callers: Callers) -> None:
        self._close_backward()
        frame, modules = callers.outermost_call(), callers.modules()
        if frame is None:
            self._forward = self._root = None
            return
        starts = self._forward is None or self._forward.frame is not frame
        if starts:
            self._forward = None
            self._step = calls.join_eagerly()[0].step
            self._forward = _Forward(frame, dispatch.latest_node_number(), [*self.logbook.alive()])
            if not frames.is_module_call(frame):
                handling = sys.exc_info()[1]
                frames.on_return(frame, functools.partial(self._after_compiled, frame, handling))
        assert self._forward is not None
        if modules and modules[-1] is not self._root:
            self._root = modules[-1]
            root = frames.module_of(self._root)
            self.names.learn(root)
            if not any(buffers.root is root for buffers in self._forward.buffers):
                self._forward.buffers.append(BuffersBefore(root))
        if starts:
            label_arguments(self.logbook, *frames.call_in(frame))

    def _after_compiled(self, frame: FrameType, handling: BaseException | None) -> None:
        call = self._forward
        if call is None or call.frame is not frame or sys.exc_info()[1] is not handling:
            return
        result = frames.result_of(frame)
        if result is not frames.UNKNOWN:
            self._end_forward(result)
            return
        # Torch 2.11 hides the result. Without autograd, few other tensors outlive the call.
        self._root = None  # its frame holds the result of a module
        trains = dispatch.latest_node_number() != call.first_node
        with dispatch.unobserved():
            for mark in () if trains else self.logbook.alive():
                if mark not in call.known and is_fault(End.RESULT, mark.kind):
                    self._found(mark, "the result")
        self._end_forward((), trains)

    def _end_forward(self, result: Any, trains: bool = False) -> None:
        call, self._forward, self._root = self._forward, None, None
        assert call is not None
        if engine.in_function_forward():  # the first pass of a reentrant checkpoint
            result, trains = (), True
        trains |= self._judge_result(result)
        with dispatch.unobserved():
            for name, value in (pair for buffers in call.buffers for pair in buffers.spoilt()):
                self._judge(value, End.BUFFER, f"the buffer {name}")
        if not trains:
            self._end_step()

    def _join_backward(self, args: Sequence[Any]) -> None:
        node = engine.current_node()
        if self._backward is None:
            if node is None:
                return  # a callback at the end of a backward that has been judged
            self._open_step()
            self._backward = _SeenBackward(LeafHooks(self._on_gradient))
            self._backwards += 1
            _after_backward(self._end_backward)
            if hasattr(node, "variable") and args and isinstance(args[-1], Tensor):
                self._backward.hooks.take(node.variable, args[-1])  # its hooks have run already
        backward = self._backward
        if (run := record_of(node)) is not None:
            backward.compiled, self._step = True, run.step
        backward.hooks.follow(parameters_only=engine.backward_id() != backward.hooks.number)

    def _on_gradient(self, leaf: Tensor, gradient: Tensor) -> None:
        if self._backward is None:
            return
        with dispatch.unobserved():
            for mark in self._faults_in(gradient, End.GRADIENT):
                self._backward.bad.setdefault(id(leaf), (self._name_of_leaf(leaf), mark))

    def _name_of_leaf(self, leaf: Tensor) -> str:
        """FSDP gives a parameter other memory while its module runs, so identity comes first."""
        labels = filter(None, map(self.name_of, dense_parts(leaf)))
        return names.of_tensor(leaf, self.names.models()) or next(labels, names.unnamed(leaf))

    def _end_backward(self) -> None:
        if self._backward is not None:
            self._close_backward()
            if engine.current_node() is None and self._forward is None:
                self._end_step()

    def _close_backward(self) -> None:
        """Judge the gradients of a backward that is over, also if an error has ended it."""
        backward, self._backward = self._backward, None
        if backward is None:
            return
        hooks, bad = backward.hooks, list(backward.bad.values())
        hooks.remove()
        if not bad:
            core.runtime.history.cured(hooks.leaves)
            return
        if self._step is not None and self._step is self._faulty:
            return
        reached = advice.gradients_reached(bad[0][0], len(bad))
        with dispatch.unobserved():
            fault = report.fault_behind(bad[0][1], reached, self.logbook.epoch)
        if fault.place is None and backward.compiled:
            return  # the graph's own blame has the line
        setting = self.options.loss_scaling
        is_scaled = self._saw_scaler if setting is None else setting
        may_be_overflow = is_scaled and fault.phase in ("backward", "outside")
        if not (
            may_be_overflow and core.runtime.history.may_be_cured(hooks.leaves, hooks.accumulates)
        ):
            self._submit(fault)

    def _open_step(self) -> Step:
        """Begin a step if no module has. This may run on autograd's thread, not the user's."""
        if self._step is None:
            self._step = steps.begin()
            self._step.thread = self._thread
        return self._step

    def _end_step(self) -> None:
        self.logbook.epoch += 1
        step, self._step, self.latest_nan = self._step, None, None
        if step is not None:
            step.finished = True
        with dispatch.unobserved():
            pending.safe_point(self._thread, wait=True)

    def _judge(self, value: Tensor, end: End, reached: str) -> None:
        for mark in self._faults_in(value, end):
            self._found(mark, reached)

    def _faults_in(self, value: Tensor, end: End) -> Iterator[Mark]:
        for dense in dense_parts(value):
            if (mark := self.read(dense, frames.callers())) is not None:
                overflowed = end is End.RESULT and mark.kind == "inf" and _overflowed(mark, dense)
                yield from [mark] if is_fault(end, mark.kind, overflowed) else []

    def _found(self, mark: Mark, reached: str) -> None:
        if self._step is None or self._step is not self._faulty:
            self._submit(report.fault_behind(mark, reached, self.logbook.epoch))

    def _submit(self, fault: Finding) -> None:
        step = self._open_step()
        if not self.options.ignores(fault.module):
            self._faulty = step
        with dispatch.unobserved():
            readings = torch.full((1,), math.nan, dtype=torch.float64, device="cpu")
        call = Call(step)
        program = Program.of_readings([Role.RESULT], self.options)
        record = Record(program, call, readings, [], explain=lambda *_: fault)
        record.values, record.losses = [math.nan], (0,)
        entry = Entry([record], trains=False)
        entry.verdict = Verdict.of([math.nan])
        pending.submit(entry)


def _after_backward(callback: Callable[[], None]) -> None:
    """DDP and FSDP finish a backward in callbacks of their own, which an error would skip."""
    engine.queue_callback(lambda: engine.queue_callback(callback))


def _overflowed(mark: Mark, result: Tensor) -> bool:
    birth = marks.find_birth(mark, writers)
    is_made = birth.mask is None and not getattr(birth.mark.site, "literal", True)
    return is_made and marks.can_overflow(birth.mark.op, result)
