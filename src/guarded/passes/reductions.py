"""Build the readings of many tensors from operators that Inductor fuses into its own kernels.

A large tensor is first reduced along its innermost dimensions, which fuses with the kernel that
makes it. One more reduction then finishes its reading. On a GPU, `compiler/gathering.py` runs all
those in one launch.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from guarded.passes import costs
from guarded.passes.building import Builder, aten, prims
from guarded.passes.graphs import right_after
from guarded.passes.operators import Form, rule_of
from guarded.passes.readings import norm, pack, widest_dtype
from guarded.passes.values import behind_views, dtype_of, likely_size, static_numel

IN_ONE_BLOCK = "guarded_in_one_block"  # in the `meta` of a reduction that must stay as it is

_SHORTEST_ROW = 128
_LONGEST_ROW = 4096  # of those that we cut ourselves; Inductor splits a much longer one in two
_SMALL = 4096  # up to this many elements are not worth cutting into rows
_MOST_ROWS = 4 * costs.SHORT  # more than these are finished by several blocks
_LAUNCH_KERNELS = ("cuda", "xpu")
_STREAMS = 4  # a CPU reads this many stretches side by side, which hides the latency of memory
_WORTH_STREAMS = 2**20  # elements
_FLOAT16_ROUNDS_TO_INF = 65520.0


@torch.library.custom_op("guarded::unfused_norm", mutates_args=())
def _unfused_norm(tensor: torch.Tensor) -> torch.Tensor:
    """For what cannot be traced: a fake tensor does not know how many values a sparse one has, nor
    always whether a complex one is conjugated."""
    return pack([norm(tensor)])


@_unfused_norm.register_fake
def _(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(1, dtype=widest_dtype(tensor.device), device=tensor.device)


@dataclasses.dataclass(frozen=True)
class Request:
    node: Node
    norm: bool = False  # the 2-norm, not the largest magnitude
    column: bool = False  # of one column or channel only


def build_readings(
    graph: Graph, requests: Sequence[Request], narrow: bool = False
) -> tuple[Node, list[int]]:
    """Add a vector of readings before the output. Also returns the request behind each entry.

    `narrow` brings no float64 into a graph that probes none, for compilers that lack it.
    """
    narrow = narrow and all(dtype_of(request.node) is not torch.float64 for request in requests)
    builder = _ReadingBuilder(graph, requests[0].node.meta["val"].fake_mode, narrow)
    devices = [request.node.meta["val"].device for request in requests]
    device = next((d for d in devices if d.type != "cpu"), devices[0])
    groups: dict[tuple[Any, ...], dict[int, Node]] = defaultdict(dict)
    for index, request in enumerate(requests):
        node = request.node if request.column else _where_to_read(request.node)
        # After its views: an output is in memory from then on, so the probe reads it there.
        with right_after(max(node, request.node)):
            total, is_squares = builder.total(node, request)
        groups[is_squares, dtype_of(total), total.meta["val"].device][index] = total
    with graph.inserting_before(graph.output_node()):
        pieces = []
        for (is_squares, *_), group in groups.items():
            totals = list(group.values())
            # A GPU finishes each in the kernel that sums it. A CPU would allocate a tensor each.
            totals = totals if _launches_kernels(totals[0]) else [builder.cat(totals)]
            pieces += [builder.finish(total, is_squares, device) for total in totals]
        vector = builder.cat(pieces)
    return vector, [index for group in groups.values() for index in group]


def _launches_kernels(node: Node) -> bool:
    return node.meta["val"].device.type in _LAUNCH_KERNELS


def _where_to_read(node: Node) -> Node:
    """A node with the same elements."""
    base = behind_views(node)
    if not _launches_kernels(node):
        return base
    if costs.is_short(node):
        # An update is read from its buffer. To compute it again would take the old buffer, and so
        # could not wait until the readings are finished.
        return next((user for user in node.users if _stores(user, node)), base)
    return base if costs.is_made_in_a_loop(base) else costs.as_read_in_a_loop(base) or base


def _stores(user: Node, node: Node) -> bool:
    if user.target is not aten.copy_.default or user.args[1] is not node:
        return False
    buffer, value = user.meta["val"], node.meta["val"]
    is_alike = (buffer.dtype, buffer.device) == (value.dtype, value.device)
    return is_alike and costs.is_short(user) and costs.is_made_in_a_loop(behind_views(node))


@dataclasses.dataclass
class _ReadingBuilder(Builder):
    narrow: bool

    def widest(self, device: torch.device) -> torch.dtype:
        return torch.float32 if self.narrow else widest_dtype(device)

    def total(self, node: Node, request: Request) -> tuple[Node, bool]:
        """A vector of one: a sum of squares or a peak, and which of the two it is."""
        whole = request.column or _is_read_whole(node)
        node = self._column(node) if request.column else node
        value = node.meta["val"]
        if value.is_sparse or value.is_complex():
            return self.call(torch.ops.guarded.unfused_norm.default, node), False
        wide = self.widest(value.device)
        # A maximum is an error on a tensor that turns out to be empty. A sum is not.
        if not request.norm and not has_free_unbacked_symbols(value):
            return self._reduce(aten.amax.default, self._magnitude(node), whole), False
        if wide is not torch.float64 or value.dtype is wide:
            return self._norm_without_headroom(self._widened(node)), False
        parts = self._streams(node) if whole and not _launches_kernels(node) else [node]
        squares = [self._square(self._widened(part)) for part in parts]
        terms = functools.reduce(functools.partial(self.call, aten.add.Tensor), squares)
        return self._reduce(aten.sum.dim_IntList, terms, whole), True

    def finish(self, totals: Node, is_squares: bool, device: torch.device) -> Node:
        found = self.call(aten.sqrt.default, totals) if is_squares else totals
        found = self.cast(found, self.widest(device))
        if found.meta["val"].device != device:
            found = self.call(prims.device_put.default, found, device, True)
        return found

    def _column(self, node: Node) -> Node:
        dim = 1 if rule_of(node).form is Form.CONVOLUTION else -1
        return self.call(aten.select.int, node, dim, 0)

    def _magnitude(self, node: Node) -> Node:
        dtype = node.meta["val"].dtype
        if dtype is not torch.float64:
            node = self.cast(node, torch.float32)
        size = self.call(aten.abs.default, node)
        if static_numel(node) != 1:  # the reading of a loss is the loss
            node = size
        if dtype is torch.float16:
            # A fused kernel computes in float32 and shows the probe a value not yet rounded.
            overflows = self.call(aten.ge.Scalar, size, _FLOAT16_ROUNDS_TO_INF)
            infinite = self.call(aten.mul.Tensor, node, torch.inf)
            node = self.call(aten.where.self, overflows, infinite, node)
        return node

    def _widened(self, node: Node) -> Node:
        value = node.meta["val"]
        node = self._magnitude(node) if value.dtype is torch.float16 else node
        return self.cast(node, self.widest(value.device))

    def _streams(self, node: Node) -> list[Node]:
        if (static_numel(node) or 0) < _WORTH_STREAMS:
            return [node]
        value = node.meta["val"]
        dim = _innermost_first(value)[-1]
        if value.shape[dim] % _STREAMS:
            return [node]
        length = value.shape[dim] // _STREAMS
        starts = range(0, value.shape[dim], length)
        return [self.call(aten.slice.Tensor, node, dim, start, start + length) for start in starts]

    def _square(self, node: Node) -> Node:
        return self.call(aten.mul.Tensor, node, node)

    def _reduce(self, op: Any, node: Node, whole: bool) -> Node:
        if whole:
            return self._to_one(op, node, costs.SHORT)
        return self._to_one(op, self._by_rows(op, node), _MOST_ROWS)

    def _to_one(self, op: Any, node: Node, most: int) -> Node:
        """Up to `most` elements are read by one block of a GPU, and more by several first."""
        if static_numel(node) == 1 and _launches_kernels(node):  # only reductions are gathered
            node = self.call(aten.expand.default, self.call(aten.reshape.default, node, [1]), [2])
            op = aten.amax.default
        value = node.meta["val"]
        if value.dim() > 1:
            node = self.call(aten.permute.default, node, _innermost_first(value)[::-1])
        node = self.call(aten.unsqueeze.default, node, 0)
        if not value.dim():
            return node
        total = self.call(op, node, list(range(1, value.dim() + 1)))
        is_few = math.prod(map(likely_size, value.shape)) <= most
        total.meta[IN_ONE_BLOCK] = is_few and _launches_kernels(node)
        return total

    def _by_rows(self, op: Any, node: Node) -> Node:
        value, size = node.meta["val"], static_numel(node)
        dims, row = [], 1
        for dim in _innermost_first(value):
            dims.append(dim)
            row *= value.shape[dim] if isinstance(value.shape[dim], int) else _SHORTEST_ROW
            if row >= _SHORTEST_ROW:
                break
        if size and row > _LONGEST_ROW and (len(dims) > 1 or value.dim() == 1):
            cut = math.gcd(size, _LONGEST_ROW)
            if cut >= _SHORTEST_ROW:
                dense = self.call(aten.permute.default, node, _innermost_first(value)[::-1])
                return self.call(op, self.call(aten.reshape.default, dense, [-1, cut]), [1], True)
        return self.call(op, node, sorted(dims), True)

    def _norm_without_headroom(self, node: Node) -> Node:
        """With no wider type to square in, sum a second time at a smaller scale."""
        factor = _shrink_factor(node.meta["val"].dtype)
        plain, small = (
            self.call(aten.sqrt.default, self._reduce(aten.sum.dim_IntList, squares, whole=True))
            for squares in map(self._square, (node, self.call(aten.mul.Tensor, node, factor)))
        )
        overflowed = self.call(aten.eq.Scalar, plain, torch.inf)
        rescued = self.call(aten.div.Tensor, small, factor)
        return self.call(aten.where.self, overflowed, rescued, plain)


def _shrink_factor(dtype: torch.dtype) -> float:
    """A power of two that takes any finite value to where sums of its square cannot overflow."""
    return 2.0 ** -(math.frexp(torch.finfo(dtype).max)[1] // 2 + 24)


def _is_read_whole(node: Node) -> bool:
    """Rows serve to fuse, and on a GPU to spread a tensor of unknown size over many blocks.

    A CPU gains nothing by fusing with a loop that only reads the tensor.
    """
    if (static_numel(node) or math.inf) <= _SMALL:
        return True
    if not _launches_kernels(node):
        return has_free_unbacked_symbols(node.meta["val"]) or not costs.is_made_in_a_loop(node)
    return costs.is_short(node) or (static_numel(node) is not None and not costs.is_free(node))


def _innermost_first(value: torch.Tensor) -> list[int]:
    """The dimensions in the order of memory, which is not their own under channels_last."""
    dims, strides = list(reversed(range(value.dim()))), value.stride()
    if all(isinstance(stride, int) for stride in strides):
        dims.sort(key=strides.__getitem__)
    return dims
