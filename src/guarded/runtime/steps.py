"""Count forwards and updates, and give a fault the step and micro-batch of the user's loop."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from guarded.blame import names
from guarded.compiler import optimizers
from guarded.fault import Fault
from guarded.ranks import remember_rank
from guarded.records.entry import Entry
from guarded.records.record import Record, Step
from guarded.runtime import core

_MOST_UPDATES = 4096
_ASKS_FOR_THE_RANK = 64  # once in so many steps, since each look costs host time
_SOME_ARE_UNSEEN = optimizers.were_built()  # they become known at their first step


class Count:
    """The updates of one optimizer."""

    def __init__(self, is_protected: bool = False) -> None:
        self.is_protected, self.total = is_protected, 0
        # For each recent one: how many forwards had begun by then, and the total before it.
        self.recent: collections.deque[tuple[int, int]] = collections.deque(maxlen=_MOST_UPDATES)

    def add(self) -> None:
        self.recent.append((core.runtime.begun, self.total))
        self.total += 1

    def at(self, forward: int) -> tuple[int, int]:
        """The step that a forward is part of, and the number of the first forward in that step."""
        step = next((total for begun, total in self.recent if begun > forward), self.total)
        return step, max((begun for begun, _ in self.recent if begun <= forward), default=0)


class Ended(NamedTuple):
    """A backward that has ended."""

    forward: int  # the number of its `Step`
    root: object
    weight: int  # the id of one of its weights
    fresh_starts: int  # how many backward passes so far have found the gradients cleared


def current() -> Step:
    return core.runtime.thread.step or begin()


def begin() -> Step:
    runtime = core.runtime
    step = Step(runtime.begun, threading.get_ident(), [], runtime.history)
    runtime.latest = runtime.thread.step = step
    if not runtime.begun % _ASKS_FOR_THE_RANK:
        remember_rank()
    runtime.begun += 1
    return step


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For steps that are not the user's: afterwards, theirs go on as if these had not run."""
    users, core.runtime = core.runtime, core.Runtime(core.runtime)
    try:
        yield
    finally:
        core.runtime = users


def count_of(optimizer: Any) -> Count:
    counts = core.runtime.counts
    counts[optimizer] = count = counts.get(optimizer) or Count()
    return count


def numbered(fault: Fault, run: Record, entry: Entry | None = None) -> Fault:
    """`fault.step` counts forwards so far. It stays so where nothing is trained."""
    own = _weights_around([run, *(entry.around if entry else ())])
    ended, root = [Ended(*fields) for fields in core.runtime.ended], run.call.root
    backwards = [b for b in ended if b.weight in own or (root is not None and b.root is root)]
    count = _count_for(own)
    if is_teacher := count is None and not backwards and bool(own and ended):
        # A model that is never trained is part of the loop of one that is.
        backwards = [b for b in ended if b.weight == ended[-1].weight]
        count = _count_for({ended[-1].weight})
    if count is None and not (_SOME_ARE_UNSEEN and backwards):
        return fault
    step, first = count.at(fault.step) if count else (0, 0)
    backwards = [b for b in backwards if first <= b.forward <= fault.step]
    if backwards:  # those whose gradients were thrown away are no micro-batches
        starts = backwards[-1].fresh_starts
        backwards = [b for b in backwards if b.fresh_starts == starts]
        if count is None or not (count.total or count.is_protected):
            step = max(0, starts - 1)  # a compiled `optimizer.step` calls no hook
    program = run.program
    trains = is_teacher or program.grad_enabled or program.trains or program.backward or run.losses
    microbatch = len({b.forward for b in backwards} - {fault.step}) if trains else 0
    return dataclasses.replace(fault, step=step, microbatch=microbatch)


def is_optimized(entry: Entry) -> bool:
    return _count_for(_weights_around(entry.around)) is not None


def has_moved_on(forward: int) -> bool:
    """Whether an optimizer has taken a later step, and so may have changed the weights."""
    runtime = core.runtime
    counts = [*filter(None, runtime.counts.values()), *(o.count for o in runtime.live_owners())]
    updates = (begun for count in counts for begun, _ in count.recent)
    return any(begun > forward + 1 for begun in updates)


def _count_for(weights: set[int]) -> Count | None:
    """A protected optimizer's, or else that of the one which has stepped these weights last."""
    runtime = core.runtime
    for owner in reversed(runtime.live_owners()):
        if not weights.isdisjoint(owner.holdings.ids):
            return owner.count  # type: ignore[no-any-return]
    found = [
        count_of(optimizer)
        for optimizer in list(runtime.counts)
        for group in getattr(optimizer, "param_groups", ())
        if not weights.isdisjoint(map(id, group["params"]))
    ]
    return max(found, key=lambda c: c.recent[-1] if c.recent else (-1, 0), default=None)


def _weights_around(runs: list[Record]) -> set[int]:
    """The ids of their own, and of those of the models that hold them. Others may be registered."""
    own = {id(v) for run in runs for v in (run.forward or run).state if isinstance(v, Tensor)}
    called = names.module_at(runs[0].call.root)
    for root in names.roots(runs[0]):
        if root is called or not own.isdisjoint(map(id, root.parameters())):
            own.update(map(id, root.parameters()))
    return own


optimizers.listen(
    built=count_of,
    stepped=lambda optimizer: count_of(optimizer).add(),
    scaling=lambda scaler: core.runtime.scalers.add(scaler),
)
