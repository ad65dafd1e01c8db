"""Drop-ins for torch's total gradient norm and its clipping."""

import math
import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import private
from guarded.devices import moved
from guarded.optim import layouts, sharing
from guarded.optim.scalars import as_scalar
from guarded.passes.readings import stored
from guarded.runtime import norms

_EPSILON = 1e-6  # as in torch


def grad_norm(
    parameters: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    process_group: Any = None,
) -> Tensor:
    """The norm of all the gradients of `parameters`, as a 0-dim tensor on their device.

    It is accumulated in float64 and returned in float32, or in float64 if a gradient is. Sharded
    gradients cost one small all-reduce. Pass `process_group` where ranks hold different
    parameters, as pipeline stages do. `foreach` is accepted as in torch, and has no effect.

    >>> weight = torch.nn.Parameter(torch.zeros(2))
    >>> weight.grad = torch.tensor([3e25, 4e25])
    >>> guarded.grad_norm([weight])
    tensor(5.0000e+25)
    """
    with torch.no_grad():
        total, gradients = _total(parameters, norm_type, error_if_nonfinite, process_group)
        return _as_result(total, gradients)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    process_group: Any = None,
) -> Tensor:
    """Scale the gradients down to `max_norm`, and return their norm as `grad_norm` does.

    If a gradient is not finite, none is changed, and the norm says so.

    >>> weight = torch.nn.Parameter(torch.zeros(2))
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> guarded.clip_grad_norm_([weight], max_norm=1.0), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    if not isinstance(max_norm, int | float):
        max_norm = as_scalar(max_norm)
    elif not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    with torch.no_grad():
        total, gradients = _total(parameters, norm_type, error_if_nonfinite, process_group)
        # Not `where`, which would leave a lazy device.
        factor = excess(total, max_norm).reciprocal().masked_fill_(is_non_finite(total), 1)
        multiply_(gradients, factor)
        return _as_result(total, gradients)


def is_non_finite(value: Tensor) -> Tensor:
    """In two operators that a lazy device keeps."""
    return value * 0 != 0


def excess(total: Tensor, max_norm: float | Tensor) -> Tensor:
    """What to divide the gradients by: 1 if their norm is small enough."""
    if isinstance(max_norm, Tensor):
        max_norm = moved(max_norm, total.device)
    elif 1e-30 < max_norm < 1e30:  # in one operator
        return torch.rsub(total, _EPSILON / max_norm, alpha=-1 / max_norm).clamp(min=1.0)
    return ((total + _EPSILON) / max_norm).clamp(min=1.0)


def multiply_(gradients: Sequence[Tensor], factor: Tensor) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, gradient.dtype), []).append(stored(gradient))
    for (device, dtype), members in groups.items():
        # The CUDA kernel for many tensors wants a factor of their own dtype.
        exact = dtype if device.type == "cuda" else torch.promote_types(dtype, torch.float32)
        local = moved(factor, device, exact)
        if dtype is torch.float16 and device.type == "cuda":
            # A small factor would round to 0. One with a dimension keeps its own dtype.
            wide = moved(factor, device, torch.float32)
            for member in members:
                member.mul_(wide.reshape(1) if member.dim() else wide)
        elif device.type in ("cpu", "cuda"):
            private.foreach_mul_(members, local)
        else:
            for member in members:
                member.mul_(local)


def order_of(norm_type: float | str) -> float:
    try:
        p = float(norm_type)
    except (TypeError, ValueError):
        p = math.nan
    if p != p:
        raise ValueError(f"norm_type must be a number or 'inf', not {norm_type!r}")
    return p


def _total(
    parameters: Tensor | Iterable[Tensor], norm_type: float | str, must_be_finite: bool, group: Any
) -> tuple[Tensor, list[Tensor]]:
    p, given = order_of(norm_type), _listed(parameters)
    layout = None
    if group is not None or layouts.is_sharded(given):
        layout = layouts.find_layout(given, group)
        layouts.reduce_partial(given)
    found = [(i, parameter.grad) for i, parameter in enumerate(given) if parameter.grad is not None]
    gradients = [gradient for _, gradient in found]
    device = norms.main_device(gradients or given)
    if layout is not None:
        each = norms.norms_of(gradients, p, sharing.collective_device(layout.group, device))
        copies = [layout.copies(index, gradient) for index, gradient in found]
        total, _ = sharing.share(each, copies, p, layout.group)
    else:
        each = norms.norms_of(gradients, p, device)
        total = norms.total_of(each, p, norms.are_narrow(gradients))[0] if found else each.sum()
    if must_be_finite:
        message = f"the total norm of order {p} for the gradients is non-finite"
        if torch.compiler.is_compiling():
            private.assert_on_device(total.isfinite(), message)
        elif not total.isfinite():
            raise RuntimeError(f"{message}; guarded.protect(optimizer) skips such steps")
    return total, gradients


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, Tensor):
        return [parameters]
    if isinstance(parameters, torch.nn.Module):
        raise TypeError("expected parameters, not a module: pass its .parameters()")
    listed = list(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn("`parameters` is an empty generator; was it used up?", stacklevel=4)
    for parameter in listed:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters must be tensors, not {type(parameter).__name__}")
    return listed


def _as_result(total: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    doubles = any(g.dtype in (torch.float64, torch.complex128) for g in gradients)
    return total if doubles else total.float()
