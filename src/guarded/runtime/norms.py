"""The norms of tensors on this rank: accurate, and finite whenever the elements are."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from guarded.compiler import private
from guarded.devices import moved, widest_dtype
from guarded.passes.readings import in_memory_order, norm_of, real_elements

NARROW = {torch.float32, torch.bfloat16, torch.float16}
_ROW = 1024  # the CPU adds squares one after another, so longer rows lose digits
_SMALL = 4 * _ROW  # up to this many elements, a copy in float64 costs less than cutting rows
_CHEAP = 2**14  # elements; one launch for a copy of these costs less than a norm of their own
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
    if _are_alike(tensors) and tensors[0].device == device:
        return _norms_of_alike(list(tensors), p).to(wide)
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        elements = tensor if _is_plain(tensor) else _elements(tensor, p)
        groups[elements.device, elements.dtype][index] = elements
    found = [
        moved(_norms_of_alike(list(some.values()), p), device, wide) for some in groups.values()
    ]
    if len(found) == 1:
        return found[0]
    places = [index for group in groups.values() for index in group]
    by_place = dict(zip(places, torch.cat(found).unbind(), strict=True))
    return torch.stack([by_place[index] for index in range(len(tensors))])


def total_of(norms: Tensor, p: float, narrow: bool) -> Tensor:
    """The norm of norms, as a vector of one. `narrow` ones, of float32 or less, cannot overflow."""
    if narrow and p == 2 and norms.dtype is torch.float64 and (norms.is_cpu or norms.is_cuda):
        return vector_norm(norms, dim=0, keepdim=True)  # type: ignore[no-any-return]
    return norm_of(norms, p).unsqueeze(0)


def are_narrow(tensors: Sequence[Tensor]) -> bool:
    return {tensor.dtype for tensor in tensors} <= NARROW


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.dtype in NARROW and tensor.layout is torch.strided


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    """Plain, of one dtype and on one device, as the gradients of most models are."""
    return (
        _is_plain(tensors[0])
        and len(set(map(type, tensors))) == 1
        and len({tensor.dtype for tensor in tensors}) == 1
        and len({tensor.layout for tensor in tensors}) == 1
        and len(set(map(Tensor.get_device, tensors))) == 1  # twice as fast as `.device`
    )


def _elements(tensor: Tensor, p: float) -> Tensor:
    elements = real_elements(tensor)
    if tensor.is_complex() and p != 2:
        elements = torch.view_as_complex(elements)
    if p < 0 and tensor.layout != torch.strided and elements.numel() < tensor.numel():
        return elements.new_zeros(1)  # the zeros that are not stored decide such a norm
    return elements


def _norms_of_alike(tensors: list[Tensor], p: float) -> Tensor:
    first = tensors[0]
    if first.dtype in NARROW and first.is_cuda and p in (1, 2, math.inf):
        return _norms_on_cuda(tensors, p)
    is_small = first.is_cpu and max(map(Tensor.numel, tensors)) <= _SMALL
    if first.dtype in NARROW and is_small and p in (1, 2):
        return torch.stack(private.foreach_norm(tensors, p, dtype=torch.float64))
    if first.dtype in NARROW and first.is_cpu and p == 2:
        norms = _norms_by_rows(tensors)
        if _SMALLEST_SAFE_NORM < sum(norms.tolist()) < math.inf:  # on the CPU, a read is no wait
            return norms
    return torch.stack([norm_of(tensor, p) for tensor in tensors])


def _norms_on_cuda(tensors: list[Tensor], p: float) -> Tensor:
    """One kernel takes a list, and widens each element as it reads it. But if one tensor has gaps,
    torch takes them all one by one, and makes a float64 copy of each."""
    if not all(map(Tensor.is_contiguous, tensors)):
        views = map(in_memory_order, tensors)
        tensors = [view.contiguous() if view.numel() <= _CHEAP else view for view in views]
    elif p != math.inf or all(map(Tensor.numel, tensors)):
        return torch.stack(private.foreach_norm(tensors, p, dtype=torch.float64))
    fits = [t.is_contiguous() and t.numel() > 0 for t in tensors]  # an empty one has no maximum
    dense = list(itertools.compress(tensors, fits))
    found = iter(private.foreach_norm(dense, p, dtype=torch.float64) if dense else ())
    pairs = zip(tensors, fits, strict=True)
    return torch.stack([next(found) if fit else norm_of(tensor, p) for tensor, fit in pairs])


def _norms_by_rows(tensors: list[Tensor]) -> Tensor:
    """One pass at the speed of memory: short rows in float32, and all their totals in float64."""
    terms = [_terms(tensor) for tensor in tensors]
    squares = torch.cat(terms).double().square_()
    lengths = torch.tensor([some.shape[0] for some in terms], device=squares.device)
    return torch.segment_reduce(squares, "sum", lengths=lengths, unsafe=True, initial=0).sqrt_()


def _terms(tensor: Tensor) -> Tensor:
    """A short vector with the same norm."""
    size = tensor.numel()
    tensor = in_memory_order(tensor)
    if size <= _SMALL:
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)
    if rest := size % _ROW:
        flat = tensor.reshape(-1)
        return torch.cat([_terms(flat[:-rest]), flat[-rest:]])
    return vector_norm(tensor.reshape(-1, _ROW), dim=1, dtype=torch.float32)  # type: ignore[no-any-return]
