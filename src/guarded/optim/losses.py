"""Probe a loss that was computed outside the compiled model."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from guarded.blame.eager import rerun
from guarded.compiler import frames
from guarded.optim.scalars import one_element
from guarded.options import Options
from guarded.records.entry import Entry
from guarded.records.record import Call, Record, Step, eager_nodes, records_behind
from guarded.records.verdict import is_capturing
from guarded.runtime import backward, calls, core, eager, pending, steps

_DEFAULTS = Options()
_PROBE = "guarded_probe"  # the key of its record, in the metadata of an eager loss's autograd node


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
    node: Any = value.grad_fn
    sources = [] if node is None else records_behind(node)
    step, root = steps.current(), None
    if sources:
        step, root, options = sources[0].step, sources[0].call.root, sources[0].program.options
    elif terms := _probed_behind(node, step):
        step = terms[0].step
        for term in terms:
            term.is_a_term = True
    elif step.first_node is None or (node is not None and step.finished):
        # No forward has marked the start of this step, so this is the safe point in its stead.
        step = calls.join_eagerly()[0].step
    record = eager.probe_value(value, Call(step, root, is_capturing()), options, "loss")
    record.losses, record.trained_on, step.finished = (0,), 0, True
    # One that is detached goes with the graphs that have run before it.
    trains = value.requires_grad or (torch.is_grad_enabled() and step.first_node is not None)
    entry = Entry([*sources, record], trains=trains)
    if node is not None and core.runtime.owners:
        entry.beside = eager.leaves_behind(entry, [node])
        if not sources:
            node.metadata[_PROBE] = reference = weakref.ref(record)
            hook = functools.partial(_going_back, reference)
            record.context = weakref.ref(hook)
            node.register_prehook(hook)
    is_late = any(source.went_back for source in sources)
    for owner in core.runtime.live_owners() if entry.trains and (node is None or is_late) else ():
        owner.open_step.adopt_late(entry)
    entry.is_taken = bool(entry.owners)
    if not entry.owners or is_late:  # another backward may still come
        pending.submit(entry)
    return value if value.dim() == 0 else value.reshape(())


def _probed_behind(node: Any, step: Step) -> list[Record]:
    """The eager losses that this one is made of, as when a trainer divides what the user probed."""
    if node is None or all(run.went_back for run in step.runs()):
        return []
    references = filter(None, (behind.metadata.get(_PROBE) for behind in eager_nodes(node)))
    return [run for reference in references if (run := reference()) and not run.went_back]


@frames.never_traced
def _going_back(reference: "weakref.ref[Record]", _: Any) -> None:
    """No graph tells of this backward."""
    if (record := reference()) is not None:
        record.went_back = True
        backward.join().records.append(record)
