"""`guarded run --protect`: call `check()` for a script that is about to save its weights.

The check comes when the script asks for a state_dict, which is before it can copy the weights or
open a file, whatever it then writes with. The usual writers are followed too, since a script may
hand them a whole model, or a state_dict that it has asked for long before.
"""

import itertools
import os
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

from guarded.cli.remarks import remark
from guarded.compiler import dispatch, frames
from guarded.fault import short_path
from guarded.optim.stepping import Stepper
from guarded.records.verdict import is_capturing
from guarded.runtime.control import check

_PASSING_THROUGH = ("guarded.cli", "guarded.terminating")  # these call the script's own code
_SAVED_BY_NAME = type, types.ModuleType, types.FunctionType


class Checkpoints:
    def __init__(self, steppers: Callable[[], list[Stepper]]) -> None:
        """`steppers` gives those that have stepped. Other weights may be yet to be loaded."""
        self._steppers, self._process = steppers, os.getpid()
        self._read_at: dict[int, int] = {}  # by call stack, the step of its last read
        self._set_aside: set[str] = set()  # paths, since the last healthy checkpoint at each
        self._kept_as: dict[str, str] = {}  # one file for each path, or a disk could fill up

    def before_state_dict(self, module: nn.Module, *_: Any, **kwargs: Any) -> None:
        is_of_a_child = kwargs.get("prefix") and kwargs.get("destination") is not None
        if not is_of_a_child and (stepper := self._stepper_of(module)) is not None:
            self.before_reading(stepper)

    def before_reading(self, stepper: Stepper) -> None:
        """A line that reads in every step and writes no file is an EMA's, and must not wait."""
        if (stack := self._scripts_stack()) is None:
            return
        step, last = stepper.ledger.count.total, self._read_at.get(stack)
        self._read_at[stack] = step
        if last not in (step, step - 1):
            check()

    def around_writing(self, write: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a function that takes what to save, and then the path."""
        if (steppers := self._steppers()) and self._scripts_stack() is not None:
            has_read = any(s.ledger.count.total in self._read_at.values() for s in steppers)
            self._read_at.clear()  # any of those lines may have read for this file
            weights = {place for s in steppers for w in _weights(s) for place in _places(w)}
            holds_weights = _holds_any(weights, [args, kwargs])
            if holds_weights:
                check()
            if holds_weights or has_read:
                path = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
                self._keep_the_earlier(path, any(map(_is_in_doubt, steppers)))
        return write(*args, **kwargs)

    def raise_if_given_up(self) -> None:
        """The first error may have ended only a thread, or been taken for a failure to save."""
        for rewinder in filter(None, (stepper.ledger.rewinder for stepper in self._steppers())):
            rewinder.raise_if_given_up()

    def _stepper_of(self, module: nn.Module) -> Stepper | None:
        for stepper in self._steppers():
            if not set(map(id, _weights(stepper))).isdisjoint(map(id, module.parameters())):
                return stepper
        return None

    def _scripts_stack(self) -> int | None:
        """None where no check can run: in a data loader's fork, a trace, or code of our own."""
        if os.getpid() != self._process or is_capturing() or dispatch.is_tracing():
            return None
        lines = frames.calling_lines()
        ours = (name for name, _ in lines if name.startswith("guarded."))
        return hash(lines) if all(name.startswith(_PASSING_THROUGH) for name in ours) else None

    def _keep_the_earlier(self, given: object, is_in_doubt: bool) -> None:
        """A rise of the loss may be meant, so the script saves, but not over its last good file."""
        if not isinstance(given, str | os.PathLike):
            return
        path = os.path.realpath(given)
        if not is_in_doubt:
            self._set_aside.discard(path)
        elif path not in self._set_aside:
            self._set_aside.add(path)
            if os.path.isfile(path):
                free = (p for p in numbered(f"{path}.earlier") if not os.path.lexists(p))
                os.replace(path, kept := self._kept_as.setdefault(path, next(free)))
                remark(
                    "the loss has risen or the last step has failed, so the checkpoint that the "
                    f"script overwrites now is kept as {short_path(kept)}"
                )


def numbered(path: str) -> Iterator[str]:
    """`run.jsonl`, then `run.2.jsonl` and so on."""
    stem, extension = os.path.splitext(path)
    yield path
    yield from (f"{stem}.{number}{extension}" for number in itertools.count(2))


def _is_in_doubt(stepper: Stepper) -> bool:
    losses = stepper.ledger.monitor.losses
    return bool(losses.steps_above or losses.is_rising() or stepper.ledger.newest().suspect)


def _weights(stepper: Stepper) -> Iterator[Tensor]:
    yield from stepper.ledger.holdings.parameters
    for thing in stepper.settings.rewind.also if stepper.settings.rewind else ():
        yield from thing.parameters() if isinstance(thing, nn.Module) else [thing]


def _places(tensor: Tensor) -> list[int]:
    parts = [] if nn.parameter.is_lazy(tensor) else dispatch.dense_parts(tensor)
    return [part.untyped_storage().data_ptr() for part in parts]


def _holds_any(places: Collection[int], saved: object) -> bool:
    left, seen = [saved], {}
    while left:
        value = left.pop()
        if id(value) in seen or isinstance(value, _SAVED_BY_NAME):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            if any(place in places for place in _places(value)):
                return True
        elif isinstance(value, dict | list | tuple):
            left += value.values() if isinstance(value, dict) else value
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            left += attributes.values()
    return False
