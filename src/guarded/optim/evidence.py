"""What each reading of a step means for its decision, as a table on the device.

The table depends only on the shape of the step, so it is built once for each shape.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from guarded.optim.sharing import constant
from guarded.passes.operators import Form, rule_of
from guarded.passes.plan import Probe, Role
from guarded.passes.readings import widest_dtype
from guarded.records import verdict
from guarded.records.ends import End
from guarded.records.record import Record
from guarded.runtime import capture

_MOST_TABLES = 32
_LATEST = 2**24  # times count down from here, so that a maximum finds the first


class Flag(enum.IntEnum):
    """The rows of the table. The first `COUNTED` are also the counts that a step adds to."""

    SKIPPED = 0  # so far
    IN_A_ROW = 1  # bad steps. A spike is not bad, nor is a step that is held before a raise.
    FAULTS = 2  # suspect steps so far
    STEPS = 3
    SKIP = 4  # this and the next two count steps in a row, so each is 0 unless it is true now
    SUSPECT = 5  # bad, and maybe not by overflow alone
    CERTAIN = 6  # bad, and not by overflow alone
    # Only with several ranks: when a value first showed that was non-finite and
    OWN = 7  # left this rank's graphs,
    RECEIVED = 8  # came in through a collective,
    FORWARD = 9  # or was in a forward.


COUNTED = Flag.CERTAIN + 1

_HOLD = {Flag.SKIPPED, Flag.SKIP}
SKIPPING = [flag in _HOLD for flag in range(COUNTED)]  # the flags of a skip that is no bad step
_STOP = {*_HOLD, Flag.IN_A_ROW}
_SUSPECT = {Flag.FAULTS, Flag.SUSPECT}
_CERTAIN = {*_SUSPECT, Flag.CERTAIN}
_TOTALS = {Flag.SKIPPED, Flag.FAULTS, Flag.STEPS}


class Table(NamedTuple):
    """A column for the gradients' norm, then one for each reading."""

    # Zero times a reading is NaN if the reading is NaN or Inf; one times it, only if NaN.
    gains: Tensor
    one: Tensor
    levels: Tensor  # what a row takes from a column whose product is NaN
    # Each has a 1 for some of the counted flags.
    totals: Tensor
    hold: Tensor
    test: Tensor
    stop: Tensor
    certain: Tensor
    fault: Tensor
    # With several ranks and the spike rule: a slot for each rank and a last one, all 0, and the
    # slot of each column. The gradients of weights go to this rank's, and all else to the last.
    slots: tuple[Tensor, Tensor] | None


class Tables:
    def __init__(self, shared: bool, place: tuple[int, int] | None = None) -> None:
        """`place` is this rank and the size of its group, if the tables are to have `slots`."""
        self._place = place
        self._shared = shared  # only with several ranks does it matter where a value came from
        self._known: dict[object, tuple[int, Table]] = {}

    def of(
        self, records: Sequence[Record], mine: frozenset[int], scaled: bool, device: torch.device
    ) -> Table:
        # The gradients of other leaves than `mine` are not read by the optimizer.
        leaves = [
            (run.forward or run).state[index]
            for run in (() if scaled else records)
            for index in run.program.leaves
        ]
        key = (
            scaled,
            device,
            *[(run.program, run.losses) for run in records],
            *[leaf is None or id(leaf) in mine for leaf in leaves],
        )
        version = records[0].step.history.version if records and (scaled or self._shared) else 0
        known = self._known.get(key)
        if known is None or (known[0] != version and not verdict.is_capturing()):
            if verdict.is_capturing():
                raise capture.needs_warm_up()
            if len(self._known) >= _MOST_TABLES:
                self._known.clear()
            known = self._known[key] = version, self._table(records, mine, scaled, device)
        return known[1]

    def _table(
        self,
        records: Sequence[Record],
        mine: frozenset[int],
        scaled: bool,
        device: torch.device,
    ) -> Table:
        columns: list[tuple[int, set[Flag], set[Flag]]] = [(0, _STOP, set())]
        start = 0
        for record in records:
            state = (record.forward or record).state
            leaves = {index: state[index] for index in (() if scaled else record.program.leaves)}
            others = tuple(i for i, v in leaves.items() if v is not None and id(v) not in mine)
            columns += [(start + time, *flags) for time, *flags in _meanings(record, others)]  # type: ignore[misc]
            start += len(record.program.order)
        rows = list(Flag)[: None if self._shared else COUNTED]
        gains, levels = ([[0.0] * len(columns) for _ in rows] for _ in range(2))
        for at, (time, always, if_nan) in enumerate(columns):
            if not scaled:  # without a scale, every bad step is a fault
                always, if_nan = (always | _CERTAIN if Flag.SKIP in always else always), set()
            for row in (always | if_nan).intersection(rows):
                gains[row][at] = float(row not in always)
                levels[row][at] = 1.0 if row < COUNTED else float(_LATEST - time)
        gains[Flag.STEPS][0], levels[Flag.STEPS][0] = math.nan, 1.0
        picks = [
            [float(row in some) for row in range(COUNTED)]
            for some in (_TOTALS, _HOLD, {Flag.SKIP}, _STOP, _CERTAIN, _STOP | _CERTAIN)
        ]
        wide = widest_dtype(device)
        flags = (constant(values, torch.float32, device) for values in (levels, *picks))  # type: ignore[arg-type]
        slots = None
        if self._place is not None:
            rank, size = self._place
            of_column = [size]
            for record in records:
                weights = weight_gradients(record)
                of_column += [
                    rank if i in weights else size for i in range(len(record.program.probes))
                ]
            slots = (
                constant([0.0] * (size + 1), wide, device),
                constant(of_column, torch.long, device),
            )
        return Table(constant(gains, wide, device), constant([1.0], wide, device), *flags, slots)  # type: ignore[call-arg, arg-type]


def weight_gradients(record: Record) -> dict[int, int]:
    """The argument of each reading that is the norm of a weight's gradient, by its index."""
    arguments = record.program.arguments if record.forward else ()
    return {
        index: probe.subject
        for index, probe in enumerate(record.program.probes)
        if probe.role is Role.GRADIENT and arguments and arguments[probe.subject].is_state
    }


def _meanings(
    record: Record, foreign: tuple[int, ...]
) -> Iterator[tuple[int, set[Flag], set[Flag]]]:
    """For each reading: when it is made, the flags that it raises, and those that only NaN does."""
    harmless, program = record.harmless, record.program
    for index, probe in enumerate(program.probes):
        flags = _flags(record, probe, foreign, index in harmless)
        # A NaN among the results of a forward makes an overflow suspect.
        suspect = probe.role is Role.RESULT and Flag.FORWARD in flags
        yield program.order[probe.node], flags, _SUSPECT if suspect else set()


def _flags(record: Record, probe: Probe, foreign: tuple[int, ...], harmless: bool) -> set[Flag]:
    program, end, flags = record.program, record.end_of(probe), set()
    if end in (End.LOSS, End.BUFFER):
        flags = {*_STOP, *_CERTAIN, Flag.OWN}
    elif end is End.GRADIENT:
        flags = {*_STOP, Flag.OWN} if program.alarms or probe.subject in foreign else {Flag.OWN}
    elif harmless:
        return flags
    if not program.backward:
        flags.add(Flag.FORWARD)
    if (node := program.nodes.get(probe.node)) is not None:
        if any(rule_of(user).form is Form.COLLECTIVE for user in node.users):
            flags.add(Flag.OWN)
        while rule_of(node).form is Form.VIEW and node.all_input_nodes:
            node = node.all_input_nodes[0]
        if rule_of(node).form is Form.WAIT:
            flags.add(Flag.RECEIVED)
    return flags
