"""Exact blame for a traced graph: run it again under the tracer of `detect_anomaly`.

That sees inside the modules which the graph calls, and into the backward that autograd makes of it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from guarded.blame import advice, draws, marks, names, places
from guarded.blame.finding import Finding
from guarded.blame.marks import Mark
from guarded.blame.replay import NotReplayable, require_kept
from guarded.blame.tracing import report
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.tracer import Tracer
from guarded.compiler import dispatch, frames
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.compiler.private import pytree
from guarded.passes.operators import Form, name_of, public_name, rule_of
from guarded.passes.plan import Probe, Role
from guarded.passes.uninitialised import FILLINGS
from guarded.passes.values import can_be_non_finite
from guarded.records.memory import Memory
from guarded.records.record import Record
from guarded.records.verdict import LAZY_DEVICES
from guarded.traced.derivatives import differentiated_by
from guarded.traced.source import Source


class Circumstances(NamedTuple):
    """What a replay needs to know of a run beside its record."""

    source: Source
    autocast: torch.dtype | None = None
    trained: Sequence[int] = ()  # the inputs that require grad
    computed: Sequence[int] = ()  # those with an autograd history
    caveat: str | None = None  # why nothing was kept


Passage = tuple[Record, Circumstances, Memory]  # a run, and the gradients that came back to it


def of(run: Record, how: Circumstances) -> "Replay":
    """A replay that fires the same probes as the run did."""
    if how.caveat is not None:
        raise NotReplayable(how.caveat)
    require_kept(run)
    forms = {rule_of(node).form for node in how.source.gm.graph.nodes}
    if Form.COLLECTIVE in forms:
        raise NotReplayable("a replay would run a collective again")
    chosen = run.program.options.uninitialised
    fillings = [FILLINGS[chosen]] if chosen else [0.0, math.nan]
    for garbage in fillings if Form.UNINITIALISED in forms else fillings[:1]:
        attempt = Replay(run, how, garbage)
        if (differing := attempt.disagreement()) is None:
            return attempt
    raise NotReplayable(f"a replay fired other probes than the run did, first at `{differing}`")


def backward_fault(passed: Sequence[Passage], reached: str, kind: Any) -> Finding:
    """Search the graphs in the order of the backward, until one has given birth to the value."""
    entered = None
    for run, how, tangents in passed:
        replay = of(run, how)
        if not tangents:
            raise NotReplayable("the gradients were not kept: raise replay_bytes")
        fault = replay.fault_in_backward(tangents[0].inputs, reached)
        if fault is not None and fault.exact:
            return fault
        entered = fault if fault is not None and (entered is None or fault.tensor) else entered
    why = f"eager code around the graph made it; {advice.LOOK_INSIDE}"
    if entered is not None and entered.tensor is not None:
        return entered
    return Finding("outside", entered.kind if entered else kind, reached=reached, why=why)


class Replay(Interpreter):
    def __init__(self, run: Record, how: Circumstances, garbage: float) -> None:
        super().__init__(how.source.gm, garbage_collect_values=True)
        assert run.kept is not None
        self.extra_traceback = False
        self.record, self.how, self.source = run, how, how.source
        self.node: Node | None = None
        self.tracer = _GraphTracer(self)
        self.tracer.garbage = garbage
        self.marks: dict[str, list[Mark]] = {}
        self.results: list[Any] = []
        self.prefix = _name_of_module(run, how)
        self.inputs = dict(zip(self.source.inputs, self._copies(run.kept.inputs), strict=True))
        self._evidence = {p.node for p in self.source.probes if p.role is Role.EVIDENCE}
        self._at_end = {p.node for p in self.source.probes if p.role is not Role.EVIDENCE}
        self._ends: dict[str, Any] = {}
        with _as_it_was(run, how, self.inputs), self.tracer:
            self.run(enable_io_processing=False)
        self.marks.update({name: self._read(value) for name, value in self._ends.items()})

    def run_node(self, n: Node) -> Any:
        self.node = n
        if n.op == "output":
            self.results = [self.env[node] for node in self.source.outputs]
            return None
        value = self.inputs.get(n)
        if n not in self.inputs or (value is None and n.op == "get_attr"):
            value = super().run_node(n)
        if n.name in self._at_end:
            self._ends[n.name] = value
        elif n.name in self._evidence:
            self.marks[n.name] = self._read(value)
        return value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        state = {
            str(node.target).removeprefix(f"{target}."): value
            for node, value in self.inputs.items()
            if node.op == "get_attr" and str(node.target).startswith(f"{target}.")
        }
        return torch.func.functional_call(self.fetch_attr(target), state, tuple(args), dict(kwargs))

    def disagreement(self) -> str | None:
        """The first probe that fired in only one of the real run and this one."""
        for probe, reading in self.record.probed() if self.record.readings else ():
            if bool(self.marks[probe.node]) == math.isfinite(reading):
                return probe.node
        return None

    def fault_at(self, probe: Probe, reached: str) -> Finding:
        return self._fault(max(self.marks[probe.node], key=lambda m: int(m.codes.max())), reached)

    def fault_in_backward(self, tangents: Sequence[Tensor | None], reached: str) -> Finding | None:
        leaves = pytree.tree_leaves(self.results)
        results = [value for value in leaves if isinstance(value, Tensor) and value.requires_grad]
        given = zip(results, tangents, strict=True)
        pairs = [(result, _with_memory(t)) for result, t in given if t is not None]
        values = list(self.inputs.values())
        trained = [values[index] for index in self.how.trained]
        if not pairs or not trained:
            return None
        with self.tracer:
            outputs, seeds = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(outputs, trained, seeds, allow_unused=True)
        bad = [mark for gradient in gradients for mark in self._read(gradient)]
        if not bad:
            return None
        for result, tangent in pairs:  # an eager loss passes on what a result held
            if (codes := marks.codes_of(tangent)) is None:
                continue
            for mark in self._read(result):
                if mark.codes.max() == marks.NAN or (mark.codes * codes).any():
                    return self._fault(mark, reached)
        return self._fault(bad[0], reached)

    def full_name(self, name: str) -> str:
        return ".".join(filter(None, [self.prefix, names.plain(name)]))

    def _fault(self, mark: Mark, reached: str) -> Finding:
        fault = report.fault_behind(mark, reached, epoch=0)
        computed = [self.source.name(index) for index in self.how.computed]
        if fault.phase == "input" and fault.tensor in computed:
            why = f"eager code made it; {advice.LOOK_INSIDE}"
            return dataclasses.replace(fault, phase="outside", exact=False, why=why)
        return fault

    def _read(self, value: Any) -> list[Mark]:
        tensors = [v for v in pytree.tree_leaves(value) if isinstance(v, Tensor)]
        with dispatch.unobserved():
            parts = (dense for tensor in tensors for dense in dense_parts(tensor))
            return list(filter(None, (self.tracer.read(dense, Callers([])) for dense in parts)))

    def _copies(self, values: Sequence[Any]) -> Iterator[Any]:
        """All but the weights may be changed in place, by a module too."""
        made: dict[int, Any] = {}
        for index, (node, value) in enumerate(zip(self.source.inputs, values, strict=True)):
            if id(value) not in made:
                made[id(value)] = self._copy(index, node, value)
            yield made[id(value)]

    def _copy(self, index: int, node: Node, value: Any) -> Any:
        name, learned = (
            self.source.name(index),
            isinstance(self.record.state[index], torch.nn.Parameter),
        )

        def copy(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            trained = index in self.how.trained or leaf.requires_grad
            leaf = _with_memory(leaf.detach())
            leaf = (leaf.clone() if leaf.is_inference() else leaf).requires_grad_(trained)
            if not learned or index in self.source.changed:
                leaf = leaf.clone()
            if node.op == "get_attr":
                label = Label("parameter", self.full_name(name), learned)
            else:
                label = Label(
                    "parameter" if learned else "input", name + pytree.keystr(path), learned
                )
            for dense in dense_parts(leaf) if can_be_non_finite(leaf) else ():
                self.tracer.ledger.label(dense, label)
            return leaf

        return pytree.tree_map_with_path(copy, value)


class _GraphTracer(Tracer):
    keeps_culprits = True

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.replay = replay
        self.module_names = {id(m): name for name, m in replay.source.gm.named_modules()}

    def scene(self, callers: Callers) -> Scene:
        assert self.replay.node is not None
        scene = self._scene_of(self.replay.node)
        for module in map(frames.module_of, callers.modules()):
            if id(module) in self.module_names and self.replay.node.op == "call_module":
                name = self.replay.full_name(self.module_names[id(module)])
                return scene._replace(module=name, module_type=type(module).__name__)
        return scene

    def variable(self, value: Tensor, callers: Callers) -> str | None:
        for node in self.replay.node.all_input_nodes if self.replay.node else ():
            held = self.replay.env.get(node)
            parts = dense_parts(held) if isinstance(held, Tensor) else ()
            if any(part.untyped_storage() is value.untyped_storage() for part in parts):
                return node.name
        return None

    def revise(self, event: Event, kind: str) -> None:
        node, derivatives = self.replay.node, self.replay.source.derivatives
        if node is not None and node in derivatives:
            event.phase = "backward"
            if (forward := differentiated_by(node, derivatives)) is not None:
                event.op, event.scene = (
                    public_name(name_of(forward.target)),
                    self._scene_of(forward),
                )
            event.why = advice.why("backward", event.op, kind, ())

    def _scene_of(self, node: Node) -> Scene:
        place = places.innermost(places.parse_stack(places.described(node).stack_trace or ""))
        stack = node.meta.get("nn_module_stack")
        path, kind = list(stack.values())[-1] if stack else ("", None)
        if not stack and not any(self.replay.source.gm.children()):
            return Scene(place, self.replay.prefix or None, None, node.name)
        kind = kind.rpartition(".")[2] if isinstance(kind, str) else getattr(kind, "__name__", None)
        return Scene(place, self.replay.full_name(names.relative_name(path)), kind, node.name)


def _with_memory(tensor: Tensor) -> Tensor:
    """The tracer follows memory, and a lazy tensor has none."""
    return tensor.cpu() if tensor.device.type in LAZY_DEVICES else tensor


def _name_of_module(run: Record, how: Circumstances) -> str:
    """The name of the instrumented module in a larger model."""
    for root in names.roots(run):
        for name, module in root.named_modules():
            if getattr(module, "source", None) is how.source:
                return names.plain(name.rpartition(".")[0])
    return ""


@contextlib.contextmanager
def _as_it_was(run: Record, how: Circumstances, inputs: dict[Node, Any]) -> Iterator[None]:
    """With the run's random numbers, gradient mode and autocast. Leaves no trace."""
    assert run.kept is not None
    with contextlib.ExitStack() as stack:
        stack.enter_context(draws.rewound(run.kept.random_states or {}))
        stack.enter_context(torch.set_grad_enabled(run.program.trains))
        devices = {value.device.type for value in inputs.values() if isinstance(value, Tensor)}
        if how.autocast is not None:
            stack.enter_context(torch.autocast(max(devices, key="cpu".__ne__), how.autocast))
        yield
