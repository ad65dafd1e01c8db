"""Keep a skipped step out of what Lightning has gathered from `self.log`, with no wait."""

import math
from typing import Any

import torch
from torch import Tensor

_LATEST, _CACHE = "_forward_cache", "_computed"  # the last step's value, and the epoch's


class LoggedMeans:
    def __init__(self, skipped: Tensor) -> None:
        self._skipped = skipped  # steps, up to the last one that has been dealt with
        self._kept: dict[tuple[str, str], Tensor] = {}  # as the last step that was taken left them

    def start_epoch(self) -> None:
        self._kept = {key: v for key, v in self._kept.items() if key[1] == _LATEST}

    def after_step(self, results: Any, skipped: Tensor) -> None:
        """`results` is the trainer's collection, and `skipped` counts the skips so far."""
        is_skipped, self._skipped = skipped > self._skipped, skipped
        for key, metric in results.valid_items():
            meta = metric.meta
            is_of_a_batch = "epoch" not in meta.fx and meta.fx != "on_train_start"
            if not (metric.is_tensor and is_of_a_batch) or meta.name.startswith("guarded/"):
                continue
            empty = -math.inf if meta.is_max_reduction else math.inf if meta.is_min_reduction else 0
            starts: dict[str, Any] = {_LATEST: getattr(metric, _LATEST)} if meta.on_step else {}
            if meta.on_epoch:
                starts["value"] = empty
                starts |= {"cumulated_batch_size": 0} if meta.is_mean_reduction else {}
            for name, start in starts.items():
                now, before = getattr(metric, name), self._kept.get((key, name), start)
                kept = self._kept[key, name] = torch.where(is_skipped.to(now.device), before, now)
                setattr(metric, name, kept)
            setattr(metric, _CACHE, None)
