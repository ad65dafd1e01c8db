"""See the gradient of each leaf as a backward hands it over, whether or not `.grad` takes it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from guarded.compiler import engine


class LeafHooks:
    """Hooks that last for one backward."""

    def __init__(self, on_gradient: Callable[[Tensor, Tensor], None]) -> None:
        self._on_gradient = on_gradient
        self._seen: set[Any] = set()
        self._handles: list[Any] = []

    def follow(self, node: Any, parameters_only: bool) -> None:
        """Hook the leaves upstream of a node that is running.

        In a nested backward, ask for parameters only: the inputs of a reentrant checkpoint look
        like leaves, but their gradients travel on.
        """
        if node is None or node in self._seen:
            return
        for found in engine.upstream([node], known=self._seen):
            leaf = None if found in self._seen else getattr(found, "variable", None)
            self._seen.add(found)
            wanted = leaf is not None and (isinstance(leaf, nn.Parameter) or not parameters_only)
            if wanted and leaf is not None and leaf.requires_grad:
                self._handles.append(leaf.register_hook(functools.partial(self._hook, leaf)))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._seen.clear()

    def _hook(self, leaf: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._on_gradient(leaf, gradient)
