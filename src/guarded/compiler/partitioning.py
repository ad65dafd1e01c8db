"""Put back what the partitioner drops when it shares a checkpointed dropout between the halves."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import SavedForBackwardsAOTOutput
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from guarded.patching import replaced


@contextlib.contextmanager
def keeping_descriptions() -> Iterator[None]:
    """To save the random state of a checkpointed dropout, the partitioner builds a new output
    node, and drops what each output stands for."""
    original = partitioners.functionalize_rng_ops

    def describing(joint: GraphModule, fw: GraphModule, bw: GraphModule, *args: Any) -> Any:
        known = fw.graph.output_node().meta.get("desc")
        before = {*fw.graph.nodes, *bw.graph.nodes}
        halves = original(joint, fw, bw, *args)
        new: Any = halves[0].graph.output_node()
        if "desc" not in new.meta and known is not None:
            # The states come among the saved values, so what precedes those keeps its place.
            fixed = [d for d in known if not type(d).__name__.startswith("SavedFor")]
            saved = range(len(new.args[0]) - len(fixed))
            new.meta["desc"] = [*fixed, *map(SavedForBackwardsAOTOutput, saved)]
        for half in halves:
            _fill_values(node for node in half.graph.nodes if node not in before)
        return halves

    with replaced(partitioners, "functionalize_rng_ops", describing):
        yield


def _fill_values(added: Iterable[Node]) -> None:
    for node in added:
        if callable(node.target) and "val" not in node.meta:
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
            with detect_fake_mode(args) or contextlib.nullcontext():
                node.meta["val"] = node.target(*args, **kwargs)
