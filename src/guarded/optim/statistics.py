"""Take the running statistics of normalisation layers back when a step is skipped."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import private
from guarded.passes.readings import stored

_NAMES = ("running_mean", "running_var", "num_batches_tracked")

_keepers: "weakref.WeakSet[Statistics]" = weakref.WeakSet()


class Statistics:
    """A flat copy of the statistics, as they were after the last step."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [
            m for m in model.modules() if private.buffers_of(m).get("running_mean") is not None
        ]
        self._saved: list[Tensor] = []
        self.save()
        _keepers.add(self)
        for layer in self._layers[-1:]:  # layers are loaded in order
            if _after_load not in private.load_hooks_of(layer).values():
                layer.register_load_state_dict_post_hook(_after_load)

    def save(self) -> None:
        self._saved = [_flat(group) for group in self._groups()]

    def restore_if(self, skip: Tensor) -> None:
        groups = self._groups()
        now = [_flat(group) for group in groups]
        if [flat.shape for flat in now] != [flat.shape for flat in self._saved] or any(
            flat.is_meta for flat in self._saved
        ):
            self._saved = now  # the model was rebuilt, so there is nothing to go back to
            return
        self._saved = [
            torch.where(skip.to(new.device), old.to(new), new)
            for old, new in zip(self._saved, now, strict=True)
        ]
        for group, flat in zip(groups, self._saved, strict=True):
            private.foreach("copy_")(group, flat.split([buffer.numel() for buffer in group]))

    def _groups(self) -> list[list[Tensor]]:
        groups = defaultdict(list)
        for layer in self._layers:
            for name in _NAMES:
                if (buffer := private.buffers_of(layer).get(name)) is not None:
                    groups[buffer.device, buffer.dtype].append(stored(buffer).view(-1))
        return list(groups.values())


def _flat(group: list[Tensor]) -> Tensor:
    return torch.cat(group).detach()


def _after_load(layer: nn.Module, _: Any) -> None:
    """A plain function, so that the model can still be copied and pickled."""
    for keeper in _keepers:
        if keeper._layers and keeper._layers[-1] is layer:
            keeper.save()
