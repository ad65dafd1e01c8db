"""What a dispatch mode needs to know about the operator in hand."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch.utils import _contextlib, _python_dispatch
from torch.utils._device import DeviceContext

TorchDispatchMode = _python_dispatch.TorchDispatchMode
active_modes = _python_dispatch._get_current_dispatch_mode_stack
context_decorator = _contextlib.context_decorator
# Unlike `with mode`, these set none of the flags that make Dynamo skip a frame or compile it again.
push_mode, pop_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode


class UntracedMode(TorchDispatchMode):
    """A dispatch mode that may be on during a compiled call. Mark its handler `never_traced`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would wrap the handler in `disable`, which is slow


def compiles_as_usual() -> bool:
    """Whether a compiled call that starts now is sure to turn Dynamo on."""
    return eval_frame._stance.stance in ("default", "fail_on_recompile")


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
