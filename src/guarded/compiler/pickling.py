"""Store a graph with what blame reads of it, so that a warm start need not trace it again."""

import functools
import io
import operator
import pickle
import sys
from typing import Any, NamedTuple

import torch
from torch._dynamo.source import ConstantSource
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate, map_arg

# The rest is the compiler's own, and some of it holds the user's functions and real tensors.
_META = frozenset(
    (
        "custom",
        "desc",
        "from_node",
        "fwd_nn_module_stack",
        "nn_module_stack",
        "original_aten",
        "partitioner_tag",
        "seq_nr",
        "stack_trace",
        "val",
    )
)


class _Use:
    def __init__(self, node: Node) -> None:
        self.name = node.name


class _Symbol(NamedTuple):
    expression: str
    hint: int | None


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    with unset_fake_temporarily():
        _Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    with unset_fake_temporarily():
        return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is FakeTensor:
            if value.layout is not torch.strided or value.is_nested:
                raise pickle.PicklingError(f"a tensor with layout {value.layout}")
            shape = tuple(map(_size, value.shape))
            static = all(isinstance(size, int) for size in (*shape, *value.stride()))
            return shape, value.stride() if static else None, value.dtype, value.device
        return kind.__name__ if kind in (torch.SymInt, torch.SymFloat, torch.SymBool) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, GraphModule):
            return _graph_module, _parts(value)
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _operator, (str(value),)
        if isinstance(value, HigherOrderOperator):
            return _operator, (f"{value.namespace}.{value.name()}",)
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            return _module_class, (value.__module__, value.__qualname__)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Symbolic sizes come back as symbols of their own, with the sizes they were traced at."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.known: dict[Any, Any] = {}
        self.shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shapes)

    def persistent_load(self, key: Any) -> Any:
        if key not in self.known:
            self.known[key] = self._make(key)
        return self.known[key]

    def _make(self, key: Any) -> Any:
        if isinstance(key, str):
            return getattr(self.shapes, f"create_unbacked_{key.lower()}")()
        if isinstance(key, _Symbol):
            if key.hint is None or key.hint < 2:
                return self.shapes.create_unbacked_symint()
            source = ConstantSource(f"size_{len(self.known)}")
            symbol = self.shapes.create_symbol(key.hint, source, DimDynamic.DYNAMIC)
            return self.shapes.create_symintnode(symbol, hint=key.hint)
        shape, strides, dtype, device = key
        shape = [size if isinstance(size, int) else self.persistent_load(size) for size in shape]
        with self.mode:
            if strides is None:
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _size(size: Any) -> int | _Symbol:
    return size if isinstance(size, int) else _Symbol(str(size), size.node.hint)


def _parts(gm: GraphModule) -> tuple[list[Any], dict[str, Any]]:
    nodes, attributes = [], {}
    for node in gm.graph.nodes:
        meta = {key: value for key, value in node.meta.items() if key in _META}
        arguments = map_arg((node.args, node.kwargs), _Use)  # type: ignore[arg-type]
        nodes.append((node.op, node.target, node.name, arguments, meta))
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = operator.attrgetter(node.target)(gm)
    return nodes, attributes


def _graph_module(entries: list[Any], attributes: dict[str, Any]) -> GraphModule:
    graph = Graph()
    nodes: dict[str, Node] = {}

    def resolve(value: Any) -> Any:
        return nodes[value.name] if type(value) is _Use else value

    for op, target, name, arguments, meta in entries:
        args, kwargs = map_aggregate(arguments, resolve)
        node = nodes[name] = graph.create_node(op, target, args, kwargs, name)
        node.name, node.meta = name, meta
    return _LazyGraphModule(attributes, graph)


@functools.cache
def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _module_class(module: str, name: str) -> Any:
    """A class that was defined inside a function is known by its name alone."""
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        namespace = {"__module__": module, "__qualname__": name}
        return type(name.rpartition(".")[2], (torch.nn.Module,), namespace)
