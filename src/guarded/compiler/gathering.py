"""Run the reductions of all probes that fuse with nothing in one launch.

On a GPU a launch costs more than such a reduction does. Inductor can put independent reductions
into one kernel, which it calls a combo kernel, and here it is asked to do that for ours alone.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import (
    ForeachKernelSchedulerNode,
    FusedSchedulerNode,
    Scheduler,
    SchedulerNode,
)
from torch._inductor.virtualized import V
from torch.fx import Node

from guarded.compiler.scheduling import serving_only
from guarded.passes.costs import SHORT
from guarded.passes.reductions import IN_ONE_BLOCK
from guarded.patching import replaced

_FAR = 64  # nodes, as in Inductor
_LONG_ROW = 2048  # likewise
_IN_A_COMBO = {
    # The parts share their block sizes, which only a reduction with a loop can always take.
    "triton.persistent_reductions": False,
    "triton.use_block_ptr": False,  # Inductor cannot write those in a combo kernel's loop
}


class _Gathered(ForeachKernelSchedulerNode):
    """Tells our combo kernels from those of the model."""


@contextlib.contextmanager
def in_few_launches(added: int) -> Iterator[None]:
    """For the work that only the last `added` outputs of the graph need."""
    run_node, fuse_nodes = GraphLowering.run_node, Scheduler.fuse_nodes
    write_combo = SIMDScheduling.codegen_combo_kernel

    @functools.wraps(run_node)
    def lower(graph: Any, node: Node) -> Any:
        """Inductor would make two kernels of a long reduction, and no reduction of a short one."""
        if not node.meta.get(IN_ONE_BLOCK):
            return run_node(graph, node)
        with config.patch(split_reductions=False, unroll_reductions_threshold=1):
            return run_node(graph, node)

    @functools.wraps(fuse_nodes)
    def fuse(scheduler: Any, nodes: list[Any]) -> list[Any]:
        ours = serving_only(added, scheduler.name_to_buf)
        # On a CPU, a loop nest that Inductor has fused takes in no further reduction.
        is_for_a_gpu = any(map(_can_be_gathered, nodes))
        if not (ours and is_for_a_gpu) or getattr(scheduler, "_multi_stream_nodes", False):
            return fuse_nodes(scheduler, nodes)
        # The model's kernels come first, or a probe could draw an operator out of one of them.
        with _fusing_only(scheduler, ours, _are_of_one_kind):
            nodes = fuse_nodes(scheduler, nodes)
        with (
            _fusing_only(scheduler, ours, _joins_a_kernel),
            replaced(scheduler, "are_long_distant_nodes", _start_far_apart),
        ):
            nodes = fuse_nodes(scheduler, nodes)
        return _gather(scheduler, nodes, ours)

    @functools.wraps(write_combo)
    def write(backend: Any, node: Any) -> Any:
        with config.patch(_IN_A_COMBO if isinstance(node, _Gathered) else {}):
            return write_combo(backend, node)

    with (
        replaced(GraphLowering, "run_node", lower),
        replaced(Scheduler, "fuse_nodes", fuse),
        replaced(SIMDScheduling, "codegen_combo_kernel", write),
    ):
        yield


def _fusing_only(
    scheduler: Any, ours: set[str], rule: Callable[[list[Any], list[Any]], bool]
) -> contextlib.AbstractContextManager[None]:
    """`rule` is given those of the two nodes that are ours, and those that are the model's."""
    can_fuse = scheduler.can_fuse

    def may_fuse(first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        probes = [node for node in (first, second) if ours.issuperset(node.get_buffer_names())]
        kernels = [node for node in (first, second) if node not in probes]
        return rule(probes, kernels) and bool(can_fuse(first, second, *args, **kwargs))

    return replaced(scheduler, "can_fuse", may_fuse)


def _are_of_one_kind(probes: list[Any], kernels: list[Any]) -> bool:
    return not (probes and kernels)


def _joins_a_kernel(probes: list[Any], kernels: list[Any]) -> bool:
    """Not so that the kernel is left to one block of a GPU, or sums along another dimension."""
    if not (probes and kernels):
        return False
    [probe], [kernel] = probes, kernels
    if not _can_be_gathered(probe):
        return True
    return not _has_one_result(probe) and (not kernel.is_reduction() or kernel.group == probe.group)


def _start_far_apart(first: Any, second: Any) -> bool:
    """Inductor also looks at where each ends, but a whole kernel may span most of the graph."""
    return bool(abs(first.min_order - second.min_order) > _FAR)


def _gather(scheduler: Any, nodes: list[Any], ours: set[str]) -> list[Any]:
    groups = collections.defaultdict(list)
    for node, distance in _distances_to_the_end(nodes, ours).items():
        if _can_be_gathered(node) and _can_wait(node, ours) and not _is_cooperative(node):
            # Blocks that suit many short rows would starve a part with a few long ones.
            has_long_rows = not _has_one_result(node) and _length(node) > _LONG_ROW
            groups[node.get_device(), distance, has_long_rows].append(node)
    gathered = {}
    for members in groups.values():
        if len(members) > 1:
            # Among parts with equally many results, the first decides the block sizes.
            members.sort(key=_length, reverse=True)
            combo = _Gathered(
                scheduler, members, use_custom_partition_algo=False, enable_autotune=True
            )
            gathered.update(dict.fromkeys(members, combo))
            scheduler.name_to_fused_node.update(dict.fromkeys(combo.get_operation_names(), combo))
    # Each takes the place of its last part, so that the model's own kernels keep their order.
    nodes = list(dict.fromkeys(gathered.get(node, node) for node in reversed(nodes)))[::-1]
    nodes = list(scheduler.topological_sort_schedule(nodes))
    scheduler.prune_redundant_deps(nodes)
    return nodes


def _distances_to_the_end(nodes: list[Any], ours: set[str]) -> dict[Any, int]:
    """For each of our nodes that the model does not wait for, the longest chain that waits for it.

    So nodes at one distance do not depend on each other.
    """
    waiting: dict[str, float] = {}  # by buffer
    distances = {}
    for node in reversed(nodes):
        written = node.get_buffer_names()
        is_ours = ours.issuperset(written)
        distance = max(waiting.get(name, 0) for name in written) if is_ours else math.inf
        if distance < math.inf:
            distances[node] = int(distance)
        for dependency in node.unmet_dependencies:
            waiting[dependency.name] = max(waiting.get(dependency.name, 0), distance + 1)
    return distances


def _can_be_gathered(node: Any) -> bool:
    return (
        type(node) in (SchedulerNode, FusedSchedulerNode)
        and node.is_reduction()
        and not (node.is_template() or node.is_split_scan())
        and V.graph.has_feature(node.get_device(), BackendFeature.FOREACH)
    )


def _has_one_result(node: Any) -> bool:
    return bool(node.group[1][0] == 1)


def _is_cooperative(node: Any) -> bool:
    """Asked to, Inductor shares a long reduction among blocks, but not in a combo kernel."""
    is_long = _has_one_result(node) and _length(node) > SHORT
    return is_long and config.triton.cooperative_reductions


def _can_wait(node: Any, ours: set[str]) -> bool:
    """Whether it would keep no large tensor alive. A backward frees its inputs as it goes."""
    lasting = {*ours, *V.graph.get_output_names()}
    lasting.update(() if V.graph.is_backward else V.graph.graph_inputs)
    read = {node.scheduler.mutation_real_name.get(r.name, r.name) for r in node.read_writes.reads}
    return all(_is_small(name, node.scheduler) for name in read - lasting)


def _is_small(name: str, scheduler: Any) -> bool:
    """The result of a reduction, such as a mean for each token, is small beside its operand."""
    writer = getattr(scheduler.name_to_buf.get(name), "defining_op", None)
    return _hint(V.graph.get_numel(name)) <= SHORT or (writer is not None and writer.is_reduction())


def _length(node: Any) -> float:
    return _hint(node.group[1][-1])


def _hint(size: Any) -> float:
    return V.graph.sizevars.optimization_hint(size, fallback=SHORT + 1)
