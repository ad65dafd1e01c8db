"""Find the calls that a running graph is part of.

torch.compile tells a backend about graphs, never about calls. Which module a shared graph is
serving, and when a call with graph breaks ends, can only be read from the Python stack.
"""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._dynamo import convert_frame, eval_frame, utils

from guarded.compiler.interfaces import unsupported

_Function = TypeVar("_Function", bound=Callable[..., Any])

RESULT = "result"  # the variable of a compiled call that holds it, from torch 2.13 on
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
ENGINE = torch.autograd.graph._engine_run_backward.__code__
_AOT = "runtime_wrappers.py"
_hooks: set[Any] = set()
_RESUMED = "torch_dynamo_resume_in"


def require_known_frames() -> None:
    if COMPILED_CALL is None:
        raise unsupported("where a compiled call ends")


def at_end_of_calls(callback: Callable[[], None]) -> Callable[[], Callable[[], None]]:
    """A hook for `locate`, in the form of Dynamo's: entering gives what is called on leaving."""
    _hooks.add(hook := itertools.repeat(callback).__next__)
    return hook


def add_hook(context: Any, hook: Any, first: bool = False) -> None:
    """Hooks end in their order, and an error in one skips the rest. So a safe point comes last."""
    if hook not in (hooks := context.enter_exit_hooks):
        hooks.insert(0 if first else len(hooks), hook)


def remove_hook(context: Any, hook: Any) -> None:
    context.enter_exit_hooks = [other for other in context.enter_exit_hooks if other != hook]


def context_of(compiled_call: FrameType) -> Any:
    """Dynamo has one for each use of torch.compile."""
    return compiled_call.f_locals["self"]


def has_hook(compiled_call: FrameType, hook: Any) -> bool:
    return hook in context_of(compiled_call).enter_exit_hooks


calling_frame = functools.partial(sys._getframe, 1)  # in a hook: that of the compiled call


def locate(hook: Any = None) -> tuple[FrameType | None, dict[str, Any] | None, Any, Any]:
    """What lies around the caller. Hold none of it for longer than the call.

    Returns the frame of the outermost compiled call, the variables of the outermost call of any
    kind, and weak references to the outermost module and the innermost. The compiled function
    gets `hook`, unless it has one of ours.
    """
    frame: Any = sys._getframe(1)
    compiled = outermost = innermost = root = module = variables = None
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            outermost = frame
            innermost = innermost or frame
        elif code is COMPILED_CALL:
            compiled = frame
        frame = frame.f_back
    if compiled is not None:
        variables = compiled.f_locals
        if hook is not None and _hooks.isdisjoint(hooks := variables["self"].enter_exit_hooks):
            hooks.append(hook)
            variables["cleanups"].append(hook())  # this call has begun without it
    if innermost is not None and outermost is not None:
        variables = outermost.f_locals
        root = weakref.ref(_unwrapped(variables["self"]))
        module = root if innermost is outermost else weakref.ref(module_of(innermost))
    return compiled, variables, root, module


def node_of_forward() -> Any:
    """Inside a forward graph that has a backward: its autograd node."""
    frame: Any = sys._getframe(2)
    while (code := frame.f_code).co_name != "forward" or not code.co_filename.endswith(_AOT):
        if (frame := frame.f_back) is None:
            raise unsupported("which autograd node a forward graph belongs to")
    return frame.f_locals["ctx"]


def roots_of_backward(thread: int) -> Sequence[Any]:
    """What the running backward has started from. `thread` has called it, and waits for it."""
    frame: Any = sys._getframe(1)
    if thread != threading.get_ident():
        frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not ENGINE:
        frame = frame.f_back
    return () if frame is None else frame.f_locals["t_outputs"]


def outermost_module_call() -> tuple[torch.nn.Module, Any, Any]:
    """The module, with its args and kwargs. There must be one."""
    variables: Any = locate()[1]
    return variables["self"], variables["args"], variables["kwargs"]


def outermost_compiled_call() -> FrameType | None:
    return locate()[0]


def innermost_compiled_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not COMPILED_CALL:
        frame = frame.f_back
    return frame


def stepping_engine() -> Any:
    """The DeepSpeed engine whose step is on the stack, or None."""
    frame: Any = sys._getframe(1) if "deepspeed" in sys.modules else None
    while frame is not None and frame.f_code.co_name != "_take_model_step":
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


def calling_module() -> str:
    """The name of the Python module whose code has called the caller."""
    return str(sys._getframe(2).f_globals.get("__name__", ""))


def module_of(frame: FrameType) -> torch.nn.Module:
    return _unwrapped(frame.f_locals["self"])


def _unwrapped(module: Any) -> torch.nn.Module:
    """The wrapper may be gone by the time that a name is needed."""
    inside: Any = (
        module._modules["_orig_mod"] if type(module) is eval_frame.OptimizedModule else module
    )
    return inside  # type: ignore[no-any-return]


def on_return(compiled_call: FrameType, callback: Callable[[], None]) -> None:
    """Run `callback` when the call ends, by a return or by an error."""
    compiled_call.f_locals["cleanups"].append(callback)


def result_of(compiled_call: FrameType) -> Any:
    """UNKNOWN in versions of torch that do not hold it in a variable."""
    return compiled_call.f_locals.get(RESULT, UNKNOWN)


def is_held(reference: "weakref.ref[torch.Tensor]", ours: int) -> bool:
    """For a torch that hides results: whether anyone but autograd, and `ours` of us, holds one."""
    holders = sys.getrefcount(reference()) - 1
    value: Any = reference()
    # All holders in C++ share one reference.
    return value is not None and holders > ours + int(value._use_count() > 1)


def resumed_at() -> tuple[str, int] | None:
    """While compiling: the line of the graph break that this graph continues from."""
    from torch._dynamo.symbolic_convert import tls

    code = getattr(getattr(tls, "current_tx", None), "f_code", None)
    if code is None or not code.co_name.startswith(_RESUMED):
        return None
    return code.co_filename, code.co_firstlineno


def traced_modules() -> list["weakref.ref[torch.nn.Module]"]:
    """While compiling: the outermost of the modules that the traced code has used."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    used = [] if tracer is None else tracer.output.side_effects.keepalive
    found = (uncompiled(value) for value in used if issubclass(type(value), torch.nn.Module))
    modules = {id(module): module for module in found}
    inner = {id(child) for module in modules.values() for child in module.children()}
    return [weakref.ref(module) for key, module in modules.items() if key not in inner]


def is_asked_to_run_eagerly() -> bool:
    """On purpose, or only until the shapes are known."""
    return eval_frame._stance.stance not in ("default", "eager_on_recompile")


def switch_against_compiling() -> str | None:
    """One that is easily left on, and whose effect on the guard nobody thinks of."""
    if torch._dynamo.config.disable:
        return "torch._dynamo.config.disable"
    is_set = eval_frame._stance.stance == "eager_on_recompile"
    return 'the stance "eager_on_recompile"' if is_set else None


def has_compiled() -> bool:
    """Whether torch.compile has been given anything in this process."""
    return bool(convert_frame.FRAME_COUNTER) or any(
        map(callable, eval_frame.cached_backends.values())
    )


def has_given_up() -> bool:
    """Whether Dynamo has met anything in this process that it could not compile."""
    return any(utils.counters.get(kind) for kind in ("graph_break", "unimplemented"))


def has_left_out_a_checkpoint() -> bool:
    """Dynamo runs a checkpoint that it cannot trace eagerly, with all that is inside."""
    return any("utils.checkpoint" in str(found.reason) for found in utils.graph_break_reasons)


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
