"""The arguments of operators and the inputs of graphs, as JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from guarded.compiler.private import OpOverload
from guarded.files.faults import operators
from guarded.files.faults.tensors import DTYPES, TensorTable, dtype_name

_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.layout | torch.memory_format)
}


def encode(value: Any, tensors: TensorTable) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, list):
        return [encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), tensors)}
    if isinstance(value, Node):
        return {"node": value.name}
    if isinstance(value, Tensor):
        return {"tensor": tensors.add(value)}
    if isinstance(value, dict):
        return {"dict": {str(key): encode(item, tensors) for key, item in value.items()}}
    if isinstance(value, slice):
        return {"slice": encode([value.start, value.stop, value.step], tensors)}
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag], tensors)}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.layout | torch.memory_format):
        return {"constant": str(value)}
    if isinstance(value, OpOverload):
        return {"operator": str(value)}
    # A generator, a subgraph or the like. Only operators whose results are stored take one.
    return {"opaque": type(value).__name__}


def decode(value: Any, tensors: Sequence[Tensor], nodes: Mapping[str, Node]) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors, nodes) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    match kind:
        case "float":
            return float(content)
        case "tuple":
            return tuple(decode(content, tensors, nodes))
        case "node":
            return nodes[content]
        case "tensor":
            return tensors[content]
        case "dict":
            return {key: decode(item, tensors, nodes) for key, item in content.items()}
        case "slice":
            return slice(*decode(content, tensors, nodes))
        case "complex":
            return complex(*decode(content, tensors, nodes))
        case "dtype":
            return DTYPES[content]
        case "device":
            return torch.device("cpu")
        case "constant":
            return _CONSTANTS[content]
        case "operator":
            return operators.find(content) or operators.Recorded(content)
        case "opaque":
            return None
    raise ValueError(f"unknown kind of value {kind!r}")
