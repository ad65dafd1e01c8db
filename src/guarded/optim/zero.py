"""Protect a DeepSpeed engine at ZeRO stage 1 or 2.

DeepSpeed takes the gradients off the parameters, and each rank keeps a slice of them. It also clips
and updates by itself. So the protected step judges those slices, and then lets DeepSpeed either
take its step or drop it, as it drops one that overflows. Nothing here imports DeepSpeed.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import frames
from guarded.fault import NonFiniteError
from guarded.optim.losses import probe_loss
from guarded.optim.settings import Settings
from guarded.patching import replaced

_KEY = "guarded"  # in the state that DeepSpeed saves for each rank


def is_engine(value: object) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(value).__mro__)


def engine_around(optimizer: Optimizer) -> Any:
    """The engine whose ZeRO step is calling this optimizer, or None."""
    engine = frames.stepping_engine()
    is_zero = is_engine(engine) and engine.zero_optimization()
    return engine if is_zero and engine.optimizer.optimizer is optimizer else None


def _require_supported(engine: Any, settings: Settings) -> None:
    zero, stage = engine.optimizer, int(engine.zero_optimization_stage())
    if stage not in (1, 2) or not hasattr(zero, "params_in_partition"):
        raise ValueError(
            f"protect works with DeepSpeed's ZeRO optimizer at stage 1 or 2, not with "
            f"{type(zero).__name__} at stage {stage}"
        )
    if "step" in vars(zero):
        raise ValueError("this engine is protected already")
    reasons = {
        "pipeline or tensor parallelism": engine.mpu is not None,
        "mixture-of-experts layers": engine.has_moe_layers,
        "ZenFlow": getattr(zero, "zenflow", False),
        "torch_autocast in float16": getattr(zero, "torch_autocast_gradscaler", None) is not None,
        f"norm_type={settings.norm_type}": settings.norm_type != 2,
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"protect does not work with DeepSpeed and {reason}")


class Partitions(Optimizer):
    """What `protect` wraps for an engine: the model's parameters, with DeepSpeed's step."""

    def __init__(self, engine: Any, settings: Settings) -> None:
        _require_supported(engine, settings)
        zero = engine.optimizer
        self._engine, self._zero, self._update = engine, zero, zero.step
        self._has_updated = False
        self._error: NonFiniteError | None = None
        # Not through Optimizer.__init__: DeepSpeed's own optimizer runs the user's hooks.
        groups = [{"params": [parameter for group in zero.bit16_groups for parameter in group]}]
        vars(self).update(defaults={}, state={}, param_groups=groups)
        self.settings = dataclasses.replace(
            settings,
            max_norm=settings.max_norm or zero.clip_grad or None,
            model=settings.model or engine.module,
            process_group=zero.dp_process_group,
            replicated=False,
            reuse_norm=False,
        )

    @property
    def inner(self) -> Optimizer:
        """The optimizer that DeepSpeed steps, on this rank's slice of the weights in float32."""
        return self._zero.optimizer  # type: ignore[no-any-return]

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that reach into this rank's partition, and for each a tensor that has the
        norm of its gradient there."""
        zero, pairs = self._zero, []
        for index, parameters in enumerate(zero.params_in_partition):
            if zero.cpu_offload:
                norms = map(zero.norm_for_param_grads.get, map(zero.get_param_id, parameters))
                pairs += [
                    pair for pair in zip(parameters, norms, strict=True) if pair[1] is not None
                ]
            else:
                slices = zero.averaged_gradients[index]
                slices = [piece for piece in slices if not getattr(piece, "_zero_padding", False)]
                pairs += zip(parameters, slices, strict=False)  # the last may be padding too
        return [parameter for parameter, _ in pairs], [gradient for _, gradient in pairs]

    def step(self) -> None:  # type: ignore[override]
        self._has_updated = True
        self._update()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The engine's checkpoint has all the state."""

    def attach(self, protected: Any) -> None:
        """Lead the engine's own calls through `protected`, which wraps this."""
        engine, zero = self._engine, self._zero
        backward, step = engine.backward, engine.step
        save, load = zero.state_dict, zero.load_state_dict

        def probing_backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            probe_loss(loss)
            return backward(loss, *args, **kwargs)

        def load_with_ours(state_dict_list: Any, *args: Any, **kwargs: Any) -> None:
            load(state_dict_list, *args, **kwargs)
            saved = next(
                (part[_KEY] for part in state_dict_list or () if _KEY in (part or ())), None
            )
            self._count_on(protected) if saved is None else protected.load_state_dict(saved)

        vars(engine).update(backward=probing_backward, step=self._raising_after(step))
        vars(zero).update(
            step=lambda closure=None: self._step_or_drop(protected),
            state_dict=lambda: {**save(), _KEY: protected.state_dict()},
            load_state_dict=load_with_ours,
        )
        self._count_on(protected)

    def _count_on(self, protected: Any) -> None:
        """Go on from the engine's own counts. It counts a step only at the end of it."""
        engine = self._engine
        steps = engine.global_steps + (engine_around(self._zero.optimizer) is engine)
        counts = {**protected.state_dict()[_KEY], "steps": steps, "skipped": engine.skipped_steps}
        protected.load_state_dict({_KEY: counts})

    def _step_or_drop(self, protected: Any) -> None:
        zero, self._has_updated = self._zero, False
        zero.clip_grad = float(protected.max_norm or 0)
        if zero.clip_grad:
            zero.compute_grad_norm = True
        with contextlib.ExitStack() as scaling:
            if self._engine.fp16_enabled():  # as a GradScaler hands over its scale
                scale = torch.full((), float(zero.loss_scale), device=self._engine.device)
                scaling.enter_context(replaced(protected, "grad_scale", scale))
                scaling.enter_context(replaced(protected, "found_inf", torch.zeros_like(scale)))
            try:
                protected.step()
            except NonFiniteError as error:
                self._error = error
        if not self._has_updated:
            self._drop(has_overflowed=not protected.device_stats.norm.isfinite())

    def _drop(self, has_overflowed: bool) -> None:
        zero = self._zero
        with contextlib.ExitStack() as patches:
            patches.enter_context(replaced(zero, "check_grad_overflow", True))
            patches.enter_context(replaced(zero, "has_overflow", lambda *_, **__: True))
            if not has_overflowed:  # a spike says nothing about the loss scale
                patches.enter_context(replaced(zero, "_update_scale", lambda *_, **__: None))
            self._update()

    def _raising_after(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Raise only at the end of the engine's step, so that its counters stay right."""

        def whole_step(*args: Any, **kwargs: Any) -> None:
            step(*args, **kwargs)
            error, self._error = self._error, None
            if error is not None:
                raise error

        return whole_step
