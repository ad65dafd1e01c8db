"""A `transformers.Trainer` that skips bad steps and says where they were born."""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, Trainer

import guarded
from guarded.backends import Backend
from guarded.blame.eager import rerun
from guarded.compiler import private
from guarded.integrations.checkpoints import compiled_inside_checkpoints
from guarded.integrations.compiling import backend_or_default, compiled_in_place
from guarded.optim import zero
from guarded.optim.protection import ProtectedOptimizer, stepper_of
from guarded.optim.rewinding.options import Rewind, rewind_of
from guarded.optim.scalars import loggable
from guarded.optim.spikes import Spikes
from guarded.options import require_one_of
from guarded.patching import replaced
from guarded.runtime import invocations

_OVERRIDDEN = ("_clip_grad_norm", "_get_grad_norm", "_prepare_for_training", "_finalize_training")
_COUNTS_FILE = "guarded.pt"  # FSDP saves of an optimizer only its state and its groups
_FULL_LOGS_KEPT = 50  # in `log_history`, which every checkpoint holds


class GuardedTrainer(Trainer):
    """A drop-in for `Trainer`. For a subclass of it: `class Mine(GuardedTrainer, Seq2SeqTrainer)`.

    It compiles the model, clips at `max_grad_norm`, skips bad steps, and logs `grad_norm`,
    `skipped_steps` and the health of each module. All other arguments are those of `Trainer`.

    Args:
        backend: from `guarded.backend(...)`, for options such as `fault_dir`.
        on_fault, max_skips, run_log, spikes, rewind: as for `guarded.protect`.

    >>> import tempfile, transformers
    >>> from guarded.integrations.transformers import GuardedTrainer
    >>> config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
    >>> args = transformers.TrainingArguments(tempfile.gettempdir())
    >>> trainer = GuardedTrainer(transformers.GPT2LMHeadModel(config), args, on_fault="raise")
    >>> trainer.protected_optimizer is None  # until trainer.train()
    True
    """

    protected_optimizer: ProtectedOptimizer | None = None

    def __init__(
        self,
        *args: Any,
        backend: Backend | None = None,
        on_fault: str = "skip",
        max_skips: int | None = 10,
        run_log: str | os.PathLike[str] | None = None,
        spikes: bool | Spikes = False,
        rewind: bool | Rewind = False,
        **kwargs: Any,
    ) -> None:
        if missing := [name for name in _OVERRIDDEN if not hasattr(Trainer, name)]:
            raise RuntimeError(
                f"GuardedTrainer needs Trainer.{missing[0]}, which this version of transformers "
                "lacks; install the version that the `transformers` extra asks for"
            )
        require_one_of("on_fault", on_fault, ("skip", "raise"))
        self._guarded_backend = backend_or_default(backend)
        self._protect_options: dict[str, Any] = {
            "on_fault": on_fault,
            "max_skips": max_skips,
            "run_log": run_log,
            "spikes": spikes,
            "rewind": rewind_of(rewind),
        }
        self._full_logs: collections.deque[tuple[dict[str, Any], list[str]]] = collections.deque()
        self._left_out_of_logs: set[str] = set()
        self._has_no_loss = False  # for the next log, since all its steps were skipped
        super().__init__(*args, **kwargs)
        self._require_supported()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        protected = self.protected_optimizer
        if protected is not None and ("loss" in logs or "train_loss" in logs):
            logs["skipped_steps"] = int(protected.device_stats.skipped)
            if stepper_of(protected).settings.rewind is not None:
                logs.update(rewinds=protected.stats.rewinds, rate_factor=protected.rate_factor)
        for name, value in list(logs.items()):
            if any(isinstance(leaf, Tensor) for leaf in private.pytree.tree_leaves(value)):
                number = loggable(name, logs.pop(name), self._left_out_of_logs)
                logs.update({} if number is None else {name: number.item()})
        if self.protected_optimizer is None or "loss" not in logs:
            super().log(logs, *args, **kwargs)
        else:
            if self._has_no_loss:
                del logs["loss"]
                self._has_no_loss = False
            self._log_with_health(self.protected_optimizer.metrics(), logs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        guarded.check()
        super().save_model(*args, **kwargs)

    def _log_with_health(
        self, metrics: dict[str, float], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        """A large model has thousands of figures. They are for the loggers, not for the console."""
        health = {name: value for name, value in metrics.items() if "/" in name}

        def print_the_rest(on_log: Any, *args: Any, logs: Any, **kwargs: Any) -> Any:
            return on_log(*args, logs={k: v for k, v in logs.items() if k not in health}, **kwargs)

        with contextlib.ExitStack() as patches:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PrinterCallback | ProgressCallback):
                    patch = functools.partial(print_the_rest, callback.on_log)
                    patches.enter_context(replaced(callback, "on_log", patch))
            super().log({**logs, **health}, *args, **kwargs)
        self._full_logs.extend((entry, list(health)) for entry in self.state.log_history[-1:])
        if len(self._full_logs) > _FULL_LOGS_KEPT:
            entry, names = self._full_logs.popleft()
            for name in names:
                entry.pop(name, None)

    def _require_supported(self) -> None:
        args, fsdp = self.args, getattr(self.accelerator.state, "fsdp_plugin", None)
        optimizer = str(getattr(args.optim, "value", args.optim))
        reasons = {
            "DeepSpeed at a ZeRO stage other than 1 or 2": (
                self.is_deepspeed_enabled
                and self.accelerator.state.deepspeed_plugin.zero_stage not in (1, 2)
            ),
            "FSDP 1; use FSDP 2": self.is_fsdp_enabled and getattr(fsdp, "fsdp_version", 1) == 1,
            "DataParallel; start one process per GPU with torchrun": args.n_gpu > 1,
            "XLA": args.device.type == "xla",
            f"optim={optimizer!r}, which updates inside backward": (
                "lomo" in optimizer or "layerwise" in optimizer
            ),
            "a model from torch.compile; pass the model itself": private.is_compiled_wrapper(
                self.model
            ),
            f"torch_compile_backend={args.torch_compile_backend!r}; pass backend= instead": (
                args.torch_compile_backend not in (None, "inductor", "guarded")
            ),
        }
        for reason, applies in reasons.items():
            if applies:
                raise ValueError(f"GuardedTrainer does not work with {reason}")

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Keep accelerate from compiling: it refuses a backend that it does not know."""
        with replaced(self.args, "torch_compile_backend", "no"):
            arguments = super()._build_accelerator_args(**kwargs)
        return {**arguments, "dynamo_plugin": TorchDynamoPlugin(backend="no")}

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        # The sum of the losses of the steps that were taken, and their number.
        self._since_log, self._whole_run = torch.zeros(2, 2, device=self.args.device)
        self._has_losses, self._steps_tallied = False, 0
        backward = functools.partial(self._backward, self.accelerator.backward)
        compute_loss = functools.partial(self._compute_and_keep_loss, self.compute_loss)
        with contextlib.ExitStack() as self._while_training:
            self._while_training.enter_context(replaced(self, "compute_loss", compute_loss))
            # The filter reads each loss on the host, and logs an average in place of a bad one.
            self._while_training.enter_context(replaced(self.args, "logging_nan_inf_filter", False))
            self._while_training.enter_context(replaced(self.accelerator, "backward", backward))
            try:
                return super()._inner_training_loop(*args, **kwargs)
            finally:
                del self._while_training

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepare = functools.partial(self._prepare_and_protect_engine, self.accelerator.prepare)
        with replaced(self.accelerator, "prepare", prepare):
            prepared = super()._prepare_for_training(*args, **kwargs)
        self._protect()
        assert self.model is not None
        guarded.register(self.model)
        enter, backend = self._while_training.enter_context, self._guarded_backend
        renew = enter(compiled_inside_checkpoints(self.model, backend))
        enter(compiled_in_place(self.model, backend, self.args.torch_compile_mode, renew))
        return prepared

    def _prepare_and_protect_engine(self, prepare: Any, *args: Any, **kwargs: Any) -> Any:
        """Protect it before its checkpoint is loaded. DeepSpeed's config says how to clip."""
        prepared = prepare(*args, **kwargs)
        for engine in filter(zero.is_engine, prepared if isinstance(prepared, tuple) else ()):
            self.protected_optimizer = guarded.protect(
                engine, model=[engine.module, *self._models()[1:]], **self._protect_options
            )
            self.protected_optimizer._in_a_trainer()
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._protect()  # first, since the checkpoint holds its counts
        super()._load_optimizer_and_scheduler(checkpoint)
        protected = self.protected_optimizer
        if checkpoint is None or protected is None:
            return
        if os.path.isfile(path := os.path.join(checkpoint, _COUNTS_FILE)):
            protected._set_counts(torch.load(path, weights_only=True))
        elif protected.stats.steps < self.state.global_step:  # it is from a plain Trainer
            protected._count_from(self.state.global_step)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.is_fsdp_enabled and self.args.should_save and self.protected_optimizer is not None:
            torch.save(self.protected_optimizer._counts(), os.path.join(output_dir, _COUNTS_FILE))

    def _protect(self) -> None:
        """Go between accelerate's wrapper and the optimizer, once the parameters are final."""
        if self.is_deepspeed_enabled:
            return
        wrapper: Any = self.optimizer
        while isinstance(wrapper.optimizer, AcceleratedOptimizer):
            wrapper = wrapper.optimizer
        max_norm = self.args.max_grad_norm if (self.args.max_grad_norm or 0) > 0 else None
        if isinstance(wrapper.optimizer, ProtectedOptimizer):
            if wrapper.optimizer is self.protected_optimizer or wrapper.optimizer.max_norm is None:
                wrapper.optimizer.max_norm = max_norm
        else:
            protected = guarded.protect(
                wrapper.optimizer,
                max_norm,
                model=self._models(),
                scaler=wrapper.scaler,
                **self._protect_options,
            )
            AcceleratedOptimizer.__init__(wrapper, protected, False, wrapper.scaler)
        self.protected_optimizer = wrapper.optimizer
        wrapper.optimizer._in_a_trainer()

    def _models(self) -> list[Any]:
        """A subclass may hold a teacher or a loss module too."""
        held = (value for value in vars(self).values() if isinstance(value, nn.Module))
        others = (m for m in held if not any(part is self.model for part in m.modules()))
        return [self.model, *others]

    def _compute_and_keep_loss(
        self, compute_loss: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A subclass computes its loss eagerly, so blame may have to do that again."""

        def of_batch(inputs: Any) -> Any:
            # The wrappers of DDP and DeepSpeed would take a second run for a step.
            called = self.model if rerun.is_running() else model
            return compute_loss(called, inputs, *args, **kwargs)

        options = self._guarded_backend.options
        return invocations.compute_loss(of_batch, inputs, self, self.args.device, options)

    def _backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        """Every loss passes here, however a subclass computes it."""
        guarded.probe_loss(loss)
        self._has_losses = True
        backward(loss, **kwargs)

    def _clip_grad_norm(self, model: Any) -> None:
        """Left to the protected step: a clip here would spread one NaN to every gradient."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        self.accelerator.unscale_gradients()  # for callbacks; nothing to do without float16

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        assert self.protected_optimizer is not None
        if self._has_losses:  # `tr_loss` holds those of one step
            is_taken = ~self.protected_optimizer._was_skipped().to(tr_loss.device)
            step = torch.stack([tr_loss.masked_fill(~is_taken, 0), is_taken])
            self._since_log += step
            self._whole_run += step
            self._has_losses, self._steps_tallied = False, self._steps_tallied + 1
        steps = self.state.global_step - self._globalstep_last_logged
        if self.control.should_log and steps > 0:
            grad_norm = self.protected_optimizer.device_stats.norm
            total, taken = self._since_log
            self._has_no_loss = not taken
            tr_loss.copy_(total / taken.clamp(min=1) * steps)  # Trainer divides by all the steps
            self._since_log.zero_()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        tr_loss.zero_()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        guarded.check()
        super()._save_checkpoint(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """`train_loss` is the mean over the steps that were taken."""
        guarded.check()
        total, taken = self.accelerator.reduce(self._whole_run, "mean").tolist()
        self._total_loss_scalar = total / taken * self._steps_tallied if taken else math.nan
        return super()._finalize_training(*args, **kwargs)
