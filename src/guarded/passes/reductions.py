"""Build the readings of many tensors from operators that Inductor fuses into its own kernels.

A reduction to one number costs two kernels on a GPU. So each tensor is only reduced along its
last dimensions, which fuses with the kernel that produces it, and all partial results of one
shape are finished together.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from guarded.passes.operators import Form, rule_of
from guarded.passes.readings import norm, pack, shrink_factor, widest_dtype
from guarded.passes.values import behind_views, static_numel

aten, prims = torch.ops.aten, torch.ops.prims

_SHORTEST_ROW = 128
_SMALL = 4096  # up to this many elements need no reduction of their own
_FLOAT16_ROUNDS_TO_INF = 65520.0


@torch.library.custom_op("guarded::sparse_norm", mutates_args=())
def _sparse_norm(tensor: torch.Tensor) -> torch.Tensor:
    """A fake sparse tensor does not know how many values it has, so this cannot be traced."""
    return pack([norm(tensor)])


@_sparse_norm.register_fake
def _(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(1, dtype=widest_dtype(tensor.device), device=tensor.device)


@dataclasses.dataclass(frozen=True)
class Request:
    node: Node
    norm: bool = False  # the 2-norm, not the largest magnitude
    column: bool = False  # of one column or channel only


def build_readings(graph: Graph, requests: Sequence[Request]) -> tuple[Node, list[int]]:
    """Add a vector of readings before the output. Also returns the request behind each entry."""
    builder = Builder(graph, requests[0].node.meta["val"].fake_mode)
    devices = [request.node.meta["val"].device for request in requests]
    device = next((d for d in devices if d.type != "cpu"), devices[0])
    groups: dict[tuple[Any, ...], list[tuple[int, Node]]] = defaultdict(list)
    for index, request in enumerate(requests):
        node = request.node if request.column else behind_views(request.node)
        with builder.after(node):
            partial, is_squares = builder.partial(node, request)
        value = partial.meta["val"]
        shape = index if has_free_unbacked_symbols(value) else str(value.shape)
        groups[is_squares, value.dtype, value.device, shape].append((index, partial))
    with graph.inserting_before(graph.output_node()):
        pieces = [
            builder.finish([partial for _, partial in group], key[0], device)
            for key, group in groups.items()
        ]
        vector = builder.cat(pieces)
    return vector, [index for group in groups.values() for index, _ in group]


class Builder:
    """Adds nodes together with their fake values."""

    def __init__(self, graph: Graph, fake_mode: Any) -> None:
        self.graph, self.fake_mode = graph, fake_mode

    def call(self, op: Any, *args: Any) -> Node:
        node = self.graph.call_function(op, args)
        with self.fake_mode:
            node.meta["val"] = op(*map_arg(args, lambda arg: arg.meta["val"]))
        return node

    @contextlib.contextmanager
    def after(self, node: Node) -> Iterator[None]:
        """Read a value at once, so that no probe keeps it alive."""
        following = node.next
        while following.op == "placeholder":
            following = following.next
        with self.graph.inserting_before(following):
            yield

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = node.meta["val"].dtype is dtype
        return node if same else self.call(prims.convert_element_type.default, node, dtype)

    def cat(self, nodes: list[Node]) -> Node:
        return nodes[0] if len(nodes) == 1 else self.call(aten.cat.default, nodes)

    def partial(self, node: Node, request: Request) -> tuple[Node, bool]:
        """Partial sums of squares or partial peaks, and which of the two they are."""
        if node.meta["val"].is_sparse:
            return self.call(torch.ops.guarded.sparse_norm.default, node), False
        node = self._real(self._column(node) if request.column else node)
        value = node.meta["val"]
        wide = widest_dtype(value.device)
        if not value.dim():
            node = self.call(aten.unsqueeze.default, node, 0)
        # A maximum is an error on a tensor that turns out to be empty. A sum is not.
        if not request.norm and not has_free_unbacked_symbols(value):
            node = self._magnitude(node)
            return self._reduce(aten.amax.default, node), False
        node = self.cast(self._magnitude(node) if value.dtype is torch.float16 else node, wide)
        if wide is torch.float64 and value.dtype is not wide:
            return self._reduce(aten.sum.dim_IntList, self._square(node)), True
        return self._norm_without_headroom(node), False

    def finish(self, partials: list[Node], is_squares: bool, device: torch.device) -> Node:
        rows = self.call(aten.reshape.default, self.cat(partials), [len(partials), -1])
        if is_squares:
            found = self.call(aten.sqrt.default, self.call(aten.sum.dim_IntList, rows, [1]))
        else:
            found = self.call(aten.amax.default, rows, [1])
        found = self.cast(found, widest_dtype(device))
        if found.meta["val"].device != device:
            found = self.call(prims.device_put.default, found, device, True)
        return found

    def _column(self, node: Node) -> Node:
        dim = 1 if rule_of(node).form is Form.CONVOLUTION else -1
        column = self.call(aten.select.int, node, dim, 0)
        size = static_numel(column)
        if size and size % _SHORTEST_ROW == 0:
            column = self.call(aten.abs.default, column)  # dense, so that it can be reshaped
            return self.call(aten.reshape.default, column, [-1, _SHORTEST_ROW])
        return column

    def _real(self, node: Node) -> Node:
        if node.meta["val"].is_complex() and _is_conjugated(node):
            node = self.call(aten._conj.default, node)
            with self.fake_mode:
                node.meta["val"] = node.meta["val"].resolve_conj()
        if node.meta["val"].is_complex():
            node = self.call(aten.view_as_real.default, node)
        return node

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

    def _square(self, node: Node) -> Node:
        return self.call(aten.mul.Tensor, node, node)

    def _reduce(self, op: Any, node: Node) -> Node:
        value, size = node.meta["val"], static_numel(node)
        if has_free_unbacked_symbols(value):
            return self.call(op, node, list(range(value.dim())), True)
        already_reduced = isinstance(value.shape[-1], int) and value.shape[-1] == 1
        if size is not None and size <= _SMALL and (value.dim() == 1 or already_reduced):
            return node
        dims, row = [], 1
        for dim in reversed(range(value.dim())):
            dims.append(dim)
            row *= value.shape[dim] if isinstance(value.shape[dim], int) else _SHORTEST_ROW
            if row >= _SHORTEST_ROW:
                break
        return self.call(op, node, sorted(dims), True)

    def _norm_without_headroom(self, node: Node) -> Node:
        """With no wider type to square in, sum a second time at a smaller scale."""
        factor = shrink_factor(node.meta["val"].dtype)
        plain, small = (
            self.call(aten.sqrt.default, self.call(aten.sum.default, self._square(terms)))
            for terms in (node, self.call(aten.mul.Tensor, node, factor))
        )
        overflowed = self.call(aten.eq.Scalar, plain, torch.inf)
        rescued = self.call(aten.div.Tensor, small, factor)
        found = self.call(aten.where.self, overflowed, rescued, plain)
        return self.call(aten.unsqueeze.default, found, 0)


def _is_conjugated(node: Node) -> bool:
    """The recorded value of a view has lost the bit, so follow the views back."""
    flipped = False
    while getattr(node.target, "is_view", False):
        flipped ^= node.target is aten._conj.default
        node = node.all_input_nodes[0]
    return bool(flipped != node.meta["val"].is_conj())
