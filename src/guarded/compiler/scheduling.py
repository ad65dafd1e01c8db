"""Keep the probes from changing the order in which Inductor runs a model's kernels.

That order decides the peak of memory, and which numbers each random operator draws.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch._inductor import config, memory
from torch._inductor.dependencies import WeakDep
from torch._inductor.fx_passes.post_grad import reorder_for_locality
from torch._inductor.graph import SubgraphLowering
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from guarded.patching import replaced


@contextlib.contextmanager
def sorted_before_probing(gm: GraphModule, is_inference: bool) -> Iterator[None]:
    """Without gradients, Inductor moves each node down to its first user. That would take every
    probe to the end of the graph, and keep the tensor that it reads alive until then."""
    if not (is_inference and config.reorder_for_locality):
        yield
        return
    for module in gm.modules():
        if isinstance(module, GraphModule):
            reorder_for_locality(module.graph)
            module.recompile()
    with config.patch(reorder_for_locality=False):
        yield


@contextlib.contextmanager
def ordered_as_without(added: int) -> Iterator[None]:
    """Inductor tries several orders and takes the one with the lowest peak. Keep the work for the
    last `added` outputs from tipping that choice: it weighs nothing, and runs as early as it can.
    """
    measure = memory.compute_size_for_scheduler_buffer
    reorder: Any = memory.reorder_for_peak_memory

    @functools.wraps(measure)
    def sizes(buffers: dict[str, Any]) -> dict[str, tuple[int, int]]:
        return {**measure(buffers), **dict.fromkeys(serving_only(added, buffers), (0, 0))}

    @functools.wraps(reorder)
    def order(nodes: list[Any], buffers: dict[str, Any], *rest: Any) -> list[Any]:
        ours = serving_only(added, buffers)
        depth_first = functools.partial(_depth_first, ours)
        functools.update_wrapper(depth_first, memory.topological_sort_dfs)
        methods = [memory.topological_sort_lpmf, memory.topological_sort_bfs, depth_first]
        return _hoisted(reorder(_hoisted(nodes, ours), buffers, *rest, methods=methods), ours)

    with (
        replaced(memory, "compute_size_for_scheduler_buffer", sizes),
        replaced(memory, "reorder_for_peak_memory", order),
    ):
        yield


def serving_only(added: int, buffers: dict[str, Any]) -> set[str]:
    """The names of the buffers that nothing but the last `added` outputs needs."""
    if not added or isinstance(V.graph, SubgraphLowering):
        return set()
    found = {output.get_name() for output in V.graph.graph_outputs[-added:]} & buffers.keys()
    needed = set(V.graph.get_output_names()) - found
    for name, buffer in reversed(buffers.items()):
        if name in needed or buffer.get_mutations():
            found.discard(name)
        reads = buffer.defining_op.read_writes.reads
        (found if name in found else needed).update(
            read.name for read in reads if read.name in buffers and not isinstance(read, WeakDep)
        )
    return found


def _depth_first(ours: set[str], nodes: list[Any]) -> list[Any]:
    """That search starts from the smallest nodes, so it must not see ours."""
    added = [node for node in nodes if ours.issuperset(node.get_buffer_names())]
    others = [node for node in nodes if not ours.issuperset(node.get_buffer_names())]
    if any(wait.name in ours for node in others for wait in node.unmet_dependencies):
        return memory.topological_sort_dfs(nodes)  # one overwrites what a probe reads
    return _hoisted([*memory.topological_sort_dfs(others), *added], ours)


def _hoisted(nodes: list[Any], ours: set[str]) -> list[Any]:
    """Move each node that only writes `ours` up to the last node that it waits for."""
    places: dict[str, int] = {}
    keys = {}
    for index, node in enumerate(nodes):
        place, written = index, node.get_buffer_names()
        if ours.issuperset(written):
            waits = (places.get(dependency.name, index) for dependency in node.unmet_dependencies)
            place = max(waits, default=-1)
        places.update(dict.fromkeys(written, place))
        keys[node] = place, index
    return sorted(nodes, key=keys.__getitem__)
