"""What AOTAutograd is doing when it calls a compiler that the user has handed to it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import logging_utils
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from guarded.compiler import frames
from guarded.compiler.signature import Argument, is_from_aot_autograd


def stage_of(gm: GraphModule) -> str | None:
    """ "forward", "backward" or "inference", if AOTAutograd is compiling `gm` right now."""
    names = logging_utils.get_aot_compilation_context()[0]
    stage = names[-1].rpartition("_")[2] if names and is_from_aot_autograd(gm) else None
    return stage if stage in ("forward", "backward", "inference") else None


def read_call(gm: GraphModule) -> tuple[list[Argument], torch.nn.Module | None]:
    """The arguments of the function behind a forward graph, and the module of `aot_module`."""
    if (call := frames.aot_function_call()) is None:
        inputs = gm.graph.find_nodes(op="placeholder")
        return [_argument(node.name, node.meta.get("val")) for node in inputs], None
    function, args, kwargs = call
    module, state = None, []
    if _file_of(function) == aot_autograd.__file__:
        module = inspect.getclosurevars(function).nonlocals["mod"]
        state = [
            Argument(f"L['self'].{name}", True, True, value.requires_grad)
            for name, value in (*args[0].items(), *args[1].items())
        ]
        function, args = module.forward, args[2:]
    given = [*zip(_parameter_names(function, len(args)), args, strict=True), *kwargs.items()]
    # Not spelt as Dynamo spells a local variable: blame would look for a graph break before it.
    data = [
        _argument(name + pytree.keystr(path).replace("'", '"'), leaf)
        for name, value in given
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
    ]
    return [*state, *data], module


def _file_of(function: Any) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)


def _argument(source: str, value: Any) -> Argument:
    is_tensor = isinstance(value, torch.Tensor)
    is_state = isinstance(value, torch.nn.Parameter)
    return Argument(source, is_tensor, is_state, is_tensor and value.requires_grad)


def _parameter_names(function: Any, count: int) -> Sequence[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a builtin
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"arg{index}" for index in range(len(names), count))]
