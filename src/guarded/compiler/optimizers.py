"""Hear of optimizers and loss scalers, to which no parameter points back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from guarded.compiler.frames import is_inner_step, never_traced

Listener = Callable[[Any], object]


def were_built() -> bool:
    """Whether this process has built an optimizer. The first of each class marks its `step`."""
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(hasattr(kind.step, "hooked") for kind in kinds)


def listen(built: Listener, stepped: Listener, scaling: Listener) -> None:
    """Each is called with the optimizer or the scaler, except in code that is being compiled."""
    latest: list[int] = []  # the id of the optimizer that has stepped last

    @never_traced
    def after_step(optimizer: Optimizer, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or is_inner_step(optimizer)):
            latest[:] = [id(optimizer)]
            stepped(optimizer)

    def scaled_step(step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        latest.clear()
        result = step(scaler, optimizer, *args, **kwargs)
        if not latest:  # the scaler has left the step out, which the user's loop still counts
            stepped(optimizer)
        return result

    def first_scaling(start: Any, scaler: Any, *args: Any) -> Any:
        scaling(scaler)
        return start(scaler, *args)

    def new_group(add: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        built(optimizer)
        return add(optimizer, *args, **kwargs)

    register_optimizer_step_post_hook(after_step)
    _wrap(Optimizer, "add_param_group", new_group)
    _wrap(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", first_scaling)
    _wrap(torch.amp.GradScaler, "_maybe_opt_step", scaled_step)


def _wrap(kind: type, name: str, around: Callable[..., Any]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        return around(method, *args, **kwargs)

    setattr(kind, name, wrapper)
