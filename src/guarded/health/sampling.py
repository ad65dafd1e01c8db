"""Read the gauges of a forward graph that its probes do not, once in many steps.

A forward hands back the tensors that its backward needs. Most gauges are among those, and the rest
are an operator or two away from them. So the compiled code stays as it is, and an ordinary step
pays nothing.
"""

import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from guarded.compiler import dispatch, private
from guarded.compiler.signature import Argument, Signature, is_from_aot_autograd
from guarded.passes.gauges import Gauge, Measure, fused_attention, plan_gauges
from guarded.passes.operators import Form, draws, name_of, rule_of
from guarded.passes.plan import Role
from guarded.passes.readings import in_memory_order
from guarded.passes.values import behind_views, dtype_of
from guarded.records.program import Program
from guarded.records.record import Record
from guarded.records.verdict import Readings
from guarded.runtime.norms import main_device

_MOST_SAMPLES = 4096  # of graphs, in one step
_MOST_CALLS = 64  # of one graph for one module

Key = tuple[int, object, int]  # tells apart the blocks that share a graph


class Ranges(NamedTuple):
    """The sample of one call of a graph."""

    forward: int  # the number of the micro-batch
    gauges: list[int]  # their places in the plan
    ends: Readings  # the lowest and the highest value of each


class SampleRequest:
    """The wish of one optimizer for a sample of each graph that runs before its next step."""

    def __init__(self) -> None:
        self.samples: dict[Key, list[Ranges]] = {}  # of each call, since a block may be shared

    def wants(self, key: Key, record: Record) -> bool:
        """Only the first micro-batch is sampled."""
        if (calls := self.samples.get(key)) is None:
            return len(self.samples) < _MOST_SAMPLES
        is_further_call = calls[0].forward == record.step.number and not record.call.recomputes
        return is_further_call and len(calls) < _MOST_CALLS


class Reader(NamedTuple):
    gauges: list[int]  # the places in the plan of those that it reads
    read: Callable[..., Tensor]  # from a forward's inputs and outputs to the ends of each range


@dataclasses.dataclass
class GaugePlan:
    """The gauges of one forward graph, and how each is read."""

    gm: GraphModule
    gauges: list[Gauge]
    probed: dict[int, int]  # for the gauges that a probe reads in every step, its index
    weight: int | None  # an argument that differs between the blocks that share the graph

    @functools.cached_property
    def reader(self) -> Reader | None:
        """For the gauges that no probe reads, if there are any."""
        return _build_reader(self)

    def key_of(self, record: Record) -> Key:
        weight = None if self.weight is None else record.state[self.weight]
        return record.program.key, record.module, id(weight)


class Sampler:
    """Knows the gauges of each graph, and takes the samples that optimizers have asked for.

    It outlives `guarded.reset()`, as those graphs and optimizers do.
    """

    def __init__(self) -> None:
        self.requests: list[weakref.ref[SampleRequest]] = []  # each holds until it is dropped
        self._plans = weakref.WeakKeyDictionary[Program, GaugePlan]()
        self._unplanned: list[weakref.ref[Program]] = []
        self._has_probed_gauges = False

    def add(self, program: Program) -> None:
        """A graph has been compiled or loaded. It is planned only if a monitor asks."""
        self._unplanned.append(weakref.ref(program))

    def has_probed_gauges(self) -> bool:
        """Whether any graph has one. If not, an ordinary step need not look at its records."""
        while self._unplanned:
            if (program := self._unplanned.pop()()) is not None:
                self._has_probed_gauges |= bool(self.plan_of(program).probed)
        return self._has_probed_gauges

    def ask(self) -> SampleRequest:
        request = SampleRequest()
        self.requests.append(weakref.ref(request, self.requests.remove))
        return request

    def plan_of(self, program: Program) -> GaugePlan:
        if (plan := self._plans.get(program)) is None:
            plan = self._plans[program] = _plan(program)
        return plan

    def take(self, record: Record, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Serve the requests that want a sample of this graph."""
        plan = self.plan_of(record.program)
        key = plan.key_of(record)
        alive = filter(None, [reference() for reference in self.requests.copy()])
        unserved = [request for request in alive if request.wants(key, record)]
        if not unserved or record.call.captured or dispatch.is_tracing():
            return
        try:
            if (reader := plan.reader) is None:
                return
            with dispatch.unobserved():
                ends = Readings(reader.read(*inputs, *outputs))
        except Exception as error:  # as when memory runs out: no figure is worth the end of a run
            plan.reader = None
            warnings.warn(
                "guarded: one graph's activations and attention logits are missing from metrics(), "
                f"since measuring them failed with {type(error).__name__}: {error}. "
                "Its probes go on",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        for request in unserved:
            ranges = Ranges(record.step.number, reader.gauges, ends)
            request.samples.setdefault(key, []).append(ranges)


sampler = Sampler()


def gauges_of(graph: Graph, signature: Signature, arguments: Sequence[Argument]) -> list[Gauge]:
    given = {node: arguments[index] for node, index in signature.arguments.items()}
    weights = {node for node, argument in given.items() if _is_weight(argument)}
    trained = {node for node, argument in given.items() if argument.has_grad}
    return plan_gauges(graph, weights, trained, {node for _, node in signature.results})


def _plan(program: Program) -> GaugePlan:
    gauges = []
    if program.trains and is_from_aot_autograd(program.gm):
        gauges = gauges_of(program.gm.graph, program.signature, program.arguments)
    if program.graph_break:  # its results are not yet the output of the module that it runs
        gauges = [gauge for gauge in gauges if gauge.depth != 0]
    whole = {
        behind_views(program.nodes[probe.node]): index
        for index, probe in enumerate(program.probes if gauges else ())
        if probe.role is not Role.COLUMN
    }
    probed = {
        index: whole[gauge.node]
        for index, gauge in enumerate(gauges)
        if gauge.can_overflow and gauge.node in whole
    }
    weight = next((i for i, a in enumerate(program.arguments) if _is_weight(a)), None)
    return GaugePlan(program.gm, gauges, probed, weight)


def _is_weight(argument: Argument) -> bool:
    return argument.is_state and (argument.has_grad or "_buffers" not in argument.source)


def _build_reader(plan: GaugePlan) -> Reader | None:
    """A graph from the inputs and outputs of a forward to the ends of each gauge's range."""
    original, graph = plan.gm.graph, Graph()
    outputs: Any = original.output_node().args[0]
    given = [*original.find_nodes(op="placeholder"), *outputs]
    places = [graph.placeholder(f"given_{index}") for index in range(len(given))]
    copies = {n: place for n, place in zip(given, places, strict=True) if isinstance(n, Node)}
    # A saved view has the range of its base, which then need not be computed.
    stand_ins = {behind_views(node): node for node in copies}
    known = set(copies)
    for node in original.nodes:
        if _can_repeat(node) and known.issuperset(node.all_input_nodes):
            known.add(node)

    wanted: dict[int, list[Node]] = {}
    for index, gauge in enumerate(plan.gauges):
        node = stand_ins.get(gauge.node, gauge.node)
        attention = fused_attention(gauge.node)
        needs = [node] if attention is None else [attention["query"], attention["key"]]
        if index not in plan.probed and known.issuperset(needs):
            wanted[index] = needs
    device = main_device([needs[0].meta["val"] for needs in wanted.values()])
    due: dict[Node, list[int]] = {}  # each is read once its last operand is there, and then freed
    for index, needs in wanted.items():
        if needs[0].meta["val"].device == device:
            due.setdefault(max(needs), []).append(index)  # nodes compare by their order
    if not due:
        return None

    needed = {node for needs in wanted.values() for node in needs}
    for node in reversed(original.nodes):
        if node in needed and node not in copies:
            needed.update(node.all_input_nodes)
    ranges: dict[int, Node] = {}
    shared: dict[Node, Node] = {}  # a module and the one around it may end in one value
    for node in filter(needed.__contains__, original.nodes):
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if name_of(node.target) in ("view", "unsafe_view") and not isinstance(
                node.args[1], torch.dtype
            ):  # Inductor may have saved a tensor in another layout
                copies[node].target = torch.ops.aten.reshape.default
        for index in due.get(node, ()):
            gauged, operands = plan.gauges[index].node, [copies[n] for n in wanted[index]]
            if (attention := fused_attention(gauged)) is not None:
                scale = attention.get("scale")
                shared[gauged] = graph.call_function(_logit_bound, (*operands, scale))
            elif gauged not in shared:
                shared[gauged] = graph.call_function(_range, tuple(operands))
            ranges[index] = shared[gauged]
    graph.output(graph.call_function(_pack, (list(ranges.values()),)))
    return Reader(list(ranges), GraphModule(plan.gm, graph).forward)


def _can_repeat(node: Node) -> bool:
    """Whether running a node again gives the same, and changes nothing."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if (attention := fused_attention(node)) is not None:
        return not attention.get("dropout_p")
    schema = private.schema_of(node.target)
    if schema is None:  # arithmetic on sizes, or an operator that holds a graph
        return getattr(node.target, "__module__", None) in ("_operator", "math")
    return (
        getattr(node.target, "namespace", None) in ("aten", "prims")
        and not (schema.is_mutable or draws(node))
        and rule_of(node).form is not Form.UNINITIALISED
        and not name_of(node.target).startswith(("inductor_", "as_strided", "local_scalar"))
        and not _would_wait(node)
    )


def _would_wait(node: Node) -> bool:
    """Whether the host must wait to learn the shape of the result, as for an index with a mask."""
    if name_of(node.target) == "index":
        return any(dtype_of(n) in (torch.bool, torch.uint8) for n in node.all_input_nodes[1:])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def _range(value: Tensor) -> tuple[Tensor, Tensor]:
    value = value.float() if value.element_size() == 1 else value
    lowest, highest = torch.aminmax(in_memory_order(value))
    return lowest, highest


def _logit_bound(query: Tensor, key: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """No product of a query and a key of one head is larger than the two longest lengths."""
    queries, keys = (
        torch.linalg.vector_norm(t, dim=-1, dtype=torch.promote_types(t.dtype, torch.float32))
        for t in (query, key)
    )
    keys = keys.amax(-1, keepdim=True)
    queries = queries.amax(-1).reshape(*keys.shape[:-1], -1)  # several heads may share their keys
    bound = (queries * keys).amax() * abs(query.shape[-1] ** -0.5 if scale is None else scale)
    return bound, bound


def _pack(ranges: list[tuple[Tensor, Tensor]]) -> Tensor:
    return torch.stack([end for ends in ranges for end in ends])


def value_of(gauge: Gauge, lowest: float, highest: float) -> float:
    """A gauge's figure, from the range of its tensor."""
    if gauge.measure is Measure.ATTENTION_LOGIT:
        return highest * gauge.factor
    peak = max(highest, -lowest)
    if gauge.measure is Measure.EXP_INPUT:
        return math.log(peak) if peak > 0 else -math.inf
    return peak
