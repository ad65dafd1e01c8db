"""The norm of each weight and of its update, taken on the device once in many steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from guarded.compiler import private
from guarded.passes.readings import in_memory_order, real_elements, stored
from guarded.runtime.norms import norms_of

# A copy of all weights could be what runs a job out of memory, so of each only so many are kept.
_MOST_KEPT = 2**14
# The norm of a larger weight is estimated too: to read a recommender's tables would outlast a step.
_MOST_READ = 2**27


class Update:
    """Made before an optimizer's step, and measured after it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(filter(_is_readable, parameters))
        self._before = [_spread(_flat(p))[0].clone() for p in self.parameters]

    def measure(self, device: torch.device) -> tuple[Tensor, list[Sequence[float]]]:
        """Two rows, of this rank's shards: the norm of each weight, and that of its update.

        Where only some elements were read, a norm must still be multiplied by its factor.
        """
        whole = list(map(_flat, self.parameters))
        kept = list(map(_spread, whole))
        read = [(w, 1.0) if len(w) <= _MOST_READ else k for w, k in zip(whole, kept, strict=True)]
        (after, of_updates), (sizes, of_sizes) = zip(*kept, strict=True), zip(*read, strict=True)
        private.foreach_add_(self._before, after, alpha=-1)
        rows = [norms_of(tensors, 2, device) for tensors in (sizes, self._before)]
        return torch.stack(rows), [of_sizes, of_updates]


def _is_readable(parameter: Tensor) -> bool:
    """Not one that is frozen, has no values yet, or keeps them in a form of its own."""
    kind = type(parameter)
    is_known = kind is Tensor or issubclass(kind, nn.Parameter) or hasattr(parameter, "device_mesh")
    if not is_known or nn.parameter.is_lazy(parameter):
        return False
    is_dense = parameter.layout is torch.strided
    return parameter.requires_grad and is_dense and type(stored(parameter)) is Tensor


def _flat(parameter: Tensor) -> Tensor:
    return in_memory_order(real_elements(parameter)).reshape(-1)


def _spread(flat: Tensor) -> tuple[Tensor, float]:
    """Some elements from all rows and columns, and the factor by which their norm falls short."""
    count = flat.shape[0]
    if count <= _MOST_KEPT:
        return flat, 1.0
    stride = math.ceil(count / _MOST_KEPT)
    while math.gcd(stride, count) != 1:
        stride += 1
    return flat[::stride], math.sqrt(count / math.ceil(count / stride))


def by_module(
    parameters: Sequence[Tensor], norms: Sequence[float], owners: dict[int, str], p: float = 2
) -> dict[str, float]:
    """The p-norm of each module, from those of its parameters. `owners` is by their ids."""
    totals: dict[str, float] = defaultdict(float)
    for parameter, norm in zip(parameters, norms, strict=False):
        if (name := owners.get(id(parameter))) is not None:
            total = totals[name]
            totals[name] = math.hypot(total, norm) if p == 2 else _joined_norm(total, norm, p)
    return totals


def _joined_norm(first: float, second: float, p: float) -> float:
    largest = max(first, second)
    if not 0 < first + second < math.inf:
        return first + second
    return float(largest * ((first / largest) ** p + (second / largest) ** p) ** (1 / p))


def has_shards(parameters: Sequence[Tensor]) -> bool:
    """Asks no process group, so it still works when those have been destroyed."""
    return any(not kind.is_replicate() for p in parameters for kind in getattr(p, "placements", ()))


def shards_by_group(parameters: Sequence[Tensor]) -> dict[Any, list[float]]:
    """For each process group that shares some of the parameters out, a 1 for each of those."""
    found: dict[Any, list[float]] = {}
    for index, parameter in enumerate(parameters):
        for dim, placement in enumerate(getattr(parameter, "placements", ())):
            if not placement.is_replicate():
                group = parameter.device_mesh.get_group(dim)  # type: ignore[attr-defined]
                found.setdefault(group, [0.0] * len(parameters))[index] = 1.0
    return found


def of_all_shards(norms: Tensor, shards: dict[Any, Tensor]) -> Tensor:
    """The norms of whole tensors, a column for each, from those of this rank's shards."""
    squares = norms.square()
    for group, is_shared in shards.items():
        total = squares.clone()
        dist.all_reduce(total, group=group)
        squares = torch.where(is_shared, total, squares)
    return squares.sqrt()
