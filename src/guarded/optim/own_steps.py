"""Methods by which an optimizer changes weights past its `step`, as SAM's `second_step` does."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from guarded.optim.clipping import grad_norm

_ONLY_LOOK = ("get", "set", "is", "has", "num", "current", "register", "reset", "log")


def is_own_step(kind: type, name: str) -> bool:
    """Its name ends in `step`, or it calls a `step`, or it is a kind of step that reads `grad`."""
    method, words = inspect.getattr_static(kind, name, None), name.split("_")
    if hasattr(Optimizer, name) or not inspect.isfunction(method) or words[0] in ("", *_ONLY_LOOK):
        return False
    uses = inspect.unwrap(method).__code__.co_names
    return "step" in uses or words[-1] == "step" or ("step" in words and "grad" in uses)


def refuse(kind: type, name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        f"{kind.__name__}.{name} would change the weights past the protected step, so a bad batch "
        "could spoil them. Call optimizer.step(closure), or protect the optimizer inside it"
    )


def keeping_weights_finite(
    method: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """For a script that cannot be asked to call `step`. The host waits for the gradients' norm.

    After bad gradients only the spoilt elements go back: the method may also have moved the weights
    back from a trial point, and that must stay.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if grad_norm(weights).isfinite():
        return method(optimizer, *args, **kwargs)
    values = [weight.detach().clone() for weight in weights]
    try:
        return method(optimizer, *args, **kwargs)
    finally:
        for weight, value in zip(weights, values, strict=True):
            weight.detach().copy_(torch.where(weight.isfinite(), weight.detach(), value))
