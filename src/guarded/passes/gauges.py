"""Choose which values of a forward graph tell how healthy a model is. Changes nothing."""

import dataclasses
import enum
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from guarded.compiler import private
from guarded.passes.operators import Form, name_of, public_name, rule_of
from guarded.passes.values import behind_views, dtype_of, is_probeable, static_numel

_EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")
_SOFTMAX = ("softmax", "safe_softmax")
_SATURATING = ("tanh", "sigmoid", "clamp", "clamp_max", "hardtanh")
_MAXIMA = ("amax", "max")
_CHEAP_FORMS = (Form.VIEW, Form.MOVE, Form.ELEMENTWISE, Form.REDUCTION)
_MOST_STEPS_TO_THE_SCORES = 48  # nodes between an attention's product and its softmax
_MOST_STEPS_TO_SATURATION = 4


class Measure(enum.Enum):
    ACTIVATION = "activation"  # the peak of a module's output
    HEADROOM = "headroom"  # the peak of a value that float16 or fp8 must hold
    EXP_INPUT = "exp_input"  # the peak of an exponential, whose logarithm is its largest input
    ATTENTION_LOGIT = "attention_logit"  # the largest input of a softmax over a product


@dataclasses.dataclass(frozen=True)
class Gauge:
    measure: Measure
    node: Node  # the value to read, or a fused attention, which hides its logits
    dtype: torch.dtype  # that must hold the value
    source: Node  # the user's operator, which has the module and the line
    depth: int | None = None  # how many of the modules around `source` count; by default all
    factor: float = 1.0  # that the value is multiplied by before it is used

    @property
    def can_overflow(self) -> bool:
        """Such a value is worth reading in every step, since it may be only steps from a fault."""
        return self.measure in (Measure.HEADROOM, Measure.EXP_INPUT)


def plan_gauges(
    graph: Graph, weights: Collection[Node], trained: Collection[Node], results: Collection[Node]
) -> list[Gauge]:
    """In the order of the graph. `trained` are the other inputs that have a gradient."""
    # The partitioner moves some of the backward into the forward graph.
    nodes = [n for n in graph.nodes if n.meta.get("partitioner_tag") != "is_backward"]
    learned = {*weights, *trained}  # as against masks, positions and the data
    for node in nodes:
        if not learned.isdisjoint(node.all_input_nodes):
            learned.add(node)
    computed = [node for node in nodes if node.op == "call_function"]
    logits, masked = _attention(computed, learned)
    outputs = list(_outputs([n for n in computed if n in learned], weights, results))
    narrow = list(
        _narrow([n for n in computed if n in learned and n not in masked], learned, weights)
    )
    gauges = [*narrow, *_exponentials(computed), *logits, *outputs]
    # An embedding or a normalisation grows with its weight.
    gauged = {gauge.node for gauge in narrow}
    for gauge in outputs:
        name = _written_as(gauge.node)
        is_half = gauge.dtype is torch.float16 and gauge.node not in gauged
        if is_half and (name == "embedding" or "norm" in name):
            gauged.add(gauge.node)
            gauges.append(dataclasses.replace(gauge, measure=Measure.HEADROOM, depth=None))
    order = {node: position for position, node in enumerate(graph.nodes)}
    return sorted(gauges, key=lambda gauge: order[gauge.node])


def fused_attention(node: Node) -> dict[str, Any] | None:
    """Its arguments by name, if the node is one. In a checkpoint it stands inside a wrapper."""
    is_wrapped = isinstance(node.target, private.HigherOrderOperator) and node.args
    op, args = (node.args[0], node.args[1:]) if is_wrapped else (node.target, node.args)
    schema = private.schema_of(op)
    if schema is None or public_name(name_of(op)) != "scaled_dot_product_attention":
        return None
    names = [argument.name for argument in schema.arguments]
    return {**dict(zip(names, args, strict=False)), **node.kwargs}


def modules_around(node: Node) -> dict[str, Any]:
    """Outermost first, each under a key that tells one call of a module from another."""
    return node.meta.get("nn_module_stack") or {}


def _gauge(measure: Measure, node: Node, **more: Any) -> Gauge:
    return Gauge(measure, behind_views(node), **{"dtype": dtype_of(node), "source": node, **more})


def _is_readable(node: Node) -> bool:
    if "val" not in node.meta or not is_probeable(node):
        return False
    value = node.meta["val"]
    is_plain = value.layout is torch.strided and not value.is_complex()
    return is_plain and not has_free_unbacked_symbols(value)


def _written_as(node: Node) -> str:
    """The user's operator, of which the node may be one piece."""
    return name_of(node.meta.get("original_aten") or node.target)


def _outputs(
    nodes: list[Node], weights: Collection[Node], results: Collection[Node]
) -> Iterator[Gauge]:
    """The last value that each call of a module with weights hands on."""
    in_forward = {node for node in nodes if name_of(node.target) != "copy"}  # not to a buffer
    last: dict[str, tuple[Node, int]] = {}
    has_weights: set[str] = set()
    for node in nodes:
        if any(operand in weights for operand in node.all_input_nodes):
            has_weights.update(modules_around(node))
        if _is_readable(node) and static_numel(node) != 1:
            readers = [modules_around(user) for user in node.users if user in in_forward]
            for depth, key in enumerate(modules_around(node), start=1):
                if node in results or any(key not in around for around in readers):
                    last[key] = node, depth
    found = [last[key] for key in reversed(last) if key in has_weights]
    # The module that was compiled is in no node's stack, so its output is added here.
    final = [n for n in nodes if n in results and _is_readable(n) and static_numel(n) != 1]
    for node, depth in (*found, *((node, 0) for node in final[-1:])):
        yield _gauge(Measure.ACTIVATION, node, depth=depth)


def _exponentials(nodes: list[Node]) -> Iterator[Gauge]:
    for node in nodes:
        name = name_of(node.target)
        is_power = name == "pow" and isinstance(base := node.args[0], int | float) and base > 1
        if (is_power or name in _EXPONENTIALS) and name == _written_as(node) and _is_readable(node):
            operand = node.all_input_nodes[0]
            is_shifted = name_of(operand.target) == "sub" and _is_maximum(operand.args[1])
            is_capped = name == "exp" and _ceiling(operand) < math.log(_largest(node))
            if not (is_shifted or is_capped):
                yield _gauge(Measure.EXP_INPUT, node)


def _largest(node: Node) -> float:
    return torch.finfo(node.meta["val"].dtype).max


def _ceiling(node: Node) -> float:
    """The number that a clamp holds a value below."""
    node = behind_views(node)
    if public_name(name := name_of(node.target)) == "to":
        return _ceiling(node.all_input_nodes[0])
    at = {"clamp": 2, "clamp_max": 1}.get(name, len(node.args))
    top = node.args[at] if at < len(node.args) else None
    return top if isinstance(top, int | float) else math.inf


def _is_maximum(value: Any) -> bool:
    if not isinstance(value, Node):
        return False
    node = behind_views(value)
    node = node.all_input_nodes[0] if name_of(node.target) == "getitem" else node
    return name_of(node.target) in _MAXIMA


def _attention(nodes: list[Node], learned: set[Node]) -> tuple[list[Gauge], set[Node]]:
    """The logits, and the values on the way to them, which may hold a mask of huge numbers."""
    gauges: list[Gauge] = []
    masked: set[Node] = set()
    for node in nodes:
        name = name_of(node.target)
        if (arguments := fused_attention(node)) is not None:
            # A checkpoint's wrapper has no module or line, but its result does.
            source = next((n for n in (node, *node.users) if n.stack_trace), node)
            dtype = dtype_of(arguments["query"])
            gauges.append(_gauge(Measure.ATTENTION_LOGIT, node, dtype=dtype, source=source))
        elif name in ("exp", *_SOFTMAX) and _written_as(node) in ("exp", *_SOFTMAX):
            way = _way_from_scores(node, learned)
            maximum = next((n for n in way if name_of(n.target) in _MAXIMA), None)
            logits = (maximum or node).all_input_nodes[0]
            if way and _is_readable(logits):
                factor = 1.0 if maximum is None else _scale_before(node)
                gauges.append(_gauge(Measure.ATTENTION_LOGIT, logits, source=node, factor=factor))
                masked.update(way)
    return gauges, masked


def _way_from_scores(softmax: Node, learned: set[Node]) -> list[Node]:
    """The nodes between a batched product and a softmax, nearest the softmax first, or none."""
    way, has_product = softmax.all_input_nodes[:1], False
    for node in way:
        if name_of(node.target) in ("bmm", "baddbmm"):
            has_product = True
        elif rule_of(node).form in _CHEAP_FORMS or name_of(node.target) == "getitem":
            way += [n for n in node.all_input_nodes if n in learned and n not in way]
        if len(way) > _MOST_STEPS_TO_THE_SCORES:
            break
    between = [node for node in way if rule_of(node).form is not Form.PRODUCT]
    return (between or way) if has_product else []


def _scale_before(exp: Node) -> float:
    """Inductor may turn `softmax(x * scale)` into `exp((x - max(x)) * scale)`."""
    node = exp.all_input_nodes[0]
    name, number = name_of(node.target), node.args[-1]
    if name not in ("mul", "div") or not isinstance(number, int | float) or not number:
        return 1.0
    return float(number if name == "mul" else 1 / number)


def _narrow(nodes: list[Node], learned: set[Node], weights: Collection[Node]) -> Iterator[Gauge]:
    """The values in float16 or fp8 that can be larger than their operands."""
    growing = {node for node in nodes if _is_readable(node) and _can_grow(node, learned, weights)}
    for node in filter(growing.__contains__, nodes):
        dtype = node.meta["val"].dtype
        if dtype is not torch.float16:
            # The cast, and the clamp that is usual before it, would hide how far out a value is.
            before = node.all_input_nodes[0]
            while name_of(before.target).startswith("clamp"):
                before = before.all_input_nodes[0]
            if _is_readable(before):
                yield _gauge(Measure.HEADROOM, before, dtype=dtype, source=node)
        elif rule_of(node).form is not Form.ELEMENTWISE or not (
            _saturates(node) or _is_only_summed(node, growing)
        ):
            yield _gauge(Measure.HEADROOM, node)


def _can_grow(node: Node, learned: set[Node], weights: Collection[Node]) -> bool:
    dtype, name, operands = node.meta["val"].dtype, name_of(node.target), node.all_input_nodes
    is_cast = public_name(name) == public_name(_written_as(node)) == "to"
    if dtype is not torch.float16:
        return is_cast and dtype.itemsize == 1
    if is_cast:  # from a wider type; a weight or a normalised value is far from the limit
        before = behind_views(operands[0])
        is_wider = dtype_of(before) in (torch.float32, torch.float64, torch.bfloat16)
        return is_wider and before not in weights and "norm" not in _written_as(before)
    if rule_of(node).form in (Form.PRODUCT, Form.CONVOLUTION):
        return True
    if name != _written_as(node):
        return False
    number = node.args[1] if len(node.args) > 1 else None
    if name in ("mul", "div") and isinstance(number, int | float):
        return abs(number) > 1 if name == "mul" else abs(number) < 1
    if name in ("add", "sub"):  # what else is added is a constant, or a mask
        return isinstance(number, Node) and learned.issuperset(operands)
    return name in ("mul", "div", "pow", "sum", "cumsum", "var")


def _saturates(node: Node, depth: int = _MOST_STEPS_TO_SATURATION) -> bool:
    """Whether an overflow here would do no harm, as that of the cube inside a GELU's tanh."""
    return bool(node.users) and all(
        name_of(user.target) in _SATURATING
        or (depth > 0 and rule_of(user).form is Form.ELEMENTWISE and _saturates(user, depth - 1))
        for user in _readers(node)
    )


def _is_only_summed(node: Node, growing: set[Node]) -> bool:
    """Whether it only goes into gauged sums of the same module, which tell as much as it would."""
    return all(
        name_of(user.target) == "add"
        and user in growing
        and modules_around(user).keys() == modules_around(node).keys()
        for user in _readers(node)
    )


def _readers(node: Node) -> list[Node]:
    """Its users, and the graph's output only if there is no other: it may merely be saved."""
    return [user for user in node.users if user.op != "output"] or list(node.users)
