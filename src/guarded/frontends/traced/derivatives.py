"""In a graph that holds its own backward: which nodes are derivatives, and of what."""

from torch.fx import Graph, Node

from guarded.passes import graphs
from guarded.passes.operators import UNKNOWN, Risk, name_of, rule_for
from guarded.passes.values import behind_views

_SAVE_THEIR_RESULT = {"exp", "exp2", "expm1", "reciprocal", "rsqrt", "sqrt", "tan"}


def derivative_nodes(graph: Graph) -> set[Node]:
    """What depends on a seed, and the factors for it that autograd computes after the seed."""
    found = graphs.backward_nodes(graph)
    nodes = list(graph.nodes)
    start = next((index for index, node in enumerate(nodes) if node in found), len(nodes))
    for node in reversed(nodes[start:]):
        if node.op == "call_function" and any(user in found for user in node.users):
            found.update([node] if graph.output_node() not in node.users else [])
    return found


def differentiated_by(node: Node, derivatives: set[Node]) -> Node | None:
    """The forward operator whose derivative `node` is a piece of, if its saved tensors tell.

    The graph does not record that. But a derivative reads an input of its operator, or for a few
    operators the result.
    """
    incoming, queue, found = graphs.backward_nodes(node.graph), [node], set[Node]()
    for piece in queue if _is_risky(node) else ():
        for operand in map(behind_views, piece.all_input_nodes):
            if operand not in derivatives:
                found.update(operand.users)
                found.update([operand] if name_of(operand.target) in _SAVE_THEIR_RESULT else [])
            elif operand not in incoming and operand not in queue:
                queue.append(operand)
    risky = [other for other in found - derivatives if _is_risky(other)]
    return risky[0] if len(risky) == 1 else None


def _is_risky(node: Node) -> bool:
    rule = rule_for(node.target) if node.op == "call_function" else UNKNOWN
    return rule.risk is Risk.DOMAIN and rule is not UNKNOWN
