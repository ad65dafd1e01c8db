"""A Lightning callback that skips bad steps and says where they were born."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, strategies
from torch import Tensor, nn
from torch.optim import Optimizer

import guarded
from guarded.backends import Backend
from guarded.integrations.checkpoints import compiled_inside_checkpoints
from guarded.integrations.compiling import as_method, backend_or_default, compiled_in_place
from guarded.integrations.means import LoggedMeans
from guarded.optim.protection import ProtectedOptimizer, stepper_of
from guarded.optim.rewinding.options import Rewind, rewind_of
from guarded.optim.spikes import Spikes
from guarded.options import require_one_of
from guarded.patching import replaced

_STEP_FOR_THEMSELVES = (
    strategies.DeepSpeedStrategy,
    strategies.FSDPStrategy,
    strategies.SingleDeviceXLAStrategy,
    strategies.XLAStrategy,
)


class GuardedCallback(Callback):
    """Guard a fit: `Trainer(callbacks=[GuardedCallback()])`.

    It compiles `training_step`, clips at `gradient_clip_val`, skips bad steps, and logs
    `guarded/grad_norm`, `guarded/skipped_steps` and the health of each module.

    Args:
        backend: from `guarded.backend(...)`, for options such as `fault_dir`.
        on_fault, max_skips, run_log, spikes, rewind: as for `guarded.protect`.

    >>> from guarded.integrations.lightning import GuardedCallback
    >>> callback = GuardedCallback(backend=guarded.backend(level="ops"), on_fault="raise")
    >>> callback.protected_optimizers  # until trainer.fit()
    []
    """

    def __init__(
        self,
        *,
        backend: Backend | None = None,
        on_fault: str = "skip",
        max_skips: int | None = 10,
        run_log: str | os.PathLike[str] | None = None,
        spikes: bool | Spikes = False,
        rewind: bool | Rewind = False,
    ) -> None:
        require_one_of("on_fault", on_fault, ("skip", "raise"))
        self._backend = backend_or_default(backend)
        self._options: dict[str, Any] = {
            "on_fault": on_fault,
            "max_skips": max_skips,
            "run_log": run_log,
            "spikes": spikes,
            "rewind": rewind_of(rewind),
        }
        self._protected: dict[Optimizer, ProtectedOptimizer] = {}
        self._loaded: list[Any] = []
        self._step_before_batch = 0
        self._is_stepping = self._has_warned = False
        self._has_run_hooks = False  # of an epoch or a validation, since the last batch
        self._means: LoggedMeans | None = None
        self._renew: Callable[[], None] | None = None
        self._patches: contextlib.ExitStack | None = None

    @property
    def protected_optimizers(self) -> list[ProtectedOptimizer]:
        """One for each of `trainer.optimizers`, with its `stats` and `last_fault`."""
        return list(self._protected.values())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.strategy, _STEP_FOR_THEMSELVES):
            raise ValueError(
                f"GuardedCallback does not work with {type(trainer.strategy).__name__}; "
                "use one device, DDP, or ModelParallelStrategy"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._protect(trainer, pl_module)
        guarded.register(pl_module)
        patches = self._patches = contextlib.ExitStack()
        self._renew = patches.enter_context(compiled_inside_checkpoints(pl_module, self._backend))
        # Optimizers are swapped only as they step, so schedulers, other callbacks and checkpoints
        # see the ones that the module configured.
        plugin = trainer.precision_plugin
        for name, method in (
            ("pre_backward", self._pre_backward),
            ("optimizer_step", self._optimizer_step),
            ("clip_gradients", self._clip_gradients),
        ):
            patch = functools.partial(method, plugin, getattr(plugin, name))
            patches.enter_context(replaced(plugin, name, patch))
        # Lightning collects the weights before it calls a callback, and for `weights_only` it
        # calls none.
        patch = functools.partial(_after_a_check, trainer.strategy.lightning_module_state_dict)
        patches.enter_context(replaced(trainer.strategy, "lightning_module_state_dict", patch))
        self._means, self._has_run_hooks = LoggedMeans(self._skipped()), True
        connector = trainer._logger_connector
        patch = functools.partial(self._after_logging, trainer, connector.update_train_step_metrics)
        patches.enter_context(replaced(connector, "update_train_step_metrics", patch))
        if pl_module.automatic_optimization:
            for name in ("log", "log_dict"):  # Dynamo fails inside them
                method = as_method(pl_module, name, getattr(pl_module, name), traced=False)
                patches.enter_context(replaced(pl_module, name, method))
            step = torch.compile(pl_module.training_step, backend=self._backend)
            method = as_method(pl_module, "training_step", step)
            patches.enter_context(replaced(pl_module, "training_step", method))
        else:  # its training_step also runs backward and the optimizers
            for optimizer in trainer.optimizers:
                if not isinstance(optimizer, ProtectedOptimizer):
                    patches.enter_context(optimizer.register_step_pre_hook(self._before_bare_step))
            for part in _trained_parts(pl_module):
                patches.enter_context(compiled_in_place(part, self._backend, None))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_run_hooks = True
        if self._means is not None:
            self._means.start_epoch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_run_hooks = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._step_before_batch = trainer.global_step
        if self._renew is not None:
            self._renew()
        if list(self._protected) != trainer.optimizers:  # another callback has replaced one
            self._protect(trainer, pl_module)
        if self._has_run_hooks:  # they may have reset a metric, and a skip must not undo that
            self._has_run_hooks = False
            for protected in self._protected.values():
                protected._keep_present_state()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Tensors are logged, so the host waits only when Lightning writes to its loggers."""
        for index, protected in enumerate(self._protected.values()):
            suffix = f"_{index}" if len(self._protected) > 1 else ""
            stats = protected.device_stats
            values = {"grad_norm": stats.norm, "skipped_steps": stats.skipped}
            if stepper_of(protected).settings.rewind is not None:
                factor = stats.norm.new_full((), protected.rate_factor)
                values.update(rewinds=stats.rewinds, rate_factor=factor)
            for name, value in values.items():
                pl_module.log(f"guarded/{name}{suffix}", value.float(), on_step=True)
        # Not through `log`, which would move thousands of numbers to the device and back.
        connector = trainer._logger_connector
        if connector.should_update_logs and trainer.global_step != self._step_before_batch:
            metrics = (item for p in self._protected.values() for item in p.metrics().items())
            health: Any = {f"guarded/{name}": value for name, value in metrics if "/" in name}
            connector.log_metrics(health)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo_patches()
        guarded.check()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self._undo_patches()

    def state_dict(self) -> dict[str, Any]:
        guarded.check()  # for a checkpoint that is made after an error has undone the patches
        return {"version": 1, "counts": [p._counts() for p in self._protected.values()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = list(state_dict["counts"])

    def _protect(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        known, self._protected = self._protected, {}
        for index, optimizer in enumerate(trainer.optimizers):
            protected = (
                optimizer if isinstance(optimizer, ProtectedOptimizer) else known.get(optimizer)
            )
            if protected is None:
                options = dict(self._options)
                if index:
                    options.pop("run_log", None)  # a log tells of one optimizer
                    options["rewind"] = _with_its_own_path(options["rewind"], index)
                protected = guarded.protect(optimizer, model=pl_module, scaler=scaler, **options)
                if trainer.global_step:  # it counts the steps of all optimizers
                    protected._count_from(trainer.global_step // len(trainer.optimizers))
            self._protected[optimizer] = protected
            if pl_module.automatic_optimization:
                protected._in_a_trainer()
        for protected, counts in zip(self._protected.values(), self._loaded, strict=False):
            protected._set_counts(counts)
        self._loaded = []

    def _skipped(self) -> Tensor:
        counts = (protected.device_stats.skipped for protected in self._protected.values())
        return functools.reduce(torch.add, counts, torch.zeros((), dtype=torch.long))

    def _after_logging(self, trainer: Trainer, log_step: Callable[[], None]) -> None:
        """Log the step as it was. If it was skipped, then take it out of the running means."""
        log_step()
        if self._means is not None and trainer.global_step != self._step_before_batch:
            self._means.after_step(trainer._results, self._skipped())
            trainer.callback_metrics  # noqa: B018 (reading them renews them)

    def _pre_backward(
        self, plugin: Any, original: Callable[..., Tensor], loss: Tensor, *args: Any
    ) -> Tensor:
        guarded.probe_loss(loss)
        return original(loss, *args)

    def _optimizer_step(
        self,
        plugin: Any,
        original: Callable[..., Any],
        optimizer: Optimizer,
        model: LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        protected = self._protected[optimizer]
        scaler = getattr(plugin, "scaler", None)

        def closure_and_unscale() -> Any:
            # Lightning leaves the unscaling to an optimizer that can do it, so its hooks would see
            # scaled gradients.
            result = closure()
            if scaler is not None and (result is not None or not model.automatic_optimization):
                scaler.unscale_(protected)
            return result

        self._is_stepping = True
        try:
            return original(protected, model=model, closure=closure_and_unscale, **kwargs)
        finally:
            self._is_stepping = False
            if protected is not optimizer:
                protected.max_norm = None  # a module may clip some steps only

    def _before_bare_step(self, *_: Any) -> None:
        if not (self._is_stepping or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "guarded: the module steps an optimizer past Lightning, so that step is not "
                "protected; take it from self.optimizers(), without use_pl_optimizer=False",
                RuntimeWarning,
                stacklevel=3,
            )

    def _clip_gradients(
        self,
        plugin: Any,
        original: Callable[..., None],
        optimizer: Any,
        clip_val: float = 0.0,
        gradient_clip_algorithm: str = "norm",
    ) -> None:
        """Leave a clip by norm to the step: here it would spread one NaN to every gradient."""
        if clip_val > 0 and gradient_clip_algorithm == "value":
            plugin.clip_grad_by_value(optimizer, clip_val)
        elif clip_val > 0:
            optimizer = vars(optimizer).get("_optimizer", optimizer)  # in a LightningOptimizer
            self._protected.get(optimizer, optimizer).max_norm = clip_val

    def _undo_patches(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = self._renew = self._means = None


def _after_a_check(collect: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    guarded.check()
    return collect()


def _with_its_own_path(rewind: Rewind | None, index: int) -> Rewind | None:
    if rewind is None or rewind.path is None:
        return rewind
    stem, extension = os.path.splitext(rewind.path)
    return dataclasses.replace(rewind, path=f"{stem}_{index}{extension}")


def _trained_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that have parameters and can be called."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _trained_parts(child)
        elif next(child.parameters(), None) is not None:
            yield child
