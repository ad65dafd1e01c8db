"""Read the verdicts of a step on the device, for what its gradients do not show."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from guarded.optim.sharing import constant
from guarded.passes.operators import Form, rule_of
from guarded.passes.plan import Probe, Role
from guarded.records.program import Program
from guarded.records.record import Batch, Run

NEVER = 2**30

_MOST_TABLES = 32


class Sign(enum.IntEnum):
    STOP = 0  # the step must be skipped
    CERTAIN = 1  # and no loss scale explains it
    NAN_RESULT = 2  # of a forward; it makes an overflow suspect
    OWN = 3  # a bad value left this rank's graphs
    RECEIVED = 4  # one came in through a collective
    FORWARD = 5  # a forward held one


class _Shape(NamedTuple):
    """All that the meaning of a run's readings depends on. Without a program, it is an alarm."""

    program: Program | None = None
    losses: tuple[int, ...] = ()
    foreign: tuple[int, ...] = ()  # leaves whose gradients the optimizer does not read itself
    usual: frozenset[int] = frozenset()


class Evidence:
    def __init__(self, shared: bool) -> None:
        self._shared = shared  # only with several ranks does it matter where a value came from
        self._tables: dict[object, tuple[Tensor, Tensor] | None] = {}

    def first_seen(
        self, batches: Sequence[Batch], mine: frozenset[int], scaled: bool, device: torch.device
    ) -> Tensor | None:
        """For each sign: when in the step it first showed, or `NEVER`. None if none can show."""
        shapes, vectors = [], []
        for run in _in_order(batches):
            if run.alarm is not None:
                shapes.append(_Shape())
                vectors.append(run.alarm.view(1))
            elif run.verdict is not None:
                foreign = () if scaled else _foreign(run, mine)
                shapes.append(_Shape(run.program, tuple(run.losses), foreign, run.program.usual))
                vectors.append(run.verdict.vector)
        key = (*shapes, scaled, device)
        if key not in self._tables:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
            self._tables[key] = self._table(shapes, scaled, device)
        if (table := self._tables[key]) is None:
            return None
        times, gains = table
        vectors = [
            v if v.device == device else v.to(device, non_blocking=v.is_cpu) for v in vectors
        ]
        return torch.where((torch.cat(vectors) * gains).isnan(), times, NEVER).amin(1)

    def _table(
        self, shapes: Sequence[_Shape], scaled: bool, device: torch.device
    ) -> tuple[Tensor, Tensor] | None:
        signs = [s for s in Sign if self._shared or s <= (Sign.NAN_RESULT if scaled else Sign.STOP)]
        columns, start = [], 0
        for shape in shapes:
            for time, shown in _meanings(shape):
                columns.append([start + time if sign in shown else NEVER for sign in signs])
            start += len(shape.program.nodes) if shape.program else 1
        if all(time == NEVER for column in columns for time in column):
            return None
        # Zero times a reading is NaN if the reading is NaN or Inf; one times it, only if NaN.
        gains = [[float(sign is Sign.NAN_RESULT)] for sign in signs]
        times = constant(list(zip(*columns, strict=True)), torch.int32, device)
        return times, constant(gains, torch.float32, device)


def _in_order(batches: Sequence[Batch]) -> Iterator[Run]:
    runs: dict[Run, None] = {}
    for batch in batches:
        runs.update((run.forward, None) for run in reversed(batch.runs) if run.forward)
        runs.update((run, None) for run in batch.runs)
    return iter(runs)


def _foreign(run: Run, mine: frozenset[int]) -> tuple[int, ...]:
    if run.forward is None:
        return ()
    state = run.forward.state
    return tuple(
        argument
        for argument, _ in run.program.gradient_positions
        if id(state[argument]) not in mine and state[argument] is not None
    )


def _meanings(shape: _Shape) -> Iterator[tuple[int, set[Sign]]]:
    """For each reading: the place of its node in the graph, and the signs that it gives."""
    if shape.program is None:
        yield 0, {Sign.STOP, Sign.OWN}
        return
    order = {name: position for position, name in enumerate(shape.program.nodes)}
    for index, probe in enumerate(shape.program.probes):
        yield order[probe.node], _signs(shape, shape.program, probe, index in shape.usual)


def _signs(shape: _Shape, program: Program, probe: Probe, is_usual: bool) -> set[Sign]:
    node, signs = program.nodes[probe.node], set()
    if probe.role is Role.UPDATE or (probe.role is Role.RESULT and probe.subject in shape.losses):
        signs |= {Sign.STOP, Sign.CERTAIN, Sign.OWN, Sign.FORWARD}
    elif probe.role is Role.GRADIENT:
        signs |= {Sign.OWN, Sign.STOP} if probe.subject in shape.foreign else {Sign.OWN}
    elif is_usual:
        return signs
    if not program.backward:
        signs |= {Sign.FORWARD, Sign.NAN_RESULT} if probe.role is Role.RESULT else {Sign.FORWARD}
    if any(rule_of(user).form is Form.COLLECTIVE for user in node.users):
        signs.add(Sign.OWN)
    while rule_of(node).form is Form.VIEW and node.all_input_nodes:
        node = node.all_input_nodes[0]
    if rule_of(node).form is Form.WAIT:
        signs.add(Sign.RECEIVED)
    return signs
