"""Tell the figures that are only logged: those of counts, and those beside a loss.

An IoU or an F1 score is 0 / 0 by convention where there is nothing to count, so that is no fault.
"""

from torch import SymInt
from torch.fx import Node

from guarded.passes.operators import Form, draws, name_of, public_name, rule_of
from guarded.passes.values import behind_views, dtype_of, is_floating, static_numel

_MOST_TERMS = 32
_SUMS = ("add", "sum", "mean", "cat", "stack", "getitem", "to")
_TOTALS = ("sum", "nansum", "mean")
_RATIOS = ("div", "reciprocal", "mean")
_ARITHMETIC = (*_TOTALS, *_RATIOS, "to", "add", "sub", "rsub", "mul", "index_add", "scatter_add")


def is_a_loss(result: Node) -> bool:
    """Whether a result is that of one of torch's loss functions, or a weighted sum with one."""
    terms = [result] if is_floating(result) and static_numel(result) == 1 else []
    for node in terms:
        written = name_of(node.meta.get("original_aten"))
        if "loss" in written or "cross_entropy" in written:
            return True
        name, operands = public_name(name_of(node.target)), node.all_input_nodes
        is_weighted = name in ("mul", "div") and len(operands) == 1
        if (is_weighted or name in _SUMS or rule_of(node).form is Form.VIEW) and (
            len(terms) < _MOST_TERMS
        ):
            terms += operands
    return False


def is_figure_of_counts(result: Node) -> bool:
    """Whether a result is a ratio, and all plain arithmetic on integers, booleans and overlaps."""
    sources, between = _sources(result, stops_at_overlaps=True)
    divides = any(name_of(node.target) in _RATIOS for node in sources | between)
    is_counted = bool(sources) and all(_is_count(node) or _is_overlap(node) for node in sources)
    return is_floating(result) and divides and is_counted


def _is_count(node: Node) -> bool:
    return dtype_of(node) is not None and not is_floating(node)


def _is_overlap(node: Node) -> bool:
    """A ratio of totals whose labels come as floats, as in `(p * t).sum() / (p.sum() + t.sum())`.

    A masked mean looks much the same, but does not have its values in the denominator too.
    """
    sides = node.all_input_nodes
    if name_of(node.target) != "div" or len(sides) != 2 or not _is_total(sides[0]):
        return False
    above, below = (_sources(side, stops_at_overlaps=False)[0] for side in sides)
    labels = {source for source in above | below if not _is_count(source)}
    are_inputs = all(label.op == "placeholder" for label in labels)
    return are_inputs and labels <= below and any(map(_is_count, above))


def _is_total(node: Node) -> bool:
    """Whether a node is a sum or a mean, maybe scaled by a number."""
    node = behind_views(node)
    if rule_of(node).form is Form.ELEMENTWISE and len(node.all_input_nodes) == 1:
        return _is_total(node.all_input_nodes[0])
    return name_of(node.target) in _TOTALS


def _sources(start: Node, stops_at_overlaps: bool) -> tuple[set[Node], set[Node]]:
    """Where the plain arithmetic that leads to a node begins, and that arithmetic."""
    sources: set[Node] = set()
    between: set[Node] = set()
    stack = [start]
    while stack:
        node = stack.pop()
        form = rule_of(node).form if node.op == "call_function" else Form.OTHER
        is_size = isinstance(node.meta.get("val"), SymInt)
        if node in between or (form is Form.CONSTANT and not draws(node)):
            continue
        is_plain = form in (Form.VIEW, Form.MOVE) or (
            node.op == "call_function" and public_name(name_of(node.target)) in _ARITHMETIC
        )
        if not is_plain or _is_count(node) or (stops_at_overlaps and _is_overlap(node)):
            sources.update(() if is_size else [node])
        else:
            between.add(node)
            stack += node.all_input_nodes
    return sources, between
