"""Carry the number of rewinds and the lowered learning rate through a checkpoint.

They are saved only once there has been a rewind, so all other checkpoints stay as they were.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from guarded.optim.rewinding.rates import Brake

# Among our counts, and in the first saved group too: torch's checkpoint helpers keep only the
# state and the groups.
KEY = "guarded_rewinds"


def to_save(rewinds: int, brake: Brake) -> dict[str, list[float]]:
    return {KEY: [rewinds, *brake]} if rewinds or brake != Brake() else {}


def loaded(saved: Any) -> tuple[int, Brake]:
    match saved:
        case None:
            return 0, Brake()
        case [int(rewinds), float(share), float(ceiling)] if 0 < share < math.inf and ceiling > 0:
            return rewinds, Brake(share, ceiling)
    raise ValueError(f"{KEY!r} in this state_dict is damaged: {saved!r:.200}")


def with_group_key(state_dict: dict[str, Any], counts: Mapping[str, Any]) -> dict[str, Any]:
    if KEY not in counts or not state_dict.get("param_groups"):
        return state_dict
    first, *others = state_dict["param_groups"]
    return {**state_dict, "param_groups": [{**first, KEY: counts[KEY]}, *others]}


def without_group_key(state_dict: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """And what was saved under it."""
    first, *others = state_dict.get("param_groups") or [{}]
    if KEY not in first:
        return state_dict, None
    groups = [{key: value for key, value in first.items() if key != KEY}, *others]
    return {**state_dict, "param_groups": groups}, first[KEY]


@functools.cache
def fit_distributed_loads() -> None:
    """`torch.distributed.checkpoint.load` fills in only the keys of the state_dict that it is
    given, and fails on one that the checkpoint lacks. So ours is made to match the checkpoint."""
    if not torch.distributed.is_available():
        return
    from torch.distributed.checkpoint import DefaultLoadPlanner

    set_up = DefaultLoadPlanner.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(
        planner: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(paths := getattr(metadata, "planner_data", None), Mapping):
            saved = {tuple(path[:-1]) for path in paths.values() if path[-1] == KEY}
            for path, table in _tables(state_dict, ()):
                if path in saved:
                    table.setdefault(KEY, [])
                else:
                    table.pop(KEY, None)
        set_up(planner, state_dict, metadata, *args, **kwargs)

    DefaultLoadPlanner.set_up_planner = set_up_planner  # type: ignore[method-assign, assignment]


def _tables(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[Any, Any]]]:
    """Each dict within a state_dict, by the path that a checkpoint knows it by."""
    if isinstance(value, dict):
        yield path, value
        for key, inner in value.items():
            yield from _tables(inner, (*path, str(key)))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _tables(inner, (*path, index))
