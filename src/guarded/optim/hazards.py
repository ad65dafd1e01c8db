"""The ways in which an update makes a NaN from finite gradients, and the search for one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.blame.finding import Finding
from guarded.compiler.private import pytree, version_of
from guarded.fault import kind_of
from guarded.passes.readings import stored
from guarded.passes.values import can_be_non_finite
from guarded.records import streams
from guarded.runtime.norms import main_device, norms_of

LEAST_FLOAT16 = 2.0**-25  # anything smaller rounds to 0
LEAST_SCALE = 2.0**-40  # float16 gradients are all 0 long before, and soon 1 / scale overflows

Names = Callable[[], dict[int, str]]
_Norms = list[tuple[list[int], Tensor]]  # by device: the places of some tensors, and their norms


def norm_limit(optimizers: Sequence[Optimizer]) -> float | None:
    """The gradient norm from which a square can overflow float32 in an optimizer's state."""
    squaring = (o for o in optimizers if "eps" in o.defaults and "ns_steps" not in o.defaults)
    dtypes = {p.dtype for o in squaring for group in o.param_groups for p in group["params"]}
    return math.sqrt(torch.finfo(torch.float32).max) if dtypes - {torch.float64} else None


def too_large(name: str, norm: float) -> Finding:
    why = f"its gradient has a norm of {norm:.3g}, whose square overflows the optimizer's state"
    return Finding("optimizer", "inf", tensor=name, why=f"{why}; pass max_norm= to clip it")


def scale_has_decayed(name: str, scale: float) -> Finding:
    why = (
        f"the loss scale has fallen to {scale:.3g}, and dividing by it would overflow. Each bad "
        "batch halves it: mend their cause, lower the scaler's growth_interval, or use bfloat16"
    )
    return Finding("optimizer", "inf", tensor=name, why=why)


def infinite_among(weights: Sequence[Tensor]) -> set[int]:
    known = list(filter(can_be_read, weights))
    return {id(w) for w, norm in zip(known, _read(_norms(known)), strict=True) if math.isinf(norm)}


class Search:
    """Looks through weights and state when asked to, never in a healthy step."""

    def __init__(self) -> None:
        self.versions: list[int] = []  # of the parameters, as the last update left them
        self._start: tuple[list[int], _Norms] | None = None

    def note_start(self, parameters: Sequence[Tensor]) -> None:
        """A weight may hold an Inf on purpose, as a learnt bias with a mask in it does."""
        known = list(filter(can_be_read, parameters))
        self._start = list(map(id, known)), _norms(known)

    def first(
        self, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor], names: Names
    ) -> Finding | None:
        places = [place for optimizer in optimizers for place in _places(optimizer)]
        tensors = [tensor for *_, tensor in places]
        streams.finish_all(main_device(tensors))
        ids, at_start = self._start or ([], [])
        start = dict(zip(ids, _read(at_start), strict=True))
        pairs = zip(parameters, self.versions, strict=False)
        updated = {
            id(parameter) for parameter, version in pairs if version_of(parameter) == version
        }
        for (optimizer, group, parameter, key, _), norm in zip(
            places, _read(_norms(tensors)), strict=True
        ):
            before = start.get(id(parameter), math.inf)
            if math.isfinite(norm) or (key is None and math.isinf(norm) and math.isinf(before)):
                continue
            name = names().get(id(parameter), "a parameter")
            is_ours = id(parameter) in updated and math.isfinite(before)
            is_ours &= math.isinf(norm) or _can_make_nan(optimizer, group, parameter)
            if key is None and not is_ours:
                why = "no update wrote it; check initialisation, loading and code that sets weights"
                return Finding("parameter", kind_of(norm), tensor=name, exact=True, why=why)
            reached = "the weight" if key is None else f"the state `{key}`"
            why, op = _cure(optimizer, group, parameter, key), type(optimizer).__name__
            return Finding(
                "optimizer",
                kind_of(norm),
                op,
                name.rpartition(".")[0] or None,
                tensor=name,
                reached=reached,
                why=why,
            )
        return None


def _places(optimizer: Optimizer) -> Iterator[tuple[Optimizer, Any, Tensor, str | None, Tensor]]:
    """Each tensor to search. State comes before its weight, since bad state spoils the weight."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for key, value in (*optimizer.state.get(parameter, {}).items(), (None, parameter)):
                for tensor in pytree.tree_leaves(value):
                    if isinstance(tensor, Tensor) and can_be_read(tensor):
                        yield optimizer, group, parameter, key, tensor


def can_be_read(tensor: Tensor) -> bool:
    is_known = type(tensor) in (Tensor, torch.nn.Parameter) or hasattr(tensor, "to_local")
    return is_known and can_be_non_finite(tensor) and not tensor.is_meta


def _norms(tensors: Sequence[Tensor]) -> _Norms:
    """Kept apart by device, since a lazy device cannot gather the norms of CPU tensors."""
    places: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        places.setdefault(tensor.device, []).append(index)
    return [
        (some, norms_of([stored(tensors[index]) for index in some], 2, device))
        for device, some in places.items()
    ]


def _read(norms: _Norms) -> list[float]:
    pairs = (zip(places, values.cpu().tolist(), strict=True) for places, values in norms)
    return [value for _, value in sorted(itertools.chain(*pairs))]


def _can_make_nan(optimizer: Optimizer, group: Any, parameter: Tensor) -> bool:
    """Whether this update can put a NaN in a weight while its state stays finite.

    If not, the user wrote that NaN through `.data`, which no version counter shows.
    """
    is_plain = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    is_safe = group.get("eps") != 0 and parameter.dtype is not torch.float16
    return not (is_plain and is_safe and math.isfinite(group["lr"]))


def _cure(optimizer: Optimizer, group: Any, parameter: Tensor, key: str | None) -> str:
    name, eps = type(optimizer).__name__, group.get("eps")
    if key is not None:
        return f"the gradients overflow {name}'s state; pass max_norm=, or keep weights in float32"
    if isinstance(eps, float | int) and eps == 0:
        return f"{name} divides 0 by 0 where a gradient is 0; give it an eps above 0"
    if isinstance(eps, float) and eps < LEAST_FLOAT16 and parameter.dtype is torch.float16:
        return (
            f"{name}'s eps of {eps:g} is 0 in float16; keep the weights in float32 and use "
            "autocast, or use bfloat16, or set eps=1e-4"
        )
    return "the update overflowed, unless it was written through `.data`; check the learning rate"
