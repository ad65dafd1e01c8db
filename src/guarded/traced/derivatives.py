"""In a graph that holds its own backward: which nodes are derivatives, and of what."""

from torch.fx import Graph, Node

from guarded.passes import graphs
from guarded.passes.operators import UNKNOWN, Risk, name_of, rule_of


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

    The graph does not record that. But a derivative reads the result of its operator, which
    autograd saves detached, or else an input of it.
    """
    incoming, queue, found = graphs.backward_nodes(node.graph), [node], []
    for piece in queue:
        for operand in piece.all_input_nodes:
            if _is_detach(operand):
                while _is_detach(operand):
                    operand = operand.all_input_nodes[0]
                found.append(operand)
            elif operand not in derivatives:
                found += operand.users
            elif operand not in incoming and operand not in queue:
                queue.append(operand)
    risky = {
        other
        for other in found
        if other not in derivatives
        and rule_of(other).risk is Risk.DOMAIN
        and rule_of(other) is not UNKNOWN
    }
    return risky.pop() if len(risky) == 1 else None


def _is_detach(node: Node) -> bool:
    return node.op == "call_function" and name_of(node.target) in ("detach", "alias")
