"""The dispatch mode that marks each non-finite result with the operator that gave it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.blame import advice, marks, places
from guarded.blame.finding import Culprit
from guarded.blame.marks import Mark
from guarded.blame.tracing.derivatives import Derivatives, Forward
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.ledger import Ledger
from guarded.blame.tracing.variables import user_place, variable_of
from guarded.compiler import dispatch, engine
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.compiler.private import pytree
from guarded.passes.graphs import written_arguments
from guarded.passes.operators import (
    UNKNOWN,
    Form,
    Risk,
    counts_its_ties,
    name_of,
    public_name,
    rule_for,
)
from guarded.passes.values import can_be_non_finite
from guarded.records.record import record_of

aten = torch.ops.aten

_READS_NOTHING = (Form.CONSTANT, Form.UNINITIALISED)
_OPAQUE = "opaque"  # in place of an operator whose elements the walk cannot follow


class Tracer(dispatch.TorchDispatchMode):
    """Records and never raises. Subclasses say where an operator runs, and what is a fault."""

    supports_higher_order_operators = True
    keeps_culprits = False  # for fault files

    def __init__(self) -> None:
        super().__init__()
        self.ledger, self.derivatives = Ledger(), Derivatives()
        self.garbage: float | None = None  # what to fill uninitialised memory with
        self.latest: Mark | None = None

    def scene(self, callers: Callers) -> Scene:
        raise NotImplementedError

    def before(self, op: Any, args: Sequence[Any], callers: Callers) -> None:
        """Called ahead of each operator."""

    def revise(self, event: Event, kind: str) -> None:
        """Called on each event, to add what only the subclass knows."""

    def variable(self, value: Tensor, callers: Callers) -> str | None:
        return variable_of(value, callers)

    def read(self, value: Tensor, callers: Callers) -> Mark | None:
        """The mark of a dense tensor, or None if it is finite."""
        mark = self.ledger.read(value)
        if mark is not None and (mark.site.label or not mark.site.writes):
            read = mark.site
            read.scene = self.scene(callers)
            if read.label is None and not engine.in_backward():
                read.label = self._guess_label(value, mark.learned, read.scene, callers)
            inputs = [((read.label and read.label.name) or "value", value)]
            read.rows = advice.input_rows(inputs)
            if self.keeps_culprits and not read.writes:
                read.culprit = _culprit(aten.alias.default, (value,), {}, inputs, {})
        return mark

    def _guess_label(
        self, value: Tensor, learned: bool, scene: Scene, callers: Callers
    ) -> Label | None:
        """For a tensor that is neither an argument of a model nor registered in one."""
        name = self.variable(value, callers)
        if name is not None and name.startswith("self."):
            owned = ".".join(filter(None, [scene.module, name.removeprefix("self.")]))
            return Label("parameter", owned, learned)
        if learned:
            return Label("parameter", name, learned)
        return None if name is None or self.ledger.has_made(value) else Label("input", name)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_tracing() or any(map(dispatch.is_fake, types)):
            return op(*args, **kwargs)
        call = _Call(self, op, args, kwargs)
        with dispatch.unobserved():
            self.before(op, args, call.callers)
        call.note_derivative(torch.is_grad_enabled())
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass will come back with operators on plain tensors
        if call.rule.form is Form.COLLECTIVE or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        with dispatch.unobserved():
            call.read_what_is_overwritten()
        result = op(*args, **kwargs)
        with dispatch.unobserved():
            call.mark_results(result)
        return result


class _Call:
    """One call of an operator."""

    def __init__(self, tracer: Tracer, op: Any, args: Any, kwargs: Any) -> None:
        self.tracer, self.op, self.args, self.kwargs = tracer, op, args, kwargs
        self.name, self.rule, self.callers = name_of(op), rule_for(op), dispatch.callers()
        self.tensors = _floating((args, kwargs))
        self.written = _floating(written_arguments(op, args, kwargs))
        self.is_risky = self.rule.risk is Risk.DOMAIN and self.rule is not UNKNOWN
        self.forward: Forward | None = None
        self.marks: dict[int, Mark | None] = {}  # by id of an operand
        self.old_values: dict[int, Tensor] = {}

    def note_derivative(self, grad_enabled: bool) -> None:
        tracer = self.tracer
        if not tracer.derivatives.is_new():
            return
        if grad_enabled:
            # Under torch.func, `requires_grad` is on wrappers that a mode does not see.
            if any(value.requires_grad for value in self.tensors) or self.callers.transforms():
                first = self._first_order()  # a second derivative is blamed on the same operator
                op = first.op if first else public_name(self.name)
                self.forward = tracer.derivatives.note(self._scene(), op)
                if (outer := self.callers.around_checkpoint()) is not None:
                    self.forward.host = tracer.scene(outer)
        elif (outer := self.callers.around_function()) is not None:
            tracer.derivatives.note(tracer.scene(outer), None)

    def read_what_is_overwritten(self) -> None:
        for value in self.written:
            if self.rule.form in _READS_NOTHING or any(value is v for v in self.kwargs.values()):
                self.marks[id(value)] = None  # an `out=`: its old elements do not count
            else:
                self._mark_of(value)
                if (self.is_risky or self.tracer.keeps_culprits) and dense_parts(value):
                    self.old_values[id(value)] = dense_parts(value)[0].clone()

    def mark_results(self, result: Any) -> None:
        several = isinstance(result, list | tuple)
        results = [
            (i if several else None, v) for i, v in enumerate(result if several else [result])
        ]
        given = {id(part.untyped_storage()) for v in self.tensors for part in dense_parts(v)}
        always_new = self.op is aten.lift_fresh.default or self.rule.form is Form.WAIT
        for part, value in results:
            for dense in dense_parts(value) if _is_floating(value) else ():
                if always_new or id(dense.untyped_storage()) not in given:
                    self.tracer.ledger.note_made(dense)
                    self._mark_result(value, dense, part)
        for index, value in enumerate(self.written):
            for dense in dense_parts(value):
                self._mark_result(value, dense, index if self._is_foreach() else None)

    def _mark_result(self, value: Tensor, dense: Tensor, part: int | None) -> None:
        tracer = self.tracer
        if self.rule.form is Form.UNINITIALISED and tracer.garbage is not None:
            dense.fill_(tracer.garbage)
        if self.forward is not None and self.is_risky:
            tracer.derivatives.hold(self.forward, self._inputs(self.tensors), dense)
        codes = marks.codes_of(dense)
        if codes is None:
            return
        op, arguments = self.op, (self.args, self.kwargs)
        if self._is_foreach():
            op, part, arguments = _OPAQUE, None, (_picked(self.args, part or 0), {})
        elif op is aten.lift_fresh.default:  # `torch.tensor(...)`, or a number that is assigned
            number = math.nan if codes.max() == marks.NAN else math.inf
            op, arguments = _OPAQUE, ((number,), {})
        elif self.rule.form is Form.WAIT:
            op, arguments = _OPAQUE, ((), {})
        elif any(v.is_nested or v.layout is not torch.strided for v in (value, *self.tensors)):
            op = _OPAQUE
        leaves, spec = pytree.tree_flatten(arguments)
        operands = _floating(leaves)
        if self.rule.form in _READS_NOTHING and self.args and _is_floating(self.args[0]):
            self.marks[id(self.args[0])] = None
        mark = Mark(codes, None, op, [self._leaf(leaf) for leaf in leaves], spec, part)
        mark.masks, mark.is_complex = self.rule.risk is Risk.MASK, dense.is_complex()
        mark.mask_like = self.name == "log" and marks.is_mask_like(dense)
        if self.forward is not None and counts_its_ties(op) and mark.kind == "nan":
            self.forward.nan = mark
        elif self.name == "div" and (first := self._first_order()) and first.nan:
            mark.unread = [first.nan]
        mark.site = self._event(mark, operands)
        tracer.revise(mark.site, mark.kind)
        tracer.ledger.write(dense, mark)
        tracer.latest = mark

    def _event(self, mark: Mark, operands: list[Tensor]) -> Event:
        op = "tensor" if self.op is aten.lift_fresh.default else public_name(self.name)
        event = Event(
            self._scene(), "forward", op.removeprefix("foreach_"), self.tracer.ledger.epoch
        )
        event.literal = any(isinstance(v, float) and not math.isfinite(v) for v in mark.leaves)
        inputs: list[tuple[str, Tensor]] = []
        if self._is_derivative():
            event.phase, node = "backward", engine.current_node()
            forward = self.tracer.derivatives.behind(node)
            if user_place(self.callers) is None and node is not None:
                event.op = forward.op if forward and forward.op else places.operator_of_node(node)
                inputs = forward.inputs() if forward else []
        if self.rule.form is Form.UNINITIALISED:
            event.op = "empty"
            event.why = advice.UNINITIALISED
        elif self.rule.form is Form.WAIT:
            event.phase, event.why = "outside", advice.RECEIVED
        elif not any(operand.codes.min() == marks.NAN for operand in mark.operands()):
            own = [] if self.rule.form is Form.CONSTANT else self._inputs(operands)
            event.rows = advice.input_rows(inputs or own)
            event.why = advice.why(event.phase, event.op, mark.kind, inputs or own)
            if self.tracer.keeps_culprits and (mark.kind == "nan" or not event.literal):
                given = self.args, self.kwargs, inputs or own, self.old_values
                event.culprit = _culprit(self.op, *given)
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
            scene, written_at = forward.scene if forward else Scene(), user_place(self.callers)
            return scene._replace(place=written_at, node=None) if written_at else scene
        scene = self.tracer.scene(self.callers)
        if forward is None or scene.module is not None:
            return scene
        host = forward.host or forward.scene  # a checkpoint recomputes outside its module's call
        return scene._replace(module=host.module, module_type=host.module_type)

    def _inputs(self, operands: list[Tensor]) -> list[tuple[str, Tensor]]:
        named = []
        for position, value in enumerate(operands, start=1):
            for dense in dense_parts(value)[:1]:
                label = self.tracer.ledger.label_of(dense)
                name = (label and label.name) or self.tracer.variable(dense, self.callers)
                if any(value is written for written in self.written):
                    if id(value) not in self.old_values:
                        continue
                    dense = self.old_values[id(value)]
                named.append((name or f"operand {position}", dense))
        return named

    def _mark_of(self, value: Tensor) -> Mark | None:
        if id(value) not in self.marks:
            found = (self.tracer.read(dense, self.callers) for dense in dense_parts(value))
            self.marks[id(value)] = next(filter(None, found), None)
        return self.marks[id(value)]

    def _leaf(self, leaf: Any) -> Any:
        if not _is_floating(leaf):
            return leaf
        return self._mark_of(leaf) or (None if leaf.is_nested else marks.leaf_for(leaf, None))

    def _is_foreach(self) -> bool:
        return self.name.startswith("foreach_")


def _culprit(op: Any, args: Any, kwargs: Any, inputs: Any, old: dict[int, Tensor]) -> Culprit:
    """With copies of the operands as they were before the call."""
    copies = dict(old)

    def copy(value: Tensor) -> Tensor:
        if id(value) not in copies:
            copies[id(value)] = value.detach().clone()
        return copies[id(value)]

    return Culprit(op, *pytree.tree_map_only(Tensor, copy, (args, kwargs, inputs)))


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and can_be_non_finite(value)


def _floating(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if _is_floating(leaf)]


def _picked(args: Sequence[Any], index: int) -> tuple[Any, ...]:
    return tuple(arg[index] if isinstance(arg, list | tuple) else arg for arg in args)
