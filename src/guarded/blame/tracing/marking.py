"""Make the marks of one call of an operator. A tracer and a replay both call this."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from guarded.blame import marks
from guarded.blame.marks import Mark
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.private import pytree
from guarded.passes.graphs import written_arguments
from guarded.passes.operators import Form, Risk, name_of, rule_for
from guarded.passes.values import can_be_non_finite
from guarded.records.outputs import tensors_in

LIFT = torch.ops.aten.lift_fresh.default  # `torch.tensor(...)`, or a number that is assigned

_READS_NOTHING = (Form.CONSTANT, Form.UNINITIALISED)
_OPAQUE = "opaque"  # in place of an operator whose elements the walk cannot follow


class Marking:
    """Make one before the operator runs. `read` gives the mark of a dense operand."""

    def __init__(
        self, op: Any, args: Any, kwargs: Any, read: Callable[[Tensor], Mark | None]
    ) -> None:
        self.op, self.args, self.kwargs, self._read = op, args, kwargs, read
        self.name, self.rule = name_of(op), rule_for(op)
        self.tensors = floating((args, kwargs))
        self.written = floating(written_arguments(op, args, kwargs))
        self._marks: dict[int, Mark | None] = {}  # by id of an operand
        if self.rule.form in _READS_NOTHING:
            self._marks = dict.fromkeys(map(id, floating(args[:1])))
        for value in self.written:
            if any(value is out for out in kwargs.values()):
                self._marks[id(value)] = None  # the old elements of an `out=` do not count
            self._mark_of(value)

    def made(self, result: Any) -> Iterator[tuple[Tensor, int | None]]:
        """The dense tensors in a result that are no views of operands, each with its position."""
        given = {id(part.untyped_storage()) for v in self.tensors for part in dense_parts(v)}
        always_new = self.op is LIFT or self.rule.form is Form.WAIT
        for position, value in enumerate(result if isinstance(result, list | tuple) else [result]):
            for dense in (part for tensor in floating(value) for part in dense_parts(tensor)):
                if always_new or id(dense.untyped_storage()) not in given:
                    yield dense, None if value is result else position

    def marks(self, result: Any) -> Iterator[tuple[Tensor, Mark, list[Tensor]]]:
        """Each non-finite tensor that the call has made or written, its mark, and its operands.

        The caller sets the `site` of the mark.
        """
        is_foreach = self.name.startswith("foreach_")
        is_irregular = any(
            value.is_nested or value.layout is not torch.strided
            for value in (*floating(result), *self.tensors)
        )
        written = (
            (dense, position if is_foreach else None)
            for position, value in enumerate(self.written)
            for dense in dense_parts(value)
        )
        for dense, part in (*self.made(result), *written):
            if (codes := marks.codes_of(dense)) is None:
                continue
            op, args, kwargs = _OPAQUE if is_irregular else self.op, self.args, self.kwargs
            if is_foreach:
                picked = (a[part or 0] if isinstance(a, list | tuple) else a for a in args)
                op, args, kwargs, part = _OPAQUE, tuple(picked), {}, None
            elif self.op is LIFT:
                op, args = _OPAQUE, (math.nan if codes.max() == marks.NAN else math.inf,)
            elif self.rule.form is Form.WAIT:
                op, args = _OPAQUE, ()
            leaves, spec = pytree.tree_flatten((args, kwargs))
            mark = Mark(codes, None, op, list(map(self._leaf, leaves)), spec, part)
            mark.masks, mark.is_complex = self.rule.risk is Risk.MASK, dense.is_complex()
            mark.mask_like = self.name == "log" and marks.is_mask_like(dense)
            yield dense, mark, [] if self.rule.form in _READS_NOTHING else floating(leaves)

    def _mark_of(self, value: Tensor) -> Mark | None:
        if id(value) not in self._marks:
            self._marks[id(value)] = next(filter(None, map(self._read, dense_parts(value))), None)
        return self._marks[id(value)]

    def _leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not can_be_non_finite(leaf):
            return leaf
        return self._mark_of(leaf) or (None if leaf.is_nested else marks.leaf_for(leaf, None))


def floating(values: Any) -> list[Tensor]:
    return list(filter(can_be_non_finite, tensors_in(values)))
