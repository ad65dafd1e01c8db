"""How much shorter a step's batch is than the recent ones.

A mean over an eighth of the rows gives each row eight times its weight. So the spike rule allows
such a step, as the last of an epoch, eight times the norm.
"""

import collections
import functools
import math
import statistics
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from guarded.compiler import frames, targets
from guarded.records.entry import Entry
from guarded.records.outputs import tensors_in

_RECENT = 15  # steps


class Batches:
    def __init__(self) -> None:
        self._recent: collections.deque[tuple[int, int]] = collections.deque(maxlen=_RECENT)
        self._eager: list[int] = []
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        _listening.add(self)

    def shortness(self, entries: Sequence[Entry]) -> float:
        """At least 1. Of the step that these entries make up, or that the hook has seen."""
        calls = {run.call: None for entry in entries for run in entry.around if run.call.given}
        given = {id(call.given): call.given.values() for call in calls if call.given}
        sizes = list(filter(None, map(_size, given.values()))) or self._eager[:]
        self._eager.clear()
        if not sizes:
            return 1.0
        # The last micro-batch may be short, or there may be fewer of them.
        now = min(sizes), sum(sizes)
        self._recent.append(now)
        usual = map(statistics.median_high, zip(*self._recent, strict=True))
        return float(max(1, *(size / own for size, own in zip(usual, now, strict=True))))

    def await_eager_call(self) -> None:
        """No graph tells of a model that runs eagerly, so a hook sees the next call, and comes off.

        A hook on all modules is saved with none. torch.compile would compile again for it.
        """
        if not (self._hooks or frames.has_compiled()):
            note = functools.partial(_note_call, self._eager, self._hooks)
            self._hooks.append(nn.modules.module.register_module_forward_pre_hook(note))


_listening: "weakref.WeakSet[Batches]" = weakref.WeakSet()


def _note_call(sizes: list[int], hooks: list[RemovableHandle], module: Any, args: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if size := _size(value.shape for value in tensors_in(args) if not value.is_nested):
        sizes.append(size)
        _remove(hooks)


def _size(shapes: Iterable[Sequence[int]]) -> int:
    """The elements of the first tensor, since the batch need not be its first dimension."""
    return next((math.prod(shape) for shape in shapes if len(shape)), 0)


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


def _remove_all() -> None:
    for batches in _listening:
        _remove(batches._hooks)


targets.before_any_compile.append(_remove_all)
