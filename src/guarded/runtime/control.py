"""The user's hold on the runtime."""

import sys
import threading

import torch

from guarded.blame.eager import rerun
from guarded.compiler import engine
from guarded.ranks import forget_rank
from guarded.records import verdict
from guarded.runtime import (
    backward,
    capture,
    core,
    crashes,
    lookout,
    pending,
    steps,
    unguarded,
)
from guarded.runtime.coverage import Coverage


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check() -> None:
    """Wait for the device, and raise the first fault that is pending.

    Call it before saving a checkpoint and at the end of training. Any thread may call it. Once
    it has returned, it is safe to save: the weights, the buffers and the state of every protected
    optimizer are finite, and its last steps have not all failed on these weights.

    >>> guarded.check()
    """
    if verdict.is_capturing():
        raise RuntimeError("guarded.check() waits for the device: call it outside the capture")
    if engine.in_backward() or rerun.is_running():
        return  # not a safe point; the end of this backward is
    if (error := sys.exc_info()[1]) is not None:
        crashes.explain_step(error, steps.current())
    core.runtime.census.review()
    unguarded.expectations().warn_if_nothing_ran()
    _act(wait=True)
    for owner in core.runtime.live_owners():
        owner.require_finite()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def poll() -> None:
    """Act on the verdicts that have arrived, and never wait.

    For loops in which no guarded code runs on the host, as those that replay a CUDA graph.

    >>> guarded.poll()
    """
    if not (verdict.is_capturing() or engine.in_backward() or rerun.is_running()):
        _act(wait=False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def coverage() -> Coverage:
    """The modules that have run probed, and those that have run eagerly. Never waits.

    `str()` of the result gives the reason and the cure for the eager ones.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    >>> model[0] = torch.compile(model[0], backend=guarded.backend(inner="aot_eager"))
    >>> model(torch.ones(2)).backward()
    >>> guarded.coverage()
    Coverage(probed=('0',), eager=('1',))
    """
    return core.runtime.census.of_all()


def _act(wait: bool) -> None:
    backward.close_abandoned()
    backward.notice_cleared_gradients()
    for owner in core.runtime.live_owners():
        owner.settle(wait, polls=True)
        if wait:
            owner.lift_futile_claims()
    for entry in capture.replays(wait):
        entry.thread = threading.get_ident()
        pending.enqueue(entry)
    pending.safe_point(None if wait else threading.get_ident(), wait)


def reset() -> None:
    """Forget pending verdicts and all history, and count steps from 0 again.

    >>> guarded.reset()
    """
    for owner in core.runtime.live_owners():
        owner.forget()
    capture.replays(wait=True)
    lookout.stop()
    forget_rank()
    core.runtime = core.Runtime(core.runtime)
