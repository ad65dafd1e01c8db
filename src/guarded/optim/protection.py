"""An optimizer that clips, and skips bad steps, without making the host wait.

`ProtectedOptimizer` is the one wrapper. `Several` and `zero.Partitions` show it a list of
optimizers, or a DeepSpeed engine, as one optimizer.
"""

import dataclasses
import functools
import math
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import frames
from guarded.fault import Fault
from guarded.health.alerts import Alert
from guarded.optim import own_steps, resuming, spikes, updates, zero
from guarded.optim.evidence import Flag
from guarded.optim.rewinding import saving
from guarded.optim.rewinding.options import Rewind
from guarded.optim.rewinding.rates import Brake
from guarded.optim.settings import Settings, split_models
from guarded.optim.several import Several
from guarded.optim.spikes import Spikes
from guarded.optim.stepping import Stepper, needs_closure

_KEY, _VERSION = "guarded", 1  # of the counts in a state_dict
_COUNTS = ("steps", "skipped", "skipped_in_a_row")
_HISTORY = "spikes"  # beside the counts, only where spikes are skipped

_FACTOR_IS_DROPPED = (
    "guarded.protect: rewinds had lowered the learning rate of this checkpoint's run. Without "
    "rewind= it goes on at the full rate"
)

FROM_THE_SCALER = ("grad_scale", "found_inf")  # a GradScaler sets these around a step

Number = TypeVar("Number", float, Tensor)


@dataclasses.dataclass(frozen=True)
class Stats(Generic[Number]):
    norm: Number  # of the last step's gradients, unscaled and before clipping
    clip: Number  # the factor that they were clipped by
    steps: Number  # calls of `step`, the skipped ones included
    skipped: Number
    skipped_in_a_row: Number
    rewinds: Number  # also those that their test has undone


def protect(
    optimizer: Optimizer | Sequence[Optimizer],
    max_norm: float | Tensor | None = None,
    *,
    norm_type: float | str = 2.0,
    on_fault: str = "skip",
    max_skips: int | None = 10,
    model: nn.Module | Sequence[nn.Module] | None = None,
    scaler: Any = None,
    process_group: Any = None,
    replicated: bool = False,
    reuse_norm: bool = False,
    run_log: str | os.PathLike[str] | None = None,
    spikes: bool | Spikes = False,
    health_every: int | None = 50,
    rewind: bool | Rewind = False,
) -> "ProtectedOptimizer":
    """Wrap an optimizer so that it clips its gradients and never applies a bad step.

    Args:
        optimizer: one, or a list of several, which then share one norm, one clip and one skip.
            For DeepSpeed, pass the engine.
        max_norm: clip the gradients to this total norm. None does not clip.
        norm_type: the order of that norm.
        on_fault: "skip" logs a bad step and goes on. "raise" also holds every later update until
            the `NonFiniteError` is out, so that it comes with clean weights.
        max_skips: how many bad steps in a row are skipped before one raises. None for no limit.
        model: one module or a list, whose buffers and tensor attributes a skip takes back. A
            model that is compiled with guarded is found without it.
        scaler: the `GradScaler`. Overflows that it can cure are counted but not reported.
        process_group: all the ranks that hold a part of the model, where its layout does not say.
        replicated: the ranks hold copies of the parameters, which you all-reduce without DDP.
        reuse_norm: take the norms from the compiled backward. Only for loops that do not change
            gradients between `backward` and `step`.
        run_log: a file to append each step's figures to, for `guarded report`.
        spikes: also skip a finite step whose gradient norm is far above the recent ones. A spike
            is logged, and never raised.
        health_every: the steps between two samples of the dearer figures of `metrics`. None
            leaves only the gradient norms, and gives no alerts about modules.
        rewind: keep snapshots in host memory, and go back to one when the loss diverges or the
            weights make steps fail. The data, the scheduler and the step numbers go on.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = guarded.protect(torch.optim.SGD([weight], lr=1.0), max_norm=1.0)
    >>> for scale in (float("nan"), 100.0):
    ...     weight.grad = torch.tensor([3.0, 4.0]) * scale
    ...     optimizer.step()
    >>> weight.data, optimizer.stats.skipped
    (tensor([0.4000, 0.2000]), 1)
    """
    members = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for member in () if zero.is_engine(optimizer) else members or [optimizer]:
        _require_fit(member, alone=len(members) == 1)
    wrapper: Any = members[0] if _is_accelerates(members[0]) else None
    if wrapper is not None:
        members, scaler = [wrapper.optimizer], scaler or wrapper.scaler
        _require_fit(members[0], alone=True)
    groups = [group for member in members for group in getattr(member, "param_groups", ())]
    settings = Settings(
        max_norm=max_norm,
        norm_type=norm_type,  # type: ignore[arg-type]
        on_fault=on_fault,
        max_skips=max_skips,
        scaler=scaler,
        process_group=process_group,
        replicated=replicated,
        reuse_norm=reuse_norm,
        run_log=run_log,
        spikes=spikes,  # type: ignore[arg-type]
        health_every=health_every,
        rewind=rewind,  # type: ignore[arg-type]
        **split_models(model, (p for group in groups for p in group["params"])),
    )
    protected = ProtectedOptimizer(members[0] if len(members) == 1 else Several(members), settings)  # type: ignore[arg-type]
    if (rewinder := protected._stepper.ledger.rewinder) is not None:
        rewinder.require_fit()
    protected._stepper.ledger.open_log()
    return protected if wrapper is None else _Prepared(wrapper, protected)


def _is_accelerates(optimizer: object) -> bool:
    return any(kind.__name__ == "AcceleratedOptimizer" for kind in type(optimizer).__mro__)


def _require_fit(optimizer: Any, alone: bool) -> None:
    if isinstance(optimizer, ProtectedOptimizer):
        raise ValueError("this optimizer is protected already")
    if not isinstance(optimizer, Optimizer):
        given = "an empty list" if optimizer in ([], ()) else type(optimizer).__name__
        raise TypeError(f"protect needs a torch.optim.Optimizer or a list of them, not {given}")
    if optimizer.defaults.get("differentiable"):
        raise ValueError("protect does not support an optimizer with differentiable=True")
    if not alone and _is_accelerates(optimizer):
        raise ValueError("protect several optimizers first, and give the result to accelerate")
    if not alone and needs_closure(optimizer):
        raise ValueError(f"{type(optimizer).__name__} computes its own gradients; protect it alone")


def _shared(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class ProtectedOptimizer(Optimizer):
    """What `protect` returns. Groups, state, hooks and attributes are those of `.optimizer`."""

    _step_supports_amp_scaling = True  # so GradScaler hands over its scale and does not wait

    param_groups, state, defaults = map(_shared, ("param_groups", "state", "defaults"))

    optimizer: Optimizer
    _stepper: Stepper

    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        if zero.is_engine(optimizer):
            optimizer = zero.Partitions(optimizer, settings)
            settings = optimizer.settings
        vars(self).update(optimizer=optimizer, _stepper=Stepper(optimizer, settings))
        if (rewinder := self._stepper.ledger.rewinder) is not None:
            rewinder.reporter.state_dict = weakref.WeakMethod(self.state_dict)
            saving.fit_distributed_loads()
        if isinstance(optimizer, zero.Partitions):
            optimizer.attach(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", *FROM_THE_SCALER) or name.startswith("__"):
            raise AttributeError(name)
        if own_steps.is_own_step(kind := type(self.optimizer), name):
            return functools.partial(own_steps.refuse, kind, name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FROM_THE_SCALER or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            super().__delattr__(name)
        else:
            delattr(self.optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProtectedOptimizer, (self.optimizer, self._stepper.settings), {_KEY: self._counts()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _KEY in state:
            self._set_counts(state[_KEY])
        else:
            self.optimizer.__setstate__(state)

    def __repr__(self) -> str:
        return f"protect({self.optimizer!r}, max_norm={self.max_norm})"

    @property
    def max_norm(self) -> float | Tensor | None:
        return self._stepper.settings.max_norm

    @max_norm.setter
    def max_norm(self, value: float | Tensor | None) -> None:
        self._stepper.settings = dataclasses.replace(self._stepper.settings, max_norm=value)

    @property
    def stats(self) -> Stats[float]:
        """Plain numbers, from the newest step whose verdict has arrived. Never waits."""
        seen = self._stepper.ledger.newest()
        counts = map(int, (seen.steps, seen.skipped, seen.in_a_row, self._rewinds()[0]))
        return Stats(seen.norm, seen.clip, *counts)

    @property
    def device_stats(self) -> Stats[Tensor]:
        """0-dim tensors on the device, for the last step."""
        return Stats(*self._stepper.ledger.decider.device_stats(self._rewinds()[0]))

    @property
    def rate_factor(self) -> float:
        """What rewinds have multiplied the learning rates by. Set it to 1 to undo that."""
        return self._stepper.ledger.pace().rate_factor

    @rate_factor.setter
    def rate_factor(self, value: float) -> None:
        if (rewinder := self._stepper.ledger.rewinder) is None:
            raise ValueError("rate_factor can be set only with rewind=")
        if not 0 < value < math.inf:
            raise ValueError(f"rate_factor must be a finite number above 0, not {value!r}")
        rewinder.policy.brake = Brake(float(value))

    @property
    def last_fault(self) -> Fault | None:
        return self._stepper.ledger.last_fault

    @property
    def alerts(self) -> list[Alert]:
        """The figures that have drifted, the loss among them, oldest first. Never waits."""
        return list(self._stepper.ledger.health().figures.alerts)

    def metrics(self) -> dict[str, float]:
        """The newest figures that have arrived, of the step and by module. Never waits."""
        with self._stepper.ledger.lock:
            found = self._stepper.ledger.health().metrics()
            return found and {**found, "rate_factor": self.rate_factor}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        try:
            return self._step(closure)
        except BaseException as error:
            if not isinstance(error, Exception):  # as Ctrl-C, whose handler may save the model
                self._stepper.abandon()
            # GradScaler would leave these behind, and multiply the next scale by the old one.
            for name in FROM_THE_SCALER:
                vars(self).pop(name, None)
            raise

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        if not self.optimizer.state and frames.is_creating_state_for_a_checkpoint():
            return self._create_state()
        if self._stepper.is_new and (engine := zero.engine_around(self)) is not None:
            # It was given to `deepspeed.initialize`, so from now on the engine is protected.
            engine.optimizer.optimizer = self.optimizer
            self._stepper = ProtectedOptimizer(engine, self._stepper.settings)._stepper
            return self.optimizer.step(closure)
        return self._stepper.step(closure, vars(self))

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._stepper.ledger.open_step.discard()
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        with self._stepper.ledger.lock:
            counts = self._counts()
            saved = updates.with_host_counts(self.optimizer.state_dict(), self._stepper.updaters)
            return {**saving.with_group_key(saved, counts), _KEY: counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        counts = state_dict.get(_KEY, {"version": _VERSION, **dict.fromkeys(_COUNTS, 0)})
        if not isinstance(counts, dict) or counts.get("version") != _VERSION:
            raise ValueError(
                f"this release reads version {_VERSION} of the counts under {_KEY!r} in an "
                f"optimizer's state_dict, not {counts!r}; upgrade torch-guarded"
            )
        if not all(isinstance(counts.get(name), int | Tensor) for name in _COUNTS):
            raise ValueError(f"the counts under {_KEY!r} are damaged: {counts!r}")
        if _HISTORY in counts:
            spikes.require_saved(counts[_HISTORY])
        state_dict, rewinds = saving.without_group_key(state_dict)
        counts = counts if rewinds is None else {**counts, saving.KEY: rewinds}
        saving.loaded(counts.get(saving.KEY))
        self._stepper.ledger.settle(wait=True)
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _KEY})
        for updater in self._stepper.updaters:
            updater.forget_state()
        if _KEY not in state_dict:  # as from the helpers of torch.distributed.checkpoint
            counts["steps"] = resuming.steps_taken(self.optimizer)
        self._set_counts(counts)

    def _in_a_trainer(self) -> None:
        """A trainer divides each loss by the number of micro-batches before it is probed."""
        self._stepper.ledger.monitor.losses_are_divided = True

    def _keep_present_state(self) -> None:
        """A skip is to go back to what the models now hold, if that is finite. This waits."""
        with self._stepper.ledger.lock, torch.no_grad():
            self._stepper.ledger.keeper.state.renew_if_finite()

    def _was_skipped(self) -> Tensor:
        """Of the last step: a 0-dim flag on the device."""
        return self._stepper.ledger.decider.head[Flag.SKIP] > 0

    def _create_state(self) -> None:
        """Step only to create the state. This is not counted, and one rank may do it alone."""
        half = [
            p for group in self.param_groups for p in group["params"] if p.dtype is torch.float16
        ]
        values = [parameter.detach().clone() for parameter in half]
        self.optimizer.step()
        for parameter, value in zip(half, values, strict=True):  # Adam's 0 / 0 may have hit them
            parameter.detach().copy_(value)

    def _counts(self) -> dict[str, Any]:
        head = self._stepper.ledger.decider.head.cpu().tolist()
        counts = (int(head[flag]) for flag in (Flag.STEPS, Flag.SKIPPED, Flag.IN_A_ROW))
        saved: dict[str, Any] = {"version": _VERSION, **dict(zip(_COUNTS, counts, strict=True))}
        saved |= saving.to_save(*self._rewinds())
        history = self._stepper.ledger.decider.saved_history()
        return saved if history is None else {**saved, _HISTORY: history}

    def _set_counts(self, counts: dict[str, Any]) -> None:
        self._stepper.ledger.load(*(int(counts[name]) for name in _COUNTS))
        self._stepper.ledger.decider.load_history(counts.get(_HISTORY), int(counts["steps"]))
        rewinds, brake = saving.loaded(counts.get(saving.KEY))
        if (rewinder := self._stepper.ledger.rewinder) is not None:
            rewinder.restart(rewinds, brake)
        elif brake != Brake():
            warnings.warn(_FACTOR_IS_DROPPED, RuntimeWarning, stacklevel=3)

    def _rewinds(self) -> tuple[int, Brake]:
        rewinder = self._stepper.ledger.rewinder
        return (
            (0, Brake()) if rewinder is None else (rewinder.policy.rewinds, rewinder.policy.brake)
        )

    def _count_from(self, steps: int) -> None:
        """After a checkpoint that was made without guarded, and so holds no counts."""
        self._set_counts({**self._counts(), "steps": steps})


def stepper_of(protected: ProtectedOptimizer) -> Stepper:
    return protected._stepper


class _Prepared(ProtectedOptimizer):
    """A handle on a protected optimizer that lies inside accelerate's wrapper.

    That wrapper knows when gradients are whole, so the user's calls must pass through it first.
    """

    def __init__(self, wrapper: Any, protected: ProtectedOptimizer) -> None:
        type(wrapper).__init__(wrapper, protected, False, wrapper.scaler)
        vars(self).update(optimizer=wrapper, _stepper=protected._stepper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Prepared, (self.optimizer, self.optimizer.optimizer)  # type: ignore[attr-defined]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self.optimizer.step(closure)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
