"""Undo what a second run of the user's code does to tensors and attributes.

Random streams are left alone: another thread may have drawn from them meanwhile, and would draw the
same numbers again.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import dispatch, private
from guarded.compiler.dispatch import dense_parts

_DEEPEST = 4  # objects within the attributes of a module or an argument
_LONGEST = 10_000  # a longer container is data, such as a vocabulary
_SHARED = ("builtins", "logging", "threading", "queue", "concurrent", "guarded", "torch")

Counter = tuple[dict[Any, Any], Any, int]  # where it is held, its key, and a value


class Journal(contextlib.ExitStack):
    """Notes things before they change, and puts them back when it is left."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}
        self._changes: list[Callable[[], bool]] = []
        self._integers: list[Counter] = []
        self.written: set[int] = set()  # keys of storages

    def note_tensor(self, value: Tensor) -> None:
        """It is about to be written. Autograd must not see that either, if it has saved it."""
        for dense in dense_parts(value):
            self.written.add(private.storage_key(dense))
            version = None if dense.is_inference() else private.version_of(dense)
            self.callback(_put_back, dense, dense.clone(), version)

    def note_object(self, value: Any) -> Callable[[], bool]:
        """Its attributes or items, and theirs. Returns a test of whether they have changed."""
        start = len(self._changes)
        self._note(value, 0)
        changes = self._changes[start:]
        return lambda: any(has_changed() for has_changed in changes)

    def counters(self) -> list[Counter]:
        """The integers that have changed, each with its value from one such change earlier."""
        found = ((owner, key, old, owner.get(key)) for owner, key, old in self._integers)
        return [
            (o, key, 2 * old - new) for o, key, old, new in found if type(new) is int and new != old
        ]

    def set_back(self, counters: Sequence[Counter]) -> None:
        for owner, key, value in counters:
            self.callback(owner.__setitem__, key, owner.get(key))
            owner[key] = value

    def note_containers_of(self, owner: Any) -> None:
        """Its attributes and their lists and dicts. Its other objects may serve other threads."""
        inside = [] if owner is None else [vars(owner)]
        for _ in range(_DEEPEST):
            plain = (value for value in inside if type(value) is list or isinstance(value, dict))
            inside = [item for value in plain for item in self._note_container(value)]

    def _note(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(value)] = value
        inside: list[Any] = []
        if isinstance(value, Tensor):
            if value.is_leaf and value.requires_grad:
                self.callback(setattr, value, "grad", value.grad)
            elif type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
                # No operator tells of `value.data = ...`.
                self.callback(_point_back, value, value.data)
        elif isinstance(value, tuple):
            inside = list(value)
        elif type(value) is list or isinstance(value, dict):
            inside = self._note_container(value)
        elif isinstance(value, nn.Module) or not (callable(value) or _is_shared(value)):
            inside = self._note_container(vars(value)) if hasattr(value, "__dict__") else []
        for item in inside:
            if not isinstance(item, nn.Module):  # each is noted when it is called
                self._note(item, depth + 1)

    def _note_container(self, container: Any) -> list[Any]:
        if len(container) > _LONGEST:
            return []

        def contents() -> list[Any]:
            return list(container.values() if isinstance(container, dict) else container)

        def has_changed() -> bool:
            return list(map(id, contents())) != list(map(id, before))

        def put_back() -> None:
            if has_changed():
                container.clear()
                container.extend(before) if type(container) is list else container.update(items)

        before, items = contents(), list(container.items()) if isinstance(container, dict) else []
        self._changes.append(has_changed)
        self._integers += [(container, key, item) for key, item in items if type(item) is int]
        self.callback(put_back)
        return before


def _is_shared(value: Any) -> bool:
    """Whether other threads may be using it: to put it back could undo what they did."""
    return type(value).__module__.partition(".")[0] in _SHARED


def _put_back(value: Tensor, before: Tensor, version: int | None) -> None:
    with dispatch.unobserved(), torch.inference_mode(version is None):
        value.detach().copy_(before)
    if version is not None:
        dispatch.set_versions([value], [version])


def _point_back(value: Tensor, before: Tensor) -> None:
    if not value.is_nested and private.storage_key(value) != private.storage_key(before):
        value.data = before
