"""Find the tensors in what a module takes or returns, and read each feature of them."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guarded.devices import moved
from guarded.frontends.watching import sharding
from guarded.passes import readings
from guarded.passes.values import can_be_non_finite


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of one tensor: slices of these widths along `dim`, or else all of it."""

    names: Sequence[str]
    widths: Sequence[int] = ()
    dim: int = 0


Visit = Callable[[Tensor, Features], Tensor]


def find(value: Any) -> list[tuple[Tensor, Features]]:
    """The floating tensors in a value, in the order in which `rebuild` visits them."""
    found = []

    def note(tensor: Tensor, features: Features) -> Tensor:
        found.append((tensor, features))
        return tensor

    rebuild(value, note)
    return found


def rebuild(value: Any, visit: Visit, path: str = "") -> Any:
    """Replace each floating tensor. A container is copied only if something in it changes."""
    if isinstance(value, Tensor):
        return visit(value, Features([path or "output"])) if can_be_non_finite(value) else value
    if isinstance(value, nn.Module | torch.fx.Proxy | type) or sharding.is_awaitable(value):
        return value
    if isinstance(value, Mapping):
        return _rebuild_mapping(value, visit, path)
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", range(len(value)))
        items = [
            rebuild(item, visit, _join(path or ("" if isinstance(name, str) else "output"), name))
            for name, item in zip(names, value, strict=True)
        ]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return _rebuild_object(value, visit, path)


def read(found: Sequence[tuple[Tensor | None, Features]], device: torch.device) -> Tensor:
    """One vector with the largest magnitude of each feature: NaN if it holds one."""
    dtype = readings.widest_dtype(device)
    parts = [
        moved(part, device, dtype)
        for tensor, features in found
        for part in _peaks(tensor, features, device)
    ]
    return torch.cat(parts)


def _peaks(tensor: Tensor | None, features: Features, device: torch.device) -> list[Tensor]:
    elements = None if tensor is None else readings.stored(tensor)
    if elements is None or not elements.numel():
        return [torch.zeros(len(features.names), device=device)]
    assert tensor is not None
    if not features.widths or tensor.layout is not torch.strided:
        peak = readings.peak(elements)
        assert peak is not None
        return [peak.expand(len(features.names))]
    columns = readings.real_elements(elements).abs().movedim(features.dim, 0)
    if columns.dim() > 1:
        columns = columns.amax(tuple(range(1, columns.dim())))
    parts, start = [], 0
    for width, group in itertools.groupby(features.widths):  # one kernel for features of one width
        count = len(list(group))
        block = columns[start : start + count * width].reshape(count, width)
        parts.append(block.amax(1) if width else block.new_zeros(count))
        start += count * width
    return parts


def _rebuild_mapping(value: Mapping[Any, Any], visit: Visit, path: str) -> Any:
    items = [(key, old, rebuild(old, visit, _join(path, key))) for key, old in value.items()]
    changed = {key: new for key, old, new in items if new is not old}
    if not changed:
        return value
    result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
    for key, new in changed.items():
        result[key] = new
    return result


def _rebuild_object(value: Any, visit: Visit, path: str) -> Any:
    """A dataclass, or any object with tensors as attributes, as jagged and keyed tensors are."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        attributes = getattr(value, "__dict__", {})
        fields = {name: item for name, item in attributes.items() if isinstance(item, Tensor)}
    changed: dict[str, Any] = {}
    for name, old in fields.items():
        label = name.lstrip("_")
        features = _keyed_features(value, old, path) if label in ("values", "weights") else None
        if features is not None:
            new = visit(old, features)
        else:
            new = rebuild(old, visit, path if label == "values" else _join(path, label))
        if new is not old:
            changed[name] = new
    if not changed:
        return value
    if hasattr(value, "_jt_dict"):  # a KeyedJaggedTensor's cached slices of the old tensors
        changed["_jt_dict"] = None
    result = copy.copy(value)
    for name, new in changed.items():
        object.__setattr__(result, name, new)
    return result


def _keyed_features(keyed: Any, tensor: Any, path: str) -> Features | None:
    if not can_be_non_finite(tensor) or not callable(getattr(keyed, "keys", None)):
        return None
    # A jagged tensor that has not cached its lengths would have to wait for the device.
    lengths = getattr(keyed, "length_per_key_or_none", getattr(keyed, "length_per_key", None))
    widths = lengths() if callable(lengths) else None
    dim = keyed.key_dim() if hasattr(keyed, "key_dim") else 0 if _is_jagged(keyed) else -1
    if not widths or sum(widths) != tensor.shape[dim]:
        return None
    keys = keyed.keys()
    return Features([_join(path, key) for key in keys], list(widths), dim % tensor.dim())


def _is_jagged(keyed: Any) -> bool:
    return hasattr(keyed, "lengths")


def _join(path: str, key: object) -> str:
    if isinstance(key, int):
        return f"{path}[{key}]"
    return f"{path}.{key}" if path else str(key)
