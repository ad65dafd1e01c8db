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
_MOST_ARGUMENTS = 4


class Batches:
    def __init__(self) -> None:
        self._recent: collections.deque[list[int]] = collections.deque(maxlen=_RECENT)
        self._eager: list[list[int]] = []
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        _listening.add(self)

    def shortness(self, entries: Sequence[Entry]) -> float:
        """At least 1. Of the step that these entries make up, or that the hook has seen."""
        given = {id(run.call.given): run.call.given for entry in entries for run in entry.around}
        found = (_sizes(shapes.values()) for shapes in given.values() if shapes)
        calls = list(filter(None, found)) or self._eager[:]
        self._eager.clear()
        if not calls:
            return 1.0
        # Any argument may be the batch. The last micro-batch may be short, or there may be fewer.
        now = [total(sizes) for sizes in zip(*calls, strict=False) for total in (min, sum)]
        self._recent.append(now)
        usual = map(statistics.median_high, zip(*self._recent, strict=False))
        return float(max(1, *(size / own for size, own in zip(usual, now, strict=False))))

    def await_eager_call(self) -> None:
        """No graph tells of a model that runs eagerly, so a hook sees the next call, and comes off.

        A hook on all modules is saved with none. torch.compile would compile again for it.
        """
        if not (self._hooks or frames.has_compiled()):
            note = functools.partial(_note_call, self._eager, self._hooks)
            self._hooks.append(nn.modules.module.register_module_forward_pre_hook(note))


_listening: "weakref.WeakSet[Batches]" = weakref.WeakSet()


def _note_call(
    calls: list[list[int]], hooks: list[RemovableHandle], module: Any, args: Any
) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if sizes := _sizes(value.shape for value in tensors_in(args) if not value.is_nested):
        calls.append(sizes)
        _remove(hooks)


def _sizes(shapes: Iterable[Sequence[int]]) -> list[int]:
    """In elements, since the batch need not be the first dimension."""
    return [size for shape in shapes if len(shape) and (size := math.prod(shape))][:_MOST_ARGUMENTS]


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


def _remove_all() -> None:
    for batches in _listening:
        _remove(batches._hooks)


targets.before_any_compile.append(_remove_all)
