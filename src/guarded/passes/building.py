"""Add ATen nodes to a graph, together with their fake values."""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

aten, prims = torch.ops.aten, torch.ops.prims


@dataclasses.dataclass
class Builder:
    graph: Graph
    fake_mode: Any

    def call(self, op: Any, *args: Any) -> Node:
        node = self.graph.call_function(op, args)
        with self.fake_mode:
            node.meta["val"] = op(*map_arg(args, lambda arg: arg.meta["val"]))
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = node.meta["val"].dtype is dtype
        return node if same else self.call(prims.convert_element_type.default, node, dtype)

    def cat(self, nodes: list[Node]) -> Node:
        return nodes[0] if len(nodes) == 1 else self.call(aten.cat.default, nodes)
