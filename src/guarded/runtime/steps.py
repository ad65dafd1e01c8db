"""Count forwards, and give a fault the step and micro-batch that the user's own loop has.

An optimizer that is not protected tells us nothing, but its weights do: a backward begins a new
step if they have changed since the last one, or their gradients have been cleared.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame import names
from guarded.compiler.frames import uncompiled
from guarded.compiler.private import version_of
from guarded.fault import Fault
from guarded.records import history
from guarded.records.record import Record, Step


class _Thread(threading.local):
    step: Step | None = None


class _Turn(NamedTuple):
    """The place of one backward in the loop of one model."""

    forward: int  # the number of its `Step`
    weight: "weakref.ref[Tensor]"
    version: int
    step: int
    microbatch: int


thread = _Thread()
latest = Step(0, threading.get_ident(), [])  # a recomputation may run on one of autograd's threads
_numbers = itertools.count()
_turns: collections.deque[_Turn] = collections.deque(maxlen=4096)
_last_turn = WeakIdKeyDictionary()  # by weight
# The ids of those weights, until a protected step takes its own out: neither its fused kernel nor
# a skip changes a weight's version.
unstepped: set[int] = set()
_ahead = WeakIdKeyDictionary()  # by a protected optimizer's holdings: its count, less ours


def restart() -> None:
    global _numbers, latest, _turns, _last_turn, unstepped
    _numbers, latest = itertools.count(), Step(0, threading.get_ident(), [])
    thread.step, unstepped = None, set()
    _turns, _last_turn = collections.deque(maxlen=_turns.maxlen), WeakIdKeyDictionary()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For steps that are not the user's: afterwards, theirs go on as if these had not run."""
    global _numbers, latest, _turns, _last_turn, unstepped
    before = _numbers, latest, thread.step, _turns, _last_turn, unstepped
    restart()
    try:
        yield
    finally:
        _numbers, latest, thread.step, _turns, _last_turn, unstepped = before


def current() -> Step:
    return thread.step or begin()


def begin() -> Step:
    global latest
    latest = thread.step = Step(next(_numbers), threading.get_ident(), [])
    return latest


def note_backward(forward: int, weight: Tensor, was_cleared: bool) -> None:
    """`weight` speaks for the model: it is one of the first graph that the backward has reached."""
    last, version = _last_turn.get(weight), version_of(weight)
    if last is None:
        place = 0, 0
    elif was_cleared or version != last.version or id(weight) not in unstepped:
        place = last.step + 1, 0
    else:
        place = last.step, last.microbatch + (forward != last.forward)
    turn = _last_turn[weight] = tuple.__new__(
        _Turn, (forward, weakref.ref(weight), version, *place)
    )
    _turns.append(turn)
    unstepped.add(id(weight))


def count_from(holdings: Any, step: int) -> None:
    """The model with the weights in `holdings.ids` takes this step next, as after a resume."""
    ours = (turn.step + 1 for turn in reversed(_turns) if id(turn.weight()) in holdings.ids)
    _ahead[holdings] = step - next(ours, 0)


def numbered(fault: Fault, run: Record) -> Fault:
    """`fault.step` counts forwards so far. It stays so for a model with no optimizer."""
    own = _weights_around(run)
    turn = next((turn for turn in _turns if turn.forward == fault.step), None)
    turn = turn or _turn_after(fault.step, own, run.program.trains)
    if turn is None and own and _turns and (student := _turns[-1].weight()) is not None:
        # A model that is never trained, such as a teacher, is part of the loop of one that is.
        own = {id(student)}
        turn = _turn_after(fault.step, own, trains=True)
    for holdings, ahead in reversed(list(_ahead.items())):
        if not own.isdisjoint(holdings.ids):
            step, microbatch = (0, 0) if turn is None else (turn.step, turn.microbatch)
            return dataclasses.replace(fault, step=ahead + step, microbatch=microbatch)
    if turn is None:
        return fault
    is_same = (turn.step, turn.microbatch) == (fault.step, 0)
    if is_same or (weight := turn.weight()) is None or weight not in history.optimized:
        return fault
    return dataclasses.replace(fault, step=turn.step, microbatch=turn.microbatch)


def has_moved_on(forward: int) -> bool:
    """Whether a later step has had its backward, and so may have changed the weights."""
    return any(turn.forward > forward and not turn.microbatch for turn in _turns)


def _weights_around(run: Record) -> set[int]:
    """The ids of its own, and of those of the models that hold them. Others may be registered."""
    own = {id(value) for value in (run.forward or run).state if isinstance(value, Tensor)}
    called = None if run.call.root is None else run.call.root()
    called = None if called is None else uncompiled(called)
    for root in names.roots(run):
        if root is called or not own.isdisjoint(map(id, root.parameters())):
            own.update(map(id, root.parameters()))
    return own


def _turn_after(forward: int, own: set[int], trains: bool) -> _Turn | None:
    """For a forward without a backward, as in an evaluation: that of its model's next one."""
    turns = [turn for turn in _turns if id(turn.weight()) in own]
    turn = next((turn for turn in turns if turn.forward > forward), None)
    if turn is None and turns and (weight := turns[-1].weight()) is not None:
        last = turns[-1]
        if weight.grad is None or version_of(weight) != last.version or id(weight) not in unstepped:
            return last._replace(step=last.step + 1, microbatch=0)
        turn = last._replace(microbatch=last.microbatch + 1)
    return turn if turn is None or trains else turn._replace(microbatch=0)


def _note_step(optimizer: Any, *_: Any) -> None:
    history.optimized.update((p, True) for g in optimizer.param_groups for p in g["params"])


register_optimizer_step_post_hook(_note_step)
