"""The reading of one tensor, as ordinary torch code.

Graphs without recorded shapes call these functions, and so do replay and the probes of eager
values. `reductions.py` builds the same arithmetic from the operators that Inductor fuses.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import private
from guarded.passes.values import can_be_non_finite


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def shrink_factor(dtype: torch.dtype) -> float:
    """A power of two that takes any finite value to where sums of its square cannot overflow."""
    return 2.0 ** -(math.frexp(torch.finfo(dtype).max)[1] // 2 + 24)


def stored(tensor: Tensor) -> Tensor:
    """The elements on this rank as a dense view. Not coalesced: on a GPU that would wait."""
    tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
    if tensor.is_sparse:
        return private.sparse_values(tensor)  # type: ignore[no-any-return]
    return tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor


def real_elements(tensor: Tensor) -> Tensor:
    """A dense real tensor with the same norm, and non-finite if `tensor` is."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor: its shard, so that no collective runs
        tensor = tensor.to_local()
    if tensor.is_nested:
        tensor = tensor.values()
    elif tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def peak(value: Any) -> Tensor | None:
    """The largest magnitude in a tensor or a sequence of them: NaN if there is one.

    A single number keeps its sign, so that the reading of a loss is the loss.
    """
    if isinstance(value, list | tuple):
        peaks = [found for found in map(peak, value) if found is not None]
        return pack(peaks).abs().max() if peaks else None
    if not can_be_non_finite(value):
        return None
    value = real_elements(value)
    if not value.numel():
        return None
    if value.numel() == 1:
        return torch.sum(value)
    if value.device.type == "lazy":  # where amin and amax force an evaluation
        return torch.max(value.abs())
    lowest, highest = value.amin(), value.amax()  # two reads, but no temporary of the same size
    return torch.maximum(highest, -lowest)


def norm(value: Any) -> Tensor | None:
    """The 2-norm, finite whenever the elements are."""
    if not isinstance(value, Tensor) or not can_be_non_finite(value):
        return None
    value = real_elements(value)
    wide: Tensor = value.to(widest_dtype(value.device))
    plain = (wide * wide).sum().sqrt()
    if wide.dtype != value.dtype and wide.dtype is torch.float64:
        return plain
    factor = shrink_factor(wide.dtype)
    rescued = (wide * factor).square().sum().sqrt() / factor
    return torch.where(plain.isinf(), rescued, plain)


def pack(readings: Sequence[Tensor | None]) -> Tensor:
    """One vector from 0-dim readings. A value with nothing to read counts as 0."""
    devices = [reading.device for reading in readings if reading is not None]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    dtype = widest_dtype(device)
    zero = torch.zeros((), dtype=dtype, device=device)
    found = [zero if r is None else r.to(device, dtype, non_blocking=True) for r in readings]
    return torch.stack(found) if found else zero.expand(0)
