"""The pass that adds probes to a graph and returns their verdict as its last output."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from guarded.compiler.private import pytree
from guarded.options import Level
from guarded.passes import readings
from guarded.passes.graphs import (
    append_output,
    call,
    require_graph_module,
    right_after,
    traced_ends,
)
from guarded.passes.operators import UNKNOWN, rule_of
from guarded.passes.plan import Probe, Role, plan_probes
from guarded.passes.reductions import Request, build_readings


def add_probes(gm: GraphModule, level: Level = "standard") -> PassResult:
    """Make `gm` return a verdict after its other outputs, in place.

    The verdict is a vector with one reading per probe: NaN if the probed value holds a NaN, else
    Inf if it holds an Inf, else finite. `gm.meta["guarded_probes"]` names the node behind each.
    The graph only records. To have it raise, use `guarded.instrument`.

    >>> gm = torch.fx.symbolic_trace(lambda x: x.log().tanh())
    >>> _ = guarded.passes.add_probes(gm)
    >>> result, verdict = gm(torch.zeros(2))
    >>> dict(zip(gm.meta["guarded_probes"], verdict.tolist()))
    {'tanh': 1.0, 'x': 0.0, 'log': inf}
    """
    require_graph_module(gm, "add_probes")
    if isinstance(level, list | tuple):
        raise TypeError("add_probes adds an output; as a compiler, use guarded.instrument")
    if "guarded_probes" in gm.meta:
        return PassResult(gm, False)
    probes = plan_probes(gm.graph, traced_ends(gm.graph), level)
    verdict = insert_portable(gm.graph, probes)
    append_output(gm, verdict)
    gm.meta["guarded_verdict"] = verdict.name
    gm.meta["guarded_probes"] = tuple(probe.node for probe in probes)
    return PassResult(gm, True)


def insert_fused(
    graph: Graph, probes: Sequence[Probe], narrow: bool = False
) -> tuple[Node, list[Probe]]:
    """Add probes to a functional ATen graph with fake values.

    Returns the verdict and the probes in the order of its readings.
    """
    nodes = {node.name: node for node in graph.nodes}
    requests = [
        Request(nodes[p.node], norm=p.role is Role.GRADIENT, column=p.role is Role.COLUMN)
        for p in probes
    ]
    verdict, order = build_readings(graph, requests, narrow)
    return verdict, [probes[index] for index in order]


def peak_within(value: Any) -> Tensor | None:
    """For the result of a module or function that was not traced into: it may be a dictionary."""
    return readings.peak(value if isinstance(value, Tensor) else pytree.tree_leaves(value))


def insert_portable(graph: Graph, probes: Sequence[Probe]) -> Node:
    """Add probes that assume nothing about types and shapes, and return the verdict."""
    nodes = {node.name: node for node in graph.nodes}
    found = []
    for probe in probes:
        node = nodes[probe.node]
        # In-place operators may change a result or a buffer until the graph ends.
        at_end = probe.role in (Role.RESULT, Role.UPDATE, Role.GRADIENT)
        with graph.inserting_before(graph.output_node()) if at_end else right_after(node):
            read = readings.norm if probe.role is Role.GRADIENT else readings.peak
            if probe.role is Role.RESULT and rule_of(node) is UNKNOWN and "val" not in node.meta:
                read = peak_within
            found.append(call(graph, read, node))
    with graph.inserting_before(graph.output_node()):
        return call(graph, readings.pack, found)
