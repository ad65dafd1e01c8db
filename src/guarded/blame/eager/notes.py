"""The notes that a watch takes of eager operators, and the search through them after a fault.

Taking a note reads nothing on the host. Each operand and result leaves a copy on its device, or its
two extremes if it is large. Only after a fault do these become marks, for `marks.find_birth`.
"""

import dataclasses
import math
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from guarded.blame import advice, marks, names
from guarded.blame.finding import Culprit, Finding
from guarded.blame.marks import Birth, Blank, Lead, Mark
from guarded.compiler import frames
from guarded.compiler.dispatch import Caller, dense_parts
from guarded.compiler.private import pytree
from guarded.passes.operators import Form, Risk, name_of, public_name, rule_for
from guarded.passes.readings import real_elements
from guarded.passes.values import can_be_non_finite

_LARGEST_COPIED = 4096  # elements
_MOST_COPIED = 2**22  # elements on one page
_CARRIERS = (Form.VIEW, Form.MOVE, Form.ELEMENTWISE)


@dataclasses.dataclass(frozen=True)
class Unplaced(Finding):
    """A fault that came out of eager code, whose operator and line only a watch can give."""

    # The tensor that left that code. For a gradient: the record or the leaf that it went to.
    handed_over: Sequence["weakref.ref[Any]"] = ()


def in_eager_code(found: Finding) -> Finding:
    """The birth in an operator, as a fault of eager code."""
    if found.phase not in ("forward", "backward"):
        return found
    rows = [("eager", "it was born in this operator's backward")] * (found.phase == "backward")
    return dataclasses.replace(found, phase="outside", seen=[*rows, *found.seen])


class Extent(NamedTuple):
    """The memory of a tensor. Views of one storage find each other's writes through it."""

    storage: "weakref.ref[Any]"  # references to one object are one object, alive or not
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Tensor) -> "Extent":
        storage = weakref.ref(value.untyped_storage())
        return cls(storage, value.shape, value.stride(), value.storage_offset(), value.dtype)

    def positions(self) -> Tensor:
        """Of each element in the storage."""
        found = torch.tensor(self.offset, device="cpu")
        for size, stride in zip(self.shape, self.strides, strict=True):
            found = found[..., None] + torch.arange(size, device="cpu") * stride
        return found


@dataclasses.dataclass(slots=True)
class Value:
    """A tensor as it was when an operator read or wrote it."""

    extent: Extent
    copy: Tensor | None = None
    extremes: Sequence[Tensor] = ()  # in place of a copy


@dataclasses.dataclass(eq=False, slots=True)
class Note:
    """One call of an operator."""

    op: Any
    caller: Caller
    leaves: list[Any]  # its flattened arguments, with a Value for each tensor that it reads
    spec: Any
    results: list[tuple[int | None, Value]] = dataclasses.field(default_factory=list)
    derivative_of: str | None = None  # the operator, if this is a piece of its backward
    forward: "Note | None" = None  # that operator's note, if it has one


@dataclasses.dataclass(eq=False)
class Page:
    """The notes from the end of one step's first compiled call to that of the next."""

    notes: list[Note] = dataclasses.field(default_factory=list)
    results: list[tuple["weakref.ref[Any]", Extent]] = dataclasses.field(default_factory=list)
    forwards: dict[tuple[int, str], Note] = dataclasses.field(default_factory=dict)  # by node
    copied: int = 0

    def value_of(self, tensor: Tensor) -> Value:
        value, size = Value(Extent.of(tensor)), tensor.numel()
        if size <= 1 or (size <= _LARGEST_COPIED and self.copied < _MOST_COPIED):
            self.copied += size
            value.copy = tensor.clone()
        elif can_be_non_finite(tensor):
            value.extremes = real_elements(tensor).aminmax()
        return value

    def finish(self, note: Note | None, result: Any) -> None:
        """A view has no note, but a graph may be given it."""
        is_several = isinstance(result, list | tuple)
        for part, value in enumerate(result if is_several else [result]):
            if isinstance(value, Tensor) and can_be_non_finite(value) and is_plain(value):
                self.results.append((weakref.ref(value), Extent.of(value)))
                if note is not None:
                    note.results.append((part if is_several else None, self.value_of(value)))
        if note is not None and note.results:
            self.notes.append(note)


def is_plain(value: Tensor) -> bool:
    """Whether it is a strided tensor of torch's own type, whose elements are there to be read."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
        return False
    if value.is_nested or value.is_quantized:
        return False
    return not value.numel() or any(part is value for part in dense_parts(value))


class _Read(NamedTuple):
    """The site of a non-finite operand."""

    note: Note | None  # None for the tensor that left the eager code
    extent: Extent
    writes: Sequence[tuple[Extent, Mark | None]]  # to its storage so far; None for a finite one


def explain(
    found: Unplaced,
    pages: Iterable[Page],
    gradients: Iterable[tuple["weakref.ref[Any]", Extent]],
    models: Sequence[nn.Module],
) -> Finding | None:
    """None if the notes do not show where the value came from."""
    writes: dict[int, list[tuple[Extent, Mark | None]]] = {}
    ends = list(gradients)
    for page in pages:
        ends += page.results
        for note in page.notes:
            _mark(note, writes)
    wanted = set(map(id, found.handed_over))
    leads = [
        lead
        for reference, extent in reversed(ends)
        if id(reference) in wanted
        for lead in _writers(_Read(None, extent, writes.get(id(extent.storage), ())), None)
    ]
    if not leads:
        return None
    # A graph may have dropped the NaN in a tensor, and failed on the Inf beside it.
    code = marks.NAN if found.kind == "nan" else marks.INF
    alike = [Lead(lead.mark, _relevant(lead) == code) for lead in leads]
    leads = [lead for lead in alike if _relevant(lead).any()] or leads
    start = Mark(_relevant(leads[0]).max(), None)

    def cross(lead: Lead) -> list[Lead]:
        return leads if lead.mark is start else _writers(lead.mark.site, _relevant(lead) > 0)

    return _describe(marks.find_birth(start, cross), found, models)


def _mark(note: Note, writes: dict[int, list[tuple[Extent, Mark | None]]]) -> None:
    """Add the results of one operator to `writes`, by their storages."""
    results = [(part, value, _entering(value, note)) for part, value in note.results]
    leaves = note.leaves
    if any(mark for _, _, mark in results):
        leaves = [_operand(leaf, note, writes) for leaf in leaves]
    for part, value, mark in results:
        if mark is not None:
            rule = rule_for(note.op)
            # With no copies the elements cannot be followed, so a plain operator stands in.
            stand_in = "add" if rule.form in _CARRIERS or "log_softmax" in str(note.op) else "other"
            mark.op = note.op if _has_copies(note) else stand_in
            mark.leaves, mark.spec, mark.part = leaves, note.spec, part
            mark.masks = rule.risk is Risk.MASK
            mark.mask_like &= name_of(note.op) == "log"
        writes.setdefault(id(value.extent.storage), []).append((value.extent, mark))


def _operand(leaf: Any, note: Note, writes: dict[int, list[tuple[Extent, Mark | None]]]) -> Any:
    if not isinstance(leaf, Value):
        return leaf
    read = _Read(note, leaf.extent, tuple(writes.get(id(leaf.extent.storage), ())))
    return marks.leaf_for(leaf.copy, _entering(leaf, read))


def _entering(value: Value, site: Any) -> Mark | None:
    """A tensor with no copy has one code for all of its elements."""
    elements = torch.stack(list(value.extremes)) if value.extremes else value.copy
    codes = marks.codes_of(elements)
    if elements is None or codes is None:
        return None
    return marks.entering(elements, codes.max() if value.extremes else codes, site)


def _has_copies(note: Note) -> bool:
    values = (*note.leaves, *(value for _, value in note.results))
    return all(value.copy is not None for value in values if isinstance(value, Value))


def _relevant(lead: Lead) -> Tensor:
    return lead.mark.codes if lead.where is None else lead.mark.codes * lead.where


def _writers(read: _Read, where: Tensor | None) -> list[Lead]:
    """From some elements of a tensor to the non-finite results that were last written to them."""
    leads, open_positions = [], None
    if math.prod(read.extent.shape) <= _LARGEST_COPIED:
        positions = read.extent.positions()
        open_positions = positions.flatten() if where is None else positions[where.cpu()]
    for extent, mark in reversed(read.writes):
        is_small = math.prod(extent.shape) <= _LARGEST_COPIED
        if open_positions is not None and is_small and extent.dtype is read.extent.dtype:
            written = torch.isin(extent.positions(), open_positions)
            open_positions = open_positions[~torch.isin(open_positions, extent.positions())]
            if mark is not None:
                written = written.to(mark.codes.device)
                leads.append(Lead(mark, written if mark.codes.dim() else written.any()))
            continue
        if mark is not None:
            leads.append(Lead(mark))
        if extent[1:] == read.extent[1:]:  # it has replaced all that was there
            break
    return [lead for lead in leads if _relevant(lead).any()]


def _describe(birth: Birth, found: Unplaced, models: Sequence[nn.Module]) -> Finding | None:
    site, is_sure = birth.mark.site, _is_sure(birth.path)
    if site is None or isinstance(site, _Read):
        return _from_elsewhere(birth, found, models) if site and is_sure else None
    is_put_in = any(isinstance(leaf, float) and not math.isfinite(leaf) for leaf in site.leaves)
    if found.phase == "input" and (is_put_in or birth.mask):
        return _as_it_is(found)
    forward = site.forward or site
    # A derivative that fails on the operands of a forward that has failed adds nothing to it.
    has_failed = any(v.copy is not None and v.copy.isnan().any() for _, v in forward.results)
    is_slope = site.derivative_of is not None and not (site.forward and has_failed)
    phase: Any = "backward" if is_slope else "forward"
    is_torchs = site.caller.place is None  # a backward that the user wrote has operators of its own
    op = (is_torchs and site.derivative_of) or public_name(name_of(site.op))
    place = site.caller.place or forward.caller.place
    if place is None:
        return None
    operands = [leaf.copy for leaf in forward.leaves if isinstance(leaf, Value)]
    inputs = [(str(n), copy) for n, copy in enumerate(operands, 1) if copy is not None]
    rows = [("operands", text) for _, text in advice.input_rows(inputs)]
    if birth.mask is not None:
        rows.append(("mask", "the Inf in an operand is taken to be deliberate"))
    module = forward.caller.module and forward.caller.module()
    name = _name_of(module, models)
    module_type = (
        None if module is None or name is None else type(frames.uncompiled(module)).__name__
    )
    return in_eager_code(
        Finding(
            phase,
            birth.kind,
            op,
            module=name,
            module_type=module_type,
            place=place,
            exact=is_sure,
            seen=rows,
            reached=found.reached,
            why=advice.why(phase, op, birth.kind, inputs),
            caveat=None if is_sure else "the tensors were too large to follow single elements",
            note=found.note,
            culprit=_culprit(site, inputs),
            samples=found.samples,
        )
    )


def _is_sure(path: Sequence[Mark]) -> bool:
    """Not if a large tensor may hold two births, and a later operator picks from it."""
    may_hold_two = False
    for mark in path:
        if isinstance(note := mark.site, Note) and not _has_copies(note):
            rule, causes = rule_for(note.op), len(mark.operands())
            if may_hold_two and rule.form is Form.MOVE:
                return False
            may_hold_two |= causes + (rule.risk is Risk.DOMAIN) > 1
    return True


def _from_elsewhere(birth: Birth, found: Unplaced, models: Sequence[nn.Module]) -> Finding | None:
    """No operator that was watched wrote the value. It is in a weight, in data, or from a graph."""
    note, storage = birth.mark.site.note, birth.mark.site.extent.storage()
    place, module = note.caller.place, note.caller.module and note.caller.module()
    state = [*module.named_parameters(), *module.named_buffers()] if module is not None else []
    for name, value in state:
        if type(value) in (Tensor, nn.Parameter) and value.untyped_storage() is storage:
            owner = _name_of(module, models)
            return Finding(
                "parameter",
                birth.kind,
                module=owner,
                tensor=f"{owner}.{name}" if owner else name,
                place=place,
                exact=True,
                reached=found.reached,
                why=advice.why("parameter", None, birth.kind, ()),
            )
    if found.phase == "input":
        return _as_it_is(found)
    if place is None:
        return None
    op, where = public_name(name_of(note.op)), f"{os.path.basename(place[0])}:{place[1]}"
    row = f"no watched operator made it: it was already in an operand of `{op}` at {where}"
    why = "check the data, and the code that made that operand"
    return dataclasses.replace(
        _as_it_is(found), op=None, place=None, seen=[("eager", row)], why=why
    )


def _as_it_is(found: Unplaced) -> Finding:
    """The same report, with nothing left for a watch to find."""
    return Finding(
        **{field.name: getattr(found, field.name) for field in dataclasses.fields(Finding)}
    )


def _name_of(module: nn.Module | None, models: Sequence[nn.Module]) -> str | None:
    named = (pair for model in models for pair in model.named_modules())
    wanted = None if module is None else frames.uncompiled(module)
    return next((names.plain(name) for name, other in named if other is wanted), None)


def _culprit(note: Note, inputs: Sequence[tuple[str, Tensor]]) -> Culprit | None:
    if not _has_copies(note) or any(isinstance(leaf, Blank) for leaf in note.leaves):
        return None
    leaves = [leaf.copy if isinstance(leaf, Value) else leaf for leaf in note.leaves]
    args, kwargs = pytree.tree_unflatten(leaves, note.spec)
    return Culprit(note.op, args, kwargs, inputs)
