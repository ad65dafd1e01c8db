"""Replay a traced graph under the tracer of `detect_anomaly`.

The nodes of such a graph may be whole modules, and its backward is left to autograd. The tracer
sees into both.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from guarded.blame import advice, marks, names, places
from guarded.blame.finding import Finding
from guarded.blame.links import Site
from guarded.blame.marks import Mark
from guarded.blame.replay import Assumptions, NotReplayable, Replay, first_to_agree, in_memory
from guarded.blame.tracing import report
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.marking import floating
from guarded.blame.tracing.tracer import Tracer
from guarded.compiler import dispatch, frames
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.frames import Callers
from guarded.compiler.private import pytree
from guarded.fault import Kind
from guarded.frontends.traced.derivatives import differentiated_by
from guarded.frontends.traced.source import Source
from guarded.passes.operators import name_of, public_name
from guarded.passes.plan import Probe, Role
from guarded.records.memory import Memory
from guarded.records.record import Record


class Circumstances(NamedTuple):
    """What a replay needs to know of a run beside its record."""

    source: Source
    autocast: torch.dtype | None = None
    trained: Sequence[int] = ()  # the inputs that require grad
    computed: Sequence[int] = ()  # those with an autograd history
    caveat: str | None = None  # why nothing was kept


Passage = tuple[Record, Circumstances, Memory]  # a run, and the gradients that came back to it


def of(run: Record, how: Circumstances) -> "TracedReplay":
    """A replay that fires the same probes as the run did."""
    if how.caveat is not None:
        raise NotReplayable(how.caveat)
    return first_to_agree(run, lambda assumptions: TracedReplay(run, assumptions, how))


def backward_fault(passed: Sequence[Passage], reached: str, kind: Kind) -> Finding:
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


class TracedReplay(Replay):
    def __init__(self, run: Record, assumptions: Assumptions, how: Circumstances) -> None:
        super().__init__(run, assumptions, None)
        self.how, self.source = how, how.source
        self.node = self.graph.output_node()  # the one that is running
        self.tracer = _GraphTracer(self)
        self.tracer.garbage, self.prefix = assumptions.garbage, _name_in_the_model(run, how)
        # These are probed when the graph ends, so after any change in place.
        ends = (probe.node for probe in self.source.probes if probe.role is not Role.EVIDENCE)
        self._ends = [run.program.nodes[name] for name in ends]
        self._to_save = {*self._ends, *self.source.outputs}
        given = self._kept_inputs()
        copies: dict[int, Any] = {}  # an input that was given twice is copied once
        for index, value in enumerate(given):
            if id(value) not in copies:
                copies[id(value)] = self._copy(index, value)
        self._copies = [copies[id(value)] for value in given]

    def play(self, until: set[Node] | None = None) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.record.program.trains))
            if self.how.autocast is not None:
                devices = {value.device.type for value in floating(self._copies)}
                device = next(iter(devices - {"cpu"}), "cpu")
                stack.enter_context(torch.autocast(device, self.how.autocast))
            with self.tracer:
                super().play(until)
        for node in self._ends:
            self._note(node, self.saved[node])

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        state = {
            str(node.target).removeprefix(f"{target}."): value
            for node, value in self._inputs().items()
            if node.op == "get_attr" and str(node.target).startswith(f"{target}.")
        }
        return torch.func.functional_call(self.fetch_attr(target), state, tuple(args), dict(kwargs))

    def fault_at(self, probe: Probe, reached: str) -> Finding:
        return self._fault(self.marks[self.record.program.nodes[probe.node]], reached)

    def fault_in_backward(self, tangents: Sequence[Tensor | None], reached: str) -> Finding | None:
        outputs = floating([self.saved[node] for node in self.source.outputs])
        given = zip((value for value in outputs if value.requires_grad), tangents, strict=True)
        pairs = [(result, in_memory(tangent)) for result, tangent in given if tangent is not None]
        trained = [self._copies[index] for index in self.how.trained]
        if not pairs or not trained:
            return None
        with self.tracer:
            results, seeds = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(results, trained, seeds, allow_unused=True)
        if (bad := next(filter(None, map(self._worst_mark, gradients)), None)) is None:
            return None
        for result, tangent in pairs:  # an eager loss passes on what a result held
            codes, mark = marks.codes_of(tangent), self._worst_mark(result)
            if codes is not None and mark and (mark.kind == "nan" or (mark.codes * codes).any()):
                return self._fault(mark, reached)
        return self._fault(bad, reached)

    def full_name(self, name: str) -> str:
        return ".".join(filter(None, [self.prefix, names.plain(name)]))

    def _inputs(self) -> dict[Node, Any]:
        """An attribute that is no tensor, as a subgraph is, was not kept."""
        given = zip(self.source.inputs, self._copies, strict=True)
        return {node: v for node, v in given if v is not None or node.op == "placeholder"}

    def _enter(self, node: Node, value: Any, marking: bool) -> None:
        self.node, self.env[node] = node, value
        self._note(node, value)

    def _compute(self, node: Node) -> None:
        self.node = node
        self.env[node] = self.run_node(node)
        self._note(node, self.env[node])

    def _worst_mark(self, value: Any) -> Mark | None:
        with dispatch.unobserved():
            return super()._worst_mark(value)

    def _read(self, dense: Tensor) -> Mark | None:
        return self.tracer.read(dense, Callers([]))

    def _fault(self, mark: Mark, reached: str) -> Finding:
        fault = report.fault_behind(mark, reached, epoch=0)
        computed = [self.source.name(index) for index in self.how.computed]
        if fault.phase == "input" and fault.tensor in computed:
            why = f"eager code made it; {advice.LOOK_INSIDE}"
            return dataclasses.replace(fault, phase="outside", exact=False, why=why)
        return fault

    def _copy(self, index: int, value: Any) -> Any:
        """All but the weights may be changed in place, by a module too. Names each tensor."""
        name, learned = self.source.name(index), isinstance(self.record.state[index], nn.Parameter)
        is_attribute = self.source.inputs[index].op == "get_attr"

        def copy(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            trained = index in self.how.trained or leaf.requires_grad
            leaf = in_memory(leaf.detach())
            leaf = (leaf.clone() if leaf.is_inference() else leaf).requires_grad_(trained)
            if not learned or index in self.source.changed:
                leaf = leaf.clone()
            full_name = self.full_name(name) if is_attribute else name + pytree.keystr(path)
            label = Label("parameter" if learned or is_attribute else "input", full_name, learned)
            for dense in dense_parts(leaf):
                self.tracer.logbook.label(dense, label)
            return leaf

        return pytree.tree_map_with_path(copy, value)


class _GraphTracer(Tracer):
    """The line, the module and the names of values come from the node that is running."""

    keeps_culprits = True

    def __init__(self, replay: TracedReplay) -> None:
        super().__init__()
        self.replay = replay

    def scene(self, callers: Callers) -> Scene:
        node = self.replay.node
        scene = self._scene_of(node)
        for module in map(frames.module_of, callers.modules()) if node.op == "call_module" else ():
            if (name := names.of_module(module, [self.replay.source.gm])) is not None:
                full_name = self.replay.full_name(name)
                return scene._replace(module=full_name, module_type=type(module).__name__)
        return scene

    def name_of(self, value: Tensor) -> str | None:
        holders = (
            node.name
            for node in self.replay.node.all_input_nodes
            for held in floating(self.replay.env.get(node))
            if any(part.untyped_storage() is value.untyped_storage() for part in dense_parts(held))
        )
        return super().name_of(value) or next(holders, None)

    def revise(self, event: Event, kind: str) -> None:
        node, derivatives = self.replay.node, self.replay.source.derivatives
        if node in derivatives:
            event.phase = "backward"
            if (forward := differentiated_by(node, derivatives)) is not None:
                event.op = public_name(name_of(forward.target))
                event.scene = self._scene_of(forward)
            event.why = advice.why("backward", event.op, kind, ())

    def _scene_of(self, node: Node) -> Scene:
        place = places.place_of(Site(self.replay.record, node))
        path, kind = names.innermost_module(node) or ("", None)
        if kind is None and not any(self.replay.source.gm.children()):
            return Scene(place, self.replay.prefix or None, None, node.name)
        return Scene(place, self.replay.full_name(names.relative_name(path)), kind, node.name)


def _name_in_the_model(run: Record, how: Circumstances) -> str:
    """Of the instrumented module, which holds the anchor of this source."""
    anchor = names.of_module(how.source.anchor and how.source.anchor(), names.roots(run))
    return (anchor or "").rpartition(".")[0]
