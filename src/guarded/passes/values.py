"""What is known about the value of a node before the graph runs."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from guarded.compiler.private import pytree
from guarded.passes.operators import Form, rule_of


def can_be_non_finite(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(can_be_non_finite, value))
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_floating(node: Node) -> bool:
    """Whether a node may hold floating tensors. Without a recorded value, it may."""
    return "val" not in node.meta or can_be_non_finite(node.meta["val"])


def static_numel(node: Node) -> int | None:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape):
        return value.numel()
    return None


def likely_size(size: int | torch.SymInt) -> int:
    """The size that a graph was compiled for, or 0 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def tensors_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    """The fake tensors among the recorded values of these nodes."""
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_probeable(node: Any) -> bool:
    """Whether a node may be one floating tensor with elements that can be read."""
    if not isinstance(node, Node):
        return False
    source = node.args[0] if node.target is operator.getitem else node
    if isinstance(source, Node) and rule_of(source).form is Form.COLLECTIVE:
        return False
    if "val" not in node.meta:
        return True
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor) or value.device.type == "meta":
        return False
    return can_be_non_finite(value) and not any(type(n) is int and n == 0 for n in value.shape)


def dtype_of(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def behind_views(node: Node) -> Node:
    """The earliest node that holds the same elements."""
    while rule_of(node).form is Form.VIEW and node.args and is_probeable(node.args[0]):
        node = node.args[0]  # type: ignore[assignment]
    return node
