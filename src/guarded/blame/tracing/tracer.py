"""The dispatch mode that marks each non-finite result, and notes where its operator ran."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.blame import advice, marks, names, places
from guarded.blame.finding import Culprit
from guarded.blame.marks import Mark
from guarded.blame.tracing.derivatives import Derivatives, Forward
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.logbook import Logbook
from guarded.blame.tracing.marking import LIFT, Marking, floating
from guarded.compiler import dispatch, engine, frames
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.frames import Callers
from guarded.compiler.private import pytree
from guarded.passes.operators import (
    UNKNOWN,
    Form,
    Risk,
    counts_its_ties,
    name_of,
    public_name,
    rule_for,
)
from guarded.records.record import record_of


class Tracer(dispatch.TorchDispatchMode):
    """Records and never raises. Subclasses say where an operator runs, and what is a fault."""

    supports_higher_order_operators = True
    keeps_culprits = False  # for fault files

    def __init__(self) -> None:
        super().__init__()
        self.logbook, self.derivatives = Logbook(), Derivatives()
        self.garbage: float | None = None  # what to fill uninitialised memory with
        self.latest_nan: Mark | None = None

    def scene(self, callers: Callers) -> Scene:
        raise NotImplementedError

    def before(self, op: Any, args: Sequence[Any], callers: Callers) -> None:
        """Called ahead of each operator."""

    def revise(self, event: Event, kind: str) -> None:
        """Called on each event, to add what only the subclass knows."""

    def name_of(self, value: Tensor) -> str | None:
        """Of a dense tensor, if it is an argument of a model or belongs to one."""
        label = self.logbook.label_of(value)
        return label and label.name

    def read(self, value: Tensor, callers: Callers) -> Mark | None:
        """The mark of a dense tensor, or None if it is finite."""
        mark = self.logbook.read(value)
        if mark is not None and (mark.site.label or not mark.site.writes):
            read = mark.site
            read.scene = self.scene(callers)
            if read.label is None and mark.learned:
                read.label = Label("parameter", names.unnamed(value), learned=True)
            inputs = [(self.name_of(value) or "value", value)]
            read.rows = advice.input_rows(inputs)
            if self.keeps_culprits and not read.writes:
                read.culprit = _culprit(torch.ops.aten.alias.default, (value,), {}, inputs, {})
        return mark

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_tracing() or any(map(dispatch.is_fake, types)):
            return op(*args, **kwargs)
        call = _Observation(self, op)
        with dispatch.unobserved():
            self.before(op, args, call.callers)
        call.note_derivative(floating((args, kwargs)))
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass will come back with operators on plain tensors
        if call.rule.form is Form.COLLECTIVE or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        with dispatch.unobserved():
            marking = Marking(op, args, kwargs, lambda value: self.read(value, call.callers))
            call.copy_what_is_overwritten(marking)
        result = op(*args, **kwargs)
        with dispatch.unobserved():
            call.note_results(marking, result)
        return result


class _Observation:
    """What is seen of one call of an operator: its line, its module and its operands."""

    def __init__(self, tracer: Tracer, op: Any) -> None:
        self.tracer, self.callers = tracer, frames.callers()
        self.name, self.rule = name_of(op), rule_for(op)
        self.is_risky = self.rule.risk is Risk.DOMAIN and self.rule is not UNKNOWN
        self.forward: Forward | None = None
        self.old_values: dict[int, Tensor] = {}  # by id of an operand that the call overwrites

    def note_derivative(self, operands: list[Tensor]) -> None:
        tracer = self.tracer
        if not tracer.derivatives.is_new():
            return
        if torch.is_grad_enabled():
            # Under torch.func, `requires_grad` is on wrappers that a mode does not see.
            if any(value.requires_grad for value in operands) or self.callers.transforms():
                first = self._first_order()  # a second derivative is blamed on the same operator
                op = first.op if first else public_name(self.name)
                self.forward = tracer.derivatives.note(self._scene(), op)
                if (outer := self.callers.around_checkpoint()) is not None:
                    self.forward.host = tracer.scene(outer)
        elif (outer := self.callers.around_function()) is not None:
            tracer.derivatives.note(tracer.scene(outer), None)

    def copy_what_is_overwritten(self, marking: Marking) -> None:
        for value in marking.written if self.is_risky or self.tracer.keeps_culprits else ():
            if dense_parts(value) and not any(value is out for out in marking.kwargs.values()):
                self.old_values[id(value)] = dense_parts(value)[0].clone()

    def note_results(self, marking: Marking, result: Any) -> None:
        tracer = self.tracer
        for dense, _ in marking.made(result):
            tracer.logbook.note_made(dense)
            if self.rule.form is Form.UNINITIALISED and tracer.garbage is not None:
                dense.fill_(tracer.garbage)
        if self.forward is not None and self.is_risky:
            for dense in (part for value in floating(result) for part in dense_parts(value)):
                tracer.derivatives.hold(self.forward, self._inputs(marking, marking.tensors), dense)
        for dense, mark, operands in marking.marks(result):
            if self.forward is not None and counts_its_ties(mark.op) and mark.kind == "nan":
                self.forward.nan = mark
            elif self.name == "div" and (first := self._first_order()) and first.nan:
                mark.unread = [first.nan]
            mark.site = self._event(marking, mark, operands)
            tracer.revise(mark.site, mark.kind)
            tracer.logbook.write(dense, mark)
            if mark.kind == "nan" and self.rule.form is not Form.UNINITIALISED:
                tracer.latest_nan = mark

    def _event(self, marking: Marking, mark: Mark, operands: list[Tensor]) -> Event:
        op = "tensor" if marking.op is LIFT else public_name(self.name).removeprefix("foreach_")
        event = Event(self._scene(), "forward", op, self.tracer.logbook.epoch)
        event.literal = any(isinstance(v, float) and not math.isfinite(v) for v in mark.leaves)
        inputs: list[tuple[str, Tensor]] = []
        if self._is_derivative():
            event.phase, node = "backward", engine.current_node()
            forward = self.tracer.derivatives.behind(node)
            if places.user_place(self.callers) is None and node is not None:
                event.op = forward.op if forward and forward.op else places.operator_of_node(node)
                inputs = forward.inputs() if forward else []
        if self.rule.form is Form.UNINITIALISED:
            event.op, event.why = "empty", advice.UNINITIALISED
        elif self.rule.form is Form.WAIT:
            event.phase, event.why = "outside", advice.RECEIVED
        elif not any(operand.codes.min() == marks.NAN for operand in mark.operands()):
            inputs = inputs or self._inputs(marking, operands)
            event.rows = advice.input_rows(inputs)
            event.why = advice.why(event.phase, event.op, mark.kind, inputs)
            if self.tracer.keeps_culprits and (mark.kind == "nan" or not event.literal):
                call = marking.op, marking.args, marking.kwargs
                event.culprit = _culprit(*call, inputs, self.old_values)
            if any(isinstance(leaf, float) and math.isnan(leaf) for leaf in mark.leaves):
                event.why = "it was given a Python number that is NaN, perhaps from `.item()`"
        return event

    def _is_derivative(self) -> bool:
        return engine.in_backward() and not self.callers.recomputes()

    def _first_order(self) -> Forward | None:
        """The operator whose derivative this call is a piece of."""
        node = engine.current_node() if self._is_derivative() else None
        return self.tracer.derivatives.behind(node)

    def _scene(self) -> Scene:
        """A derivative is placed at its forward line, unless the user wrote it."""
        forward = self.tracer.derivatives.behind(engine.current_node())
        if record_of(engine.current_node()) is not None:
            return Scene()  # the frames are those of generated code
        if self._is_derivative():
            scene = forward.scene if forward else Scene()
            written_at = places.user_place(self.callers)
            return scene._replace(place=written_at, node=None) if written_at else scene
        scene = self.tracer.scene(self.callers)
        if forward is None or scene.module is not None:
            return scene
        host = forward.host or forward.scene  # a checkpoint recomputes outside its module's call
        return scene._replace(module=host.module, module_type=host.module_type)

    def _inputs(self, marking: Marking, operands: list[Tensor]) -> list[tuple[str, Tensor]]:
        """These operands by name, as they were before the call."""
        named = []
        for position, value in enumerate(operands, start=1):
            is_written = any(value is written for written in marking.written)
            for dense in dense_parts(value)[:1]:
                if (before := self.old_values.get(id(value)) if is_written else dense) is not None:
                    named.append((self.tracer.name_of(dense) or f"operand {position}", before))
        return named


def _culprit(op: Any, args: Any, kwargs: Any, inputs: Any, old: dict[int, Tensor]) -> Culprit:
    """With copies of the operands as they were before the call."""
    copies = dict(old)

    def copy(value: Tensor) -> Tensor:
        if id(value) not in copies:
            copies[id(value)] = value.detach().clone()
        return copies[id(value)]

    return Culprit(op, *pytree.tree_map_only(Tensor, copy, (args, kwargs, inputs)))
