"""The pass that computes the total gradient norm inside a graph that returns gradients."""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from guarded.passes import readings
from guarded.passes.graphs import (
    append_output,
    call,
    output_nodes,
    require_graph_module,
    traced_ends,
)
from guarded.passes.plan import Probe, Role
from guarded.passes.probes import insert_portable


def add_grad_norm(gm: GraphModule, outputs: Sequence[int] | None = None) -> PassResult:
    """Make `gm` return the 2-norm of its gradients after its other outputs, in place.

    `outputs` says which of the flattened outputs are gradients. By default they are those that
    autograd computed, which leaves out the value and the extras of `torch.func.grad_and_value`.

    >>> from torch.fx.experimental.proxy_tensor import make_fx
    >>> gm = make_fx(torch.func.grad(lambda w: w.square().sum()))(torch.zeros(2))
    >>> _ = guarded.passes.add_grad_norm(gm)
    >>> gradient, norm = gm(torch.tensor([1.5, 2.0]))
    >>> gradient, round(norm.item(), 6)
    (tensor([3., 4.]), 5.0)
    """
    require_graph_module(gm, "add_grad_norm")
    if gm.meta.get("guarded_grad_norm"):
        return PassResult(gm, False)
    nodes = output_nodes(gm.graph)
    if outputs is None:
        verdict = gm.meta.get("guarded_verdict")
        outputs = [i for i, node in traced_ends(gm.graph).gradients if node.name != verdict]
        if not outputs:
            raise ValueError("no output comes from autograd; name the gradients with outputs=")
    if not all(isinstance(i, int) and -len(nodes) <= i < len(nodes) for i in outputs):
        raise ValueError(f"outputs={list(outputs)} must be places among {len(nodes)} outputs")
    chosen = dict.fromkeys(index % len(nodes) for index in outputs)
    norms = insert_portable(gm.graph, [Probe(nodes[i].name, Role.GRADIENT) for i in chosen])
    with gm.graph.inserting_before(gm.graph.output_node()):
        total = call(gm.graph, total_norm, norms)
    append_output(gm, total)
    gm.meta["guarded_grad_norm"] = total.name
    return PassResult(gm, True)


def total_norm(norms: Tensor) -> Tensor:
    return readings.norm_of(norms, 2)
