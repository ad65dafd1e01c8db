"""What a dispatch mode needs to know about the operator in hand, and who called it."""

import contextlib
import dataclasses
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch._functorch import eager_transforms
from torch.utils import _contextlib, _python_dispatch, checkpoint
from torch.utils._device import DeviceContext

from guarded.compiler import engine
from guarded.compiler.frames import COMPILED_CALL, MODULE_CALL, never_traced
from guarded.patching import replaced

TorchDispatchMode = _python_dispatch.TorchDispatchMode
active_modes = _python_dispatch._get_current_dispatch_mode_stack
context_decorator = _contextlib.context_decorator
# Unlike `with mode`, these set none of the flags that make Dynamo skip a frame or compile it again.
push_mode, pop_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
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


class UntracedMode(TorchDispatchMode):
    """A dispatch mode that may be on during a compiled call. Mark its handler `never_traced`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would wrap the handler in `disable`, which is slow


@dataclasses.dataclass
class Callers:
    """The frames around an operator, innermost first. In a backward: those inside the engine."""

    frames: list[FrameType]

    def modules(self) -> list[FrameType]:
        return [frame for frame in self.frames if frame.f_code is MODULE_CALL]

    def outermost_call(self) -> FrameType | None:
        """The call of a module or of a compiled function."""
        codes = (MODULE_CALL, COMPILED_CALL)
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
            frame.f_code is MODULE_CALL or frame.f_code.co_filename == checkpoint.__file__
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
        if code is MODULE_CALL:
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
        count += frame.f_code is COMPILED_CALL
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
        if sys._getframe(1).f_code is COMPILED_CALL and count_compiled_calls() == 1:
            callback(compiler is not None)
        return switch(compiler)

    return replaced(eval_frame, "_maybe_set_eval_frame", tell_and_switch)


def compiles_as_usual() -> bool:
    """Whether a compiled call that starts now is sure to turn Dynamo on."""
    return eval_frame._stance.stance in ("default", "fail_on_recompile")


def outermost_call(compiled: FrameType | None, variables: Any) -> tuple[Any, Any, Any]:
    """Its target, args and kwargs. `variables` are those of the outermost call of a module."""
    frame = compiled
    while frame is not None and frame.f_code is not MODULE_CALL:
        frame = frame.f_back
    if frame is None and compiled is not None:  # no module is around the compiled function
        return call_in(compiled)
    return variables["self"], variables["args"], variables["kwargs"]


def is_nested_backward() -> bool:
    """Whether this backward was started inside another, as a reentrant checkpoint does."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _ENGINE:
        frame = frame.f_back
    while frame is not None and frame.f_code is not _FUNCTION_BACKWARD:
        frame = frame.f_back
    return frame is not None


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is MODULE_CALL


def call_in(frame: FrameType) -> tuple[Any, Any, Any]:
    """The module or function that is called in this frame, with its args and kwargs."""
    variables = frame.f_locals
    target = variables["self" if is_module_call(frame) else "fn"]
    return target, variables["args"], variables["kwargs"]


def in_compiled_call() -> bool:
    """Whether Dynamo is on for the frames that start now."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def latest_node_number() -> int:
    """Of the autograd node made last on this thread. An operator's is made before it runs."""
    return torch.autograd._get_sequence_nr() - 1


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def is_tracing() -> bool:
    """Whether operators are being traced, rather than run."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def is_fake(kind: type) -> bool:
    return kind.__module__.startswith("torch._subclasses")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run plain operators that no mode, transform, autocast or autograd sees."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The plain strided tensors that hold a tensor's elements, where they can be read."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if is_fake(type(tensor)) or tensor.is_meta or tensor.is_mkldnn:
        return []
    if hasattr(tensor, "trigger_wait"):
        return dense_parts(tensor.trigger_wait())
    if _python_dispatch.is_traceable_wrapper_subclass(tensor):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for value in inner if isinstance(value, Tensor) for part in dense_parts(value)]
    if tensor.is_nested or tensor.layout is not torch.strided:
        return [tensor._values() if tensor.is_sparse else tensor.values()]
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    # FSDP frees a storage between uses.
    return [tensor] if torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() else []


@contextlib.contextmanager
def without_global_hook_warning() -> Iterator[None]:
    """A compiled module warns of any global hook. Filters set meanwhile by the user stay."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hook")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def add_function_mode(mode: Any) -> None:
    """For longer than any `with`. It goes below the user's modes, whose exits take the topmost."""
    modes = _take_function_modes()
    # torch keeps the mode of the default device at the very bottom.
    at = sum(isinstance(other, DeviceContext) for other in modes)
    _put_function_modes([*modes[:at], mode, *modes[at:]])


def remove_function_mode(mode: Any) -> bool:
    """False if it was not there. While its handler runs, torch holds it and later puts it back."""
    modes = _take_function_modes()
    _put_function_modes([other for other in modes if other is not mode])
    return any(other is mode for other in modes)


def _take_function_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def _put_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
