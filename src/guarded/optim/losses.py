"""Probe a loss that was computed outside the compiled model."""

from typing import Any

import torch
from torch import Tensor

from guarded.compiler import engine
from guarded.optim.scalars import one_element
from guarded.options import Options
from guarded.records.record import Batch, Run, run_of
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
    sources = _sources(value)
    if sources:
        step, options = sources[0].step, sources[0].program.options
    else:
        step, options = calls.current_step(), Options()
        # No forward has marked the start of this step, so this is the safe point in its stead.
        if not step.runs or step.finished:
            step = calls.join_step()[0]
    run = eager.probe_value(value, step, options, "loss")
    run.losses = [0]
    if sources:
        run.root = sources[0].root
    step.finished = True
    trains = value.requires_grad or torch.is_grad_enabled()
    pending.submit(Batch([*sources, run], trains=trains))
    return value if value.dim() == 0 else value.reshape(())


def _sources(loss: Tensor) -> list[Run]:
    """The nearest guarded forwards that the loss came from."""
    if loss.grad_fn is None:
        return []
    nodes = engine.upstream(loss.grad_fn, stop=lambda node: run_of(node) is not None)
    return [run for node in nodes if (run := run_of(node)) is not None]
