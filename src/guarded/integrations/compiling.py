"""Compile a model for as long as training lasts, and leave no trace afterwards."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from guarded.backends import Backend, default
from guarded.compiler import private
from guarded.patching import replaced


@contextlib.contextmanager
def compiled_in_place(
    module: nn.Module,
    backend: Backend,
    mode: str | None,
    before: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Compile the calls that need gradients, as `Module.compile` would. `before` runs before each.

    With no wrapper, the module keeps its type and its parameter names. Evaluation and generation
    stay eager, so their many shapes cannot use up the recompile limit.
    """
    # Given the call of one of torch's own modules, Dynamo would compile nothing.
    is_torchs = type(module).forward.__module__.startswith("torch.")
    name = "forward" if is_torchs else private.COMPILED_MODULE_CALL
    eager = module.forward if is_torchs else private.uncompiled_call_of(module)
    compiled = torch.compile(eager, backend=backend, mode=mode)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return eager(*args, **kwargs)
        before()
        return compiled(*args, **kwargs)

    with replaced(module, name, as_method(module, "forward", call) if is_torchs else call):
        yield


def as_method(owner: Any, name: str, replacement: Callable[..., Any], traced: bool = True) -> Any:
    """A patch for one object. A copy that is made of that object runs its own plain method."""
    original = getattr(type(owner), name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs) if self is owner else original(self, *args, **kwargs)

    return types.MethodType(method if traced else torch.compiler.disable(method), owner)


def backend_or_default(backend: object) -> Backend:
    if backend is None or backend == "guarded":
        return default
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from guarded.backend(...), not be {backend!r}")
    return backend
