"""See the arguments of a model that runs eagerly, of which no graph tells.

A hook on the model would be saved with it. So one on all modules waits for the model's next call,
and comes off for the length of that. torch.compile would compile again for it, so its first use
ends this.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from guarded.blame import advice
from guarded.blame.finding import Finding
from guarded.compiler import dispatch, engine, frames, private, targets
from guarded.fault import kind_of
from guarded.optim.ownership import Holdings
from guarded.records.outputs import tensors_in
from guarded.records.verdict import is_capturing

_MOST_CALLS = 1024  # in a step


class Seen(NamedTuple):
    """One call of the model."""

    shapes: list[Sequence[int]]
    peaks: dict[str, Tensor]  # by argument: its largest element, so that a mask of -inf is finite
    microbatch: int = 0


class EagerCalls:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._seen: list[Seen] = []  # since the last step
        self.latest = Seen([], {})  # with gradients or without
        self._has_gone_back = False  # a backward has run since the last of those calls
        self._inner: set[int] = set()  # the ids of modules that others call
        self._hooks: dict[str, Any] = {}
        weakref.finalize(self, _remove, self._hooks)
        targets.before_any_compile.add(self)
        targets.count_exports_as_compiles()
        self._await_forward()

    def take(self) -> list[Seen]:
        """At a step: the calls that were part of it."""
        seen, self._seen = self._seen, []
        self._await_forward()
        return seen

    def before_compile(self) -> None:
        _remove(self._hooks)

    def _await_forward(self) -> None:
        if "forward" not in self._hooks and not frames.has_compiled():
            hook = _weakly(self._before_forward)
            self._hooks["forward"] = nn.modules.module.register_module_forward_pre_hook(hook)

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if id(module) in self._inner or engine.in_backward():
            return
        root, args, kwargs = frames.outermost_module_call()
        if module is not root:
            self._inner.add(id(module))
        elif self.note(root, args, kwargs) and (handle := self._hooks.pop("forward", None)):
            handle.remove()
            frames.after_outermost_call(_weakly(self._await_forward))

    def note(self, model: nn.Module, args: Any, kwargs: Any) -> bool:
        """Returns whether it is a call of a model that this optimizer trains."""
        if self._holdings.ids.isdisjoint(map(id, model.parameters())) or _is_traced():
            return False
        given = [value for value in tensors_in([*args, *kwargs.values()]) if not value.is_nested]
        data = _data_among(frames.uncompiled(model), args, kwargs)
        self.latest = Seen([value.shape for value in given], _peaks(data))
        if torch.is_grad_enabled() and (weight := self._first_weight()) is not None:
            if "backward" not in self._hooks:
                hook = _weakly(self._after_backward)
                self._hooks["backward"] = weight.register_post_accumulate_grad_hook(hook)
            is_thrown_away = self._has_gone_back and weight.grad is None
            earlier = [] if is_thrown_away else self._seen[-_MOST_CALLS:]
            microbatch = earlier[-1].microbatch + self._has_gone_back if earlier else 0
            self._seen = [*earlier, self.latest._replace(microbatch=microbatch)]
            self._has_gone_back = False
        return True

    def _after_backward(self, _: Tensor) -> None:
        self._has_gone_back = True

    def _first_weight(self) -> Tensor | None:
        return next((p for p in self._holdings.parameters if p.requires_grad and p.is_leaf), None)


def bad_input(calls: Sequence[Seen], healthy: Sequence[Seen]) -> tuple[int, Finding] | None:
    """The first micro-batch with a NaN in an argument that held none before. This waits."""
    masked = {name for call in healthy for name, peak in call.peaks.items() if not peak < math.inf}
    for call in calls:
        for name, peak in call.peaks.items():
            if name not in masked and not peak < math.inf:
                kind, caveat = (
                    kind_of(float(peak)),
                    "the model ran eagerly, so its way was not seen",
                )
                why = advice.why("input", None, kind, ())
                return call.microbatch, Finding("input", kind, tensor=name, why=why, caveat=caveat)
    return None


def _data_among(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    """The plain floating tensors with no history, by the names that the forward gives them."""
    names = _argument_names(type(model))  # type: ignore[arg-type]
    given = {names[i] if i < len(names) else f"args[{i}]": arg for i, arg in enumerate(args)}
    return {
        name + private.pytree.keystr(path): value
        for name, argument in (given | kwargs).items()
        for path, value in private.pytree.tree_flatten_with_path(argument)[0]
        if type(value) is Tensor and value.is_floating_point() and value.grad_fn is None
    }


@functools.lru_cache(maxsize=64)
def _argument_names(kind: Any) -> list[str]:
    if not inspect.isfunction(forward := inspect.getattr_static(kind, "forward")):
        return []
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _peaks(data: dict[str, Tensor]) -> dict[str, Tensor]:
    with dispatch.unobserved():
        dense = ((name, part) for name, v in data.items() for part in dispatch.dense_parts(v))
        return {name: part.max() for name, part in dense if part.numel() and part.itemsize > 1}


def _is_traced() -> bool:
    return torch.jit.is_tracing() or dispatch.is_tracing() or is_capturing()


def _weakly(method: Any) -> Any:
    return functools.partial(_call_weakly, weakref.WeakMethod(method))


def _call_weakly(method: Any, *args: Any) -> None:
    if not torch.compiler.is_compiling() and (alive := method()) is not None:
        alive(*args)


def _remove(hooks: dict[str, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
