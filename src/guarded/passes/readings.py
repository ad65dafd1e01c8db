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
from guarded.devices import LAZY_DEVICES, moved, widest_dtype
from guarded.passes.values import can_be_non_finite

_PIECE = 2**21  # elements; 16 MiB in float64


def stored(tensor: Tensor) -> Tensor:
    """The elements on this rank as a dense view. Not coalesced: on a GPU that would wait."""
    tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
    if tensor.is_sparse:
        return private.sparse_values(tensor)  # type: ignore[no-any-return]
    return tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor


def real_elements(tensor: Tensor) -> Tensor:
    """A dense real tensor with the same norm, and non-finite if `tensor` is."""
    tensor = stored(tensor.detach().coalesce() if tensor.is_sparse else tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that can be flattened without a copy, also under channels_last."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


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
    return norm_of(real_elements(value), 2)


def norm_of(tensor: Tensor, p: float) -> Tensor:
    """The p-norm of a dense tensor, from operators that compilers and lazy devices keep."""
    if not (_runs_eagerly(tensor) and tensor.numel() > _PIECE):
        return _norm_of_a_piece(tensor, p)
    if p == math.inf and not tensor.is_complex():
        return torch.maximum(tensor.amax(), -tensor.amin()).abs().to(widest_dtype(tensor.device))
    # With no compiler to fuse them, the wide values and their powers are tensors in memory.
    dim = max(range(tensor.dim()), key=tensor.size)
    pieces = tensor.split(max(1, tensor.size(dim) * _PIECE // tensor.numel()), dim)
    norms = torch.stack([norm_of(piece, p) for piece in pieces])
    return norms.sum() if p == 0 else _norm_of_a_piece(norms, p)


def _runs_eagerly(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    return tensor.device.type not in LAZY_DEVICES


def _norm_of_a_piece(tensor: Tensor, p: float) -> Tensor:
    if tensor.is_complex():
        tensor = torch.hypot(*torch.view_as_real(tensor).to(widest_dtype(tensor.device)).unbind(-1))
    wide = tensor.to(widest_dtype(tensor.device))
    if p == 2 and tensor.dtype is not wide.dtype and wide.dtype is torch.float64:
        return (wide * wide).sum().sqrt()
    if not tensor.numel():
        return wide.sum() + (math.inf if p < 0 else 0.0)  # what leaves a total as it is
    if p == 0:
        return (wide != 0).sum().to(wide.dtype)
    sizes = wide.abs()
    if p == 1:
        return sizes.sum()
    extreme = sizes.max() if p > 0 else sizes.min()
    if math.isinf(p):
        return extreme
    unit = extreme.masked_fill(extreme / extreme != 1, 1)  # unless it is 0 or not finite
    return (sizes / unit).pow(p).sum().pow(1 / p) * unit


def pack(readings: Sequence[Tensor | None]) -> Tensor:
    """One vector from 0-dim readings. A value with nothing to read counts as 0."""
    devices = [reading.device for reading in readings if reading is not None]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    dtype = widest_dtype(device)
    zero = torch.zeros((), dtype=dtype, device=device)
    found = [zero if r is None else moved(r, device, dtype) for r in readings]
    return torch.stack(found) if found else zero.expand(0)
