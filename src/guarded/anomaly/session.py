"""Decide which non-finite values of eager code are faults, and hand those to the runtime."""

import dataclasses
import functools
import logging
import math
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from guarded.anomaly.leaves import LeafHooks
from guarded.blame import advice, marks, names
from guarded.blame.finding import Finding, describe
from guarded.blame.marks import Mark
from guarded.blame.tracing import report
from guarded.blame.tracing.calls import Buffers, ModelTracer, label_arguments
from guarded.blame.tracing.ledger import writers
from guarded.compiler import dispatch, engine, frames
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.fault import Fault
from guarded.options import Options
from guarded.passes.plan import Role
from guarded.passes.uninitialised import FILLINGS
from guarded.records.entry import Entry
from guarded.records.outputs import tensors_in
from guarded.records.program import Program
from guarded.records.record import Call, Record, Step, record_of
from guarded.records.verdict import Readings, Verdict
from guarded.runtime import calls, core, pending, steps

log = logging.getLogger("guarded")


@dataclasses.dataclass
class _Forward:
    frame: FrameType
    first_node: int  # the latest autograd node when it began
    known: list[Mark]  # what was non-finite then
    buffers: list[Buffers] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Backward:
    number: int
    hooks: LeafHooks
    bad: dict[int, tuple[str, Mark]] = dataclasses.field(default_factory=dict)  # by id of a leaf
    uses_float16: bool = False
    accumulates: bool = False
    compiled: bool = False  # it runs a guarded graph whose forward came before the session


class Session(ModelTracer):
    """All that happens on one thread inside its outermost `detect_anomaly`."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.use(options)
        self._thread = threading.get_ident()
        self._root: FrameType | None = None  # the outermost module call
        self._forward: _Forward | None = None
        self._backward: _Backward | None = None
        self._step: Step | None = None
        self._faulty: Step | None = None
        self._overflow: Finding | None = None  # of the latest backward, if it was left to a scaler
        self._saw_scaler = False
        self._seeded_by = Callers([])  # those who have called `backward`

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
            self._seeded_by = callers
            self._judge(args[0], "the loss", marks.INF, callers)

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        """A hook on every module of every thread."""
        if engine.in_backward() or self not in dispatch.active_modes() or dispatch.is_tracing():
            return
        callers = dispatch.callers()
        if [callers.outermost_call()] == callers.modules():
            with dispatch.unobserved():
                self._join_forward(callers)
            self._end_forward(result)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a decorated function."""
        with dispatch.unobserved():
            label_arguments(self.ledger, function, args, kwargs)
        faulty, result = self._faulty, function(*args, **kwargs)
        # A training step that has met a fault may well return its loss.
        if self._faulty is faulty and self._forward is None and not engine.in_backward():
            self._judge_result(result)
        return result

    def _judge_result(self, result: Any) -> bool:
        """Judge the final result of a call, and say whether a backward may follow."""
        values, callers = list(tensors_in(result)), dispatch.callers()
        trains = any(value.requires_grad for value in values)
        losses = [value for value in values if value.requires_grad and value.numel() == 1]
        with dispatch.unobserved():
            for value in losses:
                self._judge(value, "the loss", marks.INF, callers)
            for value in () if trains else values:
                self._judge(value, "the result", marks.NAN, callers)
        if losses and self._step is not None:
            self._step.finished = True
        return trains

    def explain_latest_nan(self) -> Fault | None:
        """For the error of torch's own anomaly mode, which ends the backward before we would."""
        if self.latest is None:
            return None
        with dispatch.unobserved():
            return describe(
                report.fault_behind(self.latest, advice.SOME_GRADIENT, self.ledger.epoch)
            )

    def close(self) -> None:
        self._abandon_backward()
        self._forward = self._root = None
        if self._overflow and self.options.loss_scaling is None and not self._saw_scaler:
            log.warning(
                "guarded left this float16 gradient to a loss scaler; if there is none, pass "
                "loss_scaling=False: %s",
                describe(self._overflow),
            )

    def _join_forward(self, callers: Callers) -> None:
        self._abandon_backward()
        frame, modules = callers.outermost_call(), callers.modules()
        if frame is None:
            self._forward = self._root = None
            return
        starts = self._forward is None or self._forward.frame is not frame
        if starts:
            self._forward = None
            self._step = calls.join_eagerly()[0].step
            self._forward = _Forward(frame, dispatch.latest_node_number(), [*self.ledger.alive()])
            if not dispatch.is_module_call(frame):
                handling = sys.exc_info()[1]
                frames.on_return(frame, functools.partial(self._after_compiled, frame, handling))
        assert self._forward is not None
        if modules and modules[-1] is not self._root:
            self._root = modules[-1]
            root = frames.module_of(self._root)
            self.names.learn(root)
            if not any(buffers.root is root for buffers in self._forward.buffers):
                self._forward.buffers.append(Buffers(root))
        if starts:
            label_arguments(self.ledger, *dispatch.call_in(frame))

    def _after_compiled(self, frame: FrameType, handling: BaseException | None) -> None:
        call = self._forward
        if call is None or call.frame is not frame or sys.exc_info()[1] is not handling:
            return
        result = frames.result_of(frame)
        if result is not frames.UNKNOWN:
            self._end_forward(result)
            return
        # The result is out of sight. But without autograd, little else outlives the call.
        self._root = None  # its frame holds the result of a module
        trains = dispatch.latest_node_number() != call.first_node
        with dispatch.unobserved():
            for mark in () if trains else self.ledger.alive():
                if mark not in call.known and mark.codes.max() == marks.NAN:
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
                self._judge(value, f"the buffer {name}", marks.INF, dispatch.callers())
        if not trains:
            self._end_step()

    def _join_backward(self, args: Sequence[Any]) -> None:
        number, node = engine.backward_id(), engine.current_node()
        if self._backward is None:
            if node is None:
                return  # a callback at the end of a backward that has been judged
            self._open_step()
            self._backward = _Backward(number, LeafHooks(self._on_gradient))
            # DDP and FSDP finish a backward in callbacks of their own, which an error would skip.
            engine.queue_callback(lambda: engine.queue_callback(self._end_backward))
            if hasattr(node, "variable") and args and isinstance(args[-1], Tensor):
                self._on_gradient(node.variable, args[-1])  # its hooks have run already
        backward = self._backward
        if (run := record_of(node)) is not None:
            backward.compiled, self._step = True, run.step
        backward.hooks.follow(node, parameters_only=number != backward.number)
        backward.uses_float16 |= any(getattr(a, "dtype", None) is torch.float16 for a in args)

    def _on_gradient(self, leaf: Tensor, gradient: Tensor) -> None:
        if self._backward is None:
            return
        self._backward.accumulates |= leaf.grad is not None
        with dispatch.unobserved():
            for dense in dense_parts(gradient):
                if (mark := self.read(dense, dispatch.callers())) is not None:
                    self._backward.bad.setdefault(id(leaf), (self._name_of(leaf), mark))

    def _name_of(self, leaf: Tensor) -> str:
        name = self.names.of_parameter(leaf)
        for dense in dense_parts(leaf)[:1] if name is None else ():
            label = self.ledger.label_of(dense)
            name = (label and label.name) or self.variable(dense, self._seeded_by)
        return name or names.unnamed(leaf)

    def _end_backward(self) -> None:
        backward, self._backward = self._backward, None
        if backward is not None:
            self._judge_gradients(backward)
            if engine.current_node() is None and self._forward is None:
                self._end_step()

    def _abandon_backward(self) -> None:
        """Close a backward that an error has ended."""
        backward, self._backward = self._backward, None
        if backward is not None:
            self._judge_gradients(backward)

    def _judge_gradients(self, backward: _Backward) -> None:
        backward.hooks.remove()
        self._seeded_by = Callers([])
        bad = list(backward.bad.values())
        if not bad:
            self._overflow = None
            core.runtime.history.cured([self])
            return
        if self._step is not None and self._step is self._faulty:
            return
        reached = advice.gradients_reached(bad[0][0], len(bad))
        with dispatch.unobserved():
            fault = report.fault_behind(bad[0][1], reached, self.ledger.epoch)
        if fault.place is None and backward.compiled:
            return  # the graph's own blame has the line
        setting = self.options.loss_scaling
        scaled = backward.uses_float16 if setting is None else setting
        if scaled and fault.phase in ("backward", "outside"):
            self._overflow = fault
            if core.runtime.history.may_be_cured([self], backward.accumulates):
                return
        self._overflow = None
        self._submit(fault)

    def _open_step(self) -> Step:
        """Code without modules has steps too. Autograd's own thread may be the first to tell."""
        if self._step is None:
            self._step = steps.begin()
            self._step.thread = self._thread
        return self._step

    def _end_step(self) -> None:
        self.ledger.epoch += 1
        step, self._step, self.latest = self._step, None, None
        if step is not None:
            step.finished = True
        with dispatch.unobserved():
            pending.safe_point(self._thread, wait=True)

    def _judge(self, value: Tensor, reached: str, least: int, callers: Callers) -> None:
        for dense in dense_parts(value):
            mark = self.read(dense, callers)
            if mark is not None and (mark.codes.max() >= least or _overflowed(mark, dense)):
                self._found(mark, reached)

    def _found(self, mark: Mark, reached: str) -> None:
        if self._step is None or self._step is not self._faulty:
            self._submit(report.fault_behind(mark, reached, self.ledger.epoch))

    def _submit(self, fault: Finding) -> None:
        step = self._open_step()
        if not self.options.ignores(fault.module):
            self._faulty = step
        with dispatch.unobserved():
            readings = Readings(torch.full((1,), math.nan, dtype=torch.float64, device="cpu"))
        call = Call(step)
        readings.values = [math.nan]
        program = Program.of_readings([Role.RESULT], self.options)
        record = Record(program, call, readings, [], explain=lambda *_: fault)
        record.losses, entry = (0,), Entry([record], trains=False)
        entry.verdict = Verdict.of([math.nan])
        pending.submit(entry)


def _overflowed(mark: Mark, result: Tensor) -> bool:
    birth = marks.find_birth(mark, writers)
    is_made = birth.mask is None and not getattr(birth.mark.site, "literal", True)
    return is_made and marks.can_overflow(birth.mark.op, result)
