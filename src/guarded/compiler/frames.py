"""Find the calls that a running graph is part of.

torch.compile tells a backend about graphs, never about calls. Which module a shared graph is
serving, and when a call with graph breaks ends, can only be read from the Python stack.
"""

import dataclasses
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame

UNKNOWN = object()

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_COMPILED_CALL = next(
    (
        code
        for code in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
        if getattr(code, "co_name", None) == "compile_wrapper" and "cleanups" in code.co_varnames
    ),
    None,
)
_RESUMED = "torch_dynamo_resume_in"
_MARK = "__guarded_call__"


@dataclasses.dataclass
class Stack:
    """The frames around a graph. Hold it no longer than the call."""

    compiled_call: FrameType | None  # of the outermost compiled callable
    outermost_module_call: FrameType | None

    def root(self) -> torch.nn.Module | None:
        frame = self.outermost_module_call
        return frame.f_locals["self"] if frame else None

    def entry(self) -> tuple[bool, tuple[Any, ...]]:
        """Whether the outermost forward is met for the first time, and its arguments."""
        frame = self.outermost_module_call or self.compiled_call
        if frame is None:
            return True, ()
        variables = frame.f_locals
        first = _MARK not in variables
        variables[_MARK] = True
        return first, (variables["args"], variables["kwargs"])

    def on_return(self, callback: Callable[[Any, bool], None]) -> bool:
        """Call `callback(result, failed)` when the compiled call ends. False if there is none.

        The result is UNKNOWN in versions of torch that do not hold it in a variable.
        """
        if self.compiled_call is None:
            return False
        handling = sys.exc_info()[1]

        def cleanup() -> None:
            result = sys._getframe(1).f_locals.get("result", UNKNOWN)
            callback(result, sys.exc_info()[1] is not handling)

        self.compiled_call.f_locals["cleanups"].append(cleanup)
        return True


def require_known_frames() -> None:
    if _COMPILED_CALL is None:
        raise RuntimeError(
            f"guarded cannot tell where a compiled call ends under torch {torch.__version__}; "
            "use a version of torch that guarded supports"
        )


def read_stack() -> Stack:
    compiled = module = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            module = frame
        elif code is _COMPILED_CALL:
            compiled = frame
        frame = frame.f_back
    return Stack(compiled, module)


def calling_module() -> torch.nn.Module | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def resumed_at() -> tuple[str, int] | None:
    """While compiling: the line of the graph break that this graph continues from."""
    from torch._dynamo.symbolic_convert import tls

    code = getattr(getattr(tls, "current_tx", None), "f_code", None)
    if code is None or not code.co_name.startswith(_RESUMED):
        return None
    return code.co_filename, code.co_firstlineno


def forward_context() -> Any:
    """From inside a forward graph: the autograd node whose backward will run its other half."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_filename.endswith("runtime_wrappers.py"):
            return frame.f_locals["ctx"]
        if code.co_name == "runtime_wrapper":
            break  # the way in from Dynamo: this graph has no backward
        frame = frame.f_back
    return None


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside the wrappers of torch.compile and DDP."""
    while True:
        if isinstance(module, eval_frame.OptimizedModule):
            module = module._orig_mod
        elif isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        else:
            return module
