"""Learn what torch.compile is given.

Dynamo asks a backend only for the graphs that it finds. Where it finds none, a guard that waited to
be asked would be off without a word. torch has no hook for this, so one method is wrapped for good.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo import convert_frame, eval_frame

from guarded.compiler.frames import never_traced

contexts: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Dynamo has one for each torch.compile
before_any_compile: "weakref.WeakSet[Any]" = weakref.WeakSet()  # are told, whatever its backend


def on_compile(kind: type, callback: Callable[[Any, Any], None]) -> None:
    """For each use of a backend of this kind: call back with Dynamo's context and the result."""
    compile = eval_frame.OptimizeContext.__call__

    @functools.wraps(compile)
    def compile_and_tell(context: Any, target: Any) -> Any:
        _tell_listeners()
        result = compile(context, target)
        backend = eval_frame.innermost_backend(context.callback)
        if isinstance(getattr(backend, "compiler_fn", backend), kind):
            contexts.add(context)
            callback(context, result)
        return result

    never_traced(compile_and_tell)  # compiled autograd compiles inside a compiled call

    eval_frame.OptimizeContext.__call__ = compile_and_tell  # type: ignore[method-assign, assignment]


def _tell_listeners() -> None:
    for listener in before_any_compile:
        listener.before_compile()


@functools.cache
def count_exports_as_compiles() -> None:
    """A strict `torch.export` fails while there is any global forward hook."""
    find = convert_frame.get_traced_fn

    @functools.wraps(find)
    def tell_and_find(*args: Any, **kwargs: Any) -> Any:
        _tell_listeners()
        return find(*args, **kwargs)

    convert_frame.get_traced_fn = tell_and_find


def module_behind(target: Any) -> nn.Module | None:
    """Of a module, one of its methods, or the function that Dynamo wraps around either."""
    while not isinstance(owner := getattr(target, "__self__", target), nn.Module):
        if (target := getattr(target, "__wrapped__", None)) is None:
            return None
    return owner


def is_disabled(module: nn.Module) -> bool:
    methods = (module.forward, type(module).__call__)
    return any(getattr(method, "_torchdynamo_disable", False) for method in methods)


def is_compiled(module: nn.Module) -> bool:
    """In any of the three ways: by a wrapper, by `Module.compile`, or with a compiled forward."""
    wraps = isinstance(module, eval_frame.OptimizedModule) or module._compiled_call_impl is not None
    return wraps or hasattr(module.forward, "get_compiler_config")
