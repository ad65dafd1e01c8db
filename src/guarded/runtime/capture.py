"""Under `torch.cuda.graph` none of our Python runs again, so replays write to a tape on the device.

A tape holds the first bad rows since it was last collected, and the newest row.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from guarded.records import streams, verdict
from guarded.records.ends import is_fault
from guarded.records.entry import Entry
from guarded.records.verdict import Readings, Verdict

_ROWS = 16
_TAPES_RESERVED = 4


# A graph may be replayed at any time, so these outlive a reset.
_room: dict[torch.device, Tensor] = {}  # zeros, made outside any capture
_forever: list[object] = []  # all that a graph reads or writes
_captured: list[tuple["Tape", Entry, int]] = []  # with no owner; each with its first step's number


def reserve(row: Tensor) -> None:
    """Memory from inside a capture would be overwritten by each replay, so set some aside now."""
    device, size = row.device, _TAPES_RESERVED * (_ROWS + 1) * (row.numel() + 2)
    can_capture = row.is_cuda or (row.is_cpu and verdict.clock is not None)
    if can_capture and (device not in _room or _room[device].numel() < size):
        with torch.inference_mode(False):
            _room[device] = row.new_zeros(2 * size)


def hold_forever(*things: object) -> None:
    _forever.extend(things)


def held(constant: Tensor) -> Tensor:
    """For one from a cache, which may drop it while a graph still has its address."""
    if verdict.is_capturing():
        hold_forever(constant)
    return constant


def needs_warm_up() -> RuntimeError:
    return RuntimeError(
        "guarded sets a step up when it first runs, which a capture does not allow: run the same "
        "step, then guarded.check(), before torch.cuda.graph"
    )


class Tape:
    def __init__(self, row: Tensor, bad: Tensor) -> None:
        """Capture the operators that write `row`. It is kept if `bad` is 1, and not if 0."""
        width, self._device = row.shape[0] + 1, row.device
        room = _room.get(row.device)
        if room is None or room.shape[0] < _ROWS * width + 2:
            raise needs_warm_up()
        self._memory, _room[row.device] = room[: _ROWS * width + 2], room[_ROWS * width + 2 :]
        hold_forever(self._memory)
        self._cursor, replays = self._memory[:1], self._memory[1:2]
        slot = self._cursor.clamp(max=_ROWS - 1).long()
        numbered = torch.cat([replays.add_(1), row])
        self._memory[2:].view(_ROWS, width).index_copy_(0, slot, numbered[None])
        self._cursor.add_(bad)
        self._width, self._seen = width, 0.0
        self._copy: Verdict | None = None

    def collect(self, wait: bool, in_step: bool = False) -> Iterator[tuple[int, list[float]]]:
        """The new rows that are on the host, each with the number of its replay. Asks for more.

        With `in_step` they are those that the last call asked for, so that all ranks get the same.
        """
        if wait:
            streams.finish_all(self._device)
        now = wait or (not in_step and verdict.is_idle(self._device))
        if self._copy is not None and (now or in_step or self._copy.arrived()):
            yield from self._rows()
        if self._copy is None:
            self._copy = Verdict(self._memory)
            self._cursor.zero_()
            if now:
                yield from self._rows()

    def _rows(self) -> list[tuple[int, list[float]]]:
        assert self._copy is not None
        values, self._copy = self._copy.values(), None
        rows = [values[at : at + self._width] for at in range(2, len(values), self._width)]
        seen, self._seen = self._seen, values[1]
        return sorted((int(row[0]) - 1, row[1:]) for row in rows if row[0] > seen)


def bind(parts: Sequence[Readings], row: Verdict, start: int) -> None:
    """Make captured readings those of one replay."""
    for part in parts:
        part.values = row.values()[start : start + part.vector.numel()]
        start += part.vector.numel()


def add(entry: Entry) -> None:
    """Tape an entry that no optimizer decides on. A row is bad if a probe fired that may matter."""
    if not entry.parts:
        return
    streams.take_over(entry.parts)
    vectors = [part.vector for part in entry.parts]
    row, signs = verdict.joined(vectors), []
    for record in entry.around:
        for index, probe in enumerate(record.program.probes):
            reading = record.vector[index : index + 1]
            if is_fault(end := record.end_of(probe), "inf"):
                signs.append(reading)
            elif is_fault(end, "nan") and not entry.backward:
                signs.append(reading.clamp(0, 0))  # only a NaN survives this
    if signs:
        bad = (verdict.joined(signs, row.device) * 0).isnan().any()
        _captured.append((Tape(row, bad), entry, entry.records[0].step.number))


def replays(wait: bool) -> list[Entry]:
    """An entry for each new row of the tapes that have no owner, in the order in which they ran."""
    found = []
    for tape, entry, first in list(_captured):
        for number, row in tape.collect(wait):
            found.append(copy.copy(entry))
            found[-1].verdict, found[-1].launch = Verdict.of(row), first + number
        root = entry.records[0].call.root
        if root is not None and root() is None:  # the model is gone, so let its weights go
            _captured.remove((tape, entry, first))
    return sorted(found, key=lambda entry: entry.launch)  # type: ignore[arg-type, return-value]


def show(entry: Entry) -> None:
    """Make its records those of its replay."""
    assert entry.verdict is not None
    assert entry.launch is not None
    bind(entry.parts, entry.verdict, 0)
    for step in entry.steps:
        step.reported, step.number = step.reported and step.number == entry.launch, entry.launch
