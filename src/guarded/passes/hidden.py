"""Find the values whose NaN a result would hide, as a cast to integers or an argmax does."""

import operator

import torch
from torch.fx import Node

from guarded.passes.operators import HIDE_A_NAN, Form, name_of, public_name, rule_for, rule_of
from guarded.passes.values import behind_views, dtype_of, is_floating

_LONGEST_WAY = 8
# Not `where`, `clamp` or a product of tensors, which may be there to drop what a NaN became.
_CARRY = frozenset({
    "to", "cat", "add", "sub", "sum", "mean", "expand", "gather", "index", "embedding", "select",
    "slice", "select_scatter", "slice_scatter", "index_put", "scatter", "eq",
})  # fmt: skip
_ORDER = ("gt", "ge", "lt", "le")


def hidden_by(result: Node, depth: int = _LONGEST_WAY, casts: bool = True) -> list[Node]:
    dtype = dtype_of(result)
    source = result.all_input_nodes[0] if result.target is operator.getitem else result
    if dtype is None or source.op != "call_function":
        return []
    name, operands = public_name(name_of(source.target)), source.all_input_nodes
    if name == "copy":  # into a tensor of any dtype
        name, operands = "to", operands[1:]
    elif name in ("index_put", "scatter"):  # to write over some elements is a way to mask them
        operands = [node for node in source.args[2:4] if isinstance(node, Node)][-1:]
    is_whole = dtype is not torch.bool and not is_floating(result)
    if is_whole and name in HIDE_A_NAN and operands and is_floating(scores := operands[0]):
        logits = _float16_logits(scores) if name == "multinomial" else []
        return [scores, *logits] if casts or name != "to" else []
    if name in _ORDER:  # a threshold or a draw; other comparisons are how a NaN is left out
        return list(filter(_is_probability, operands))
    is_scaled = name in ("mul", "div") and len(operands) == 1
    if not (name in _CARRY or is_scaled or rule_of(source).form is Form.VIEW) or not depth:
        return []
    # A label that was a NaN equals nothing, which may be just what is wanted.
    found = (hidden_by(operand, depth - 1, casts and name != "eq") for operand in operands)
    return list(dict.fromkeys(node for nodes in found for node in nodes))


def _is_probability(node: Node) -> bool:
    node = behind_views(node)
    if name_of(node.target) == "cumsum":
        return _is_probability(node.all_input_nodes[0])
    return public_name(name_of(node.meta.get("original_aten"))) in ("sigmoid", "softmax")


def _float16_logits(probabilities: Node) -> list[Node]:
    """A kernel that fuses a small product with its softmax never rounds it, and so never fails.

    The same weights fail in eager code and with a larger batch, so that overflow still counts.
    """
    node = probabilities
    for _ in range(2 * _LONGEST_WAY):
        is_product = rule_for(node.meta.get("original_aten")).form is Form.PRODUCT
        if is_product and dtype_of(node) is torch.float16:
            return [node]
        if is_product or rule_of(node).form not in (Form.VIEW, Form.ELEMENTWISE):
            break
        node = node.all_input_nodes[0]
    return []
