"""Follow a value from one run to another, across graph breaks and eager code."""

from typing import Any, NamedTuple

from torch.fx import Node

from guarded.records.entry import Entry
from guarded.records.record import EagerNode, Record, eager_nodes, record_of, records_behind


class Site(NamedTuple):
    run: Record
    node: Node


class Hop(NamedTuple):
    site: Site
    direct: bool  # the very same tensor, with no eager code between


def producers(run: Record, argument: int) -> list[Hop]:
    """The results of earlier runs that an argument of a forward run may have come from."""
    link = run.links.get(argument)
    if link is None:
        return []
    earlier = runs_before(run)
    hops = [
        Hop(Site(other, node), True)
        for other in earlier
        for index, node in other.program.signature.results
        if index < len(other.outputs) and other.outputs[index] is link.tensor
    ]
    if link.grad_fn is not None:
        behind = records_behind(link.grad_fn)
    elif run.call.recomputes and link.from_caller:
        # A backward recomputes its checkpoints last to first, each from inputs with no history.
        runs = run.step.runs()
        later = runs[runs.index(run) + 1 :] if run in runs else []
        behind = [r for r in later if r.call.recomputes and r.program.trains]
    else:
        behind = [] if link.from_caller else earlier[:1]
    if hops and (link.grad_fn is None or record_of(link.grad_fn) is not None):
        return hops[:1]
    return hops[:1] + [Hop(site, False) for other in behind for site in results(other)]


def consumers(entry: Entry, run: Record, tangent: Node) -> list[Hop]:
    """The gradients of other backward runs that a tangent of a backward run may have come from."""
    assert run.forward is not None
    wanted = run.program.signature.tangents[tangent]
    nodes = [node for index, node in run.forward.program.signature.results if index == wanted]
    hops = []
    for other in entry.records[: entry.records.index(run)] if run in entry.records else ():
        for argument, gradient in other.program.signature.gradients if other.forward else ():
            assert other.forward is not None
            for (source, node), direct in producers(other.forward, argument):
                if source is run.forward and (node in nodes or not nodes):
                    hops.append(Hop(Site(other, gradient), direct))
    return hops


def results_behind(entry: Entry, run: Record, tangent: Node) -> list[Hop]:
    """The forward results that an eager loss may have made a tangent from, its own first."""
    assert run.forward is not None
    wanted = run.program.signature.tangents[tangent]
    own = [node for index, node in run.forward.program.signature.results if index == wanted]
    forwards = [other.forward for other in entry.records if other.forward]
    consumed = {
        hop.site for other in forwards for index in other.links for hop in producers(other, index)
    }
    hops = [Hop(Site(run.forward, node), True) for node in own]
    hops += [Hop(site, False) for other in forwards for site in results(other)]
    return [hop for hop in hops if hop.site not in consumed]


def eager_nodes_after(entry: Entry, forward: Record) -> list[Any]:
    """The autograd nodes of the eager code between a forward run and later ones, last first."""
    for other in entry.around:
        for link in other.links.values():
            is_real = link.grad_fn is not None and not isinstance(link.grad_fn, EagerNode)
            behind = eager_nodes(link.grad_fn) if is_real else []
            if any(record_of(node) is forward for node in behind[1:]):
                return [n for n in behind if record_of(n) is None and n.next_functions]
    return []


def in_forward(run: Record, node: Node) -> Site | None:
    """The forward node that a backward run was handed, or computes again."""
    if run.forward is None or node in run.program.signature.tangents:
        return None
    nodes = run.forward.program.nodes
    if node.op != "placeholder":
        same = nodes.get(node.name)
        return Site(run.forward, same) if same is not None and same.target == node.target else None
    if node.name in nodes:
        return Site(run.forward, nodes[node.name])
    # Saved random states get new names, but keep their order.
    renamed = [other for other in run.program.signature.saved if other.name not in nodes]
    taken = {other.name for other in run.program.signature.saved}
    spare = [n for n in run.forward.program.signature.saved if n.name not in taken]
    return Site(run.forward, spare[renamed.index(node)]) if len(spare) == len(renamed) else None


def results(run: Record) -> list[Site]:
    return [Site(run, node) for _, node in run.program.signature.results]


def runs_before(run: Record) -> list[Record]:
    """The earlier forward runs of the same step, latest first."""
    runs = run.step.runs()
    position = runs.index(run) if run in runs else len(runs)
    return runs[:position][::-1]
