"""Find the tensors in what a call is given, and in what it returns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DEEPEST = 8  # containers may hold themselves
_PLAIN = frozenset((type(None), bool, int, float, str))


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in nested sequences, mappings and dataclasses."""
    if isinstance(value, (list, tuple)):
        items = value
    elif isinstance(value, Tensor):
        return [value]
    elif isinstance(value, Mapping):
        items = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        items = [getattr(value, name, None) for name in value.__dataclass_fields__]
    else:
        return []
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) not in _PLAIN and depth < _DEEPEST:
            found += tensors_in(item, depth + 1)
    return found


def tensors_of_result(result: Any) -> list[Tensor]:
    """Also looks into a result that is an object of its own kind, such as a distribution."""
    if isinstance(result, Tensor):
        return [result]
    found = tensors_in(result)
    if found or isinstance(result, torch.nn.Module):
        return found
    return tensors_in(list(getattr(result, "__dict__", {}).values()))


def holds_a_nan(result: Any, depth: int = 0) -> bool:
    """Among its Python numbers and NumPy arrays, which are on the host already."""
    if isinstance(result, float | np.floating | np.ndarray):
        return np.asarray(result).dtype.kind == "f" and bool(np.isnan(result).any())
    items = result.values() if isinstance(result, Mapping) else result
    if depth >= _DEEPEST or not isinstance(result, list | tuple | Mapping):
        return False
    return any(
        math.isnan(item) if type(item) is float else holds_a_nan(item, depth + 1) for item in items
    )
