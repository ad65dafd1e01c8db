"""The norms of tensors on this rank: accurate, and finite whenever the elements are."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from guarded.compiler import private
from guarded.passes.readings import real_elements, widest_dtype
from guarded.records.verdict import reads_at_once

NARROW = {torch.float32, torch.bfloat16, torch.float16}
_KIND = operator.attrgetter("device", "dtype", "layout")
_SMALL = 2**16  # elements
_ROW = 1024  # the CPU adds squares one after another, so longer rows lose digits
_SMALLEST_SAFE_NORM = 1e-12  # below this, squares may have underflowed in float32


def main_device(tensors: Sequence[Tensor]) -> torch.device:
    """Where the results for these tensors are gathered: the first accelerator, if there is one."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return torch.device("cpu")


def norms_of(tensors: Sequence[Tensor], p: float, device: torch.device) -> Tensor:
    """A vector with the p-norm of each tensor, or of its local shard, in the widest dtype."""
    wide = widest_dtype(device)
    if not tensors:
        return torch.zeros(0, dtype=wide, device=device)
    if torch.compiler.is_compiling():
        return torch.stack([norm_of(_elements(t, p), p).to(device, wide) for t in tensors])
    first = tensors[0]
    if (
        set(map(type, tensors)) == {Tensor}
        and set(map(_KIND, tensors)) == {(device, first.dtype, torch.strided)}
        and first.dtype in NARROW
    ):
        return _norms_of_alike(list(tensors), p).to(wide)
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]]
    groups = defaultdict(lambda: ([], []))
    for index, tensor in enumerate(tensors):
        if (
            type(tensor) is not Tensor
            or tensor.dtype not in NARROW
            or tensor.layout != torch.strided
        ):
            tensor = _elements(tensor, p)
        indices, members = groups[tensor.device, tensor.dtype]
        indices.append(index)
        members.append(tensor)
    found = [
        _norms_of_alike(members, p).to(device, wide, non_blocking=device.type != "cpu")
        for _, members in groups.values()
    ]
    if len(found) == 1:
        return found[0]
    places = [index for indices, _ in groups.values() for index in indices]
    by_place = dict(zip(places, torch.cat(found).unbind(), strict=True))
    return torch.stack([by_place[index] for index in range(len(tensors))])


def norm_of(tensor: Tensor, p: float) -> Tensor:
    """The p-norm of a dense real tensor, from operators that compilers and lazy devices keep."""
    wide = tensor.to(widest_dtype(tensor.device))
    if not tensor.numel():
        return wide.sum() + (math.inf if p < 0 else 0.0)  # what leaves a total as it is
    if p == 2 and tensor.dtype is not wide.dtype and wide.dtype is torch.float64:
        return (wide * wide).sum().sqrt()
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


def total_of(norms: Tensor, p: float, narrow: bool) -> Tensor:
    """The norm of norms, as a vector of one. `narrow` ones, of float32 or less, cannot overflow."""
    if narrow and p == 2 and norms.dtype is torch.float64 and (norms.is_cpu or norms.is_cuda):
        return vector_norm(norms, dim=0, keepdim=True)  # type: ignore[no-any-return]
    return norm_of(norms, p).unsqueeze(0)


def are_narrow(tensors: Sequence[Tensor]) -> bool:
    return {tensor.dtype for tensor in tensors} <= NARROW


def _elements(tensor: Tensor, p: float) -> Tensor:
    elements = real_elements(tensor)
    if tensor.is_complex() and p != 2:
        wide = elements.to(widest_dtype(elements.device))
        elements = torch.hypot(wide[..., 0], wide[..., 1])
    if p < 0 and tensor.layout != torch.strided and elements.numel() < tensor.numel():
        return elements.new_zeros(1)  # the zeros that are not stored decide such a norm
    return elements


def _norms_of_alike(tensors: list[Tensor], p: float) -> Tensor:
    first = tensors[0]
    # Under the test clock a CPU does as a GPU would, where that does not copy much.
    as_on_a_gpu = first.is_cuda or (
        first.is_cpu
        and not reads_at_once(first.device)
        and max(map(Tensor.numel, tensors)) <= _SMALL
    )
    if first.dtype in NARROW and as_on_a_gpu and p in (1, 2):
        return torch.stack(private.foreach_norm(tensors, p, dtype=torch.float64))
    if first.dtype in NARROW and first.is_cpu and p == 2:
        norms = _norms_by_rows(tensors)
        if _SMALLEST_SAFE_NORM < sum(norms.tolist()) < math.inf:  # on the CPU, a read is no wait
            return norms
    return torch.stack([norm_of(tensor, p) for tensor in tensors])


def _norms_by_rows(tensors: list[Tensor]) -> Tensor:
    """One pass at the speed of memory: short rows in float32, and all their totals in float64."""
    terms = [_terms(tensor) for tensor in tensors]
    squares = torch.cat(terms).double().square_()
    lengths = torch.tensor([some.shape[0] for some in terms], device=squares.device)
    return torch.segment_reduce(squares, "sum", lengths=lengths, unsafe=True, initial=0).sqrt_()


def _terms(tensor: Tensor) -> Tensor:
    """A short vector with the same norm."""
    size = tensor.numel()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if size <= 4 * _ROW:
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)
    if rest := size % _ROW:
        flat = tensor.reshape(-1)
        return torch.cat([_terms(flat[:-rest]), flat[-rest:]])
    return vector_norm(tensor.reshape(-1, _ROW), dim=1, dtype=torch.float32)  # type: ignore[no-any-return]
