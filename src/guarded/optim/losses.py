"""Probe a loss that was computed outside the compiled model."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from guarded.blame.eager import rerun
from guarded.compiler import engine, frames
from guarded.optim.scalars import one_element
from guarded.options import Options
from guarded.records.entry import Entry
from guarded.records.record import Call, records_behind
from guarded.records.verdict import is_capturing
from guarded.runtime import calls, eager, pending, steps

_DEFAULTS = Options()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def probe_loss(loss: Any) -> Tensor:
    """Make a NaN or an Inf in `loss` a fault, even if the gradients stay finite. Never waits.

    Returns the loss, 0-dim and still part of the autograd graph.

    >>> loss = guarded.probe_loss(torch.tensor([float("inf")]))
    >>> try:
    ...     guarded.check()
    ... except guarded.NonFiniteError as error:
    ...     print(error.fault.kind)
    inf
    """
    return probe_with(loss, _DEFAULTS)


def probe_with(loss: Any, options: Options) -> Tensor:
    """`options` hold where no guarded graph has led to the loss."""
    value = one_element(loss)
    if rerun.is_running():
        return value.reshape(())
    sources = [] if value.grad_fn is None else records_behind(value.grad_fn)
    if sources:
        step, root, options = sources[0].step, sources[0].call.root, sources[0].program.options
    else:
        step, root = steps.current(), None
        # No forward has marked the start of this step, so this is the safe point in its stead.
        if not step.records or step.finished:
            step = calls.join_eagerly()[0].step
    call = Call(step, root, is_capturing())
    call.losses, step.finished = {0: [0]}, True
    entry = Entry([*sources, eager.probe_value(value, call, options, "loss")])
    entry.trains = value.requires_grad or torch.is_grad_enabled()
    if pending.owners and value.grad_fn is not None:
        eager.find_upstream(entry, [value.grad_fn])
        if not sources:
            value.grad_fn.register_prehook(functools.partial(_going_back, weakref.ref(entry)))
    pending.submit(entry)
    return value if value.dim() == 0 else value.reshape(())


@frames.never_traced
def _going_back(reference: "weakref.ref[Entry]", _: Any) -> None:
    """No graph will tell of this backward, whose gradients may be thrown away before a step."""
    if (entry := reference()) is not None:
        pending.notice_cleared_gradients(zeroed_too=True)
        # Last of all, since DDP and FSDP finish the gradients in callbacks of their own.
        gone_back = functools.partial(_gone_back, entry)
        engine.queue_callback(functools.partial(engine.queue_callback, gone_back))


@frames.never_traced
def _gone_back(entry: Entry) -> None:
    entry.records[0].call.went_back = (0,)
    for reference in entry.owners:
        if (owner := reference()) is not None:
            owner.open_step.note_gradients(entry)
