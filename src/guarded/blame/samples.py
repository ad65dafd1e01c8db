"""Find the rows of the batch that a fault came from.

Rows are named by experiment: the graph is replayed with other rows of the same batch in their
place, and the fault must go away. `_confirmed` then checks that they are the caller's samples.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from guarded.blame import marks
from guarded.blame.experiments import Batch, Experiment, Indices, replaced
from guarded.blame.finding import Finding
from guarded.blame.origin import Origin, if_possible
from guarded.blame.replay import Replay, plain_eager, replay
from guarded.passes import readings
from guarded.records.record import Record

_SOUGHT = "the samples of a fault"
_MOST_REPLAYS = 64  # after this many, the search for one fault looks for no further row
_MOST_HINTS = 3
_LEAST_GAIN = 1.05  # by which taking out a row must lower the gradient's norm
_SATURATING = 16.0  # from about here on, a sigmoid in float32 gives exactly 1


def with_samples(found: Finding, origin: Origin) -> Finding:
    """For a NaN or an Inf. `origin` is where the graphs' own blame ends."""
    run, node = origin.sites[0]
    rows: Indices = ()
    with if_possible(_SOUGHT), plain_eager():
        if found.phase in ("input", "outside") and node.op == "placeholder":
            rows = _arrived_bad(run, [node], may_be_most=found.phase == "input")
        elif found.phase in ("forward", "backward") and origin.exact:
            rows = _born_in(origin.replays[run], node, found.kind)
    return dataclasses.replace(found, samples=rows)


def behind_a_loss(runs: Iterable[Record]) -> tuple[int, ...]:
    """For a loss in eager code: the rows whose gradients came back from it bad."""
    with if_possible(_SOUGHT), plain_eager():
        for run in runs:
            if run.forward is not None and run.is_unusual():
                return tuple(_arrived_bad(run, list(run.program.signature.tangents)))
    return ()


def _confirmed(experiment: Experiment, rows: Indices, are_at_fault: Callable[[], bool]) -> Indices:
    """The rows of a graph's input, if they are samples and the caller numbers them the same way.

    Rows that stand out in the caller's own data show that. Any others count only in a graph that
    took that data directly, and only if they `are_at_fault` rather than the weights.
    """
    is_shown = bool(rows) and (
        experiment.stand_out_for_the_caller(rows)
        or (experiment.has_the_callers_rows() and are_at_fault())
    )
    return rows if is_shown and experiment.rows_are_samples(rows) else ()


def _arrived_bad(run: Record, nodes: list[Node], may_be_most: bool = False) -> Indices:
    """The rows in which the first of these inputs that is not finite was so."""
    experiment = Experiment(run)
    batch = experiment.batch

    def results_are_moderate() -> bool:
        """An eager loss cannot be replayed, and large weights may have made it saturate."""
        if run.forward is None:
            return True
        results = list(experiment.results_with_gradients())
        values = Experiment(run.forward).values(results, range(batch.size))
        return all(value.abs().max() < _SATURATING for value in values)

    for node, value, dim, _ in experiment.batched(run):
        if node in nodes and (codes := marks.codes_of(value)) is not None:
            rows = _holding(batch, codes > 0, dim)
            if not batch.are_few(rows):  # an Inf in most rows, beside a NaN in some, is a mask
                rows = _holding(batch, codes == codes.max(), dim)
            is_telling = may_be_most or batch.are_few(rows)
            return _confirmed(experiment, rows, results_are_moderate) if is_telling else ()
    return ()


def _holding(batch: Batch, bad: Tensor, dim: int, is_inner: bool = False) -> list[int]:
    """The rows that hold one of these elements, those with the most first."""
    counts = batch.by_row(bad, dim, is_inner).sum(1).tolist()
    return sorted(filter(counts.__getitem__, range(batch.size)), key=lambda row: -counts[row])


def _born_in(original: Replay, node: Node, kind: str) -> Indices:
    experiment = Experiment(original.record, original)
    batch = experiment.batch

    def badness(rows: Indices, small_weights: bool = False) -> float:
        values = experiment.values([node], rows, small_weights)
        if kind == "inf":  # where the other rows nearly overflow too, the weights are too large
            is_bad = not all((value.abs() < _far_from_limit(value.dtype)).all() for value in values)
        elif original.forward is not None:  # no gradient is a mask; 0 / 0 may stand beside 1 / 0
            is_bad = not all(value.isfinite().all() for value in values)
        else:
            is_bad = any(value.isnan().any() for value in values)
        return math.inf if is_bad else 0.0

    # Each way in which the rows may lie in the operator's result gives some suspects.
    codes = original.marks[node].codes
    bad = codes == marks.NAN if kind == "nan" else codes > 0
    dims = [dim for dim, length in enumerate(bad.shape) if length % batch.size == 0]
    ways = itertools.product(dims, (False, True))
    guesses = dict.fromkeys(tuple(_holding(batch, bad, *way)) for way in ways)
    for guess in sorted(filter(batch.are_few, guesses), key=len):
        if not badness(mended := batch.without(guess)):
            rows = _ranked(guess[:_MOST_REPLAYS], mended, badness, 0.0)
            break
    else:  # the operator may have summed over the rows, as a loss or a batch norm does
        rows = _search(experiment, badness, math.inf, 0.0)
    # A fault that goes away when the weights are made small may be theirs.
    return _confirmed(experiment, rows, lambda: badness(range(batch.size), small_weights=True) > 0)


def _far_from_limit(dtype: torch.dtype) -> float:
    """4,096 in float16. A wider type could hold more, but no healthy model goes there."""
    return min(math.pow(torch.finfo(dtype).max, 0.75), 2.0**32)


def of_spike(
    run: Record, weights: Sequence[int], norm: float, growth: float, room: float
) -> Indices:
    """The rows without which a backward's gradients for `weights` would have been much as usual.

    Their `norm` was `growth` times the usual one, and `room` times would have been no spike.
    """
    assert run.forward is not None
    with if_possible(_SOUGHT), plain_eager():
        nodes = [node for index, node in run.program.signature.gradients if index in weights]
        experiment = Experiment(run, replay(run, replay(run.forward, None)))

        def size(rows: Indices) -> float:
            norms = readings.pack(
                [readings.norm(value) for value in experiment.values(nodes, rows)]
            )
            return float(norms.norm().nan_to_num(math.inf, math.inf))

        again = size(range(experiment.batch.size))
        if norm / 2 < again < norm * 2:  # else the inputs or the weights have changed since
            goal = min(again / math.sqrt(growth), again / growth * room)
            return _confirmed(experiment, _search(experiment, size, again, goal), lambda: True)
    return ()


def _search(
    experiment: Experiment, size: Callable[[Indices], float], now: float, goal: float
) -> Indices:
    """Replace the worst row, then the next, until `size` is down from `now` to `goal`."""
    batch, runs = experiment.batch, filter(None, [experiment.run, experiment.run.forward])
    hints = (batch.standing_out(b.value, b.dim) for run in runs for b in experiment.batched(run))
    for hinted in itertools.islice(filter(batch.are_few, hints), _MOST_HINTS):
        is_mended = len(hinted) < _MOST_REPLAYS and size(batch.without(hinted)) <= goal
        if is_mended and (confirmed := _ranked(hinted, batch.without(hinted), size, goal)):
            return confirmed
    rows: Indices = range(batch.size)
    guilty: list[int] = []
    while now > goal and batch.are_few([*guilty, 0]) and experiment.replays < _MOST_REPLAYS:
        suspects = [row for row in range(batch.size) if rows.count(row) == 1]
        if len(suspects) < 2 or (found := _worst(suspects, rows, size)) is None:
            break
        worst, others = found
        # A stand-in may be guilty too, so the best of a few is taken.
        stand_ins = dict.fromkeys(others[at] for at in (0, len(others) // 2, -1))
        after, mended = min((size(r), r) for r in (replaced(rows, [worst], [s]) for s in stand_ins))
        if not after * _LEAST_GAIN < now:
            break
        now, rows, guilty = after, mended, [*guilty, worst]
    return () if now > goal else _ranked(guilty, rows, size, goal)


def _ranked(
    guilty: Indices, rows: Indices, size: Callable[[Indices], float], goal: float
) -> Indices:
    """Put each back alone into the mended `rows`. One that does no harm there is left out."""
    if len(guilty) == 1:
        return guilty
    alone = {row: size([row if at == row else r for at, r in enumerate(rows)]) for row in guilty}
    return sorted((row for row in guilty if alone[row] > goal), key=lambda row: -alone[row])


def _worst(
    suspects: list[int], rows: Indices, size: Callable[[Indices], float]
) -> tuple[int, list[int]] | None:
    """Halve the suspects until one is left. Also returns the others. None if nothing tells."""
    others: list[int] = []
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        without_first = size(replaced(rows, first, others or second))
        without_second = size(replaced(rows, second, others or first))
        if without_first == without_second == math.inf:
            return None
        suspects, cleared = (first, second) if without_first <= without_second else (second, first)
        others += cleared
    return suspects[0], others
