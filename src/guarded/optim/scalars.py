"""Take one number in any of the shapes that it comes in, without reading it."""

import numbers
import warnings
from typing import Any

import torch
from torch import Tensor


def as_scalar(x: Any) -> Tensor:
    """One element of any shape as a 0-dim tensor on the same device. Never reads it.

    Takes a tensor, a DTensor, a Python or NumPy number, or a list that holds one of these. A
    DTensor that is not replicated costs a collective, so all of its ranks must make the call.

    >>> guarded.as_scalar(torch.tensor([[2.5]]))
    tensor(2.5000)
    """
    x = one_element(x)
    if hasattr(x, "full_tensor"):
        x = x.full_tensor()
    return x if x.dim() == 0 else x.reshape(())  # type: ignore[no-any-return]


def one_element(x: Any) -> Tensor:
    """`x` as a tensor of one element, in the shape and layout that it has."""
    if isinstance(x, list | tuple):
        if len(x) != 1:
            raise ValueError(f"expected one number, not a {type(x).__name__} of {len(x)}")
        return one_element(x[0])
    if isinstance(x, float):
        return torch.tensor(x, dtype=torch.float64)  # float32 would turn 1e39 into an Inf
    if not isinstance(x, Tensor):
        if not isinstance(x, numbers.Number) and not hasattr(x, "__array__"):
            raise TypeError(f"expected a tensor or a number, not {type(x).__name__}")
        x = torch.as_tensor(x)
    if x.numel() != 1:
        raise ValueError(
            f"expected one number, not a tensor of shape {list(x.shape)}; reduce it first"
        )
    return x  # type: ignore[no-any-return]


def loggable(name: str, x: Any, warned: set[str]) -> Tensor | None:
    """`as_scalar` for a logging path, which must not stop training: warns once for each name."""
    try:
        return as_scalar(x).detach()
    except (TypeError, ValueError) as error:
        if name not in warned:
            warned.add(name)
            warnings.warn(f"{name!r} is left out of the log: {error}", RuntimeWarning, stacklevel=2)
        return None
