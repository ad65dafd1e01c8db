"""The user's line on the stack, and the names that tensors have there."""

import linecache
import re
from collections.abc import Iterator
from types import FrameType

from torch import Tensor, nn

from guarded.blame.places import is_user_file
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.records.program import Place

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.\w+)?")


def user_frame(callers: Callers) -> FrameType | None:
    return next((f for f in callers.frames if is_user_file(f.f_code.co_filename)), None)


def user_place(callers: Callers) -> Place | None:
    frame = user_frame(callers)
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def variable_of(value: Tensor, callers: Callers) -> str | None:
    """A variable that holds this dense tensor or a view of it, first those on the user's line."""
    frame = user_frame(callers)
    for name, candidate in _variables(frame) if frame else ():
        parts = dense_parts(candidate) if isinstance(candidate, Tensor) else ()
        if any(part.untyped_storage() is value.untyped_storage() for part in parts):
            return name
    return None


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    local = frame.f_locals
    for name in _NAME.findall(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
        head, _, field = name.partition(".")
        value = local[head] if head in local else frame.f_globals.get(head)
        if isinstance(value, nn.Module):
            yield name, vars(value).get(field)  # no property is run
        else:
            yield head, value
    yield from list(local.items())
