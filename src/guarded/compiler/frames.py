"""The one file that reads torch's frames: the calls that a graph or an operator is part of.

torch.compile tells a backend about graphs, never about calls. Which module a shared graph is
serving, and when a call with graph breaks ends, can only be read from the Python stack.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch._dynamo import convert_frame, eval_frame, utils
from torch._functorch import aot_autograd, eager_transforms
from torch.utils import checkpoint

from guarded.compiler import engine, private
from guarded.compiler.interfaces import unsupported
from guarded.patching import replaced

_Function = TypeVar("_Function", bound=Callable[..., Any])

RESULT = "result"  # the variable of a compiled call that holds it, from torch 2.13 on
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
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_AOT = "runtime_wrappers.py"
_hooks: set[Any] = set()
_RESUMED = "torch_dynamo_resume_in"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SEED = torch.autograd._make_grads.__code__
_FUNCTION_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__
_SCALE = torch.amp.GradScaler.scale.__code__
_HANDLERS = ("__torch_function__", "__torch_dispatch__")
# The operators that these modules call belong to a graph, an update, or guarded itself.
_NOT_EAGER_CODE = (
    "guarded.",
    "torch._functorch._aot_autograd",
    "torch._inductor",
    "torch.amp.grad_scaler",
    "torch.distributed.fsdp",
    "torch.nn.parallel",
    "torch.nn.utils.clip_grad",
    "torch.optim",
)


def require_known_frames() -> None:
    if _COMPILED_CALL is None:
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


def locate(hook: Any = None) -> tuple[FrameType | None, dict[str, Any] | None, Any, Any, int]:
    """What lies around the caller. Hold none of it for longer than the call.

    Returns the frame of the outermost compiled call, the variables of the outermost call of any
    kind, weak references to the outermost module and the innermost, and how many frames up the
    outermost call is. The compiled function gets `hook`, unless it has one of ours.
    """
    frame: Any = sys._getframe(1)
    compiled = outermost = innermost = root = module = variables = None
    height = depth = 0
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            outermost, depth = frame, height
            innermost = innermost or frame
        elif code is _COMPILED_CALL:
            compiled, depth = frame, height
        frame, height = frame.f_back, height + 1
    if compiled is not None:
        variables = compiled.f_locals
        if hook is not None and _hooks.isdisjoint(hooks := variables["self"].enter_exit_hooks):
            hooks.append(hook)
            variables["cleanups"].append(hook())  # this call has begun without it
    if innermost is not None and outermost is not None:
        variables = outermost.f_locals
        root = weakref.ref(_unwrapped(variables["self"]))
        module = root if innermost is outermost else weakref.ref(module_of(innermost))
    return compiled, variables, root, module, depth


def outermost_at(depth: int, root: Any) -> dict[str, Any] | None:
    """The variables of the outermost call, if that is still what `locate` has found."""
    try:
        frame: Any = sys._getframe(depth + 1)
    except ValueError:
        return None
    above = frame.f_back
    while above is not None:
        if above.f_code is _MODULE_CALL or above.f_code is _COMPILED_CALL:
            return None
        above = above.f_back
    if frame.f_code is _MODULE_CALL and root is not None:
        variables = frame.f_locals
        return variables if _unwrapped(variables["self"]) is root() else None
    return frame.f_locals if frame.f_code is _COMPILED_CALL else None


def is_traced_from_the_top(compiled: FrameType) -> bool:
    """Inside a graph: whether it stands for the first function in that call, and not a deeper one.

    Dynamo runs a function that it cannot trace eagerly, and compiles those that this calls.
    """
    inside = itertools.takewhile(lambda frame: frame is not compiled, callers().frames)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in inside]
    return sum(package not in ("", "torch") for package in packages) <= 1


def node_of_forward() -> Any:
    """Inside a forward graph that has a backward: its autograd node."""
    frame: Any = sys._getframe(2)
    while (code := frame.f_code).co_name != "forward" or not code.co_filename.endswith(_AOT):
        if (frame := frame.f_back) is None:
            raise unsupported("which autograd node a forward graph belongs to")
    return frame.f_locals["ctx"]


def roots_of_backward(thread: int) -> Sequence[Any]:
    """What the running backward has started from. `thread` has called it, and waits for it."""
    is_here = thread == threading.get_ident()
    frame = _nearest(_ENGINE, sys._getframe(1) if is_here else sys._current_frames().get(thread))
    return () if frame is None else frame.f_locals["t_outputs"]


def outermost_module_call() -> tuple[torch.nn.Module, Any, Any]:
    """The module, with its args and kwargs. There must be one."""
    variables: Any = locate()[1]
    return variables["self"], variables["args"], variables["kwargs"]


def after_outermost_call(callback: Callable[[], None]) -> None:
    """Call back once its frame is freed: when it returns, or when its error is let go."""
    variables: Any = locate()[1]
    token = variables.setdefault("__guarded_token__", set())  # anything with weak references
    weakref.finalize(token, callback).atexit = False


def outermost_compiled_call() -> FrameType | None:
    return locate()[0]


def innermost_compiled_call() -> FrameType | None:
    return _nearest(_COMPILED_CALL, sys._getframe(1))


def _nearest(code: CodeType | None, frame: FrameType | None) -> FrameType | None:
    """The first frame that runs this code, from `frame` outwards."""
    while frame is not None and frame.f_code is not code:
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


def calling_lines() -> tuple[tuple[str, int], ...]:
    """The whole stack of the caller, as the names of Python modules with their line numbers."""
    stack = traceback.walk_stack(sys._getframe(1))
    return tuple((str(frame.f_globals.get("__name__")), line) for frame, line in stack)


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


@dataclasses.dataclass
class Callers:
    """The frames around an operator, innermost first. In a backward: those inside the engine."""

    frames: list[FrameType]

    def places(self) -> Iterator[tuple[str, int]]:
        return ((frame.f_code.co_filename, frame.f_lineno) for frame in self.frames)

    def modules(self) -> list[FrameType]:
        return [frame for frame in self.frames if frame.f_code is _MODULE_CALL]

    def outermost_call(self) -> FrameType | None:
        """The call of a module or of a compiled function."""
        codes = (_MODULE_CALL, _COMPILED_CALL)
        return next((f for f in reversed(self.frames) if any(f.f_code is c for c in codes)), None)

    def around_function(self) -> "Callers | None":
        """Inside the forward of an autograd.Function: the callers of its `apply`."""
        if not engine.in_function_forward():
            return None
        codes = set(_forward_codes(torch.autograd.Function))  # `apply` may have no Python frame
        found = [index for index, frame in enumerate(self.frames) if id(frame.f_code) in codes]
        return Callers(self.frames[found[-1] + 1 :]) if found else None

    def around_checkpoint(self) -> "Callers | None":
        files = [frame.f_code.co_filename for frame in self.frames]
        inside = checkpoint.__file__ in files
        return Callers(self.frames[files.index(checkpoint.__file__) :]) if inside else None

    def recomputes(self) -> bool:
        """In a backward: whether this is forward code that a checkpoint runs again."""
        return any(
            frame.f_code is _MODULE_CALL or frame.f_code.co_filename == checkpoint.__file__
            for frame in self.frames
        )

    def transforms(self) -> bool:
        return any(frame.f_code.co_filename == eager_transforms.__file__ for frame in self.frames)

    def seeds_backward(self) -> bool:
        return any(frame.f_code is _SEED for frame in self.frames)

    def scales_loss(self) -> bool:
        return any(frame.f_code is _SCALE for frame in self.frames)


def _forward_codes(base: Any) -> Iterator[int]:
    for function in base.__subclasses__():
        yield id(getattr(function.forward, "__code__", None))
        yield from _forward_codes(function)


def callers() -> Callers:
    """Without our own frames: one of them holds the result, and the cycle would hold tensors."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _ENGINE:
        if not frame.f_code.co_filename.startswith(_OURS):
            found.append(frame)
        frame = frame.f_back
    return Callers(found)


class Caller(NamedTuple):
    """The eager code that has called an operator."""

    place: tuple[str, int] | None  # None for a derivative that torch computes
    module: "weakref.ref[torch.nn.Module] | None"  # the innermost


def eager_caller() -> Caller | None:
    """For the handler of a mode. None if the operator is no part of the user's eager code."""
    place = module = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _ENGINE and not (place and module):
        code = frame.f_code
        if code is _MODULE_CALL:
            module = module or weakref.ref(frame.f_locals["self"])
        elif place is None and code.co_name not in _HANDLERS:
            name = frame.f_globals.get("__name__", "")
            if name.startswith(_NOT_EAGER_CODE):
                return None
            is_generated = not name and code.co_filename.startswith("<")
            if not is_generated and name.partition(".")[0] != "torch":
                place = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return Caller(place, module)


def count_compiled_calls() -> int:
    """How many are under way on this thread, of any backend."""
    count = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        count += frame.f_code is _COMPILED_CALL
        frame = frame.f_back
    return count


def around_compiled_calls(
    callback: Callable[[bool], None],
) -> contextlib.AbstractContextManager[None]:
    """Call back with True before an outermost compiled call turns Dynamo on, and with False after.

    Dynamo's own hooks do not serve: each belongs to one compiled function, and after they have
    run the call still puts back the dispatch keys, which would undo the removal of a mode.
    """
    switch = eval_frame._maybe_set_eval_frame

    @never_traced
    def tell_and_switch(compiler: Any) -> Any:
        if sys._getframe(1).f_code is _COMPILED_CALL and count_compiled_calls() == 1:
            callback(compiler is not None)
        return switch(compiler)

    return replaced(eval_frame, "_maybe_set_eval_frame", tell_and_switch)


def outermost_call(compiled: FrameType | None, variables: Any) -> tuple[Any, Any, Any]:
    """Its target, args and kwargs. `variables` are those of the outermost call of a module."""
    if compiled is not None and _nearest(_MODULE_CALL, compiled) is None:
        return call_in(compiled)  # no module is around the compiled function
    return variables["self"], variables["args"], variables["kwargs"]


def is_nested_backward() -> bool:
    """Whether this backward was started inside another, as a reentrant checkpoint does."""
    return _nearest(_FUNCTION_BACKWARD, _nearest(_ENGINE, sys._getframe(1))) is not None


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is _MODULE_CALL


def call_in(frame: FrameType) -> tuple[Any, Any, Any]:
    """The module or function that is called in this frame, with its args and kwargs."""
    variables = frame.f_locals
    target = variables["self" if is_module_call(frame) else "fn"]
    return target, variables["args"], variables["kwargs"]


def aot_function_call() -> tuple[Any, Any, Any] | None:
    """While `aot_function` compiles: the function, with its args and kwargs."""
    for frame in callers().frames:
        code = frame.f_code
        if code.co_name == "returned_function" and code.co_filename == aot_autograd.__file__:
            return frame.f_locals["fn"], frame.f_locals["args"], frame.f_locals["kwargs"]
    return None


def is_creating_state_for_a_checkpoint() -> bool:
    """`torch.distributed.checkpoint` steps an optimizer without state, maybe on one rank only."""
    frame: Any = sys._getframe(1)
    for _ in range(8):  # schedulers and trainers wrap `step`
        if (frame := frame.f_back) is None or frame.f_code.co_name == "_init_optim_state":
            return frame is not None
    return False


def is_inner_step(optimizer: Any) -> bool:
    """In a step hook: whether it runs for a subclass's call of `super().step()`."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return False
    steps = (frame for frame in callers().frames if frame.f_code is private.HOOKED_STEP)
    return sum(frame.f_locals["args"][0] is optimizer for frame in steps) > 1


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
