"""Find the calls that a running graph is part of.

torch.compile tells a backend about graphs, never about calls. Which module a shared graph is
serving, and when a call with graph breaks ends, can only be read from the Python stack.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._dynamo import eval_frame

from guarded.compiler.interfaces import unsupported

_Function = TypeVar("_Function", bound=Callable[..., Any])

UNKNOWN = object()

MODULE_CALL = torch.nn.Module._call_impl.__code__
COMPILED_CALL = next(
    (
        code
        for code in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
        if getattr(code, "co_name", None) == "compile_wrapper" and "cleanups" in code.co_varnames
    ),
    None,
)
_RESUMED = "torch_dynamo_resume_in"
_MARK = "__guarded_call__"

# The frames of the outermost compiled call, of the outermost module call and of the innermost.
Stack = tuple[FrameType | None, FrameType | None, FrameType | None]


def require_known_frames() -> None:
    if COMPILED_CALL is None:
        raise unsupported("where a compiled call ends")


def read_stack(frame: FrameType | None) -> Stack:
    """From `frame` outwards. Hold the frames no longer than the call."""
    compiled = outermost = innermost = None
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            outermost = frame
            innermost = innermost or frame
        elif code is COMPILED_CALL:
            compiled = frame
        frame = frame.f_back
    return compiled, outermost, innermost


def innermost_compiled_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not COMPILED_CALL:
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> torch.nn.Module:
    return _unwrapped(frame.f_locals["self"])


def _unwrapped(module: Any) -> torch.nn.Module:
    """The wrapper may be gone by the time that a name is needed."""
    inside: Any = (
        module._modules["_orig_mod"] if type(module) is eval_frame.OptimizedModule else module
    )
    return inside  # type: ignore[no-any-return]


def visit(frame: FrameType) -> tuple[bool, torch.nn.Module | None, list[Any]]:
    """Of a call: whether it is met for the first time, its module, and its arguments."""
    variables = frame.f_locals
    first = _MARK not in variables
    variables[_MARK] = True
    module = _unwrapped(variables["self"]) if frame.f_code is MODULE_CALL else None
    return first, module, [*variables["args"], *variables["kwargs"].values()]


def on_return(compiled_call: FrameType, callback: Callable[[], None]) -> None:
    """Run `callback` when the call ends, by a return or by an error."""
    compiled_call.f_locals["cleanups"].append(callback)


def result_of(compiled_call: FrameType) -> Any:
    """UNKNOWN in versions of torch that do not hold it in a variable."""
    return compiled_call.f_locals.get("result", UNKNOWN)


def forward_context(depth: int) -> tuple[Any, int]:
    """From inside a forward graph: the autograd node whose backward will run its other half.

    Also returns the depth at which it was found, which is where to look first the next time.
    """
    try:
        frame: FrameType | None = sys._getframe(depth)
    except ValueError:
        frame = None
    if frame is None or not _holds_context(frame):
        frame, depth = sys._getframe(0), 0
        while not _holds_context(frame):
            frame, depth = frame.f_back, depth + 1
            if frame is None:
                raise unsupported("which autograd node a forward graph belongs to")
    return frame.f_locals["ctx"], depth


def _holds_context(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "forward" and code.co_filename.endswith("runtime_wrappers.py")


def resumed_at() -> tuple[str, int] | None:
    """While compiling: the line of the graph break that this graph continues from."""
    from torch._dynamo.symbolic_convert import tls

    code = getattr(getattr(tls, "current_tx", None), "f_code", None)
    if code is None or not code.co_name.startswith(_RESUMED):
        return None
    return code.co_filename, code.co_firstlineno


def never_traced(function: _Function) -> _Function:
    """Keep Dynamo out of a function and all that it calls, at no cost per call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def undisabled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Take off `torch.compiler.disable`, which Dynamo puts on a backend's result once more."""
    return eval_frame.innermost_fn(function)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside the wrappers of torch.compile and DDP."""
    while True:
        if isinstance(module, eval_frame.OptimizedModule):
            module = module._orig_mod
        elif isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_dmp_wrapped_module" in module._modules:  # TorchRec's DistributedModelParallel
            module = module.get_submodule("_dmp_wrapped_module")
        else:
            return module
