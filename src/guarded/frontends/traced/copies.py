"""Copy a traced module so that its graph can change, and share its weights."""

import copy

import torch
from torch.fx import Graph, GraphModule

from guarded.compiler import private
from guarded.passes.graphs import copy_graph


def copy_of(gm: GraphModule) -> GraphModule:
    """Unlike `copy.copy`, keeps unused weights, hooks, and buffers that are not persistent."""
    graph = copy_graph(gm.graph)
    graph.set_codegen(copy.copy(private.codegen_of(gm.graph)))
    duplicate = GraphModule(torch.nn.Module(), Graph(), type(gm).__name__)
    for name, value in vars(gm).items():
        vars(duplicate)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    duplicate.graph = graph
    return duplicate


def gather_attributes(gm: GraphModule) -> None:
    """Fetch all state before the first operator, that of the modules which are called too."""
    graph = gm.graph
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    known = {node.target for node in graph.find_nodes(op="get_attr")}
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        first.prepend(node)
    for target in dict.fromkeys(str(node.target) for node in graph.find_nodes(op="call_module")):
        module = gm.get_submodule(target)
        for name, _ in (*module.named_parameters(target), *module.named_buffers(target)):
            if name not in known:
                known.add(name)
                with graph.inserting_before(first):
                    graph.get_attr(name)
