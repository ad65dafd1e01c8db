"""Run a graph again, operator by operator, and mark its non-finite values."""

import contextlib
import dataclasses
import logging
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_aggregate

from guarded.blame import draws, marks, places
from guarded.blame.links import Site, in_forward
from guarded.blame.marks import Mark
from guarded.compiler import engine, private
from guarded.compiler.private import pytree
from guarded.compiler.randomness import SEEDS, STAND_INS
from guarded.passes.graphs import written_by
from guarded.passes.operators import Form, Risk, counts_its_ties, name_of, rule_for, rule_of
from guarded.passes.plan import Role
from guarded.passes.values import can_be_non_finite, dtype_of
from guarded.records.record import Record

log = logging.getLogger("guarded")

STAYS_FINITE = "a replay fired other probes than the run did, since all its values stayed finite"

_HALF = (torch.float16, torch.bfloat16)
_FUSED_FORMS = (Form.VIEW, Form.MOVE, Form.ELEMENTWISE, Form.REDUCTION)


class NotReplayable(Exception):
    """Says why the blame cannot be exact."""


def why_not(error: Exception) -> str:
    """A replay may also run out of memory, or meet an operator that only runs compiled."""
    if isinstance(error, NotReplayable):
        return str(error)
    log.debug("replay failed", exc_info=error)
    return f"the replay failed: {error!r:.200}"


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """The graphs hold their own casts, whatever autocast the safe point happens to be under."""
    with torch.no_grad(), engine.without_autocast():
        yield


def require_kept(run: Record) -> None:
    if run.kept is None:
        lost = "the inputs were not kept: raise replay_bytes"
        raise NotReplayable("replay is off" if run.program.options.replay_bytes == 0 else lost)


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """What the record of a run leaves open. Replay tries each until the same probes fire."""

    unrounded: bool = False  # fused kernels kept half-precision values in float32
    state_was_bad: bool = False  # a buffer that the run updated was non-finite before it, too
    garbage: float = 0.0  # what uninitialised memory held


class Replay(Interpreter):
    def __init__(self, run: Record, assumptions: Assumptions, forward: "Replay | None") -> None:
        super().__init__(run.program.gm)
        self.extra_traceback = False
        self.record, self.assumptions, self.forward = run, assumptions, forward
        self.marks: dict[Node, Any] = {}  # a Mark, or a tuple of them for several results
        self.saved: dict[Node, Any] = {}
        self.columns: dict[str, int] = {}
        self.guessed: list[Node] = []  # arguments that the run overwrote with non-finite values
        self._probed_columns = {p.node for p in run.program.probes if p.role is Role.COLUMN}
        self._to_save = set(run.program.signature.saved if not run.program.backward else ())
        self._last_writer: dict[int, tuple[int, Mark]] = {}
        self._order: dict[Node, int] = {}
        self._seeds = draws.Seeds(run)

    def values_of(self, wanted: list[Node]) -> list[Any]:
        """Run once more, only as far as these nodes, and return their values."""
        again = Replay(self.record, self.assumptions, self.forward)
        again._to_save = set(wanted)
        again.play(until=set(wanted))
        return [again.saved[node] for node in wanted]

    def play(self, until: set[Node] | None = None) -> None:
        kept = self.record.kept
        assert kept is not None
        inputs = dict(zip(self.record.program.inputs, kept.inputs, strict=True))
        written = _written_inputs(self.record)
        with draws.rewound(kept.random_states or {}):
            self._seeds.draw_early()
            for node in self.graph.nodes:
                if node.op == "output" or (until is not None and until <= self.saved.keys()):
                    break
                if node.op in ("placeholder", "get_attr"):
                    given = inputs[node] if node in inputs else self.fetch_attr(str(node.target))
                    self._enter(node, given, node in written, marking=until is None)
                else:
                    self._compute(node, marking=until is None)
                if node in self._to_save:
                    value, was_widened = self.env[node], self.assumptions.unrounded
                    self.saved[node] = _rounded(value, node) if was_widened else value
                for dead in self.user_to_last_uses.get(node, ()):
                    del self.env[dead]
        self.env.clear()

    def disagreement(self) -> str | None:
        """The first probe that fired in only one of the real run and this one."""
        program = self.record.program
        for probe, reading in self.record.probed():
            mark = self.marks.get(program.nodes[probe.node])
            here = self.columns[probe.node] if probe.role is Role.COLUMN else bool(mark)
            if bool(here) == math.isfinite(reading):
                return probe.node
        return None

    def _enter(self, node: Node, value: Any, written: bool, marking: bool) -> None:
        self._order[node] = len(self._order)
        source = in_forward(self.record, node) if node.op == "placeholder" else None
        if source is not None:
            assert self.forward is not None
            value = self.forward.saved[source.node]
        elif self.record.program.backward and node in self.record.program.signature.saved:
            raise NotReplayable(f"the backward's input {node.name} is not a forward output")
        learned = isinstance(value, torch.nn.Parameter)
        if written and isinstance(value, Tensor):
            value = value.detach().clone()
            argument = self.record.program.argument_of(node)
            if argument and not argument.is_state and marks.codes_of(value) is not None:
                self.guessed.append(node)
            if can_be_non_finite(value) and not self.assumptions.state_was_bad:
                value.nan_to_num_(0.0, 0.0, 0.0)
        self.env[node] = value
        codes = marks.codes_of(value) if marking else None
        if codes is not None:
            self.marks[node] = marks.entering(value, codes, Site(self.record, node), learned)
            argument = self.record.program.argument_of(node)
            self.marks[node].mask_like &= argument is None or not argument.has_grad

    def _compute(self, node: Node, marking: bool) -> None:
        self._order[node] = len(self._order)
        arguments = self.fetch_args_kwargs_from_env(node)
        writers = self._writers(node) if self._last_writer else []
        value = self.env[node] = self._call(node, *arguments)
        if not marking:
            return
        if node.target is operator.getitem and isinstance(arguments[0][0], list | tuple):
            parts = self.marks.get(node.all_input_nodes[0])
            if parts and isinstance(parts, tuple) and parts[arguments[0][1]]:
                self.marks[node] = parts[arguments[0][1]]
            return
        found = self._marks(node, value, None, writers)
        if found is not None:
            self.marks[node] = found
        if isinstance(found, Mark) and written_by(node):
            self._last_writer[_storage(value)] = self._order[node], found
        if node.name in self._probed_columns:
            dim = 1 if rule_of(node).form is Form.CONVOLUTION else -1
            self.columns[node.name] = int(found.codes.select(dim, 0).max()) if found else 0

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        form = rule_of(node).form
        if node.target is SEEDS:
            if (seeds := self._seeds.draw(node)) is None:
                raise NotReplayable("a replay could not draw the random numbers that the run did")
            return seeds
        if node.target in STAND_INS:
            return STAND_INS[node.target](*args, **kwargs)
        if draws.is_rounded_only_on_paper(node):
            return args[0]
        if self.assumptions.unrounded:
            args, kwargs = self._as_fused(node, args, kwargs)
        if node.op == "call_module":
            return self._call_module_on_copies(node, args, kwargs)
        value = getattr(self, node.op)(node.target, args, kwargs)
        if form is Form.UNINITIALISED and can_be_non_finite(value):
            value.fill_(self.assumptions.garbage)
        return value

    def _call_module_on_copies(self, node: Node, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(str(node.target))
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        return torch.func.functional_call(module, buffers, args, kwargs)

    def _as_fused(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Widen what a fused kernel would compute on; round what it would store for another."""
        if rule_of(node).form in _FUSED_FORMS and not written_by(node):
            return map_aggregate((args, kwargs), _widened)
        return torch.fx.map_arg((node.args, node.kwargs), lambda n: _rounded(self.env[n], n))

    def _writers(self, node: Node) -> list[Mark]:
        found = []
        for operand in node.all_input_nodes:
            when, mark = self._last_writer.get(_storage(self.env[operand]), (-1, None))
            if mark is not None and when > self._order[operand]:
                found.append(mark)
        return found

    def _marks(self, node: Node, value: Any, part: int | None, writers: list[Mark]) -> Any:
        """Results may be nested: a checkpointed dropout returns its own beside a random state."""
        if not isinstance(value, list | tuple):
            return self._mark(node, value, part, writers)
        parts = tuple(self._marks(node, v, i, writers) for i, v in enumerate(value))
        return parts if any(parts) else None

    def _mark(self, node: Node, value: Any, part: int | None, writers: list[Mark]) -> Mark | None:
        if node.name in self._probed_columns or not self.assumptions.unrounded:
            codes = marks.codes_of(value)
        else:
            codes = marks.codes_of(_rounded(value, node))
        if codes is None:
            return None

        def stand_in(operand: Node) -> Any:
            value, mark = self.env[operand], self.marks.get(operand)
            if isinstance(value, list | tuple):
                parts = mark or [None] * len(value)
                return [marks.leaf_for(*pair) for pair in zip(value, parts, strict=True)]
            return marks.leaf_for(value, mark)

        leaves, spec = pytree.tree_flatten(torch.fx.map_arg((node.args, node.kwargs), stand_in))
        op = _method(str(node.target)) if node.op == "call_method" else node.target
        op = self.fetch_attr(str(op)) if node.op == "call_module" else op
        whole = node.meta.get("original_aten") or op
        masks = rule_for(whole).risk is Risk.MASK
        filler = rule_for(op).form is Form.CONSTANT and rule_for(whole).form is Form.ELEMENTWISE
        if (masks or filler) and not any(isinstance(leaf, Mark) for leaf in leaves):
            # Taken apart, logsumexp turns a masked row into zeros and then takes their log, and
            # xlogy passes a NaN on by writing a new one.
            run, pieces = places.forward_operator(Site(self.record, node))
            given = map(self.marks.get, places.inputs_of(pieces) if run is self.record else ())
            writers = [*writers, *(mark for mark in given if isinstance(mark, Mark))]
        mark = Mark(codes, Site(self.record, node), op, leaves, spec, part, writers, masks=masks)
        mark.mask_like = name_of(op) == "log" and marks.is_mask_like(value)
        mark.is_complex = value.is_complex()
        if self.forward is not None and name_of(op) == "div":
            mark.unread = self._nans_of_a_maximum(node)
        return mark

    def _nans_of_a_maximum(self, node: Node) -> list[Mark]:
        """Those of its forward result, if this node is a piece of the derivative of one."""
        run, pieces = places.forward_operator(Site(self.record, node))
        known = self.marks if run is self.record or not self.forward else self.forward.marks
        found = (known.get(piece) for piece in pieces if counts_its_ties(piece.target))
        return [mark for mark in found if isinstance(mark, Mark) and mark.kind == "nan"]


def replay(run: Record, forward: Replay | None) -> Replay:
    """A replay of `run` that fires the same probes as it did."""
    require_safe(run)
    first, is_finite = None, True
    for assumptions in _candidates(run):
        attempt = Replay(run, assumptions, forward)
        attempt.play()
        if attempt.disagreement() is None:
            return attempt
        first = first or attempt.disagreement()
        is_finite &= not attempt.marks
    if is_finite:
        raise NotReplayable(STAYS_FINITE)
    raise NotReplayable(
        f"a replay fired other probes than the run did, first at `{first}`; if no weight or input "
        "has changed since, suspect rounding in a fused kernel, then the compiler or the hardware"
    )


def recurs_when_compiled(run: Record) -> bool | None:
    """Whether the compiled code fires a probe again on the same inputs. None if it cannot run."""
    program = run.program
    if run.compiled is None or run.kept is None or program.recycles_outputs:
        return None
    given = zip(program.inputs, run.kept.inputs, strict=True)
    written = _written_inputs(run)
    inputs = [value.clone() if node in written else value for node, value in given]
    with draws.rewound(run.kept.random_states or {}):
        return not run.compiled(inputs)[-1].isfinite().all()


def depends_on_updates(run: Record, wanted: list[Node]) -> bool:
    """Whether these values were computed from state that the run has overwritten since."""
    written, queue = _written_inputs(run), dict.fromkeys(wanted)
    for node in reversed(run.program.gm.graph.nodes):
        if node in queue:
            # In training, the result of a batch norm does not depend on its statistics.
            only_writes = "batch_norm_legit_functional" in name_of(node.target)
            queue.update(dict.fromkeys(node.all_input_nodes[: 1 if only_writes else None]))
    return not written.isdisjoint(queue)


def _candidates(run: Record) -> Iterator[Assumptions]:
    nodes = run.program.gm.graph.nodes
    fused = run.program.options.inner != "aot_eager" and any(dtype_of(n) in _HALF for n in nodes)
    empties = any(rule_of(node).form is Form.UNINITIALISED for node in nodes)
    for garbage in (0.0, math.nan) if empties else (0.0,):
        for state_was_bad in (False, True) if _written_inputs(run) else (False,):
            for unrounded in (False, True) if fused else (False,):
                yield Assumptions(unrounded, state_was_bad, garbage)


def _written_inputs(run: Record) -> set[Node]:
    """The inputs that the run has changed, and that a replay must not change again."""
    signature = run.program.signature
    updated = {index for index, _ in signature.updates}
    written = {node for node, index in signature.arguments.items() if index in updated}
    for node in run.program.gm.graph.nodes:
        for target in written_by(node):
            while rule_of(target).form in (Form.VIEW, Form.MOVE) and target.all_input_nodes:
                target = target.all_input_nodes[0]
            written.add(target)
    return {node for node in written if node.op in ("placeholder", "get_attr")}


def require_safe(run: Record) -> None:
    require_kept(run)
    for node in run.program.gm.graph.nodes:
        if rule_of(node).form is Form.COLLECTIVE or name_of(node.target) == "with_effects":
            raise NotReplayable(f"a replay would run `{name_of(node.target)}` again")
    assert run.kept is not None
    for value in run.kept.inputs:
        dense = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
        if dense and value.numel() and not value.untyped_storage().nbytes():
            raise NotReplayable("the weights have been sharded away")


def _method(name: str) -> Any:
    return getattr(Tensor, name, name)


def _storage(value: Any) -> int:
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return private.storage_key(value) if dense else 0


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


def _rounded(value: Any, node: Node) -> Any:
    dtype = dtype_of(node)
    return value.to(dtype) if dtype in _HALF and isinstance(value, Tensor) else value
