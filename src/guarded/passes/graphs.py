"""The inputs and outputs of graphs from `symbolic_trace`, `make_fx` and `torch.export`."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from guarded.compiler import private
from guarded.compiler.private import pytree
from guarded.passes.operators import Form, name_of, rule_of
from guarded.passes.plan import Ends

_IN_PLACE = (operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv)
_ONLY_NAMED_SO = (operator.and_, operator.or_, operator.not_, operator.is_, "requires_grad_")
_STATISTICS = ["running_mean", "running_var"]
_KEEP_STATISTICS = {
    "batch_norm",
    "cudnn_batch_norm",
    "instance_norm",
    "miopen_batch_norm",
    "native_batch_norm",
}


def require_graph_module(gm: object, caller: str) -> None:
    if isinstance(gm, GraphModule):
        return
    advice = "trace it first with torch.fx.symbolic_trace, make_fx or torch.export"
    if isinstance(gm, torch.export.ExportedProgram):
        advice = "pass its .module()"
    elif isinstance(gm, Graph):
        advice = "wrap it in torch.fx.GraphModule(root, graph)"
    raise TypeError(f"{caller} needs a torch.fx.GraphModule, not {type(gm).__name__}: {advice}")


def copy_graph(original: Graph) -> Graph:
    """With the same node names, by which probes are known."""
    graph, nodes = Graph(), dict[Node, Node]()
    for node in original.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
        nodes[node].name = node.name
    return graph


def identity(names: Sequence[str]) -> tuple[GraphModule, list[Node]]:
    """A graph that returns its inputs, to stand for values that were probed outside any graph."""
    graph = Graph()
    nodes = [graph.placeholder(name) for name in names]
    graph.output(tuple(nodes))
    return GraphModule({}, graph), nodes


def output_nodes(graph: Graph) -> list[Node]:
    found: list[Node] = []
    map_arg(graph.output_node().args, found.append)
    return found


def seeds(graph: Graph) -> list[Node]:
    """The tensors of ones that start a backward. Only autograd gives them a `memory_format`."""
    return [
        node
        for node in graph.nodes
        if node.kwargs.get("memory_format") is torch.preserve_format
        and (name_of(node.target), *node.args[1:]) in (("ones_like",), ("full_like", 1))
    ]


def backward_nodes(graph: Graph) -> set[Node]:
    """The seeds, and what depends on them."""
    found = set(seeds(graph))
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def written_by(node: Node) -> list[Node]:
    """The nodes that an operator changes in place."""
    if node.op not in ("call_function", "call_method"):
        return []
    leaves = pytree.tree_leaves(written_arguments(node.target, node.args, node.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, Node)]


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    schema = private.schema_of(op)
    if schema is not None:
        names = [argument.name for argument in schema.arguments]
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    else:
        name = op if isinstance(op, str) else getattr(op, "__name__", "")
        by_name = name.endswith("_") and not name.endswith("__") and op not in _ONLY_NAMED_SO
        in_place = by_name or op in _IN_PLACE or kwargs.get("inplace") is True
        names, written = ["input", *_STATISTICS], ["input", "out"] if in_place else ["out"]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if name_of(op) in _KEEP_STATISTICS and given.get("training", True):
        written += _STATISTICS  # no schema says so
    return [given.get(name) for name in written]


def base_of(node: Node) -> Node:
    """The earliest node whose memory `node` may share."""
    while node.all_input_nodes and (
        written_by(node)[:1] == node.all_input_nodes[:1]
        or rule_of(node).form is Form.VIEW
        or getattr(node.target, "is_view", False)
        or node.target in (operator.getitem, getattr)
    ):
        node = node.all_input_nodes[0]
    return node


def traced_ends(graph: Graph) -> Ends:
    """Inputs are numbered as `sources` lists them, results and gradients by their place among the
    outputs. A loss that the graph differentiates but does not return comes after those."""
    backward, outputs = backward_nodes(graph), output_nodes(graph)
    losses = [seed.all_input_nodes[0] for seed in seeds(graph)]
    ends = list(enumerate([*outputs, *(node for node in losses if node not in outputs)]))
    return Ends(
        results=[(index, node) for index, node in ends if node not in backward],
        updates=list(_updates(graph)),
        gradients=[(index, node) for index, node in ends if node in backward],
        data=tuple(graph.find_nodes(op="placeholder")),
    )


def _updates(graph: Graph) -> Iterator[tuple[int, Node]]:
    """Each write to an attribute, as the node that holds what was written."""
    attributes = {node: i for i, node in enumerate(sources(graph)) if node.op == "get_attr"}
    called = {node.target for node in graph.find_nodes(op="call_module")}
    for node, index in attributes.items():
        owner, _, name = str(node.target).rpartition(".")
        if owner in called and name in _STATISTICS:
            yield index, node
    for node in graph.nodes:
        for target in written_by(node):
            index = attributes.get(base_of(target), -1)
            if index < 0:
                continue
            if node.target is operator.setitem:
                if isinstance(node.args[2], Node):
                    yield index, node.args[2]
            else:
                yield index, node if target is node.all_input_nodes[0] else target


def sources(graph: Graph) -> list[Node]:
    """The placeholders, then the attributes that the graph reads."""
    return [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]


def right_after(node: Node) -> AbstractContextManager[None]:
    """Insert nodes as early as they can read `node`, so that they do not keep its value alive."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return node.graph.inserting_before(following)


def call(graph: Graph, function: Any, *args: Any) -> Node:
    """A call of a Python function that a later symbolic trace will not look into."""
    node = graph.call_function(function, args)
    node.meta["is_wrapped"] = True
    return node


def append_output(gm: GraphModule, extra: Node) -> None:
    """Return `extra` too: at the end of a flat tuple or list, else as `(outputs, extra)`."""
    output = gm.graph.output_node()
    info = getattr(private.codegen_of(gm.graph), "pytree_info", None)
    old: Any = output.args[0]
    if info is not None:
        leaves = list(old) if isinstance(old, list | tuple) else [old]
        output.args = ([*leaves, extra],)
        layout = _with_extra(pytree.tree_unflatten([0] * len(leaves), info.out_spec), 0)
        private.codegen_of(gm.graph).pytree_info = info._replace(
            out_spec=pytree.tree_structure(layout)
        )
    else:
        output.args = (_with_extra(old, extra),)
    output.type = None
    output.meta.pop("val", None)
    gm.graph.lint()
    gm.recompile()


def _with_extra(outputs: Any, extra: Any) -> Any:
    if isinstance(outputs, list):
        return [*outputs, extra]
    return (*outputs, extra) if type(outputs) is tuple else (outputs, extra)
