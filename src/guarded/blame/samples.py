"""Find the rows of the batch that a fault came from.

A graph knows nothing of samples, and may flatten or mix them. So rows are named by experiment: the
graph is replayed with other rows of the same batch in their place, and the fault must go away.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from guarded.blame import marks, names
from guarded.blame.finding import Finding
from guarded.blame.origin import Origin
from guarded.blame.replay import NotReplayable, Replay, replay
from guarded.compiler import engine
from guarded.compiler.private import pytree
from guarded.passes import readings
from guarded.records.memory import Kept
from guarded.records.record import Record

log = logging.getLogger("guarded")

_MOST_REPLAYS = 64  # after this many, the search for one fault looks for no further row
_MOST_HINTS = 3
_FAR_LARGER = 4.0  # than the median row: a hint, which a replay must confirm
_LEAST_GAIN = 1.05  # by which taking out a row must lower the gradient's norm
_RESHAPES = ("View", "UnsafeView", "Reshape", "Transpose", "Permute", "TBackward")

Rows = Sequence[int]


class _Batch(NamedTuple):
    """The rows lie along the first dimension of the tensors that the model was called with."""

    size: int
    flattened: frozenset[int]  # the lengths that it takes when joined with the dimensions after it

    def dimension(self, value: object, is_given: bool = False) -> int | None:
        """Where the rows lie in a tensor that enters a graph."""
        if not isinstance(value, Tensor) or not value.dim():
            return None
        if value.shape[0] == self.size:
            return 0
        if value.dim() > 2 and value.shape[1] == self.size and not is_given:
            return 1
        return 0 if value.shape[0] in self.flattened else None

    def counted(self, bad: Tensor, dim: int, is_inner: bool = False) -> list[int]:
        """The rows that hold one of these elements, those with the most first."""
        split = bad.unflatten(dim, (-1, self.size) if is_inner else (self.size, -1))
        counts = split.movedim(dim + is_inner, 0).flatten(1).sum(1).tolist()
        return sorted(filter(counts.__getitem__, range(self.size)), key=lambda row: -counts[row])

    def without(self, out: Rows) -> list[int]:
        """The rows of a batch in which others stand in for these."""
        return _replaced(range(self.size), out, sorted(set(range(self.size)).difference(out)))

    def are_few(self, rows: Rows) -> bool:
        """What most rows suffer from is not their fault."""
        return 0 < 2 * len(rows) <= self.size


def _batch_of(run: Record) -> _Batch:
    run = run.forward or run
    earlier = filter(None, (reference() for reference in run.step.records))
    first = next((other for other in earlier if other.program.trains), run)
    shapes = [shape for shape in (first.call.given or {}).values() if shape]
    made_by = [link.grad_fn for link in first.links.values() if link.from_caller and link.grad_fn]
    modules = (module for root in names.roots(run) for module in root.modules())
    if (
        max(map(len, shapes), default=0) < 2  # a lone vector may as well be one sample
        or any(engine.name_of(node).startswith(_RESHAPES) for node in made_by)
        or _is_given_a_list(first)
        or any(getattr(module, "batch_first", True) is False for module in modules)
    ):
        raise NotReplayable("nothing shows which dimension holds the samples")
    size = next(shape[0] for shape in shapes if len(shape) > 1)
    ours = [shape for shape in shapes if shape[0] == size]
    return _Batch(size, frozenset(math.prod(s[: n + 1]) for s in ours for n in range(len(s))))


def _is_given_a_list(run: Record) -> bool:
    """Of images, as a detector is. Their first dimension holds their channels."""
    kinds: collections.Counter[object] = collections.Counter()
    for node in run.program.signature.arguments:
        argument, value = run.program.argument_of(node), node.meta.get("val")
        item = argument and re.fullmatch(r"(L\['(?!args|self)\w+'\])\[\d+\]", argument.source)
        if item and isinstance(value, Tensor) and value.is_floating_point() and value.dim() == 3:
            kinds[item[1]] += type(value.shape[0]) is int and value.shape[0] in (1, 3)
    return max(kinds.values(), default=0) > 2


class _Experiment:
    """Replays of one graph, in which each row of the batch may be a copy of another."""

    def __init__(self, original: Replay, wanted: list[Node], batch: _Batch) -> None:
        self._original, self._wanted, self.batch = original, wanted, batch
        self.replays = 0

    def values(self, rows: Rows) -> list[Tensor]:
        self.replays += 1
        forward = self._original.forward
        if forward is not None:
            forward = self._with_rows(forward, rows, None)
            forward.play(until=set(forward.record.program.signature.saved))
        found = self._with_rows(self._original, rows, forward).values_of(self._wanted)
        return [value for value in pytree.tree_leaves(found) if isinstance(value, Tensor)]

    def outliers(self) -> Iterator[Rows]:
        """For each tensor that entered the graph: its few rows that are far larger than most."""
        for original in filter(None, [self._original, self._original.forward]):
            for _, value, dim in self._batched(original.record):
                if value.is_floating_point():
                    rows = value.unflatten(dim, (self.batch.size, -1)).movedim(dim, 0).flatten(1)
                    sizes = torch.linalg.vector_norm(rows, math.inf, dim=1).float()
                    far = (sizes > _FAR_LARGER * sizes.median()).nonzero().flatten().tolist()
                    yield from [far] if self.batch.are_few(far) else []

    def _batched(self, run: Record) -> Iterator[tuple[int, Tensor, int]]:
        """The inputs that hold rows: the place of each, and the dimension of its rows."""
        assert run.kept is not None
        program, inputs = run.program, run.kept.inputs
        for index in program.varying:
            argument = program.argument_of(program.inputs[index])
            if argument is None or "L['self']" not in argument.source:
                link = run.links.get(program.signature.arguments.get(program.inputs[index], -1))
                dim = self.batch.dimension(inputs[index], link is not None and link.from_caller)
                yield from [] if dim is None else [(index, inputs[index], dim)]

    def _with_rows(self, original: Replay, rows: Rows, forward: Replay | None) -> Replay:
        run = original.record
        assert run.kept is not None
        inputs = run.kept.inputs
        for index, value, dim in self._batched(run):
            split = value.unflatten(dim, (self.batch.size, -1))
            picked = split.index_select(dim, torch.tensor(rows, device=value.device))
            inputs[index] = torch.empty_like(value).copy_(picked.flatten(dim, dim + 1))
        changed = dataclasses.replace(run, memory=[Kept(inputs, 0, run.kept.random_states)])
        return Replay(changed, original.assumptions, forward)


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """The report of a fault matters more than its samples, and a replay may run out of memory."""
    try:
        with torch.no_grad(), engine.without_autocast():
            yield
    except Exception:
        log.debug("the samples of a fault were not found", exc_info=True)


def with_samples(found: Finding, origin: Origin) -> Finding:
    """For a NaN or an Inf. `origin` is where the graphs' own blame ends."""
    run, node = origin.sites[0]
    rows: Rows = ()
    with _if_possible():
        if found.phase == "input":
            rows = _in_the_input(run, node, found)
        elif found.phase == "outside" and node.op == "placeholder":
            rows = _arrived_bad(run, [node])
        elif found.phase in ("forward", "backward") and origin.exact:
            rows = _born_in(origin.replays[run], node, found.kind)
    return dataclasses.replace(found, samples=rows)


def behind_a_loss(runs: Iterable[Record]) -> tuple[int, ...]:
    """For a loss in eager code: the rows whose gradients came back from it bad."""
    with _if_possible():
        for run in runs:
            if run.forward is not None and run.is_unusual():
                return tuple(_arrived_bad(run, list(run.program.signature.tangents)))
    return ()


def _in_the_input(run: Record, node: Node, found: Finding) -> Rows:
    batch = _batch_of(run)
    link = run.links.get(run.program.signature.arguments.get(node, -1))
    if link is not None and link.from_caller and run.kept is not None:
        return _bad_rows([run.kept.inputs[run.program.inputs.index(node)]], batch, is_given=True)
    given = [value for kept in (run.forward or run).call.invocation for value in kept.held]
    kinds = torch.isnan if found.kind == "nan" else torch.isinf
    bad = [value for value in given if kinds(value).any() and not marks.is_mask_like(value)]
    if len(bad) == 1:
        return _bad_rows(bad, batch, is_given=True)
    return _arrived_bad(run, [node]) if node.op == "placeholder" else ()


def _arrived_bad(run: Record, nodes: list[Node]) -> Rows:
    if run.kept is None:
        return ()
    inputs, batch = dict(zip(run.program.inputs, run.kept.inputs, strict=True)), _batch_of(run)
    rows = _bad_rows([inputs[node] for node in nodes], batch)
    return rows if batch.are_few(rows) else ()


def _bad_rows(values: Sequence[Tensor], batch: _Batch, is_given: bool = False) -> Rows:
    for value in values:
        if (codes := marks.codes_of(value)) is not None:
            dim = batch.dimension(value, is_given)
            rows = [] if dim is None else batch.counted(codes > 0, dim)
            # An Inf in most rows, beside a NaN in some, is a mask.
            is_masked = dim is not None and not batch.are_few(rows)
            return batch.counted(codes == codes.max(), dim or 0) if is_masked else rows
    return ()


def _born_in(original: Replay, node: Node, kind: str) -> Rows:
    batch = _batch_of(original.record)
    experiment = _Experiment(original, [node], batch)

    def badness(rows: Rows) -> float:
        values = [value for value in experiment.values(rows) if value.is_floating_point()]
        if kind == "nan":
            is_bad = any(value.isnan().any() for value in values)
            if original.forward is not None:  # no gradient is a mask; 0 / 0 may stand beside 1 / 0
                is_bad = not all(value.isfinite().all() for value in values)
        else:  # where the other rows nearly overflow too, the weights have grown too large
            is_bad = not all((value.abs() < _far_from_limit(value.dtype)).all() for value in values)
        return math.inf if is_bad else 0.0

    # Each way in which the rows may lie in the operator's result gives some suspects.
    mark = original.marks[node]
    codes = (next(filter(None, mark)) if isinstance(mark, tuple) else mark).codes
    bad = codes == marks.NAN if kind == "nan" else codes > 0
    dims = [dim for dim, length in enumerate(bad.shape) if length % batch.size == 0]
    guesses = {tuple(batch.counted(bad, dim, inner)): 0 for dim in dims for inner in (False, True)}
    for rows in sorted(filter(batch.are_few, guesses), key=len):
        if not badness(batch.without(rows)):
            return rows
    # The operator may have summed over the rows, as a loss or a batch norm does.
    return _search(experiment, badness, math.inf, 0.0, 0.0)


def _far_from_limit(dtype: torch.dtype) -> float:
    """4,096 in float16. A wider type could hold more, but no healthy model goes there."""
    return min(math.pow(torch.finfo(dtype).max, 0.75), 2.0**32)


def of_spike(run: Record, weights: Sequence[int], norm: float, growth: float, room: float) -> Rows:
    """The rows without which a backward's gradients for `weights` would have been much as usual.

    Their `norm` was `growth` times the usual one, and `room` times would have been no spike.
    """
    assert run.forward is not None
    with _if_possible():
        nodes = [node for index, node in run.program.signature.gradients if index in weights]
        experiment = _Experiment(replay(run, replay(run.forward, None)), nodes, _batch_of(run))

        def size(rows: Rows) -> float:
            norms = readings.pack([readings.norm(value) for value in experiment.values(rows)])
            return float(norms.norm().nan_to_num(math.inf, math.inf))

        again = size(range(experiment.batch.size))
        if norm / 2 < again < norm * 2:  # else the inputs or the weights have changed since
            explained = again / math.sqrt(growth)
            return _search(
                experiment, size, again, min(explained, again / growth * room), explained
            )
    return ()


def _search(
    experiment: _Experiment, size: Callable[[Rows], float], now: float, goal: float, most: float
) -> Rows:
    """Replace the worst row, then the next, until `size` is down to `goal`, or at least `most`."""
    batch = experiment.batch
    for hinted in itertools.islice(experiment.outliers(), _MOST_HINTS):
        is_mended = len(hinted) < _MOST_REPLAYS and size(batch.without(hinted)) <= goal
        if is_mended and (confirmed := _ranked(hinted, batch.without(hinted), size, goal)):
            return confirmed
    rows: Rows = range(batch.size)
    guilty: list[int] = []
    while now > goal and batch.are_few([*guilty, 0]) and experiment.replays < _MOST_REPLAYS:
        suspects = [row for row in range(batch.size) if rows.count(row) == 1]
        if len(suspects) < 2 or (found := _worst(suspects, rows, size)) is None:
            break
        worst, others = found
        # A stand-in may be guilty too, so the best of a few is taken.
        stand_ins = dict.fromkeys(others[at] for at in (0, len(others) // 2, -1))
        after, mended = min(
            (size(r), r) for r in (_replaced(rows, [worst], [s]) for s in stand_ins)
        )
        if not after * _LEAST_GAIN < now:
            break
        now, rows, guilty = after, mended, [*guilty, worst]
    return () if now > most else _ranked(guilty, rows, size, goal)


def _ranked(guilty: Rows, rows: Rows, size: Callable[[Rows], float], goal: float) -> Rows:
    """Put each back alone into the mended `rows`. One that does no harm there is left out."""
    if len(guilty) == 1:
        return guilty
    alone = {row: size([row if at == row else r for at, r in enumerate(rows)]) for row in guilty}
    return sorted((row for row in guilty if alone[row] > goal), key=lambda row: -alone[row])


def _worst(
    suspects: list[int], rows: Rows, size: Callable[[Rows], float]
) -> tuple[int, list[int]] | None:
    """Halve the suspects until one is left. Also returns the others. None if nothing tells."""
    others: list[int] = []
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        without_first = size(_replaced(rows, first, others or second))
        without_second = size(_replaced(rows, second, others or first))
        if without_first == without_second == math.inf:
            return None
        suspects, cleared = (first, second) if without_first <= without_second else (second, first)
        others += cleared
    return suspects[0], others


def _replaced(rows: Rows, out: Rows, stand_ins: Rows) -> list[int]:
    spare, gone = itertools.cycle(stand_ins), set(out)
    return [next(spare) if row in gone else row for row in rows]
