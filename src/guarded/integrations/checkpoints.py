"""Probe the layers of a transformers model under gradient checkpointing.

Dynamo often cannot trace these checkpoints, and would run all inside them eagerly and unprobed. So
the function inside each checkpoint is compiled by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from guarded import backends
from guarded.backends import Backend
from guarded.patching import replaced

_CHECKPOINT = "_gradient_checkpointing_func"  # where transformers keeps it on each layer


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def compiled_inside_checkpoints(model: nn.Module, backend: Backend) -> Iterator[Callable[[], None]]:
    """Yields what to call before each forward: trl switches checkpointing off and on again around
    its reference model, and that gives every layer a new checkpoint function."""
    # Dynamic from the start, since a recomputation must run the same graph as its forward.
    run = torch.compile(_call, backend=backend, dynamic=True)
    layers = [
        vars(module)
        for module in model.modules()
        if hasattr(module, "gradient_checkpointing") or _CHECKPOINT in vars(module)
    ]
    swaps: dict[int, tuple[Any, Any]] = {}  # by layer: the model's own function, and ours

    def renew() -> None:
        for index, layer in enumerate(layers):
            found = layer.get(_CHECKPOINT)
            if found is not None and found is not swaps.get(index, (None, None))[1]:
                layer[_CHECKPOINT] = functools.partial(found, run)
                swaps[index] = found, layer[_CHECKPOINT]

    try:
        with replaced(backends, "checkpoints_are_compiled", bool(layers)):
            yield renew
    finally:
        for index, (theirs, ours) in swaps.items():
            if layers[index].get(_CHECKPOINT) is ours:
                layers[index][_CHECKPOINT] = theirs
