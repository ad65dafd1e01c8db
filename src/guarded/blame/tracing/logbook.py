"""Which operator wrote each non-finite element that is in memory.

The logbook is kept by storage, not by tensor. So views need no record, a write through one view is
seen through all others, and a tensor that autograd saved is known again in the backward.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame import marks
from guarded.blame.finding import Culprit, Rows
from guarded.blame.marks import Lead, Mark
from guarded.blame.tracing.events import Label, Scene

# A tensor that stays non-finite and is updated on each step would keep a history without end.
_EPOCHS_REMEMBERED = 2


class Region(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Tensor) -> "Region":
        return cls(tuple(value.shape), value.stride(), int(value.storage_offset()), value.dtype)

    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    def within(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)


class Write(NamedTuple):
    region: Region
    mark: Mark
    since: int  # the epoch in which its history starts


@dataclasses.dataclass
class Read:
    """The site of a non-finite operand: the way to the writes that it may have come from."""

    region: Region
    writes: tuple[Write, ...]
    label: Label | None
    scene: Scene = dataclasses.field(default_factory=Scene)
    rows: Rows = ()
    culprit: Culprit | None = None


class Logbook:
    def __init__(self) -> None:
        self.epoch = 0
        self._writes = WeakIdKeyDictionary()  # storage -> tuple of Write, oldest first
        self._labels = WeakIdKeyDictionary()  # storage -> {byte offset: Label}
        self._made = WeakIdKeyDictionary()  # the storages that operators have made

    def note_made(self, value: Tensor) -> None:
        self._made[value.untyped_storage()] = True

    def has_made(self, value: Tensor) -> bool:
        return value.untyped_storage() in self._made

    def label(self, value: Tensor, label: Label) -> None:
        self._labels.setdefault(value.untyped_storage(), {})[_start(value)] = label

    def label_of(self, value: Tensor) -> Label | None:
        """Parameters may be slices of one flat storage: the last to start before `value` has it."""
        labels = self._labels.get(value.untyped_storage(), {})
        return labels.get(max((at for at in labels if at <= _start(value)), default=None))  # type: ignore[no-any-return]

    def read(self, value: Tensor) -> Mark | None:
        """The mark of a dense tensor as it is now, or None if it is finite."""
        codes = marks.codes_of(value)
        if codes is None:
            return None
        label = self.label_of(value)
        learned = isinstance(value, torch.nn.Parameter) or bool(label and label.learned)
        return marks.entering(
            value, codes, Read(Region.of(value), self._recent(value), label), learned
        )

    def write(self, value: Tensor, mark: Mark) -> None:
        region = Region.of(value)
        history = (write.since for operand in mark.operands() for write in operand.site.writes)
        latest = Write(region, mark, min(history, default=self.epoch))
        earlier = (write for write in self._recent(value) if write.region != region)
        self._writes[value.untyped_storage()] = (*earlier, latest)

    def alive(self) -> Iterator[Mark]:
        """The latest non-finite write to each storage that is still in use."""
        return (writes[-1].mark for writes in list(self._writes.values()))

    def _recent(self, value: Tensor) -> tuple[Write, ...]:
        writes = self._writes.get(value.untyped_storage(), ())
        return tuple(write for write in writes if write.since >= self.epoch - _EPOCHS_REMEMBERED)


def writers(lead: Lead) -> list[Lead]:
    """From some elements of an operand to the operators that wrote them."""
    read: Read = lead.mark.site
    wanted = lead.mark.codes if lead.where is None else lead.mark.codes * lead.where
    if len(read.writes) == 1 and read.writes[0].region == read.region:
        mark = read.writes[0].mark
        where = (mark.codes == wanted) & (wanted > 0)
        return [Lead(mark, where)] if where.any() else []
    alike = [write for write in read.writes if write.region.dtype is read.region.dtype]
    recast = [Lead(w.mark) for w in read.writes if w.region.dtype is not read.region.dtype]
    if not alike:
        return recast
    size = max(region.end() for region in (read.region, *(write.region for write in alike)))
    positions = torch.arange(size, device=wanted.device)
    open_codes = wanted.new_zeros(size)
    open_codes[read.region.within(positions)[wanted > 0]] = wanted[wanted > 0]
    leads = []
    for write in reversed(alike):
        where = (write.region.within(open_codes) == write.mark.codes) & (write.mark.codes > 0)
        if where.any():
            open_codes[write.region.within(positions)[where]] = marks.FINITE
            leads.append(Lead(write.mark, where))
    return leads or recast


def _start(value: Tensor) -> int:
    return int(value.storage_offset()) * value.element_size()
