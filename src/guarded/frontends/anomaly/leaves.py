"""See the gradient of each leaf as a backward hands it over, whether or not `.grad` takes it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from guarded.compiler import engine


class LeafHooks:
    """Hooks that last for one backward, with those that reentrant checkpoints nest in it."""

    def __init__(self, on_gradient: Callable[[Tensor, Tensor], None]) -> None:
        self.leaves: list[Tensor] = []  # in the order in which their gradients came
        self.accumulates = False  # one of them had a `.grad` before
        self.number, self._on_gradient = engine.backward_id(), on_gradient
        self._seen: set[Any] = set()
        self._handles: list[Any] = []

    def follow(self, parameters_only: bool) -> None:
        """Hook the leaves upstream of the node that is running.

        In a nested backward, ask for parameters only: the inputs of a reentrant checkpoint look
        like leaves, but their gradients travel on.
        """
        node = engine.current_node()
        if node is None or node in self._seen:
            return
        for found in engine.upstream([node], known=self._seen):
            leaf = None if found in self._seen else getattr(found, "variable", None)
            self._seen.add(found)
            wanted = leaf is not None and (isinstance(leaf, nn.Parameter) or not parameters_only)
            if wanted and leaf is not None and leaf.requires_grad:
                self._handles.append(leaf.register_hook(functools.partial(self.take, leaf)))

    def take(self, leaf: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.leaves.append(leaf)
            self.accumulates |= leaf.grad is not None
            self._on_gradient(leaf, gradient)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._seen.clear()
