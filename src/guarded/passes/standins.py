"""When another probe tells as much as one of a given node would."""

import math
import operator
import re
from collections.abc import Sequence

import torch
from torch.fx import Node

from guarded.passes.operators import (
    Form,
    Passes,
    Risk,
    name_of,
    operands,
    public_name,
    risk_of,
    rule_of,
)
from guarded.passes.values import behind_views, dtype_of, is_probeable, static_numel

_LONGEST_WAY = 8  # operators between a node and its stand-in
_CHEAP = 16384  # a probe of up to this many elements costs nothing worth saving
_FRAME = re.compile(r'File ".*", line \d+')
_GATHERING = "Gradient addition node"  # how AOTAutograd marks the trace of such a sum
_NEVER_MAKE_INF = ("acos", "acosh", "asin", "sqrt")  # from finite values


def parts_of(node: Node) -> list[Node]:
    """The node itself, or the used parts of an operator with several results."""
    if isinstance(node.meta.get("val"), list | tuple):
        return [user for user in node.users if user.target is operator.getitem]
    return [node]


def is_costly(node: Node) -> bool:
    """A probe is one more user of a tensor, which can force it out of a fused loop into memory."""
    return "val" in node.meta and (static_numel(node) or math.inf) > _CHEAP


def shows_later_on_its_line(node: Node, least: Risk) -> bool:
    """Whether what is born here must show in a later operator of the same line that is as risky
    as `least`. The probe of that one then points to this line just as well."""
    needed = Passes.NAN if name_of(node.target) in _NEVER_MAKE_INF else Passes.BOTH
    frontier = [node]
    for _ in range(_LONGEST_WAY):
        frontier = [user for user in _passed_to(frontier, needed) if _continues_line(node, user)]
        if any(risk_of(user) >= least for user in frontier):
            return True
    return False


def stays_on_its_line(node: Node) -> bool:
    """Whether a value can do harm only through later operators of its line that can be probed."""
    frontier = [node]
    for _ in range(_LONGEST_WAY):
        users = [user for current in frontier for user in current.users]
        if not all(_continues_line(node, user) for user in users):
            return False
        frontier = [user for user in dict.fromkeys(users) if risk_of(user) is Risk.NONE]
    return not frontier


def same_operator(node: Node, user: Node) -> bool:
    """Whether `user` is a later piece of the same decomposition that can stand in for `node`."""
    return (  # by name, since each node has its own copy of the operator
        node.meta.get("original_aten") is not None
        and str(node.meta["original_aten"]) == str(user.meta.get("original_aten"))
        and node.meta.get("seq_nr") == user.meta.get("seq_nr")
        and node.stack_trace == user.stack_trace
        and name_of(node.meta["original_aten"]) != name_of(node.target)
        and risk_of(user) is not Risk.NONE
    )


def implied_by_gradients(gradients: Sequence[tuple[int, Node]]) -> set[Node]:
    """A weight's gradient is a product, so its probe speaks for both factors."""
    implied = set()
    for _, node in gradients:
        node = behind_views(node)
        while rule_of(node).form is Form.ELEMENTWISE and len(node.all_input_nodes) == 1:
            implied.add(node)
            node = behind_views(node.all_input_nodes[0])
        implied.add(node)
        if rule_of(node).form is Form.PRODUCT:
            implied.update(map(behind_views, node.all_input_nodes))
    return implied


def reduction_showing(node: Node, direct: bool = False) -> Node | None:
    """A reduction that the graph computes anyway and that is non-finite whenever `node` is.

    The variance in the normalisation that follows a product is one. Probing it costs no read of
    the large tensor. A `direct` one has nothing but views and casts before it.
    """
    frontier = [node]
    for _ in range(_LONGEST_WAY):
        reached = [u for u in _passed_to(frontier, Passes.BOTH) if risk_of(u) is not Risk.DOMAIN]
        for user in reached:
            if rule_of(user).form is Form.REDUCTION and _is_worth_probing(user):
                return parts_of(user)[0]
        frontier = [u for u in reached if rule_of(u).form in (Form.VIEW, Form.ELEMENTWISE)]
        if direct:
            frontier = [u for u in frontier if rule_of(u).form is Form.VIEW or _is_cast(u)]
    return None


def _continues_line(node: Node, user: Node) -> bool:
    """The sums in which autograd gathers gradients have no line of their own."""
    gathered, gathers = (_GATHERING in (n.stack_trace or "") for n in (node, user))
    on_line = gathers or (not gathered and _line_of(user) == _line_of(node))
    return bool(node.stack_trace) and on_line and is_probeable(user)


def _line_of(node: Node) -> tuple[object, ...]:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or ()
    return *_FRAME.findall(node.stack_trace or ""), *modules  # without the column markers


def _passed_to(nodes: Sequence[Node], needed: Passes) -> list[Node]:
    users = (
        user
        for node in nodes
        for user in node.users
        if any(operand is node and passes >= needed for operand, passes in operands(user))
    )
    return list(dict.fromkeys(users))


def _is_cast(node: Node) -> bool:
    return public_name(name_of(node.target)) == "to"


def _is_worth_probing(reduction: Node) -> bool:
    parts = parts_of(reduction)
    if not parts or not is_probeable(parts[0]) or dtype_of(parts[0]) is torch.float16:
        return False  # a float16 sum overflows where its terms do not
    source = reduction.all_input_nodes[0]
    size, smaller = static_numel(source), static_numel(parts[0])
    return size is None or smaller is None or smaller < size
