"""Take gradient norms from the backward's probes, for the gradients that show no change since."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from guarded.optim.sharing import constant
from guarded.records.entry import Entry
from guarded.runtime import fused_norms


def reusable_norms(
    parameters: Sequence[Tensor], entries: Sequence[Entry], device: torch.device
) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
    """The norms that can be reused, the parameters that they are of, and the other parameters."""
    backwards = [entry for entry in entries if entry.backward]
    latest = fused_norms.latest
    if latest is None or len(backwards) != 1:
        return None, [], list(parameters)
    starts, vectors, size = {}, [], 0
    for run in backwards[0].records:
        if run.readings is not None and run.readings.vector.device == device:
            starts[id(run.readings)] = size
            vectors.append(run.readings.vector)
            size += len(run.program.probes)
    positions = latest.positions()
    places, reused, others = [], [], []
    for parameter in parameters:
        found = positions.get(id(parameter), [])
        start = starts.get(id(found[0][0].readings)) if len(found) == 1 else None
        if (
            start is not None
            and fused_norms.is_untouched(latest, parameter)
            and latest.stamps[id(parameter)][0]
        ):
            places.append(start + found[0][1])
            reused.append(parameter)
        else:
            others.append(parameter)
    if not reused:
        return None, [], others
    return torch.cat(vectors).index_select(0, _index(tuple(places), device)), reused, others


@functools.lru_cache(maxsize=16)
def _index(places: tuple[int, ...], device: torch.device) -> Tensor:
    return constant(places, torch.int64, device)
