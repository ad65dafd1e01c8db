"""Put something in the place of an attribute for a while, and leave no trace afterwards."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, a class or one object, where it may hide an inherited one."""
    attributes = vars(owner)
    put, remove = _direct_access(owner)
    previous = [attributes[name]] if name in attributes else []
    put(name, value)
    try:
        yield
    finally:
        if previous:
            put(name, previous[0])
        elif name in attributes:
            remove(name)


def _direct_access(owner: Any) -> tuple[Callable[[str, object], None], Callable[[str], None]]:
    """Past the `__setattr__` of an object, which may register or forward the value."""
    if isinstance(owner, type):
        return partial(setattr, owner), partial(delattr, owner)
    return vars(owner).__setitem__, vars(owner).__delitem__
