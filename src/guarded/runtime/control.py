"""The user's hold on the runtime."""

import torch

from guarded.compiler import engine
from guarded.runtime import backward, calls, fused_norms, pending


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check() -> None:
    """Wait for the device, and raise the first fault that is pending.

    Call it before saving a checkpoint and at the end of training.

    >>> guarded.check()
    """
    if engine.in_backward():
        return  # not a safe point; the end of this backward is
    backward.close_abandoned()
    for owner in pending.owners():
        owner.settle(wait=True)
    pending.safe_point(None, wait=True)


def reset() -> None:
    """Forget pending verdicts and history, and count steps from 0 again.

    >>> guarded.reset()
    """
    for owner in pending.owners():
        owner.forget()
    backward.forget()
    pending.forget()
    fused_norms.forget()
    calls.restart()
