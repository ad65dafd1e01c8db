"""Choose which values of a graph to probe. Changes nothing."""

import dataclasses
import enum
from collections.abc import Iterator, Sequence

from torch.fx import Graph, Node

from guarded.options import LEVELS, Level, require_one_of
from guarded.passes import costs
from guarded.passes.operators import (
    Form,
    Risk,
    draws,
    name_of,
    risk_of,
    rule_of,
)
from guarded.passes.standins import (
    implied_by_gradients,
    is_costly,
    parts_of,
    reduction_showing,
    same_operator,
    shows_later_on_its_line,
    stays_on_its_line,
)
from guarded.passes.values import behind_views, is_probeable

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
    """The nodes at the ends of a graph. The number beside a node becomes its probe's `subject`."""

    results: Sequence[tuple[int, Node]] = ()
    updates: Sequence[tuple[int, Node]] = ()
    gradients: Sequence[tuple[int, Node]] = ()
    data: Sequence[Node] = ()  # inputs worth a probe of their own
    gauged: Sequence[Node] = ()  # values near a limit, whose whole peak the health figures need


def plan_probes(graph: Graph, ends: Ends, level: Level, fused: bool = False) -> list[Probe]:
    """For `fused` probes, the standard level keeps the evidence that needs no kernel of its own."""
    require_one_of("level", level, LEVELS)
    at_ends = [
        *((node, Role.RESULT, index) for index, node in ends.results),
        *((_written(node), Role.UPDATE, index) for index, node in ends.updates),
        *((node, Role.GRADIENT, index) for index, node in ends.gradients),
    ]
    probes = [Probe(node.name, role, index) for node, role, index in at_ends if is_probeable(node)]
    covered = {behind_views(node) for node, _, _ in at_ends if is_probeable(node)}
    probes += [Probe(node.name, Role.EVIDENCE) for node in _movable_seeds(graph)]
    if level == "ends":
        return probes
    inside = _every_result(graph, ends) if level == "ops" else _likely_births(graph, ends)
    data, gauged = filter(is_probeable, ends.data), iter(ends.gauged)
    if fused and level == "standard":
        inside = filter(_is_free, inside)
        data, gauged = filter(costs.is_worth_reading, data), filter(costs.is_worth_gauging, gauged)
    chosen = [(node, Role.EVIDENCE) for node in (*data, *_around_collectives(graph), *gauged)]
    for node, role in (*chosen, *inside):
        if is_probeable(node) and node not in covered:
            covered.add(node)
            probes.append(Probe(node.name, role))
    return probes


def _is_free(evidence: tuple[Node, Role]) -> bool:
    """A column fuses with nothing, so its whole product must wait for the end of the graph."""
    node, role = evidence
    is_free = costs.is_short if role is Role.COLUMN else costs.is_free
    return is_probeable(node) and is_free(node)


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


def _movable_seeds(graph: Graph) -> Iterator[Node]:
    """Inductor may draw its seeds ahead of other random operators.

    From the reading of the seeds, a replay can tell in which order they were drawn.
    """
    drawing = list(filter(draws, graph.nodes))
    return (node for node in drawing[1:] if name_of(node.target) == "inductor_seeds")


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
    implied = implied_by_gradients(ends.gradients)
    for node in _computed(graph):
        risk = risk_of(node)
        if risk is Risk.NONE or rule_of(node).form is Form.UNINITIALISED:
            continue
        for part in parts_of(node):
            if is_costly(part):
                on_line = stays_on_its_line(part) or shows_later_on_its_line(part, Risk.OVERFLOW)
                spared = on_line or part in implied
            else:
                spared = risk is not Risk.DOMAIN and any(same_operator(node, u) for u in part.users)
            if not spared:
                yield reduction_showing(part, direct=True) or part, Role.EVIDENCE


def _likely_births(graph: Graph, ends: Ends) -> Iterator[tuple[Node, Role]]:
    implied = implied_by_gradients(ends.gradients)
    for node in _computed(graph):
        form = rule_of(node).form
        if form is Form.PRODUCT or form is Form.CONVOLUTION:
            if node not in implied and left_operand(node) not in implied:
                stand_in = reduction_showing(node)
                yield (stand_in, Role.EVIDENCE) if stand_in else (node, Role.COLUMN)
        elif risk_of(node) is Risk.DOMAIN:
            for part in parts_of(node):
                if not (is_costly(part) and shows_later_on_its_line(part, Risk.DOMAIN)):
                    yield reduction_showing(part) or part, Role.EVIDENCE


def left_operand(node: Node) -> Node | None:
    """The operand of a product that one column of the result speaks for."""
    position = 1 if name_of(node.target) in ("addmm", "baddbmm") else 0
    operand = node.args[position] if position < len(node.args) else None
    return behind_views(operand) if isinstance(operand, Node) else None
