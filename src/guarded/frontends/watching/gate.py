"""Hold back the gradients of a module's outputs until all are judged, then pass all or none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.devices import moved
from guarded.passes.readings import stored

# Takes the gradients, and whether a non-finite output took one. Returns whether to stop them.
Judge = Callable[[Sequence[Tensor | None], Tensor], Tensor | None]


class Gate(torch.autograd.Function):
    """One node for all outputs: a hook on each could not stop one feature for another's NaN."""

    @staticmethod
    def forward(ctx: Any, run: object, judge: Judge, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.watched_run, ctx.judge = run, judge
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(stored(output).isfinite() for output in outputs))
        ctx.layouts = [output.layout for output in outputs]
        # Not the tensors themselves: autograd would forbid changing those in place.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        masks = ctx.saved_tensors
        used = torch.zeros((), dtype=torch.bool, device=masks[0].device)
        for finite, layout, gradient in zip(masks, ctx.layouts, gradients, strict=True):
            if gradient is not None:
                elements = stored(gradient)
                aligned = gradient.layout is layout and elements.shape == finite.shape
                if aligned:
                    used |= moved((~finite & (elements != 0)).any(), used.device)
        stop = ctx.judge(gradients, used)
        if stop is None:
            return None, None, *gradients
        return None, None, *(None if g is None else _zero_if(stop, g) for g in gradients)


def _zero_if(stop: Tensor, gradient: Tensor) -> Tensor:
    """Select, never multiply: NaN times zero is NaN."""
    stop = stop.to(gradient.device)
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        return gradient.masked_fill(stop, 0)
    gradient = gradient.clone()
    stored(gradient).masked_fill_(stop, 0)
    return gradient
