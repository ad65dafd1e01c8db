"""Run a graph again, operator by operator, and mark its non-finite values."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_aggregate, map_arg

from guarded.blame import draws, marks, places
from guarded.blame.links import Site, in_forward
from guarded.blame.marks import Mark
from guarded.blame.tracing.logbook import Logbook
from guarded.blame.tracing.marking import Marking, floating
from guarded.compiler import engine
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.randomness import SEEDS, STAND_INS
from guarded.devices import LAZY_DEVICES
from guarded.passes.graphs import written_by
from guarded.passes.operators import Form, Risk, counts_its_ties, name_of, rule_for, rule_of
from guarded.passes.plan import Role
from guarded.passes.uninitialised import FILLINGS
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


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """What the record of a run leaves open. A replay tries each until the same probes fire."""

    unrounded: bool = False  # fused kernels kept half-precision values in float32
    state_was_bad: bool = False  # a buffer that the run updated was non-finite before it, too
    garbage: float = 0.0  # what uninitialised memory held


class Replay(Interpreter):
    """One run of a recorded graph. `forward` is the replay that a backward takes saved values from.

    Subclasses change how inputs enter (`_enter`), how a node is computed (`_call`), or who marks
    its results (`_compute` and `_read`).
    """

    def __init__(self, run: Record, assumptions: Assumptions, forward: "Replay | None") -> None:
        super().__init__(run.program.gm)
        self.extra_traceback = False
        self.record, self.assumptions, self.forward = run, assumptions, forward
        self.logbook = Logbook()
        self.marks: dict[Node, Mark] = {}
        self.saved: dict[Node, Any] = {}
        self.guessed: list[Node] = []  # arguments that the run overwrote with non-finite values
        self._to_save = set(run.program.signature.saved if not run.program.backward else ())
        self._written = _written_inputs(run)
        self._seeds = draws.Seeds(run)
        self._unrounded: dict[Node, Any] = {}  # what a fused kernel holds in its registers

    def values_of(self, wanted: list[Node]) -> list[Any]:
        """Run once more, only as far as these nodes, and return their values."""
        again = type(self)(self.record, self.assumptions, self.forward)
        again.play(until=set(wanted))
        return [again.saved[node] for node in wanted]

    def play(self, until: set[Node] | None = None) -> None:
        """With `until`, only save the values of those nodes, and mark nothing."""
        assert self.record.kept is not None
        inputs, to_save = self._inputs(), self._to_save if until is None else until
        with draws.rewound(self.record.kept.random_states or {}):
            self._seeds.draw_early()
            for node in self.graph.nodes:
                if node.op == "output" or (until is not None and until <= self.saved.keys()):
                    break
                if node.op in ("placeholder", "get_attr"):
                    given = inputs[node] if node in inputs else self.fetch_attr(str(node.target))
                    self._enter(node, given, marking=until is None)
                elif until is None:
                    self._compute(node)
                else:
                    self.env[node] = self._call(node, *self.fetch_args_kwargs_from_env(node))
                if node in to_save:
                    self.saved[node] = self.env[node]
                for dead in self.user_to_last_uses.get(node, ()):
                    del self.env[dead]
                    self._unrounded.pop(dead, None)
        self.env.clear()
        self._unrounded.clear()

    def disagreement(self) -> str | None:
        """The first probe that fired in only one of the real run and this one."""
        for probe, reading in self.record.probed():
            node = self.record.program.nodes[probe.node]
            fires = node in self.marks
            if fires and probe.role is Role.COLUMN:
                dim = 1 if rule_of(node).form is Form.CONVOLUTION else -1
                fires = bool(self.marks[node].codes.select(dim, 0).any())
            if fires == math.isfinite(reading):
                return probe.node
        return None

    def _inputs(self) -> dict[Node, Any]:
        return dict(zip(self.record.program.inputs, self._kept_inputs(), strict=True))

    def _kept_inputs(self) -> list[Any]:
        assert self.record.kept is not None
        inputs = list(map(in_memory, self.record.kept.inputs))
        for value in inputs:
            dense = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
            if dense and value.numel() and not value.untyped_storage().nbytes():
                raise NotReplayable("the weights have been sharded away")
        return inputs

    def _enter(self, node: Node, value: Any, marking: bool) -> None:
        source = in_forward(self.record, node) if node.op == "placeholder" else None
        if source is not None:
            assert self.forward is not None
            value = self.forward.saved[source.node]
        elif self.record.program.backward and node in self.record.program.signature.saved:
            raise NotReplayable(f"the backward's input {node.name} is not a forward output")
        learned = isinstance(value, torch.nn.Parameter)
        argument = self.record.program.argument_of(node)
        if node in self._written and isinstance(value, Tensor):
            value = value.detach().clone()
            if argument and not argument.is_state and marks.codes_of(value) is not None:
                self.guessed.append(node)
            if can_be_non_finite(value) and not self.assumptions.state_was_bad:
                value.nan_to_num_(0.0, 0.0, 0.0)
        self.env[node] = value
        for dense in _dense_in(value) if marking else ():
            if (codes := marks.codes_of(dense)) is not None:
                mark = marks.entering(dense, codes, Site(self.record, node), learned)
                mark.mask_like &= argument is None or not argument.has_grad
                self.logbook.write(dense, self.marks.setdefault(node, mark))

    def _compute(self, node: Node) -> None:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        marking = Marking(node.target, args, kwargs, self._read)
        value = self.env[node] = self._call(node, args, kwargs)
        for dense, mark, _ in marking.marks(value):
            mark.site = Site(self.record, node)
            self._relate_to_whole(mark, node)
            self.logbook.write(dense, mark)
            if not marking.written or dense is value:
                self.marks.setdefault(node, mark)
        if node not in self.marks:  # a view has the marks of the memory that it shows
            self._note(node, value)

    def _read(self, dense: Tensor) -> Mark | None:
        return self.logbook.read(dense)

    def _worst_mark(self, value: Any) -> Mark | None:
        found = filter(None, map(self._read, _dense_in(value)))
        return max(found, key=lambda mark: int(mark.codes.max()), default=None)

    def _note(self, node: Node, value: Any) -> None:
        """Give a node the mark that its value has now, or none."""
        self.marks.pop(node, None)
        if (mark := self._worst_mark(value)) is not None:
            self.marks[node] = mark

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Compute a node with the random numbers and the rounding of the compiled code."""
        form = rule_of(node).form
        if node.target is SEEDS:
            if (seeds := self._seeds.draw(node)) is None:
                raise NotReplayable("a replay could not draw the random numbers that the run did")
            return seeds
        if node.target in STAND_INS:
            return STAND_INS[node.target](*args, **kwargs)
        if draws.is_rounded_only_on_paper(node):
            return args[0]
        if self.assumptions.unrounded and form in _FUSED_FORMS and not written_by(node):
            return self._call_as_fused(node)
        value = getattr(self, node.op)(node.target, args, kwargs)
        if form is Form.UNINITIALISED and can_be_non_finite(value):
            value.fill_(self.assumptions.garbage)
        return value

    def _call_as_fused(self, node: Node) -> Any:
        """A fused kernel computes in float32, and rounds only what it stores for other kernels."""
        given = map_arg((node.args, node.kwargs), lambda n: self._unrounded.get(n, self.env[n]))
        args, kwargs = map_aggregate(given, _widened)
        value = self._unrounded[node] = getattr(self, node.op)(node.target, args, kwargs)
        is_rounded = dtype_of(node) in _HALF and isinstance(value, Tensor)
        return value.to(dtype_of(node)) if is_rounded else value

    def _relate_to_whole(self, mark: Mark, node: Node) -> None:
        """The compiler takes operators apart, and a piece may get its NaN from another piece."""
        whole = rule_for(node.meta.get("original_aten") or node.target)
        mark.masks = whole.risk is Risk.MASK
        is_filler = rule_for(node.target).form is Form.CONSTANT and whole.form is Form.ELEMENTWISE
        if (mark.masks or is_filler) and not mark.operands():
            # logsumexp turns a masked row into zeros and then takes their log, and xlogy passes
            # a NaN on by writing a new one.
            run, pieces = places.forward_operator(mark.site)
            given = places.inputs_of(pieces) if run is self.record else ()
            mark.of_whole = list(filter(None, map(self.marks.get, given)))
        if self.forward is not None and name_of(node.target) == "div":
            # The derivative of a maximum divides by a count, which is 0 if the maximum was NaN.
            run, pieces = places.forward_operator(mark.site)
            known = self.marks if run is self.record else self.forward.marks
            maxima = (known.get(piece) for piece in pieces if counts_its_ties(piece.target))
            mark.unread = [found for found in maxima if found and found.kind == "nan"]


_Replay = TypeVar("_Replay", bound=Replay)


def replay(run: Record, forward: Replay | None) -> Replay:
    """A replay of a compiled graph that fires the same probes as `run` did."""
    return first_to_agree(run, lambda assumptions: Replay(run, assumptions, forward))


def first_to_agree(run: Record, make: Callable[[Assumptions], _Replay]) -> _Replay:
    require_safe(run)
    first, is_finite = None, True
    for attempt in map(make, _candidates(run)):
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
    chosen = run.program.options.uninitialised
    for garbage in (FILLINGS[chosen],) if chosen else (0.0, math.nan) if empties else (0.0,):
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
    if run.kept is None:
        lost = "the inputs were not kept: raise replay_bytes"
        raise NotReplayable("replay is off" if run.program.options.replay_bytes == 0 else lost)
    for node in run.program.gm.graph.nodes:
        if rule_of(node).form is Form.COLLECTIVE or name_of(node.target) == "with_effects":
            raise NotReplayable(f"a replay would run `{name_of(node.target)}` again")


def in_memory(value: Any) -> Any:
    """Marks are kept by storage, and a lazy tensor has none."""
    return value.cpu() if isinstance(value, Tensor) and value.device.type in LAZY_DEVICES else value


def _dense_in(value: Any) -> list[Tensor]:
    return [dense for tensor in floating(value) for dense in dense_parts(tensor)]


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
