"""Learn when a checkpoint has been loaded into a model.

A hook on the model would be saved with it. So two functions of torch are wrapped for good, from the
moment when the first model is protected.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from guarded.compiler import private


@functools.cache
def listen(tell: Callable[[nn.Module | None], None]) -> None:
    """After each load `tell` gets the model, or None if any model may have been loaded."""
    _after(nn.Module, "load_state_dict", lambda model, *_: tell(model))
    if torch.distributed.is_available():  # its loader writes into the tensors of a state_dict
        _after(*private.checkpoint_loader(), lambda *_: tell(None))


def _after(owner: Any, name: str, tell: Callable[..., None]) -> None:
    load = getattr(owner, name)

    @functools.wraps(load)
    def load_and_tell(*args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        finally:  # a load that complains of keys has loaded the others
            tell(*args)

    setattr(owner, name, load_and_tell)
