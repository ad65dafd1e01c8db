"""Compiled autograd copies backward graphs into a graph of its own, and never calls ours."""

from collections.abc import Callable
from typing import Any

from torch._dynamo import compiled_autograd

from guarded.compiler.interfaces import unsupported


def is_running() -> bool:
    """Whether the graph that is being compiled, or run, is one that compiled autograd made."""
    return compiled_autograd.in_compiled_autograd_region


def on_capture(context: Any, callback: Callable[[Any], None]) -> None:
    """Call `callback(node)` whenever compiled autograd takes over a node like `context`.

    It asks each node for a cache key on every backward. The class is that of one graph.
    """
    function = context._forward_cls
    key_of = getattr(function, "_compiled_autograd_key", None)
    if key_of is None:
        raise unsupported("whether compiled autograd runs a backward")

    def key(node: Any) -> Any:
        callback(node)
        return key_of(node)

    function._compiled_autograd_key = staticmethod(key)
