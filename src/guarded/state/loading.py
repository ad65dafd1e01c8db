"""Learn when a checkpoint has been loaded into a model.

A hook on the model would be saved with it. So two functions of torch are wrapped for good, from the
moment when the first model is protected.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from guarded.compiler import private

Listener = Callable[[Iterable[nn.Module] | None], None]  # takes None if any module may be loaded

_listeners: list["weakref.WeakMethod[Listener]"] = []


def listen(method: Listener) -> None:
    """For as long as its object lives."""
    _wrap_torch()
    _listeners[:] = [known for known in _listeners if known() not in (None, method)]
    _listeners.append(weakref.WeakMethod(method))


@functools.cache
def _wrap_torch() -> None:
    _after(nn.Module, "load_state_dict", nn.Module.modules)
    if torch.distributed.is_available():  # which writes into the tensors of a state_dict
        _after(*private.checkpoint_loader(), lambda _: None)


def _after(owner: Any, name: str, modules_of: Callable[[Any], Iterable[nn.Module] | None]) -> None:
    load = getattr(owner, name)

    @functools.wraps(load)
    def load_and_tell(*args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        finally:  # a load that complains of keys has loaded the others
            for reference in tuple(_listeners):
                if (listener := reference()) is not None:
                    listener(modules_of(args[0] if args else None))

    setattr(owner, name, load_and_tell)
