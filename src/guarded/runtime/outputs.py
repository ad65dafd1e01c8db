"""Find the tensors in what a call is given, and in what it returns."""

from collections.abc import Mapping
from typing import Any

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
