"""The notes that a watch takes of eager operators, and the search through them after a fault.

Taking a note reads nothing on the host. Each operand and result leaves a copy on its device, or its
two extremes if it is large. Only after a fault do these become the marks that a tracer makes.
"""

import dataclasses
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from guarded.blame import advice, marks, names
from guarded.blame.finding import Culprit, Finding
from guarded.blame.marks import Blank, Mark
from guarded.blame.tracing import report
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.logbook import Read, Region, Write, writers
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.frames import Caller
from guarded.compiler.private import pytree
from guarded.passes.operators import Form, Risk, name_of, public_name, rule_for
from guarded.passes.readings import real_elements
from guarded.passes.values import can_be_non_finite

_LARGEST_COPIED = 4096  # elements
_MOST_COPIED = 2**22  # elements on one page
_LARGEST_MAPPED = 2**20  # bytes of a storage in which single elements are followed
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
    region: Region

    @classmethod
    def of(cls, value: Tensor) -> "Extent":
        """All views of a large storage count as one and the same element."""
        storage = value.untyped_storage()
        is_large = storage.nbytes() > _LARGEST_MAPPED
        return cls(
            weakref.ref(storage), Region((), (), 0, value.dtype) if is_large else Region.of(value)
        )


Handed = tuple["weakref.ref[Any]", Extent]  # as in `Unplaced.handed_over`, with its memory


@dataclasses.dataclass(slots=True)
class Value:
    """A tensor as it was when an operator read or wrote it."""

    extent: Extent
    copy: Tensor | None = None
    extremes: Sequence[Tensor] = ()  # in place of a copy

    def is_whole(self) -> bool:
        """Whether its elements can be told apart."""
        return self.copy is not None and self.copy.shape == self.extent.region.shape

    def mark(self) -> Mark | None:
        elements = torch.stack(list(self.extremes)) if self.extremes else self.copy
        if elements is None or (codes := marks.codes_of(elements)) is None:
            return None
        codes = codes if self.is_whole() else codes.max().expand(self.extent.region.shape)
        return marks.entering(elements, codes, None)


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

    def is_whole(self) -> bool:
        values = (*self.leaves, *(value for _, value in self.results))
        return all(value.is_whole() for value in values if isinstance(value, Value))


@dataclasses.dataclass(eq=False)
class Page:
    """The notes from the end of one step's first compiled call to that of the next."""

    notes: list[Note] = dataclasses.field(default_factory=list)
    results: list[Handed] = dataclasses.field(default_factory=list)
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


class MarkedPages:
    """The marks of all that is not finite on some pages."""

    def __init__(self, pages: Sequence[Page], models: Sequence[nn.Module]) -> None:
        self.names = {id(m): names.plain(n) for model in models for n, m in model.named_modules()}
        self.writes: dict[int, tuple[Write, ...]] = {}  # by the id of the reference to a storage
        self.notes: dict[Mark, Note] = {}  # of the operator that made or read each
        self.results = [result for page in pages for result in page.results]
        for page in pages:
            for note in page.notes:
                self._add(note)

    def explain(self, found: Unplaced, gradients: Sequence[Handed]) -> Finding | None:
        """None if the notes do not show where the value came from."""
        wanted = set(map(id, found.handed_over))
        ends = [end for taker, end in reversed([*gradients, *self.results]) if id(taker) in wanted]
        # A graph may have dropped the NaN in a tensor, and failed on the Inf beside it.
        codes = (marks.NAN, marks.INF) if found.kind == "nan" else (marks.INF, marks.NAN)
        starts = (self._start(end, code) for code in codes for end in ends)
        if (start := next(filter(None, starts), None)) is None:
            return None
        birth = marks.find_birth(start, writers)
        seen = in_eager_code(report.fault_behind(start, found.reached or "", 0))
        is_sure, is_made = self._is_sure(birth.path), isinstance(birth.mark.site, Event)
        is_computed = is_made and not (birth.mark.site.literal or birth.mask)
        if found.phase == "input" and not is_computed:
            return _as_it_is(found)
        if seen.place is None or not (is_made or is_sure):
            return None
        if not is_made and seen.phase == "outside":
            op = public_name(name_of(self.notes[birth.mark].op))
            where = f"{os.path.basename(seen.place[0])}:{seen.place[1]}"
            row = "eager", f"it was already in an operand of `{op}` at {where}"
            return dataclasses.replace(
                _as_it_is(found), op=None, place=None, seen=[row], why=seen.why
            )
        caveat = None if is_sure else "the tensors were too large to follow single elements"
        return dataclasses.replace(
            seen, exact=is_sure, caveat=caveat, note=found.note, samples=found.samples
        )

    def _start(self, end: Extent, code: int) -> Mark | None:
        """The mark of a tensor that left the eager code, if an operator wrote this code to it."""
        if not (writes := self.writes.get(id(end.storage))):
            return None
        codes = writes[-1].mark.codes.new_tensor(code).expand(end.region.shape)
        start = Mark(codes, Read(end.region, writes, None))
        return start if writers(marks.Lead(start)) else None

    def _add(self, note: Note) -> None:
        results = [(part, value, value.mark()) for part, value in note.results]
        if not any(mark for _, _, mark in results):
            return
        rule, leaves = rule_for(note.op), [self._operand(leaf, note) for leaf in note.leaves]
        # With no copies the elements cannot be followed, so a plain operator stands in.
        is_carrier = rule.form in _CARRIERS or name_of(note.op) == "log_softmax"
        op = note.op if note.is_whole() else "add" if is_carrier else "other"
        for part, value, mark in results:
            if mark is not None:
                mark.op, mark.leaves, mark.spec, mark.part = op, leaves, note.spec, part
                mark.masks = rule.risk is Risk.MASK
                mark.mask_like &= name_of(note.op) == "log"
                mark.site, self.notes[mark] = self._event(note, mark), note
                storage, region = value.extent
                self.writes[id(storage)] = (
                    *self.writes.get(id(storage), ()),
                    Write(region, mark, 0),
                )

    def _operand(self, leaf: Any, note: Note) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if (mark := leaf.mark()) is not None:
            storage, region = leaf.extent
            writes, label = self.writes.get(id(storage), ()), self._label(storage(), note)
            mark.site, self.notes[mark] = Read(region, writes, label, self._scene(note)), note
        return marks.leaf_for(leaf.copy, mark)

    def _event(self, note: Note, mark: Mark) -> Event:
        forward = note.forward or note
        # A derivative that fails where its forward has made a NaN adds nothing to that.
        has_failed = note.forward and any(
            value.copy is not None and value.copy.isnan().any() for _, value in forward.results
        )
        phase: Any = "backward" if note.derivative_of and not has_failed else "forward"
        # A backward that the user wrote has lines and operators of its own.
        op = (note.caller.place is None and note.derivative_of) or public_name(name_of(note.op))
        operands = [leaf.copy for leaf in forward.leaves if isinstance(leaf, Value)]
        inputs = [(str(n), copy) for n, copy in enumerate(operands, 1) if copy is not None]
        event = Event(self._scene(note), phase, op, 0)
        event.rows = [("operands", text) for _, text in advice.input_rows(inputs)]
        event.why = advice.why(phase, op, mark.kind, inputs)
        event.literal = any(isinstance(v, float) and not math.isfinite(v) for v in note.leaves)
        if note.is_whole() and not any(isinstance(leaf, Blank) for leaf in note.leaves):
            leaves = [leaf.copy if isinstance(leaf, Value) else leaf for leaf in note.leaves]
            args, kwargs = pytree.tree_unflatten(leaves, note.spec)
            event.culprit = Culprit(note.op, args, kwargs, inputs)
        return event

    def _scene(self, note: Note) -> Scene:
        forward = note.forward or note
        place, module = (
            note.caller.place or forward.caller.place,
            names.module_at(forward.caller.module),
        )
        name = self.names.get(id(module))
        return Scene(place, name, None if name is None else type(module).__name__)

    def _label(self, storage: Any, note: Note) -> Label | None:
        """For a weight or buffer of the module that the operator ran in."""
        module = names.module_at(note.caller.module)
        state = [] if module is None else [*module.named_parameters(), *module.named_buffers()]
        for name, value in state:
            if is_plain(value) and value.untyped_storage() is storage:
                return Label("parameter", f"{self.names.get(id(module), '')}.{name}".lstrip("."))
        return None

    def _is_sure(self, path: Sequence[Mark]) -> bool:
        """Not if a large tensor may hold two births, and a later operator picks from it."""
        may_hold_two = False
        for mark in path:
            if isinstance(mark.site, Event) and not (note := self.notes[mark]).is_whole():
                rule = rule_for(note.op)
                if may_hold_two and rule.form is Form.MOVE:
                    return False
                may_hold_two |= len(mark.operands()) + (rule.risk is Risk.DOMAIN) > 1
        return True


def _as_it_is(found: Unplaced) -> Finding:
    """The same report, with nothing left for a watch to find."""
    return Finding(**{f.name: getattr(found, f.name) for f in dataclasses.fields(Finding)})
