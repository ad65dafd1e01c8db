"""The two calls that an instrumented graph makes, as code that any tracer can follow.

They reach the recorder through operators with side effects, so they survive compilation. A ticket,
a tensor whose memory is never read, ties together the start, the end and the backward of one run.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import effects
from guarded.compiler.private import pytree
from guarded.frontends.traced import recorder
from guarded.frontends.traced.source import Anchor


def begin(anchor: Anchor, inputs: Sequence[Any]) -> Tensor:
    if torch.compiler.is_exporting():
        _warn_of_export()
    tensors: list[Tensor] = []
    integers: list[int] = []
    floats: list[float] = []
    kinds = ""
    for value in inputs:
        if isinstance(value, Tensor):
            tensors.append(value)
            kinds += "g" if value.requires_grad else "t"
        elif isinstance(value, bool):
            kinds += "1" if value else "0"
        elif isinstance(value, (int, torch.SymInt)):
            integers.append(value)  # type: ignore[arg-type]
            kinds += "i"
        elif isinstance(value, float):
            floats.append(value)
            kinds += "f"
        else:
            kinds += "n" if value is None else "?"
    autocast = None
    for device in sorted({tensor.device.type for tensor in tensors} & {"cpu", "cuda", "xpu"}):
        if torch.is_autocast_enabled(device):
            autocast = torch.get_autocast_dtype(device)
    arguments = (anchor.key, tensors, integers, floats, kinds, autocast)
    if torch.compiler.is_compiling():
        return _begin(*arguments)  # type: ignore[no-any-return]
    return recorder.with_inputs(inputs, _begin, *arguments)


def finish(anchor: Anchor, ticket: Tensor, verdict: Tensor, results: Sequence[Any]) -> list[Any]:
    """Returns the results, with a tap on those that a backward may pass through."""
    leaves, layout = pytree.tree_flatten(list(results), _is_size)
    places = [i for i, value in enumerate(leaves) if _is_trained(value)]
    losses = [i for i, value in enumerate(results) if _is_trained(value) and value.numel() == 1]
    numbers = [i for i in places if any(leaves[i] is results[loss] for loss in losses)]
    _finish(ticket, verdict, losses, [places.index(i) for i in numbers], len(places))
    if places:
        tap = _Tap if torch.compiler.is_compiling() else _EagerTap
        tapped = tap.apply(anchor.key, ticket, *[leaves[i] for i in places])
        for place, value in zip(places, tapped, strict=True):
            leaves[place] = value
    return pytree.tree_unflatten(leaves, layout)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_export() -> None:
    warnings.warn(
        "guarded: torch.export drops the checks of an instrumented module; export the model first, "
        "and instrument the result",
        RuntimeWarning,
        stacklevel=2,
    )


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)  # it would come back as a plain tuple


def _is_trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


class _Tap(torch.autograd.Function):
    """Tells the recorder when gradients come back, and changes nothing."""

    generate_vmap_rule = True

    @staticmethod
    def forward(key: str, ticket: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in results)  # a compiler removes the copies

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.key, ctx.ticket = inputs[:2]

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _enter_backward(ctx.key, ctx.ticket, list(tangents))
        return (None, None, *tangents)


class _EagerTap(_Tap):
    @staticmethod
    def forward(key: str, ticket: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)  # a view could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.key, ctx.ticket = inputs[:2]
        ctx.set_materialize_grads(False)  # zeros for an unused result could meet an Inf

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tangents[2:]


def _begin_batched(info: Any, dims: Any, key: str, tensors: list[Tensor], *rest: Any) -> Any:
    return recorder.with_inputs(None, _begin, key, tensors, *rest), None


def _finish_batched(info: Any, dims: Any, ticket: Tensor, verdict: Tensor, *rest: Any) -> Any:
    return _finish(ticket, verdict.abs().amax(dims[1]), *rest), None


_begin = effects.define(
    "begin(str key, Tensor[] tensors, SymInt[] integers, float[] floats, str kinds, "
    "ScalarType? autocast) -> Tensor",
    recorder.begin,
    fake=lambda *_: recorder.new_ticket(),
    batched=_begin_batched,
)
_finish = effects.define(
    "finish(Tensor ticket, Tensor verdict, int[] losses, int[] tangents, int trained) -> ()",
    recorder.finish,
    batched=_finish_batched,
)
_enter_backward: Any = effects.define(
    "enter_backward(str key, Tensor ticket, Tensor?[] tangents) -> ()",
    recorder.enter_backward,
    batched=lambda info, dims, *args: (_enter_backward(*args), None),
)
