"""The forward operator behind each autograd node, found by the node's number."""

import bisect
import dataclasses
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame.marks import Mark
from guarded.blame.tracing.events import Scene
from guarded.compiler import dispatch

_MOST_KEPT = 200_000  # for each thread; the older half goes when there are twice as many


@dataclasses.dataclass(slots=True)
class Forward:
    number: int
    scene: Scene
    op: str | None  # None for an autograd.Function
    host: Scene | None = None  # where the checkpoint around it was called
    nan: Mark | None = None  # the result of a maximum, whose derivative fails if it is a NaN
    held: Sequence[tuple[str, "weakref.ref[Tensor]", "weakref.ref[Tensor]"]] = ()

    def inputs(self) -> list[tuple[str, Tensor]]:
        """Those that are still alive."""
        found = ((name, copy() if given() is None else given()) for name, given, copy in self.held)
        return [(name, value) for name, value in found if value is not None]


class Derivatives:
    def __init__(self) -> None:
        self._home = threading.get_ident()
        self._by_thread: dict[int, list[Forward]] = {}  # each thread numbers its own nodes
        self._passed = {self._home: dispatch.latest_node_number()}
        self._inputs = WeakIdKeyDictionary()

    def is_new(self) -> bool:
        """Whether a node has been made since the last note."""
        return dispatch.latest_node_number() > self._passed.get(threading.get_ident(), -1)

    def note(self, scene: Scene, op: str | None) -> Forward:
        known = self._by_thread.setdefault(threading.get_ident(), [])
        number = self._passed[threading.get_ident()] = dispatch.latest_node_number()
        if len(known) > 2 * _MOST_KEPT:
            del known[:_MOST_KEPT]
        known.append(Forward(number, scene, op))
        return known[-1]

    def hold(self, forward: Forward, inputs: Sequence[tuple[str, Tensor]], result: Tensor) -> None:
        """Keep an operator's inputs while its result lives, since autograd may save only that."""
        copies = self._inputs[result.untyped_storage()] = [value.detach() for _, value in inputs]
        forward.held = [
            (name, weakref.ref(value), weakref.ref(copy))
            for (name, value), copy in zip(inputs, copies, strict=True)
        ]

    def behind(self, node: Any) -> Forward | None:
        """A node without a record, as for a write to a view, belongs to the operator before it."""
        if node is None or hasattr(node, "variable"):
            return None
        number = dispatch.node_number(node)
        here, home = (self._at(thread, number) for thread in (threading.get_ident(), self._home))
        return here if here is not None and here.number == number else home

    def _at(self, thread: int, number: int) -> Forward | None:
        known = self._by_thread.get(thread, [])
        index = bisect.bisect_right(known, number, key=operator.attrgetter("number"))
        return known[index - 1] if index else None
