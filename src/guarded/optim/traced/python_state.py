"""Find the Python state that a step can reach, to tell whether it has changed any.

No flag on the device could take such a change back.
"""

import dis
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.optim.traced.operators import Untraceable, reason_for

_CONSTANTS = (type(None), int, float, str, bytes, range, enum.Enum, torch.dtype, torch.device)
# Packages whose functions keep nothing between calls. What torch's do is seen as they are called.
_STATELESS = {"torch", "math", "builtins", "abc", "typing", "operator", "_operator", "warnings"}
_STATELESS |= {"collections", "contextlib", "enum", "functools", "_functools", "itertools"}


class PythonState:
    """Of an optimizer: its groups, state and attributes, and what the code of its step names."""

    def __init__(self, optimizer: Optimizer, is_as_built: bool = False) -> None:
        """One of torch's, if it `is_as_built`, is known to write to nothing but its state."""
        self._kind, self._seen = type(optimizer), set[object]()
        self._is_as_built = is_as_built
        self._kept: list[tuple[Any, Callable[[Any], list[Any]], list[Any]]] = []
        for state in optimizer.state.values():  # the most numerous, and mostly plain tensors
            if type(state) is dict and {Tensor}.issuperset(map(type, state.values())):
                self._keep(state, _items)
        self._visit(optimizer.state)
        if is_as_built:
            return
        if not any(map(private.is_hook_table, vars(optimizer))):
            raise Untraceable("it has not called `Optimizer.__init__`")
        self._keep(vars(optimizer), _items)
        for name, value in vars(optimizer).items():
            if name != "step" and not private.is_hook_table(name):
                self._visit(value)
        self._visit(self._kind.step)

    def put_back(self) -> bool:
        """Whether there was anything to put back."""
        changed = False
        for holder, listed, before in self._kept:
            now = listed(holder)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                changed = True
                _refill(holder, before)
        return changed

    def _keep(self, holder: Any, listed: Callable[[Any], list[Any]]) -> list[Any]:
        if id(holder) in self._seen:
            return []
        self._seen.add(id(holder))
        self._kept.append((holder, listed, contents := listed(holder)))
        return contents

    def _visit(self, value: Any, names: tuple[str, ...] = ()) -> None:
        """`names` are those that the code which has `value` uses, so it may ask for them."""
        parts: Iterable[Any] = ()
        if isinstance(value, Tensor):
            if isinstance(value, torch.nn.Parameter):
                attributes = self._keep(vars(value), _items)
                parts = [] if self._is_as_built else filter(_is_container, attributes)
        elif isinstance(value, _CONSTANTS):
            return
        elif isinstance(value, dict):
            parts = self._keep(value, _items)
        elif isinstance(value, list | set):
            parts = self._keep(value, list)
        elif isinstance(value, tuple | frozenset):
            parts = value
        elif isinstance(value, types.CellType):
            parts = self._keep(value, _contents)
        elif isinstance(value, types.FunctionType):
            self._follow(value)
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, property):
            parts = [value.fget, value.fset]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, types.MethodType) and type(value.__self__) is self._kind:
            parts = [value.__func__]
        elif isinstance(value, type | types.ModuleType):
            self._look_into(value, names)
        elif not _is_stateless(value):
            name = getattr(value, "__name__", type(value).__name__)
            raise Untraceable(f"it uses `{name}`, whose effects cannot be seen")
        for part in parts:
            self._visit(part, names)

    def _look_into(self, space: type | types.ModuleType, names: tuple[str, ...]) -> None:
        if isinstance(space, type) and space not in self._kind.__mro__:
            names = (*names, "__init__", "__call__")
        for owner in space.__mro__ if isinstance(space, type) else [space]:
            home = owner.__module__ if isinstance(owner, type) else owner.__name__
            if _package(home) not in _STATELESS and (id(owner), names) not in self._seen:
                if not names and not isinstance(owner, type):
                    raise Untraceable(f"it holds `{home}`, whose effects cannot be seen")
                self._seen.add((id(owner), names))
                self._keep(owner, _attributes)
                for name in vars(owner).keys() & names:
                    self._visit(vars(owner)[name], names)

    def _follow(self, function: types.FunctionType) -> None:
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        if private.is_compiled_function(function):
            raise Untraceable("it calls a function that is compiled already")
        if _package(function.__globals__.get("__name__", "")) in _STATELESS:
            self._visit(getattr(function, "__wrapped__", None))  # as under `torch.no_grad`
            return
        names, of_the_module = _names_in(function.__code__)
        named = (function.__globals__.get(name) for name in of_the_module)
        own = (vars(function), function.__defaults__, function.__kwdefaults__, function.__closure__)
        for value in (*named, *own, self._kind):
            self._visit(value, names)


def obstacle(optimizer: Optimizer) -> str | None:
    """Why its step cannot be traced, if that shows without running it."""
    try:
        PythonState(optimizer)
    except Exception as error:
        return reason_for(error)
    return None


@functools.cache
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """All the names that it uses, and the global ones among them."""
    names, of_the_module = set(code.co_names), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            of_the_module.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            raise Untraceable(f"it assigns the global `{instruction.argval}`")
        elif instruction.opname == "IMPORT_NAME" and _package(instruction.argval) not in _STATELESS:
            raise Untraceable(f"it imports `{instruction.argval}` as it steps")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner, inner_globals = _names_in(constant)
            names.update(inner)
            of_the_module.update(inner_globals)
    return tuple(names), tuple(of_the_module)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_stateless(value: Any) -> bool:
    if isinstance(value, types.BuiltinFunctionType):  # a method, as `random.random`, has no module
        return _package(value.__module__) in _STATELESS
    return type(value).__module__ == "typing"


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | set)


def _items(table: Any) -> list[Any]:
    return [*table, *table.values()]


def _attributes(owner: Any) -> list[Any]:
    return _items(vars(owner))


def _contents(cell: types.CellType) -> list[Any]:
    return [cell.cell_contents]


def _refill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, list):
        holder[:] = contents
    elif isinstance(holder, set):
        holder.clear()
        holder.update(contents)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = contents[0]
    else:
        half, is_dict = len(contents) // 2, isinstance(holder, dict)
        before = dict(zip(contents[:half], contents[half:], strict=True))
        now = holder if is_dict else vars(holder)
        for key in now.keys() - before.keys():
            (operator.delitem if is_dict else delattr)(holder, key)
        for key, value in before.items():
            if key not in now or now[key] is not value:
                (operator.setitem if is_dict else setattr)(holder, key, value)
