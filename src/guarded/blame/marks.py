"""A record of the non-finite values of a computation, and the walk back through it.

The walk follows single elements. A NaN label that is masked, or a row of -inf that is never
read, shares a tensor with the real cause without being taken for it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.compiler import private
from guarded.compiler.private import pytree
from guarded.fault import Kind
from guarded.passes.operators import Form, Risk, name_of, rule_for
from guarded.passes.readings import real_elements
from guarded.passes.values import can_be_non_finite

FINITE, INF, NAN = 0, 1, 2

_GROW_FAST = ("exp", "exp2", "expm1", "cosh", "sinh", "pow")
_LAYERS = Form.PRODUCT, Form.CONVOLUTION


@dataclasses.dataclass(frozen=True)
class Blank:
    """Stands for a finite floating operand, whose values the walk does not need."""

    shape: torch.Size
    device: torch.device


@dataclasses.dataclass(eq=False)
class Mark:
    """A non-finite tensor, and how it was made."""

    codes: Tensor  # FINITE, INF or NAN for each element
    site: Any  # where it was made or read; the walk does not look at it
    op: Any = None  # None for a value that entered from elsewhere
    leaves: Sequence[Any] = ()  # its flat arguments, with a Mark or Blank for each float tensor
    spec: Any = None
    part: int | None = None  # which of the operator's results
    of_whole: Sequence["Mark"] = ()  # the operands of the operator that this one is a piece of
    unread: Sequence["Mark"] = ()  # read only as booleans, so they count if nothing else does
    mask_like: bool = False  # holds only zeros and infinities
    only_negative: bool = False  # holds no +Inf
    learned: bool = False  # a parameter, which never holds an Inf on purpose
    masks: bool = False  # made by a softmax or its like
    is_complex: bool = False  # so a NaN in one part of an element may hide an Inf in the other

    @property
    def kind(self) -> Kind:
        return "nan" if self.codes.max() == NAN else "inf"

    def operands(self) -> list["Mark"]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Mark)]


class Lead(NamedTuple):
    mark: Mark
    where: Tensor | None = None  # the elements that matter; None for all non-finite ones
    certain: bool = True


@dataclasses.dataclass(frozen=True)
class Birth:
    mark: Mark
    kind: Kind
    certain: bool
    path: tuple[Mark, ...]  # from here to the fault
    mask: Mark | None = None  # the deliberate Inf that this operator could not take


def codes_of(value: Any) -> Tensor | None:
    """The codes of a tensor, or None if it is finite or no floating tensor."""
    if not isinstance(value, Tensor) or not can_be_non_finite(value):
        return None
    real = real_elements(value)
    if not real.numel() or math.isfinite(real.sum()):
        return None
    codes = real.isnan().to(torch.uint8) * NAN + real.isinf()
    codes = codes.amax(-1) if value.is_complex() else codes
    lowest, highest = codes.aminmax()
    if highest == FINITE:
        return None
    return highest.expand(codes.shape) if lowest == highest else codes


def entering(value: Tensor, codes: Tensor, site: Any, learned: bool = False) -> Mark:
    only_negative = not real_elements(value).isposinf().any()
    mark = Mark(codes, site, only_negative=only_negative, learned=learned)
    mark.mask_like, mark.is_complex = is_mask_like(value), value.is_complex()
    return mark


def is_mask_like(value: Tensor) -> bool:
    real = real_elements(value)
    return bool((real.isinf() | (real == 0)).all())


def can_overflow(op: Any, result: Tensor) -> bool:
    """Whether an overflow in `op` accounts for the Inf in a result, where `op` gave birth to it."""
    rule = rule_for(op)
    if rule.form in _LAYERS:
        return True
    # The lowest finite number is a mask too, and a sum or a cast may tip it over.
    grows = rule.risk is Risk.OVERFLOW or name_of(op) in _GROW_FAST
    return grows and bool(real_elements(result).isposinf().any())


def leaf_for(value: Any, mark: Mark | None) -> Any:
    """What a Mark holds in place of one argument."""
    if mark is not None:
        return mark
    floating = isinstance(value, Tensor) and can_be_non_finite(value)
    return Blank(value.shape, value.device) if floating else value


class _Trail(NamedTuple):
    lead: Lead
    later: "_Trail | None"

    def towards_fault(self) -> Iterator[Lead]:
        trail: _Trail | None = self
        while trail is not None:
            yield trail.lead
            trail = trail.later


def find_birth(start: Mark, cross: Callable[[Lead], list[Lead]]) -> Birth:
    """Walk back from a fault, NaN before Inf. `cross` continues from a value that entered."""
    stack, seen = [_Trail(Lead(start), None)], set()
    excused: Birth | None = None
    while stack:
        trail = stack.pop()
        lead = trail.lead
        if lead.mark in seen:
            continue
        seen.add(lead.mark)
        causes = cross(lead) if lead.mark.op is None else _causes(lead)
        causes = causes or list(map(Lead, lead.mark.unread))
        if causes:
            causes.sort(key=lambda cause: -_worst(cause))
            stack += [_Trail(cause, trail) for cause in reversed(causes)]
            continue
        path = list(trail.towards_fault())
        culprit = _first_misuse(path)
        if culprit is None:
            return _birth(path)
        excused = excused or _birth(path[culprit:], mask=lead.mark)
    assert excused is not None
    return excused


def gives_birth(mark: Mark, kind: Kind) -> bool:
    """Whether an operator made some values of this kind from finite ones."""
    where = mark.codes == (NAN if kind == "nan" else INF)
    for operand in mark.operands():
        where = where & (operand.codes == FINITE) if operand.codes.shape == where.shape else where
    return mark.op is not None and bool(where.any()) and not _causes(Lead(mark, where))


def _birth(path: list[Lead], mask: Mark | None = None) -> Birth:
    kind: Kind = "nan" if _worst(path[0]) == NAN else "inf"
    certain = all(lead.certain for lead in path)
    return Birth(path[0].mark, kind, certain, tuple(lead.mark for lead in path), mask)


def _first_misuse(path: list[Lead]) -> int | None:
    """If the path starts at an Inf written on purpose: where on it that Inf did harm."""
    origin = path[0].mark
    if _worst(path[0]) == NAN or origin.learned:
        return None
    turned = next((i for i, lead in enumerate(path) if _worst(lead) == NAN), None)
    into_softmax = turned is not None and path[turned].mark.masks
    if origin.op is None:
        # All -inf may be a mask that leaves nothing, but nobody gives such a mask to a layer.
        into_layer = turned is not None and rule_for(path[turned].mark.op).form in _LAYERS
        is_mask = origin.mask_like and not (into_layer and origin.codes.min() == INF)
        on_purpose = origin.only_negative and (is_mask or into_softmax)
    else:  # a constant, or the logarithm of a 0/1 mask
        on_purpose = any(isinstance(leaf, float) and math.isinf(leaf) for leaf in origin.leaves)
        on_purpose = on_purpose or (origin.mask_like and into_softmax)
    if not on_purpose:
        return None
    if turned is not None:
        return turned
    # It reached the fault as an Inf: blame the first operator that gathered it into something.
    return next((i for i, lead in enumerate(path) if i and not _carries(lead.mark)), None)


def _carries(mark: Mark) -> bool:
    """Whether an operator leaves a masked element masked, and the others as they are."""
    if mark.masks and mark.of_whole:
        return False
    op, forms = mark.op, (Form.VIEW, Form.MOVE, Form.ELEMENTWISE, Form.CONSTANT)
    return (
        op is None or rule_for(op).form in forms or name_of(op) in ("log_softmax", "sort", "topk")
    )


def _relevant(lead: Lead) -> Tensor:
    codes = lead.mark.codes
    return codes if lead.where is None else codes * lead.where


def _worst(lead: Lead) -> int:
    return int(_relevant(lead).max())


def _causes(lead: Lead) -> list[Lead]:
    mark = lead.mark
    operands = mark.operands()
    if not operands:
        return list(map(Lead, mark.of_whole))
    worst = _worst(lead)
    where = _relevant(lead) == worst
    form = rule_for(mark.op).form
    if form in (Form.VIEW, Form.MOVE) and not _accumulates(mark):
        found = _copied_from(mark, where)
    elif form is Form.ELEMENTWISE or torch.Tag.pointwise in getattr(mark.op, "tags", ()):
        found = [Lead(operand, _broadcast_back(where, operand.codes)) for operand in operands]
    else:
        found = [Lead(operand, _read_for(mark, where, operand)) for operand in operands]
    found += list(map(Lead, mark.of_whole))
    if worst == INF:  # no NaN turns into an Inf
        found = [f if f.mark.is_complex else Lead(f.mark, _relevant(f) == INF) for f in found]
    found = [cause for cause in found if _worst(cause) != FINITE]
    return [cause for cause in found if _worst(cause) == NAN][:1] or found


def _accumulates(mark: Mark) -> bool:
    """Whether a scattering operator adds to, rather than replaces, what is there."""
    scatters = rule_for(mark.op).risk is not Risk.NONE
    return scatters and any(leaf is True or isinstance(leaf, str) for leaf in mark.leaves)


def _broadcast_back(where: Tensor, operand: Tensor) -> Tensor | None:
    if operand.dim() > where.dim() or operand.device != where.device:
        return None
    if any(a not in (1, b) for a, b in zip(operand.shape[::-1], where.shape[::-1], strict=False)):
        return None
    return where if operand.shape == where.shape else where.sum_to_size(operand.shape) > 0


def _read_for(mark: Mark, where: Tensor, operand: Mark) -> Tensor | None:
    """The rows of an operand that some elements of the result were computed from, if known."""
    schema, name = private.schema_of(mark.op), name_of(mark.op)
    if schema is None or not where.dim():
        return None
    args, kwargs = pytree.tree_unflatten(list(mark.leaves), mark.spec)
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    form = rule_for(mark.op).form
    if form is Form.PRODUCT:
        left, right = args[-2] is operand, args[-1] is operand
        if left and right:
            return None
        rows = where.any(-1, True) if left else where.any(-2, True) if right else where
    elif name == "native_layer_norm" and not mark.part and args[0] is operand:
        rows = where.any(tuple(range(-len(args[1]), 0)), True)
    elif (form is Form.REDUCTION or name in _ALONG_A_DIM) and given.get("dim") not in (None, []):
        rank = operand.codes.dim()
        dims = sorted(dim % rank for dim in pytree.tree_leaves(given["dim"]))
        for dim in dims if where.dim() < rank else ():
            where = where.unsqueeze(dim)
        rows = where.any(dims, True)
    else:
        return None
    return _broadcast_back(torch.broadcast_tensors(rows, operand.codes)[0], operand.codes)


_ALONG_A_DIM = {
    *("softmax", "log_softmax", "safe_softmax", "logsumexp", "cumsum", "cumprod", "sort", "topk"),
    *("softmax_backward_data", "log_softmax_backward_data"),
}


def _copied_from(mark: Mark, where: Tensor) -> list[Lead]:
    """Number the operands' elements, run the operator on the numbers, and see which arrive."""
    if name_of(mark.op).startswith("as_strided"):  # depends on a layout that is not kept
        return [Lead(operand) for operand in mark.operands()]
    if rule_for(mark.op).form is Form.VIEW and name_of(mark.op) not in (
        "permute",
        "t",
        "transpose",
    ):
        operand = mark.operands()[0]
        return [Lead(operand, where.reshape(operand.codes.shape))]
    starts, count, leaves = [], 1, []
    for leaf in mark.leaves:
        if isinstance(leaf, Mark):
            starts.append((leaf, count))
            size, device = leaf.codes.numel(), leaf.codes.device
            numbers = torch.arange(count, count + size, dtype=torch.float64, device=device)
            count += size
            leaf = numbers.view(leaf.codes.shape)
        elif isinstance(leaf, Blank):
            leaf = torch.zeros(leaf.shape, dtype=torch.float64, device=leaf.device)
        elif isinstance(leaf, float):
            leaf = 0.0
        leaves.append(leaf)
    args, kwargs = pytree.tree_unflatten(leaves, mark.spec)
    result = mark.op(*args, **kwargs)
    result = result if mark.part is None else result[mark.part]
    arrived = torch.zeros(count, dtype=torch.bool, device=result.device)
    arrived[result[where].long()] = True
    return [
        Lead(m, arrived[start : start + m.codes.numel()].view(m.codes.shape).to(m.codes.device))
        for m, start in starts
    ]
