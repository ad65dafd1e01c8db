"""The most memory that a step needs."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler.private import pytree
from guarded.runtime.control import check

_STEPS = 4  # so that the peak includes what earlier steps hold until their verdicts arrive


def peak_bytes(step: Callable[[], Any], model: nn.Module, held: Any, device: str) -> int:
    """The most tensor memory alive at once, with the model and the tensors in `held`."""
    model.zero_grad()
    tensors = (*model.parameters(), *model.buffers(), *pytree.tree_leaves(held))
    resident = sum(v.numel() * v.element_size() for v in tensors if isinstance(v, Tensor))
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(_STEPS):
            step()
        peak = torch.cuda.max_memory_allocated() - before
        check()
        return resident + peak
    with torch.autograd.profiler.profile(profile_memory=True) as recorded:
        for _ in range(_STEPS):
            step()
        check()
        model.zero_grad()
    results: Any = recorded.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return resident + max(itertools.accumulate(changes, initial=0))
