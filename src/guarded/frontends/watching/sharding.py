"""What is particular to TorchRec's sharded modules. TorchRec itself is never imported."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

_TABLE_LISTS = ("_embedding_bag_configs", "_embedding_configs")


def is_awaitable(value: Any) -> bool:
    """By type alone: reading any attribute of a lazy result waits for it."""
    return _is_a(value, "Awaitable")


def is_sharded(module: nn.Module) -> bool:
    return _is_a(module, "ShardedModule")


def when_ready(awaitable: Any, callback: Callable[[Any], Any]) -> None:
    """Pass the result through `callback`, and leave its exchange to overlap with other work."""
    awaitable.callbacks.append(callback)
    if vars(awaitable).get("_result") is not None:
        awaitable._result = callback(awaitable._result)


def waited(value: Any) -> Any:
    """A sequence or dict with the results of the awaitables in it, in their place."""
    if is_awaitable(value):
        result = vars(value).get("_result")
        return value.wait() if result is None else result
    if type(value) is dict:
        return {key: waited(item) for key, item in value.items()}
    return type(value)(map(waited, value)) if type(value) in (list, tuple) else value


def awaitable_like(result: Any, original: Any) -> Any:
    """Undo `waited`, for callers that call `wait()` themselves."""
    if is_awaitable(original):
        return _types().LazyNoWait(result)
    if type(original) is dict:
        return {key: awaitable_like(result[key], item) for key, item in original.items()}
    if type(original) in (list, tuple):
        return type(original)(map(awaitable_like, result, original))
    return result


def process_group_of(module: nn.Module) -> Any:
    """The ranks that the tables in a module are sharded over, or None."""
    if _types() is None:
        return None
    for part in filter(is_sharded, module.modules()):
        group = getattr(getattr(part, "_env", None), "process_group", None)
        if group is not None and group.size() > 1:
            return group
    return None


def stands_in_for(sharded: nn.Module, original: nn.Module) -> bool:
    """Whether a sharded module was made from `original`: it then holds the same list of tables."""
    return any(
        name in vars(original) and vars(sharded).get(name) is vars(original)[name]
        for name in _TABLE_LISTS
    )


def _types() -> Any:
    return sys.modules.get("torchrec.distributed.types")


def _is_a(value: Any, name: str) -> bool:
    kind = getattr(_types(), name, None)
    return kind is not None and issubclass(type(value), kind)
