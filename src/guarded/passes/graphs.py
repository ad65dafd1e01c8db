"""The inputs and outputs of graphs from `symbolic_trace`, `make_fx` and `torch.export`."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from guarded.passes.operators import name_of
from guarded.passes.plan import Ends
from guarded.passes.values import static_numel


def require_graph_module(gm: object, caller: str) -> None:
    if isinstance(gm, GraphModule):
        return
    advice = "trace it first with torch.fx.symbolic_trace, make_fx or torch.export"
    if isinstance(gm, torch.export.ExportedProgram):
        advice = "pass its .module()"
    elif isinstance(gm, Graph):
        advice = "wrap it in torch.fx.GraphModule(root, graph)"
    raise TypeError(f"{caller} needs a torch.fx.GraphModule, not {type(gm).__name__}: {advice}")


def output_nodes(graph: Graph) -> list[Node]:
    found: list[Node] = []
    map_arg(graph.output_node().args, found.append)
    return found


def backward_nodes(graph: Graph) -> set[Node]:
    """What depends on the seed that autograd makes for a scalar: `ones_like(loss)`."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_seed = (
            name_of(node.target) == "ones_like"
            and node.kwargs.get("memory_format") is torch.preserve_format
            and static_numel(node) == 1
        )
        if is_seed or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def written_by(node: Node) -> list[Node]:
    """The nodes that an operator changes in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        in_place = node.op.startswith("call_") and name.endswith("_") and not name.endswith("__")
        return node.all_input_nodes[:1] if in_place else []
    given = {
        **dict(zip((a.name for a in schema.arguments), node.args, strict=False)),
        **node.kwargs,
    }
    written = [
        given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write
    ]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, Node)]


def traced_ends(graph: Graph) -> Ends:
    """Inputs are numbered as `sources` lists them; gradients by their place among the outputs."""
    backward, outputs = backward_nodes(graph), list(enumerate(output_nodes(graph)))
    written = {target for node in graph.nodes for target in written_by(node)}
    return Ends(
        results=[(index, node) for index, node in outputs if node not in backward],
        updates=[
            (i, n) for i, n in enumerate(sources(graph)) if n.op == "get_attr" and n in written
        ],
        gradients=[(index, node) for index, node in outputs if node in backward],
        data=tuple(graph.find_nodes(op="placeholder")),
    )


def sources(graph: Graph) -> list[Node]:
    """The placeholders, then the attributes that the graph reads."""
    return [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]


def append_output(gm: GraphModule, extra: Node) -> None:
    """Return `extra` too: at the end of a flat tuple or list, else as `(outputs, extra)`."""
    output = gm.graph.output_node()
    info = getattr(gm.graph._codegen, "pytree_info", None)
    old: Any = output.args[0]
    if info is not None:
        leaves = list(old) if isinstance(old, list | tuple) else [old]
        output.args = ([*leaves, extra],)
        layout = _with_extra(pytree.tree_unflatten([0] * len(leaves), info.out_spec), 0)
        gm.graph._codegen.pytree_info = info._replace(out_spec=pytree.tree_structure(layout))  # type: ignore[attr-defined]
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
