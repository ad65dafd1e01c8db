"""Where the user's code calls an operator: a guess at the line of an autograd node."""

import dis
import inspect
import itertools
from collections.abc import Container, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from guarded.blame import places
from guarded.blame.eager.statements import lines_of_the_loop
from guarded.blame.eager.stretch import callers
from guarded.compiler import frames, targets
from guarded.records.program import Place

_DEEPEST = 3  # calls from the user's loop

# What makes a node of each operator, beside its own name.
_SPELLINGS = {
    "div": "/ /= div_ divide true_divide normalize cosine_similarity",
    "pow": "** **= pow_",
    "xlogy": "kl_div",
    "nll_loss": "cross_entropy",
    "log_softmax": "cross_entropy",
}
_OLD_OPERATORS = {"BINARY_TRUE_DIVIDE": "/", "INPLACE_TRUE_DIVIDE": "/=", "BINARY_POWER": "**"}
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ON_NUMBERS = ("math", "np", "numpy", "wandb", "logging", "logger")


class Mention(NamedTuple):
    place: Place
    can_fail: bool  # a division by a Python number that is not 0 cannot


def of(op: str, compiled: Container[Place | None]) -> list[Mention]:
    """In the order of the code: those of the innermost function on the stack that leads to any."""
    spellings = {op, f"{op}_", *_SPELLINGS.get(op, "").split()}
    for frame in callers():
        scope = {**frame.f_globals, **frames.variables_of(frame)}
        loop = lines_of_the_loop(frame)
        found = _search(frame.f_code, scope, spellings, {frame.f_code}, _DEEPEST, loop)
        if lines := [mention for mention in found if mention.place not in compiled]:
            return lines
    return []


def _search(
    code: CodeType,
    scope: Mapping[str, Any],
    spellings: set[str],
    seen: set[CodeType],
    depth: int,
    within: range | None = None,
) -> Iterator[Mention]:
    value: Any = None  # of the dotted name that is being loaded, if that is known
    name = ""
    lines = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for before, instruction in itertools.pairwise([None, *dis.get_instructions(code)]):
        assert instruction is not None
        line, kind = lines.get(instruction.offset) or line, instruction.opname
        if within is not None and line not in within:
            continue
        word = _OLD_OPERATORS.get(kind, instruction.argrepr if kind == "BINARY_OP" else None)
        operand = before.argval if before is not None and before.opname in _LITERALS else value
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            word = None if name in _ON_NUMBERS else instruction.argval
            value, name = _attribute(value, instruction.argval), ""
        elif kind.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")):
            name = str(instruction.argval)
            value = scope.get(name)
        else:
            value, name = None, ""
        if word in spellings:
            is_safe = word in ("/", "/=") and type(operand) in (int, float) and operand != 0
            yield Mention((code.co_filename, line), not is_safe)
        function, owner = _called(value)
        if function is not None and depth and function.__code__ not in seen:
            seen.add(function.__code__)
            inner = {**function.__globals__, **_closure(function), "self": owner}
            yield from _search(function.__code__, inner, spellings, seen, depth - 1)


def _attribute(owner: Any, name: str) -> Any:
    """Runs no property."""
    if isinstance(owner, nn.Module) and (child := dict(owner.named_children()).get(name)):
        return child
    found: Any = None if owner is None else inspect.getattr_static(owner, name, None)
    binds = inspect.isfunction(found) and not inspect.ismodule(owner)
    return found.__get__(owner) if binds else found


def _called(value: Any) -> tuple[Any, Any]:
    """The user's function that a call of this value would run eagerly, and its `self`."""
    if isinstance(value, nn.Module):
        value = None if targets.is_compiled(value) else value.forward
    function = value.__func__ if inspect.ismethod(value) else value
    if inspect.isfunction(function) and places.is_user_file(function.__code__.co_filename):
        return function, getattr(value, "__self__", None)
    return None, None


def _closure(function: Any) -> Mapping[str, Any]:
    try:
        return inspect.getclosurevars(function).nonlocals
    except ValueError:  # a variable that has no value yet
        return {}
