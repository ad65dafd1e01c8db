"""Take gradient norms from the backward's probes, for the gradients that show no change since."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from guarded.optim.sharing import constant
from guarded.records.entry import Entry
from guarded.runtime import capture, core


def reusable_norms(
    parameters: Sequence[Tensor], entries: Sequence[Entry], device: torch.device
) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
    """The norms that can be reused, the parameters that they are of, and the other parameters."""
    backwards, latest = [entry for entry in entries if entry.backward], core.runtime.norms
    if latest is None or len(backwards) != 1:
        return None, [], list(parameters)
    starts, vectors, size = {}, [], 0
    for run in backwards[0].records:
        if run.vector is not None and run.vector.device == device:
            starts[id(run.vector)], size = size, size + len(run.program.probes)
            vectors.append(run.vector)
    by_weight, places, reused, others = latest.by_weight(), [], [], []
    for parameter in parameters:
        found = by_weight.get(id(parameter), [])
        is_known = len(found) == 1 and id(found[0].vector) in starts
        if is_known and latest.is_untouched(parameter) and id(parameter) not in latest.summed:
            places.append(starts[id(found[0].vector)] + found[0].position)
            reused.append(parameter)
        else:
            others.append(parameter)
    if not reused:
        return None, [], others
    index = capture.held(_index(tuple(places), device))
    return torch.cat(vectors).index_select(0, index), reused, others


@functools.lru_cache(maxsize=16)
def _index(places: tuple[int, ...], device: torch.device) -> Tensor:
    return constant(places, torch.int64, device)
