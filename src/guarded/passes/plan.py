"""Choose which values of a graph to probe. Changes nothing."""

import dataclasses
import enum
import math
import operator
import re
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node

from guarded.options import LEVELS, Level, require_one_of
from guarded.passes.operators import (
    Form,
    Passes,
    Risk,
    name_of,
    operands,
    risk_of,
    rule_of,
)
from guarded.passes.values import behind_views, dtype_of, is_probeable, static_numel

_LONGEST_WAY_TO_A_WITNESS = 8
_CHEAP = 16384  # a probe of up to this many elements costs nothing worth saving
_FRAME = re.compile(r'File ".*", line \d+')
_NEVER_MAKE_INF = ("acos", "acosh", "asin", "sqrt")  # from finite values

# A partial update is judged by the values written, which stand at this argument. The rest of such
# a buffer may be uninitialised, and may be far larger than the update.
_WRITTEN = {"index_put": 2, "index_copy": 3, "slice_scatter": 1, "select_scatter": 1, "copy": 1}


class Role(enum.Enum):
    EVIDENCE = "evidence"  # only used for blame
    COLUMN = "column"  # evidence from one column of a product
    RESULT = "result"  # an output; it matters if it turns out to be final
    UPDATE = "update"  # the new value of a buffer
    GRADIENT = "gradient"  # its reading is the gradient's norm


@dataclasses.dataclass(frozen=True)
class Probe:
    """One reading of the verdict: NaN if the node holds one, else Inf if it holds one."""

    node: str
    role: Role
    subject: int = -1  # which result, or the input that is updated or whose gradient it is


@dataclasses.dataclass(frozen=True)
class Ends:
    """The nodes at the ends of a graph, each after the subject that its probe will carry."""

    results: Sequence[tuple[int, Node]] = ()
    updates: Sequence[tuple[int, Node]] = ()
    gradients: Sequence[tuple[int, Node]] = ()
    data: Sequence[Node] = ()  # inputs worth a probe of their own


def plan_probes(graph: Graph, ends: Ends, level: Level) -> list[Probe]:
    require_one_of("level", level, LEVELS)
    at_ends = [
        *((node, Role.RESULT, index) for index, node in ends.results),
        *((_written(node), Role.UPDATE, index) for index, node in ends.updates),
        *((node, Role.GRADIENT, index) for index, node in ends.gradients),
    ]
    probes = [Probe(node.name, role, index) for node, role, index in at_ends if is_probeable(node)]
    covered = {behind_views(node) for node, _, _ in at_ends if is_probeable(node)}
    if level == "ends":
        return probes
    inside = _every_result(graph, ends) if level == "ops" else _likely_births(graph, ends)
    at_borders = [(node, Role.EVIDENCE) for node in (*ends.data, *_around_collectives(graph))]
    for node, role in (*at_borders, *inside):
        if is_probeable(node) and node not in covered:
            covered.add(node)
            probes.append(Probe(node.name, role))
    return probes


def _written(node: Node) -> Node:
    position = _WRITTEN.get(name_of(node.target))
    source = node.args[position] if position is not None and position < len(node.args) else None
    return _written(source) if isinstance(source, Node) else node


def _computed(graph: Graph) -> Iterator[Node]:
    """The nodes that compute something. A recomputed one was probed in the forward graph."""
    backward = any(n.name.startswith("tangents") for n in graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        recomputed = backward and node.meta.get("partitioner_tag") == "is_forward"
        if node.op.startswith("call_") and not recomputed:
            yield node


def _parts(node: Node) -> list[Node]:
    """The node itself, or the used parts of an operator with several results."""
    if isinstance(node.meta.get("val"), list | tuple):
        return [user for user in node.users if user.target is operator.getitem]
    return [node]


def _around_collectives(graph: Graph) -> Iterator[Node]:
    """These tell a rank that sent a non-finite value from one that only received it."""
    for node in graph.nodes:
        form = rule_of(node).form
        if form is Form.COLLECTIVE:
            yield from node.all_input_nodes
        elif form is Form.WAIT:
            yield node


def _every_result(graph: Graph, ends: Ends) -> Iterator[tuple[Node, Role]]:
    """The result of each operator that the user wrote, if it can give birth to anything."""
    implied = _implied_by_gradients(ends)
    for node in _computed(graph):
        risk = risk_of(node)
        if risk is Risk.NONE or rule_of(node).form is Form.UNINITIALISED:
            continue
        for part in _parts(node):
            if _is_costly(part) and (
                part in implied or _shows_later_on_its_line(part, Risk.OVERFLOW)
            ):
                continue
            if risk is Risk.DOMAIN or not any(_same_operator(node, u) for u in part.users):
                yield part, Role.EVIDENCE


def _is_costly(node: Node) -> bool:
    """A probe is one more user of a tensor, which can force it out of a fused loop into memory."""
    return "val" in node.meta and (static_numel(node) or math.inf) > _CHEAP


def _shows_later_on_its_line(node: Node, least: Risk) -> bool:
    """Whether what is born here must show in a later operator of the same line that is as risky
    as `least`. The probe of that one then points to this line just as well."""
    needed = Passes.NAN if name_of(node.target) in _NEVER_MAKE_INF else Passes.BOTH
    frontier = [node]
    for _ in range(_LONGEST_WAY_TO_A_WITNESS):
        frontier = [
            user
            for user in _passed_to(frontier, needed)
            if node.stack_trace and _line_of(user) == _line_of(node) and is_probeable(user)
        ]
        if any(risk_of(user) >= least for user in frontier):
            return True
    return False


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


def _same_operator(node: Node, user: Node) -> bool:
    """Whether `user` is a later piece of the same decomposition that can stand in for `node`."""
    return (
        node.meta.get("original_aten") is not None
        and str(node.meta["original_aten"])
        == str(user.meta.get("original_aten"))  # they are copies
        and node.meta.get("seq_nr") == user.meta.get("seq_nr")
        and node.stack_trace == user.stack_trace
        and name_of(node.meta["original_aten"]) != name_of(node.target)
        and risk_of(user) is not Risk.NONE
    )


def _likely_births(graph: Graph, ends: Ends) -> Iterator[tuple[Node, Role]]:
    implied = _implied_by_gradients(ends)
    for node in _computed(graph):
        form = rule_of(node).form
        if form is Form.PRODUCT or form is Form.CONVOLUTION:
            if node not in implied and left_operand(node) not in implied:
                witness = _witness(node)
                yield (witness, Role.EVIDENCE) if witness else (node, Role.COLUMN)
        elif risk_of(node) is Risk.DOMAIN:
            for part in _parts(node):
                if not (_is_costly(part) and _shows_later_on_its_line(part, Risk.DOMAIN)):
                    yield _witness(part) or part, Role.EVIDENCE


def left_operand(node: Node) -> Node | None:
    """The operand of a product that one column of the result speaks for."""
    position = 1 if name_of(node.target) in ("addmm", "baddbmm") else 0
    operand = node.args[position] if position < len(node.args) else None
    return behind_views(operand) if isinstance(operand, Node) else None


def _implied_by_gradients(ends: Ends) -> set[Node]:
    """A weight's gradient is a product, so its probe speaks for both factors."""
    implied = set()
    for _, node in ends.gradients:
        node = behind_views(node)
        while rule_of(node).form is Form.ELEMENTWISE and len(node.all_input_nodes) == 1:
            implied.add(node)
            node = behind_views(node.all_input_nodes[0])
        implied.add(node)
        if rule_of(node).form is Form.PRODUCT:
            implied.update(map(behind_views, node.all_input_nodes))
    return implied


def _witness(node: Node) -> Node | None:
    """A reduction that the graph computes anyway and that is non-finite whenever `node` is.

    The variance in the normalisation that follows a product is one. Probing it costs no read of
    the large tensor.
    """
    frontier = [node]
    for _ in range(_LONGEST_WAY_TO_A_WITNESS):
        reached = [u for u in _passed_to(frontier, Passes.BOTH) if risk_of(u) is not Risk.DOMAIN]
        for user in reached:
            if rule_of(user).form is Form.REDUCTION and _is_sound_witness(user):
                return _parts(user)[0]
        frontier = [u for u in reached if rule_of(u).form in (Form.VIEW, Form.ELEMENTWISE)]
    return None


def _is_sound_witness(reduction: Node) -> bool:
    parts = _parts(reduction)
    if not parts or not is_probeable(parts[0]) or dtype_of(parts[0]) is torch.float16:
        return False  # a float16 sum overflows where its terms do not
    source = reduction.all_input_nodes[0]
    size, smaller = static_numel(source), static_numel(parts[0])
    return size is None or smaller is None or smaller < size
