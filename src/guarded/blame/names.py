"""Names of modules and tensors as they are in the uncompiled model.

A graph only knows paths from the frame that was compiled, and one graph may serve many blocks.
So names are resolved when they are needed, from the objects that the run was given.
"""

import ast
import collections
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from guarded.compiler import private
from guarded.compiler.frames import uncompiled
from guarded.records.record import Record

_TEXT = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A module's name after a dot may hold any character, except inside a call such as `getattr(...)`.
_STEP = re.compile(rf"\.([^.\[]+)|\[(\d+)\]|\[{_TEXT}\]")
_STEP_IN_A_CALL = re.compile(rf"\.([^.,()\[\]]+)|\[(\d+)\]|(?:\[|, ){_TEXT}[])]")
_PLUMBING = {*private.MODULE_TABLES, *private.WRAPPED_MODULES, "__self__"}

_registered: list["weakref.ref[nn.Module]"] = []


def register(model: nn.Module) -> None:
    """Name modules and parameters as `model` does.

    Needed only where guarded cannot see the whole model being called: when a plain function calls
    blocks that are compiled one by one.

    >>> guarded.register(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"register needs a torch.nn.Module, not {type(model).__name__}")
    model = uncompiled(model)
    _registered[:] = [known for known in _registered if known() not in (None, model)]
    _registered.append(weakref.ref(model))


def roots(run: Record) -> list[nn.Module]:
    """The models that may hold a run's modules."""
    return models(run.call.root)


def models(called: "weakref.ref[nn.Module] | None" = None) -> list[nn.Module]:
    """The registered ones, latest first, and then the one that was called."""
    known = map(module_at, (*reversed(_registered), called))
    return [model for model in known if model is not None]


def module_at(reference: "weakref.ref[nn.Module] | None") -> nn.Module | None:
    """The module without its wrappers, if there is one and it is still alive."""
    module = None if reference is None else reference()
    return None if module is None else uncompiled(module)


def of_module(module: object, within: Iterable[nn.Module]) -> str | None:
    """Its name in the first of these models that holds it."""
    named = (pair for model in within for pair in model.named_modules())
    return next((plain(name) for name, candidate in named if candidate is module), None)


def of_tensor(tensor: object, within: Iterable[nn.Module]) -> str | None:
    """The name of a parameter or buffer in the first of these models that holds it."""
    return next((name for name, candidate in state_of(within) if candidate is tensor), None)


def state_of(within: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers of these models. One that is shared comes under each name."""
    for model in within:
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                yield plain(name), tensor


def of_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of a module or a function, by the names of its parameters."""
    function = uncompiled(target).forward if isinstance(target, nn.Module) else target
    code = getattr(inspect.unwrap(function), "__code__", None)
    known = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    rest = {f"args[{index}]": value for index, value in enumerate(args[len(known) :])}
    return {**dict(zip(known, args, strict=False)), **rest, **kwargs}


def parameter_name(run: Record, tensor: Tensor) -> str | None:
    return of_tensor(tensor, roots(run))


def unnamed(tensor: Tensor) -> str:
    return f"a tensor of shape {list(tensor.shape)}"


def plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _PLUMBING)


def module_name(run: Record, node: Node) -> tuple[str | None, str | None]:
    """The name and type of the module that a node ran in."""
    run = run.forward or run
    if (found := innermost_module(node)) is None:
        return caller_name(run)
    return resolver(run)(found[0]), found[1]


def innermost_module(node: Node) -> tuple[str, str] | None:
    """The path and type of the module that a node ran in, if its tracer has noted one."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    source, kind = list(stack.values())[-1]
    return source, kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__


def tensor_name(run: Record, node: Node) -> str:
    """The name of the parameter, buffer or argument that a forward input stands for."""
    index = run.program.signature.arguments.get(node)
    return plain(str(node.target)) if index is None else argument_name(run, index)


def argument_name(run: Record, index: int) -> str:
    source = run.program.arguments[index].source
    if run.program.arguments[index].is_state:
        path = path_of(source)
        held = run.state[index] if index < len(run.state) else None
        known = [name.split(".") for name, tensor in state_of(roots(run)) if tensor is held]
        fitting = [name for name in known if _shared(name[::-1], path[::-1]) == len(path) - 1]
        if known:
            return ".".join((fitting or known)[0])
        return resolver(run)(source) if len(path) > 1 else path[0]
    if source.startswith("L['self']"):
        return resolver(run)(source)
    return re.sub(r"^[LG]\['([^']+)'\]", r"\1", source)


def relative_name(source: str) -> str:
    """The name under the module that was compiled."""
    return ".".join(path_of(source)[1:])


def path_of(source: str) -> list[str]:
    """`["self", "blocks", "1"]` for `L['self']._modules['blocks'][1]`."""
    if "['" not in source:
        return ["", *filter(None, plain(source).split("."))]
    found = (_STEP if source.startswith(("L[", "G[")) else _STEP_IN_A_CALL).findall(source)
    # Dynamo has taken the quotes off a name after a dot, but left it escaped.
    steps = (n.replace("\\\\", "\\") or index or ast.literal_eval(text) for n, index, text in found)
    return [step for step in steps if step not in _PLUMBING]


def modules_in(run: Record) -> set[str]:
    """The names of all modules whose code is in a run's graph."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in run.program.gm.graph.nodes)
    sources = {source for stack in stacks for source, _ in stack.values()}
    return set(map(resolver(run), sources))


def resolver(run: Record) -> Callable[[str], str]:
    """A function from the path of a module in a run's graph to its name in the model.

    Each weight is known both ways, by identity. That also pairs the modules around it.
    """
    named = collections.defaultdict(list)
    for dotted, tensor in state_of(roots(run)):
        named[id(tensor)].append(dotted.split("."))
    known: dict[tuple[str, ...], list[str]] = {}
    for argument, value in zip(run.program.arguments, run.state, strict=False):
        path = path_of(argument.source) if argument.is_state else []
        for name in named[id(value)]:
            for cut in range(min(len(path), _shared(name[::-1], path[::-1]) + 1)):
                known.setdefault(tuple(path[: len(path) - cut]), name[: len(name) - cut])
    caller = caller_name(run)[0]

    def resolve(source: str) -> str:
        path = path_of(source)
        for length in range(len(path), 0, -1):
            if (name := known.get(tuple(path[:length]))) is not None:
                return ".".join(name + path[length:])
        prefix = caller if path[0] in ("self", "fn", "") else None
        return ".".join(filter(None, [prefix, *path[1:]]))

    return resolve


def _shared(first: list[str], second: list[str]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))


def caller_name(run: Record) -> tuple[str | None, str | None]:
    if (module := module_at(run.module)) is None:
        return None, None
    return of_module(module, roots(run)) or "", type(module).__name__
