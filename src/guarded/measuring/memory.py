"""The most memory that a step needs."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler.private import pytree
from guarded.runtime.control import check
from guarded.testing import held_back

LATE_BY = 2  # steps


def peak_bytes(
    step: Callable[[], Any], model: nn.Module, held: Any, device: str, late: bool = False
) -> int:
    """The most tensor memory alive at once, with the model and the tensors in `held`.

    `late` holds the verdicts of a CPU back. Those of a GPU are late by nature.
    """
    model.zero_grad()
    tensors = (*model.parameters(), *model.buffers(), *pytree.tree_leaves(held))
    resident = sum(v.numel() * v.element_size() for v in tensors if isinstance(v, Tensor))
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(LATE_BY + 2):
            step()
        peak = torch.cuda.max_memory_allocated() - before
        check()
        return resident + peak
    with torch.autograd.profiler.profile(profile_memory=True) as recorded:
        with held_back(LATE_BY) if late else contextlib.nullcontext() as clock:
            for _ in range(LATE_BY + 2 if late else 2):
                step()
                if clock:
                    clock.tick()
        check()
        model.zero_grad()
    results: Any = recorded.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return resident + max(itertools.accumulate(changes, initial=0))
