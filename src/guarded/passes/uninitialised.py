"""The pass that gives uninitialised memory a known value."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from guarded.options import require_one_of
from guarded.passes.graphs import require_graph_module
from guarded.passes.operators import Form, rule_of
from guarded.passes.values import can_be_non_finite, is_floating

FILLINGS = {"nan": torch.nan, "zero": 0.0}
_FILLED = "guarded_filled"


def fill_uninitialised(gm: GraphModule, value: str = "nan") -> PassResult:
    """Fill each floating `torch.empty` and its kin with "nan" or "zero", in place.

    With NaN, a read of uninitialised memory fails on every step and not just now and then.

    >>> gm = torch.fx.symbolic_trace(lambda x: x + torch.empty_like(x))
    >>> _ = guarded.passes.fill_uninitialised(gm, "nan")
    >>> gm(torch.ones(2))
    tensor([nan, nan])
    """
    require_graph_module(gm, "fill_uninitialised")
    require_one_of("value", value, FILLINGS)
    number = FILLINGS[value]
    changed = False
    for node in list(gm.graph.nodes):
        if rule_of(node).form is Form.UNINITIALISED and is_floating(node):
            fill = next((user for user in node.users if user.target is filled), None)
            if fill is None:
                _fill(node, number)
            elif str(fill.args[1]) != str(number):
                fill.update_arg(1, number)
            else:
                continue
            changed = True
    if changed:
        gm.graph.lint()
        gm.recompile()
    return PassResult(gm, changed)


def filled(tensor: Any, number: float) -> Any:
    if can_be_non_finite(tensor):
        tensor.detach().fill_(number)
    return tensor


def is_fill(node: Node) -> bool:
    return _FILLED in node.meta.get("custom", ())


def _fill(node: Node, number: float) -> None:
    users = list(node.users)
    with node.graph.inserting_after(node):
        fill = node.graph.call_function(filled, (node, number))
    # AOTAutograd hands "custom" on to the nodes that it makes from this one.
    fill.meta = {**node.meta, "custom": {**node.meta.get("custom", {}), _FILLED: True}}
    for user in users:
        user.replace_input_with(node, fill)
