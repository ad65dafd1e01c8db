"""Build the readings of many tensors from operators that Inductor fuses into its own kernels.

A tensor is only reduced along its innermost dimensions, which fuses with the kernel that produces
it, and the partial results are finished together, in groups of one shape. On a GPU, where each
launch costs more than the arithmetic, they are first padded to a few common lengths. On a CPU, a
tensor that has no loop to fuse with is reduced to one number at once.
"""

import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from guarded.passes.building import Builder, aten, prims
from guarded.passes.graphs import right_after
from guarded.passes.operators import Form, Risk, rule_of
from guarded.passes.readings import norm, pack, widest_dtype
from guarded.passes.values import behind_views, dtype_of, static_numel

_SHORTEST_ROW = 128
_LONGEST_ROW = 4096  # of those that we cut ourselves; Inductor splits a much longer one in two
_SMALL = 4096  # up to this many elements need no reduction of their own
_LAUNCH_KERNELS = ("cuda", "xpu")
_PADDED_LENGTHS = (2048, 8192, 65536)  # a partial result is grouped by the first that it fits in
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
        node = request.node if request.column else behind_views(request.node)
        with right_after(node):
            partial, is_squares = builder.partial(node, request)
        value = partial.meta["val"]
        shape = index if has_free_unbacked_symbols(value) else str(value.shape)
        length = _padded_length(partial)
        groups[is_squares, value.dtype, value.device, length, not length and shape][index] = partial
    with graph.inserting_before(graph.output_node()):
        builder.pad([(group, key[0]) for key, group in groups.items() if key[3]])
        pieces = [builder.finish(list(g.values()), key[0], device) for key, g in groups.items()]
        vector = builder.cat(pieces)
    return vector, [index for group in groups.values() for index in group]


def _launches_kernels(node: Node) -> bool:
    return node.meta["val"].device.type in _LAUNCH_KERNELS


def _padded_length(node: Node) -> int | None:
    size = static_numel(node)
    if size is None or not _launches_kernels(node):
        return None
    return next((length for length in _PADDED_LENGTHS if size <= length), None)


@dataclasses.dataclass
class _ReadingBuilder(Builder):
    narrow: bool

    def widest(self, device: torch.device) -> torch.dtype:
        return torch.float32 if self.narrow else widest_dtype(device)

    def partial(self, node: Node, request: Request) -> tuple[Node, bool]:
        """Partial sums of squares or partial peaks, and which of the two they are."""
        node = self._column(node) if request.column else node
        value = node.meta["val"]
        if value.is_sparse or value.is_complex():
            return self.call(torch.ops.guarded.unfused_norm.default, node), False
        wide = self.widest(value.device)
        if not value.dim():
            node = self.call(aten.unsqueeze.default, node, 0)
        whole = _is_read_whole(node, request)
        # A maximum is an error on a tensor that turns out to be empty. A sum is not.
        if not request.norm and not has_free_unbacked_symbols(value):
            return self._reduce(aten.amax.default, self._magnitude(node), request, whole), False
        if wide is not torch.float64 or value.dtype is wide:
            return self._norm_without_headroom(self._widened(node)), False
        parts = self._streams(node) if whole else [node]
        squares = [self._square(self._widened(part)) for part in parts]
        terms = functools.reduce(functools.partial(self.call, aten.add.Tensor), squares)
        return self._reduce(aten.sum.dim_IntList, terms, request, whole), True

    def pad(self, groups: list[tuple[dict[int, Node], bool]]) -> None:
        """Give the partial results of each group one length, all in one kernel."""
        padded = []
        for group, is_squares in groups:
            length = max(partial.meta["val"].numel() for partial in group.values())
            for partial in group.values():
                flat = self.call(aten.reshape.default, partial, [-1])
                if missing := length - flat.meta["val"].numel():
                    filler = 0.0 if is_squares else -math.inf
                    flat = self.call(aten.constant_pad_nd.default, flat, [0, missing], filler)
                padded.append(flat)
        results = iter(self.in_one_kernel(padded) if padded else ())
        for group, _ in groups:
            group.update({index: next(results) for index in group})

    def finish(self, partials: list[Node], is_squares: bool, device: torch.device) -> Node:
        rows = self.call(aten.reshape.default, self.cat(partials), [len(partials), -1])
        if is_squares:
            found = self.call(aten.sqrt.default, self.call(aten.sum.dim_IntList, rows, [1]))
        else:
            found = self.call(aten.amax.default, rows, [1])
        found = self.cast(found, self.widest(device))
        if found.meta["val"].device != device:
            found = self.call(prims.device_put.default, found, device, True)
        return found

    def _column(self, node: Node) -> Node:
        dim = 1 if rule_of(node).form is Form.CONVOLUTION else -1
        column = self.call(aten.select.int, node, dim, 0)
        size = static_numel(column)
        if size and size % _SHORTEST_ROW == 0 and _launches_kernels(column):
            column = self.call(aten.abs.default, column)  # dense, so that it can be reshaped
            return self.call(aten.reshape.default, column, [-1, _SHORTEST_ROW])
        return column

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
        value = node.meta["val"]
        dim = _innermost_first(value)[-1]
        if (static_numel(node) or 0) < _WORTH_STREAMS or value.shape[dim] % _STREAMS:
            return [node]
        length = value.shape[dim] // _STREAMS
        starts = range(0, value.shape[dim], length)
        return [self.call(aten.slice.Tensor, node, dim, start, start + length) for start in starts]

    def _square(self, node: Node) -> Node:
        return self.call(aten.mul.Tensor, node, node)

    def _reduce(self, op: Any, node: Node, request: Request, whole: bool) -> Node:
        value, size = node.meta["val"], static_numel(node)
        if whole or has_free_unbacked_symbols(value):
            return self.call(op, node, list(range(value.dim())), True)
        if not request.column and _can_wait(node, request):
            return node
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
            self.call(aten.sqrt.default, self.call(aten.sum.default, self._square(terms)))
            for terms in (node, self.call(aten.mul.Tensor, node, factor))
        )
        overflowed = self.call(aten.eq.Scalar, plain, torch.inf)
        rescued = self.call(aten.div.Tensor, small, factor)
        found = self.call(aten.where.self, overflowed, rescued, plain)
        return self.call(aten.unsqueeze.default, found, 0)


def _shrink_factor(dtype: torch.dtype) -> float:
    """A power of two that takes any finite value to where sums of its square cannot overflow."""
    return 2.0 ** -(math.frexp(torch.finfo(dtype).max)[1] // 2 + 24)


def _is_read_whole(node: Node, request: Request) -> bool:
    if _launches_kernels(node):
        return False
    if request.column or (static_numel(node) or math.inf) <= _SMALL:
        return True
    rule = rule_of(node)
    copies = rule.form is Form.MOVE and rule.risk is Risk.NONE
    return node.target is operator.getitem or not (copies or rule.form is Form.ELEMENTWISE)


def _can_wait(node: Node, request: Request) -> bool:
    """Whether a tensor is small enough to be read whole when the readings are finished."""
    value, size = node.meta["val"], static_numel(node)
    if size is None or not _padded_length(node):
        return False
    return value.shape[-1] in (1, size) or (request.norm and size <= _SMALL)


def _innermost_first(value: torch.Tensor) -> list[int]:
    """The dimensions in the order of memory, which is not their own under channels_last."""
    dims, strides = list(reversed(range(value.dim()))), value.stride()
    if all(isinstance(stride, int) for stride in strides):
        dims.sort(key=strides.__getitem__)
    return dims
