"""Replay a graph with the rows of its batch rearranged.

A graph knows nothing of samples. Shapes only suggest where the rows lie in its inputs, and
`rows_are_samples` puts that to the test.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from guarded.blame import names, places
from guarded.blame.replay import Assumptions, NotReplayable, Replay, require_safe
from guarded.blame.tracing.marking import floating
from guarded.compiler.randomness import STAND_INS
from guarded.passes.operators import Form, draws, name_of, rule_for
from guarded.records.memory import Kept
from guarded.records.outputs import tensors_in
from guarded.records.record import Link, Record, eager_nodes, record_of

_FAR_LARGER = 4.0  # than the median row
_COMPARED = 256  # of each tensor, so many of the largest magnitudes

Indices = Sequence[int]  # of rows of the batch


class Batch(NamedTuple):
    """The rows lie along the first dimension of the tensors that the model was called with."""

    size: int
    flattened: frozenset[int]  # the lengths that it takes when joined with the dimensions after it

    @classmethod
    def of(cls, run: Record) -> "Batch":
        shapes = [shape for shape in ((run.forward or run).call.given or {}).values() if shape]
        size = next((shape[0] for shape in shapes if len(shape) > 1), None)
        modules = (module for root in names.roots(run) for module in root.modules())
        # A lone vector may as well be one sample.
        if size is None or any(getattr(m, "batch_first", True) is False for m in modules):
            raise NotReplayable("nothing shows which dimension holds the samples")
        ours = [shape for shape in shapes if shape[0] == size]
        # As for time-first data with a label for each sample.
        if len(ours) == 1 and any(size != shape[0] == ours[0][1] for shape in shapes):
            raise NotReplayable("the arguments disagree on which dimension holds the samples")
        return cls(size, frozenset(math.prod(s[: n + 1]) for s in ours for n in range(len(s))))

    def dimension(self, value: object, is_given: bool = False) -> int | None:
        """Where the rows may lie in a tensor that enters a graph."""
        if not isinstance(value, Tensor) or not value.dim():
            return None
        if value.shape[0] == self.size:
            return 0
        if value.dim() > 2 and value.shape[1] == self.size and not is_given:
            return 1
        return 0 if value.shape[0] in self.flattened else None

    def by_row(self, value: Tensor, dim: int, is_inner: bool = False) -> Tensor:
        """A matrix with the elements of each row. `dim` may hold another dimension as well."""
        split: Tensor = value.unflatten(dim, (-1, self.size) if is_inner else (self.size, -1))
        return split.movedim(dim + is_inner, 0).flatten(1)

    def picked(self, value: Tensor, dim: int, rows: Indices) -> Tensor:
        """These rows in this order, with the strides of `value`, on which a graph's views rely."""
        split = value.unflatten(dim, (self.size, -1))
        picked = split.index_select(dim, torch.tensor(rows, device=value.device))
        return torch.empty_like(value).copy_(picked.flatten(dim, dim + 1))

    def standing_out(self, value: Tensor, dim: int) -> list[int]:
        """The rows that hold a NaN, or are far larger than most."""
        if not floating(value) or not value.numel():
            return []
        sizes: Tensor = torch.linalg.vector_norm(self.by_row(value, dim), math.inf, dim=1).float()
        return (~(sizes <= _FAR_LARGER * sizes.nanmedian())).nonzero().flatten().tolist()

    def without(self, out: Indices) -> list[int]:
        """The rows of a batch in which others stand in for these."""
        return replaced(range(self.size), out, sorted(set(range(self.size)).difference(out)) or out)

    def are_few(self, rows: Indices) -> bool:
        """What most rows suffer from is not their fault."""
        return 0 < 2 * len(rows) <= self.size


class Batched(NamedTuple):
    """An input of a graph that seems to hold the rows."""

    node: Node
    value: Tensor
    dim: int
    is_given: bool  # it is the caller's own tensor, so nothing can have reordered its rows


class Experiment:
    """Replays of one graph, and of its forward if it is a backward."""

    def __init__(self, run: Record, original: Replay | None = None) -> None:
        self.run, self.batch, self.replays = run, Batch.of(run), 0
        played = (original, original and original.forward)
        self._assumed = {replay.record: replay.assumptions for replay in played if replay}

    def values(
        self, wanted: list[Node], rows: Indices, small_weights: bool = False
    ) -> list[Tensor]:
        self.replays += 1
        forward = None
        if self.run.forward is not None:
            forward = Replay(*self._changed(self.run.forward, rows, small_weights), None)
            forward.play(until=set(self.run.forward.program.signature.saved))
        replay = Replay(*self._changed(self.run, rows, small_weights), forward)
        return floating(replay.values_of(wanted))

    def batched(self, run: Record) -> Iterator[Batched]:
        program, inputs = run.program, run.kept.inputs if run.kept else []
        for index in program.varying if inputs else ():
            node, value = program.inputs[index], inputs[index]
            argument = program.argument_of(node)
            if argument is None or "L['self']" not in argument.source:
                link = run.links.get(program.signature.arguments.get(node, -1))
                is_given = link is not None and _is_callers(link) and not run.call.recomputes
                if (dim := self.batch.dimension(value, is_given)) is not None:
                    yield Batched(node, value, dim, is_given)

    def has_the_callers_rows(self) -> bool:
        return all(found.is_given for found in self.batched(self.run.forward or self.run))

    def stand_out_for_the_caller(self, rows: Indices) -> bool:
        """Whether just these rows stand out in a tensor that the model was called with."""
        call = (self.run.forward or self.run).call
        given = [b.value for run in self._forwards() for b in self.batched(run) if b.is_given]
        given += [value for kept in call.invocation for value in kept.held if not value.grad_fn]
        given = [value for value in given if self.batch.dimension(value, is_given=True) == 0]
        return any(self.batch.standing_out(value, 0) == sorted(rows) for value in given)

    def rows_are_samples(self, suspects: Indices) -> bool:
        """Samples can be permuted without changing what a model computes. Time steps cannot.

        A NaN or a huge value may hide a change, so this is also tried without the suspects.
        """
        orders = list(range(self.batch.size)), self.batch.without(suspects)
        return all(self._can_permute(run, rows) for run in self._forwards() for rows in orders)

    def results_with_gradients(self) -> dict[Node, Batched]:
        """Of a backward: the results of its forward, each with the gradient that came back."""
        if self.run.forward is None:
            return {}
        results = dict(self.run.forward.program.signature.results)
        tangents = self.run.program.signature.tangents
        return {results[tangents[b.node]]: b for b in self.batched(self.run) if b.node in tangents}

    def _forwards(self) -> list[Record]:
        """This forward graph, and the others of the model's call whose inputs are still there."""
        own = self.run.forward or self.run
        others = (run for run in own.step.runs() if run is not own)
        return [own, *(run for run in others if run.kept and run.call.given is own.call.given)]

    def _can_permute(self, run: Record, rows: Indices) -> bool:
        # Unlike a rotation or a reversal, this order does not commute with `roll` or `flip`.
        order = [*range(1, len(rows), 2), *reversed(range(0, len(rows), 2))]
        signature = run.program.signature
        nodes = [*(node for _, node in signature.results), *signature.saved]
        aligned = self.results_with_gradients() if run is self.run.forward else {}

        def outcome(given: Indices, to_order: Indices) -> list[Tensor]:
            values = _WithoutNoise(*self._changed(run, given), None).values_of(nodes)
            # The rows of a gradient are those of the result, so these must move with the input's.
            return [
                self.batch.picked(value, aligned[node].dim, to_order)
                if node in aligned
                else _largest(value)
                for node, value in zip(nodes, values, strict=True)
                if isinstance(value, Tensor) and value.is_floating_point()
            ]

        before, after = outcome(rows, order), outcome([rows[i] for i in order], range(len(rows)))
        tolerance = max([1e-4, *(2 * torch.finfo(value.dtype).eps for value in before)])
        return all(_are_close(*pair, tolerance) for pair in zip(before, after, strict=True))

    def _changed(
        self, run: Record, rows: Indices, small_weights: bool = False
    ) -> tuple[Record, Assumptions]:
        require_safe(run)
        assert run.kept is not None
        inputs = dict(zip(run.program.inputs, run.kept.inputs, strict=True))
        inputs |= {b.node: self.batch.picked(b.value, b.dim, rows) for b in self.batched(run)}
        for node, value in inputs.items() if small_weights else ():
            if isinstance(value, nn.Parameter) and value.is_floating_point():
                inputs[node] = value / value.norm().clamp(min=1)
        changed = copy.copy(run)
        changed.memory = [Kept(list(inputs.values()), 0, run.kept.random_states)]
        return changed, self._assumed.get(run, Assumptions())


class _WithoutNoise(Replay):
    """Random numbers go by position, so they would make a permuted batch differ."""

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if not (draws(node) or node.target in STAND_INS) or name_of(node.target) == "randperm":
            return super()._call(node, args, kwargs)
        drawers = " ".join(map(name_of, (node.target, *node.args[:2])))  # a wrapper has it second
        if "dropout" in drawers or "attention" in drawers:
            return super()._call(node, [0.0 if type(a) is float else a for a in args], kwargs)
        result = super()._call(node, args, kwargs)
        for value in tensors_in(result):
            value.fill_(value.max() if value.numel() else 0)  # a mask then keeps everything
        return result


def replaced(rows: Indices, out: Indices, stand_ins: Indices) -> list[int]:
    spare, gone = itertools.cycle(stand_ins), set(out)
    return [next(spare) if row in gone else row for row in rows]


def _is_callers(link: Link) -> bool:
    """An argument with a history is an activation, whose rows earlier code may have moved."""
    for node in eager_nodes(link.grad_fn) if link.from_caller and link.grad_fn else ():
        op = places.operator_of_node(node)
        moves = rule_for(op).form in (Form.VIEW, Form.MOVE) and op not in ("t", "embedding")
        if moves or record_of(node) is not None:
            return False
    return link.from_caller


def _largest(value: Tensor) -> Tensor:
    """The same for every order of the elements, and small enough to keep for a whole graph."""
    sizes = value.flatten().float().abs().nan_to_num(0.0, 0.0)
    return sizes.topk(min(_COMPARED, len(sizes))).values.to(value.dtype)


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first, second = (value.float().nan_to_num(0.0, 0.0, 0.0) for value in (first, second))
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    # The 0.01 is for a value that is 0 but for rounding, such as the mean of centred data.
    return bool((first - second).abs().max() <= tolerance * (first.abs().max() + 0.01))
