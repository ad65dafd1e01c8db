"""An optimizer that clips, and skips bad steps, without making the host wait."""

import dataclasses
import operator
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.fault import Fault
from guarded.optim import updates
from guarded.optim.decisions import Decision
from guarded.optim.evidence import Flag
from guarded.optim.ledger import Ledger
from guarded.optim.ownership import Taken
from guarded.optim.rule import Scaling
from guarded.optim.scalars import as_scalar
from guarded.optim.settings import Settings
from guarded.optim.statistics import Statistics
from guarded.optim.updates import Method
from guarded.records.verdict import is_capturing, reads_at_once
from guarded.runtime import backward, pending

_KEY, _VERSION = "guarded", 1  # of the counts in a state_dict
_COUNTS = ("steps", "skipped", "skipped_in_a_row")

_SCALED, _BACKWARD = operator.attrgetter("scaled"), operator.attrgetter("backward")

Number = TypeVar("Number", float, Tensor)


@dataclasses.dataclass(frozen=True)
class Stats(Generic[Number]):
    norm: Number  # of the last step's gradients, unscaled and before clipping
    clip: Number  # the factor that they were clipped by
    steps: Number  # calls of `step`, the skipped ones included
    skipped: Number
    skipped_in_a_row: Number


def protect(
    optimizer: Optimizer,
    max_norm: float | Tensor | None = None,
    *,
    norm_type: float | str = 2.0,
    on_fault: str = "skip",
    max_skips: int | None = 10,
    model: nn.Module | None = None,
    scaler: Any = None,
    process_group: Any = None,
    replicated: bool = False,
    reuse_norm: bool = False,
    run_log: str | os.PathLike[str] | None = None,
) -> "ProtectedOptimizer":
    """Wrap an optimizer so that it clips its gradients and never applies a bad step.

    Args:
        max_norm: clip the gradients to this total norm. None does not clip.
        norm_type: the order of that norm.
        on_fault: "skip" logs a bad step and goes on. "raise" also holds every later update until
            the `NonFiniteError` is out, so that it comes with clean weights.
        max_skips: how many bad steps in a row are skipped before one raises. None for no limit.
        model: a skipped step then also takes back its BatchNorm statistics.
        scaler: the `GradScaler`. Overflows that it can cure are counted but not reported.
        process_group: all the ranks that hold a part of the model, where its layout does not say.
        replicated: the ranks hold copies of the parameters, which you all-reduce without DDP.
        reuse_norm: take the norms from the compiled backward. Only for loops that do not change
            gradients between `backward` and `step`.
        run_log: a file to append each step's figures to, for `guarded report`.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = guarded.protect(torch.optim.SGD([weight], lr=1.0), max_norm=1.0)
    >>> for scale in (float("nan"), 100.0):
    ...     weight.grad = torch.tensor([3.0, 4.0]) * scale
    ...     optimizer.step()
    >>> weight.data, optimizer.stats.skipped
    (tensor([0.4000, 0.2000]), 1)
    """
    if isinstance(optimizer, ProtectedOptimizer):
        raise ValueError("this optimizer is protected already")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"protect needs a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if optimizer.defaults.get("differentiable"):
        raise ValueError("protect does not support an optimizer with differentiable=True")
    settings = Settings(
        max_norm=max_norm,
        norm_type=norm_type,  # type: ignore[arg-type]
        on_fault=on_fault,
        max_skips=max_skips,
        model=model,
        scaler=scaler,
        process_group=process_group,
        replicated=replicated,
        reuse_norm=reuse_norm,
        run_log=run_log,
    )
    return ProtectedOptimizer(optimizer, settings)


def _shared(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class _BadEvaluation(Exception):
    """Leaves the step of an optimizer that calls the closure itself."""


class ProtectedOptimizer(Optimizer):
    """What `protect` returns. Groups, state and hooks are those of the wrapped `.optimizer`."""

    _step_supports_amp_scaling = True  # so GradScaler hands over its scale and does not wait

    param_groups, state, defaults = map(_shared, ("param_groups", "state", "defaults"))

    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self.optimizer, self._settings = optimizer, settings
        self._ledger = Ledger(optimizer, settings)
        self._statistics = None if settings.model is None else Statistics(settings.model)
        self._needs_closure = updates.needs_closure(optimizer)
        self._had_graphs = False
        self._warned: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProtectedOptimizer, (self.optimizer, self._settings), {_KEY: self._counts()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _KEY in state:
            self._set_counts(state[_KEY])
        else:
            self.optimizer.__setstate__(state)

    def __repr__(self) -> str:
        return f"protect({self.optimizer!r}, max_norm={self.max_norm})"

    @property
    def max_norm(self) -> float | Tensor | None:
        return self._settings.max_norm

    @max_norm.setter
    def max_norm(self, value: float | Tensor | None) -> None:
        self._settings = dataclasses.replace(self._settings, max_norm=value)

    @property
    def stats(self) -> Stats[float]:
        """Plain numbers, from the newest step whose verdict has arrived. Never waits."""
        seen = self._ledger.newest()
        return Stats(seen.norm, seen.clip, int(seen.steps), int(seen.skipped), int(seen.in_a_row))

    @property
    def device_stats(self) -> Stats[Tensor]:
        """0-dim tensors on the device, for the last step."""
        return Stats(*self._ledger.decider.device_stats())

    @property
    def last_fault(self) -> Fault | None:
        return self._ledger.last_fault

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        private.mark_stepped(self.optimizer)
        if self._needs_closure:
            loss, decision = self._step_with_evaluations(closure)
        else:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            decision = self._decide()
            with torch.no_grad():
                self._apply(decision)
        if decision is not None:
            self._close(decision)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._ledger.open_step.discard()
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return {**updates.with_host_counts(self.optimizer.state_dict()), _KEY: self._counts()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        counts = state_dict.get(_KEY, {"version": _VERSION, **dict.fromkeys(_COUNTS, 0)})
        if not isinstance(counts, dict) or counts.get("version") != _VERSION:
            raise ValueError(
                f"this release reads version {_VERSION} of the counts under {_KEY!r} in an "
                f"optimizer's state_dict, not {counts!r}; upgrade torch-guarded"
            )
        if not all(isinstance(counts.get(name), int | Tensor) for name in _COUNTS):
            raise ValueError(f"the counts under {_KEY!r} are damaged: {counts!r}")
        self._ledger.settle(wait=True)
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _KEY})
        self._set_counts(counts)

    def _counts(self) -> dict[str, int]:
        head = self._ledger.decider.head.tolist()
        counts = (int(head[flag]) for flag in (Flag.STEPS, Flag.SKIPPED, Flag.IN_A_ROW))
        return {"version": _VERSION, **dict(zip(_COUNTS, counts, strict=True))}

    def _set_counts(self, counts: dict[str, Any]) -> None:
        self._ledger.restart(*(int(counts[name]) for name in _COUNTS))

    def _decide(self) -> Decision:
        if backward.unfinished:
            backward.close_abandoned()
        captured = is_capturing()
        taken = self._ledger.open_step.take(captured)
        with torch.no_grad():
            return self._ledger.decider.decide(
                self._settings, taken, self._scaling(taken), captured
            )

    def _scaling(self, taken: Taken) -> Scaling:
        scaler = self._settings.scaler
        if (found := vars(self).get("found_inf")) is not None:  # GradScaler.step is calling
            scale = in_gradients = vars(self).get("grad_scale")
            if scale is None and scaler is not None:
                scale = scaler.scale(torch.ones_like(found))
            given = (in_gradients, scale, found)
            return Scaling(True, *(s if s is None else as_scalar(s) for s in given))
        if scaler is not None:
            return Scaling(scaler.is_enabled())
        return Scaling(any(map(_SCALED, taken.entries)))

    def _apply(self, decision: Decision) -> None:
        optimizer, parameters = self.optimizer, decision.parameters
        method = updates.method_for(optimizer, parameters)
        at_once = reads_at_once(decision.ruling.skip.device)
        if at_once or method is Method.WAIT or updates.creates_state(optimizer):
            if decision.captured:
                raise RuntimeError(
                    f"this step of {type(optimizer).__name__} makes the host wait, so it cannot be "
                    "captured; use a fused or capturable optimizer, and step it once before"
                )
            if method is Method.WAIT and not at_once:
                self._warn_of_waiting()
            outcome = decision.outcome()
            if outcome.skip:
                return
            unchanged = outcome.clip == 1 and vars(self).get("grad_scale") is None
            divisor = None if unchanged else decision.ruling.divisor
            if method is Method.FOLD:
                updates.fold(optimizer, divisor, None)
            else:
                updates.scale(parameters, divisor)
                optimizer.step()
        elif method is Method.FOLD:
            updates.fold(optimizer, decision.ruling.divisor, decision.ruling.skip)
        else:
            updates.scale(parameters, decision.ruling.divisor, decision.ruling.skip)
            updates.step_and_undo(optimizer, parameters, decision.ruling.skip.bool())

    def _step_with_evaluations(self, closure: Any) -> tuple[Any, Decision | None]:
        """Judge and clip each evaluation. One that is bad takes the whole step back."""
        if closure is None:
            raise TypeError(f"{type(self.optimizer).__name__}.step needs a closure")
        roll_back = updates.rollback_point(self.optimizer, self._ledger.holdings.refresh())
        losses: list[Any] = []
        decisions: list[Decision] = []

        def evaluate() -> Any:
            losses.append(closure())
            decision = self._decide()
            decision.taken.entries[:0] = decisions.pop().taken.entries if decisions else []
            decisions.append(decision)
            if not reads_at_once(decision.ruling.skip.device):
                self._warn_of_waiting()
            if decision.outcome().skip:
                raise _BadEvaluation
            with torch.no_grad():
                updates.scale(decision.parameters, decision.ruling.divisor)
            return losses[-1]

        try:
            loss = self.optimizer.step(evaluate)
        except _BadEvaluation:
            roll_back()
            loss = losses[0]
        return loss, decisions[0] if decisions else None

    def _close(self, decision: Decision) -> None:
        self._ledger.add(decision)
        if self._statistics is not None:
            if reads_at_once(decision.ruling.skip.device) and not decision.outcome().skip:
                self._statistics.save()
            else:
                self._statistics.restore_if(decision.ruling.skip.bool())
        if any(map(_BACKWARD, decision.taken.entries)):
            self._had_graphs = True
        elif self._had_graphs and decision.parameters:
            self._warn_once(
                "no guarded graph ran in this step, but one did before. Past its recompile limit "
                "torch.compile runs eagerly, and a CUDA graph must hold the optimizer's step too. "
                "Bad gradients are still skipped, but not blamed"
            )
        if not decision.captured:
            self._ledger.settle(wait=False)
            pending.safe_point(threading.get_ident())

    def _warn_of_waiting(self) -> None:
        self._warn_once(
            f"the host waits for the device in each step of this {type(self.optimizer).__name__}, "
            "whose update cannot be skipped on the device"
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"guarded.protect: {message}", RuntimeWarning, stacklevel=2)
