"""See the arguments of a model that runs eagerly, of which no graph tells.

A hook on the model would be saved with it. So one on all modules waits for the next forward that
trains, and comes off. torch.compile would compile again for it, so its first use ends this.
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


class EagerCalls:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._seen: list[Seen] = []  # since the last step
        self._latest: dict[str, weakref.ref[Tensor]] = {}  # the data of the latest call
        self._inner: set[int] = set()  # the ids of modules that others call
        self._hooks: dict[str, Any] = {}
        weakref.finalize(self, _remove, self._hooks)
        targets.before_any_compile.add(self)
        self._await_forward()

    def take(self) -> list[Seen]:
        """At a step: the calls that were part of it."""
        seen, self._seen = self._seen, []
        self._await_forward()
        return seen

    def latest(self) -> Seen:
        alive = {
            name: value for name, known in self._latest.items() if (value := known()) is not None
        }
        return Seen([], _peaks(alive))

    def before_compile(self) -> None:
        _remove(self._hooks)

    def _await_forward(self, *_: Any) -> None:
        if "forward" not in self._hooks and not frames.has_compiled():
            hook = functools.partial(_call_weakly, weakref.WeakMethod(self._before_forward))
            self._hooks["forward"] = nn.modules.module.register_module_forward_pre_hook(hook)

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if id(module) in self._inner or engine.in_backward():
            return
        root, args, kwargs = frames.outermost_module_call()
        if module is not root:
            self._inner.add(id(module))
        elif self.note(root, args, kwargs):
            self._await_backward()

    def note(self, model: nn.Module, args: Any, kwargs: Any) -> bool:
        """Returns whether the call may be part of the next step."""
        if self._holdings.ids.isdisjoint(map(id, model.parameters())) or _is_traced():
            return False
        data = _data_among(frames.uncompiled(model), args, kwargs)
        self._latest = {name: weakref.ref(value) for name, value in data.items()}
        if not torch.is_grad_enabled():
            return False
        given = [value for value in tensors_in([*args, *kwargs.values()]) if not value.is_nested]
        accumulates = (weight := self._first_weight()) is not None and weight.grad is not None
        earlier = self._seen[-_MOST_CALLS:] if accumulates else []
        self._seen = [*earlier, Seen([value.shape for value in given], _peaks(data))]
        return True

    def _await_backward(self) -> None:
        """The hook comes off until then, and goes on again for the next micro-batch."""
        if (handle := self._hooks.pop("forward", None)) is not None:
            handle.remove()
        if "backward" not in self._hooks and (weight := self._first_weight()) is not None:
            hook = functools.partial(_call_weakly, weakref.WeakMethod(self._await_forward))
            self._hooks["backward"] = weight.register_post_accumulate_grad_hook(hook)

    def _first_weight(self) -> Tensor | None:
        return next((p for p in self._holdings.parameters if p.requires_grad and p.is_leaf), None)


def bad_input(calls: Sequence[Seen], healthy: Sequence[Seen]) -> tuple[int, Finding] | None:
    """The first call with a NaN in an argument that held none in a healthy step. This waits."""
    masked = {name for call in healthy for name, peak in call.peaks.items() if not peak < math.inf}
    for index, call in enumerate(calls):
        for name, peak in call.peaks.items():
            if name not in masked and not peak < math.inf:
                kind, caveat = (
                    kind_of(float(peak)),
                    "the model ran eagerly, so its way was not seen",
                )
                why = advice.why("input", None, kind, ())
                return index, Finding("input", kind, tensor=name, why=why, caveat=caveat)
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


def _call_weakly(method: Any, *args: Any) -> None:
    if not torch.compiler.is_compiling() and (alive := method()) is not None:
        alive(*args)


def _remove(hooks: dict[str, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
