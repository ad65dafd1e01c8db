"""Probe a loss that was computed outside the compiled model."""

from typing import Any

import torch
from torch import Tensor

from guarded.optim.scalars import one_element
from guarded.options import Options
from guarded.records.entry import Entry
from guarded.records.record import Call, records_behind
from guarded.records.verdict import is_capturing
from guarded.runtime import calls, eager, pending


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
    value = one_element(loss)
    sources = [] if value.grad_fn is None else records_behind(value.grad_fn)
    if sources:
        step, root, options = sources[0].step, sources[0].call.root, sources[0].program.options
    else:
        step, root, options = calls.current_step(), None, Options()
        # No forward has marked the start of this step, so this is the safe point in its stead.
        if not step.records or step.finished:
            step = calls.join_eagerly()[0].step
    call = Call(step, root, is_capturing())
    call.losses, step.finished = {0: [0]}, True
    entry = Entry([*sources, eager.probe_value(value, call, options, "loss")])
    entry.trains = value.requires_grad or torch.is_grad_enabled()
    if pending.owners and value.grad_fn is not None:
        eager.find_upstream(entry, [value.grad_fn])
    pending.submit(entry)
    return value if value.dim() == 0 else value.reshape(())
