"""The arguments of `protect`, validated once."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from guarded.compiler import parallel
from guarded.compiler.frames import uncompiled
from guarded.optim.clipping import order_of
from guarded.optim.layouts import require_group
from guarded.optim.rewinding.options import Rewind, rewind_of
from guarded.optim.scalars import as_scalar
from guarded.optim.spikes import Spikes
from guarded.options import require_one_of


@dataclasses.dataclass(frozen=True)
class Settings:
    max_norm: float | Tensor | None = None
    norm_type: float = 2.0
    on_fault: str = "skip"
    max_skips: int | None = 10
    model: nn.Module | None = None
    scaler: Any = None
    process_group: Any = None
    replicated: bool = False
    reuse_norm: bool = False
    run_log: Any = None
    spikes: Spikes | None = None  # True and False are taken too
    health_every: int | None = 50
    rewind: Rewind | None = None  # True and False are taken too
    others: tuple[nn.Module, ...] = ()  # whose state goes back too; `model` gives the names

    def __post_init__(self) -> None:
        scaler, skips = self.scaler, self.max_skips
        if scaler is not None and not hasattr(scaler, "is_enabled"):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        if skips is not None and (type(skips) is not int or skips < 0):
            raise ValueError(f"max_skips must be a whole number >= 0 or None, not {skips!r}")
        if isinstance(self.spikes, bool):
            object.__setattr__(self, "spikes", Spikes() if self.spikes else None)
        if not isinstance(self.spikes, Spikes | None):
            raise TypeError(f"spikes must be True, False or guarded.Spikes(), not {self.spikes!r}")
        object.__setattr__(self, "rewind", rewind_of(self.rewind))
        if (every := self.health_every) is not None and (type(every) is not int or every < 1):
            raise ValueError(f"health_every must be a whole number >= 1 or None, not {every!r}")
        require_group(self.process_group)
        require_one_of("on_fault", self.on_fault, ("skip", "raise"))
        p = order_of(self.norm_type)
        if not p > 0:
            raise ValueError(f"norm_type must be above 0, or the norm could hide a NaN; got {p}")
        object.__setattr__(self, "norm_type", p)
        if self.max_norm is not None:
            object.__setattr__(self, "max_norm", _limit(self.max_norm))


def split_models(given: Any, parameters: Iterable[Tensor]) -> dict[str, Any]:
    """The settings `model` and `others`, from what was passed as `model=`."""
    is_list = isinstance(given, list | tuple)
    models = list(given) if is_list else [] if given is None else [given]
    for model in models:
        if not isinstance(model, nn.Module):
            kind = f"a list that holds {type(model).__name__}" if is_list else type(model).__name__
            raise TypeError(f"model must be a torch.nn.Module or a list of them, not {kind}")
        parallel.note_ddps(model.modules())  # now, since `as_one` takes DDP off
    ids = set(map(id, parameters))
    trained = [model for model in models if not ids.isdisjoint(map(id, model.parameters()))]
    named = {id(model): model for model in trained or models[:1]}
    others = tuple(model for model in models if id(model) not in named)
    return {"model": as_one(list(named.values())), "others": others}


def as_one(models: Sequence[nn.Module]) -> nn.Module | None:
    """Several models come back as one, each under the name of its class."""
    if len(models) <= 1:
        return next(iter(models), None)
    models = list(map(uncompiled, models))
    names = [type(model).__name__ for model in models]
    names = [f"{name}{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
    return nn.ModuleDict(dict(zip(names, models, strict=True)))


def _limit(max_norm: Any) -> float | Tensor:
    if isinstance(max_norm, Tensor) and not max_norm.is_cpu:
        return as_scalar(max_norm)  # not checked, since the host would have to wait for its value
    try:
        limit = float(as_scalar(max_norm))
    except TypeError:
        limit = math.nan
    if not limit > 0:
        raise ValueError(f"max_norm must be above 0, or None for no clipping; got {max_norm!r}")
    return limit
