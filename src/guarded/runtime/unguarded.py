"""Say so when something was compiled with guarded, and no guarded graph runs for it."""

import atexit
import functools
import inspect
import os
import sys
import warnings
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import frames, targets
from guarded.devices import LAZY_DEVICES
from guarded.records.outputs import tensors_in, tensors_of_result
from guarded.runtime import core, coverage

_ON_A_LAZY_DEVICE = (
    "torch.compile cannot trace tensors on a lazy device; export the model and use "
    "guarded.instrument"
)
_ONLY_TORCHS = (
    "torch.compile does not look into torch's own modules from there; give it the model itself, "
    "as in torch.compile(model), and wrap the result in DDP"
)
_GIVEN_UP = (
    "torch.compile runs a function eagerly if a loop in it breaks the graph, past its recompile "
    "limit, and for good after a torch.func transform over it; see TORCH_LOGS=graph_breaks, raise "
    "torch._dynamo.config.recompile_limit, or transform the uncompiled function"
)
_OTHER_METHOD = (
    "torch.compile(model) compiles only model(...), and its other methods call the uncompiled "
    'model; write model.{0} = torch.compile(model.{0}, backend="guarded")'
)
_RUN_THE_MODEL = ("generate", "sample", "predict", "encode", "decode")  # other than `forward`


class Expectations:
    """What has been compiled with guarded, and so is expected to run a guarded graph."""

    def __init__(self) -> None:
        self._is_awaited = False  # something has been compiled, and has not been called
        self._warned = weakref.WeakSet[Any]()  # Dynamo's contexts, one for each compile

    def expect_graphs(self, compiled: Any) -> None:
        """`compiled` has just come from torch.compile."""
        self._is_awaited = True
        for name in _RUN_THE_MODEL if isinstance(compiled, nn.Module) else ():
            if inspect.ismethod(getattr(compiled, name, None)):
                _warn_at_first_call(compiled, name)

    def after_call_with_no_graph(self, frame: FrameType) -> None:
        self._is_awaited = False
        context = frames.context_of(frame)
        has_failed = sys.exc_info()[1] is not None
        if context in self._warned or has_failed or frames.is_asked_to_run_eagerly():
            return
        target, args, kwargs = frames.call_in(frame)
        given, result = tensors_in([*args, *kwargs.values()]), frames.result_of(frame)
        if result is frames.UNKNOWN or _may_have_computed(given, result):
            self._warned.add(context)
            module = targets.module_behind(target)
            what = "a compiled function ran eagerly, so this call was not guarded"
            self.warn(what, module, _why_no_graph(module, given))

    def warn_if_nothing_ran(self) -> None:
        has_crashed = getattr(sys, "last_value", None) is not None
        if self._is_awaited and not core.runtime.begun and not has_crashed:
            self._is_awaited = False
            cure = _OTHER_METHOD.format("forward")
            message = f"guarded: nothing was guarded: what was compiled was not called. {cure}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def warn(self, what: str, module: nn.Module | None, reason: str) -> None:
        self._is_awaited = False
        core.runtime.census.note_no_graph(
            None if module is None else frames.uncompiled(module), reason
        )
        warnings.warn(f"guarded: {what}: {reason}", RuntimeWarning, stacklevel=1)


def expectations() -> Expectations:
    return core.runtime.part(Expectations)


atexit.register(lambda: expectations().warn_if_nothing_ran())


def _why_no_graph(module: nn.Module | None, given: list[Tensor]) -> str:
    if any(value.device.type in LAZY_DEVICES for value in given):
        return _ON_A_LAZY_DEVICE
    if (switch := frames.switch_against_compiling()) is not None:
        return f"{switch} keeps torch.compile from compiling it"
    if isinstance(module, nn.RNNBase):
        return "torch.compile does not trace recurrent layers; use guarded.watch on them"
    if module is not None and _is_all_torchs(module) and not core.runtime.census.was_probed(module):
        return _ONLY_TORCHS
    return coverage.CHECKPOINTED if frames.has_left_out_a_checkpoint() else _GIVEN_UP


def _may_have_computed(given: list[Tensor], result: Any) -> bool:
    """Whether a call did work that a graph should have held.

    One that hands back only its arguments did none. One that returns a number or nothing may be a
    whole training step, and counts if Dynamo has given up on some function.
    """
    made = set(map(id, tensors_of_result(result)))
    if made:
        return not made.issubset(map(id, given))
    return (result is None or type(result) is float) and frames.has_given_up()


def warn_if_switched_off() -> None:
    """These variables may be left over from debugging, and Dynamo then never calls a backend."""
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(name) == "1":
            message = f"guarded: {name}=1 turns torch.compile off, so no graph is guarded; unset it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _warn_at_first_call(wrapper: nn.Module, name: str) -> None:
    model, attributes = frames.uncompiled(wrapper), vars(wrapper)
    original = getattr(model, name)

    @functools.wraps(original, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or attributes.pop(name, None) is None:
            return original(*args, **kwargs)
        now = getattr(model, name)  # the user may have compiled it since
        is_guarded = hasattr(now, "get_compiler_config") or frames.outermost_compiled_call()
        given = tensors_in([*args, *kwargs.values()])
        is_text = name in ("encode", "decode") and not any(map(Tensor.is_floating_point, given))
        if not (is_guarded or is_text or any(map(targets.is_compiled, model.modules()))):
            cure = _OTHER_METHOD.format("forward" if name == "generate" else name)
            expectations().warn(f"{name}() runs eagerly, so it is not guarded", model, cure)
        return now(*args, **kwargs)

    attributes[name] = method


def _is_all_torchs(model: nn.Module) -> bool:
    return all(type(module).__module__.startswith("torch.") for module in model.modules())
