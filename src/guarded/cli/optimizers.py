"""`guarded run --protect`: protect each optimizer that a script makes, without replacing it.

The script keeps its own object, so types, schedulers and pickles are as without guarded. The
methods of its class lead to a protected optimizer, which steps a twin: a second object of that
class with the very same attributes. The twin also lets the script's object die when it is dropped.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded import terminating
from guarded.cli import models
from guarded.cli.remarks import remark
from guarded.cli.summary import Tally
from guarded.compiler import engine, frames, parallel
from guarded.optim import own_steps, zero
from guarded.optim.clipping import clip_grad_norm_, excess, is_non_finite
from guarded.optim.layouts import is_sharded
from guarded.optim.losses import probe_with
from guarded.optim.protection import ProtectedOptimizer
from guarded.optim.scalars import as_scalar
from guarded.optim.settings import Settings
from guarded.optim.several import Several
from guarded.options import Options
from guarded.patching import replaced
from guarded.ranks import current_rank
from guarded.runlog.lines import path_of_rank
from guarded.runlog.writing import may_append_to

_STATE_METHODS = ("state_dict", "load_state_dict")
_FROM_THE_SCALER = ("grad_scale", "found_inf")
_CLIPPED_BY = "clipped_by"


class Adopted(ProtectedOptimizer):
    """The protection of one of the script's optimizers."""

    original: "weakref.ref[Optimizer]"
    keeps_counts: bool  # in its state_dict, which is safe if torch's own code reads that
    has_begun = False  # it has stepped
    has_loaded_counts = knows_all_models = False
    has_closure = False  # in its latest step

    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        kind = type(optimizer)
        twin = object.__new__(kind)
        twin.__dict__ = vars(optimizer)
        super().__init__(twin, settings)
        owners = {inspect.unwrap(getattr(kind, name)).__module__ for name in _STATE_METHODS}
        vars(self).update(
            original=weakref.ref(optimizer), keeps_counts=owners == {Optimizer.__module__}
        )
        self._in_a_trainer()

    @property
    def parameters(self) -> list[Tensor]:
        return self._stepper.ledger.holdings.refresh()

    @property
    def settings(self) -> Settings:
        return self._stepper.settings

    def configure(self, **changes: Any) -> None:
        self._stepper.configure(**changes)

    def settle(self) -> None:
        self._stepper.ledger.settle(wait=True)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        closure = kwargs.pop("closure", None)
        if args and (args[0] is None or callable(args[0])):
            closure, *args = args  # type: ignore[assignment]
        self.has_closure, shared = closure is not None, vars(self.optimizer)
        given = {name: shared.pop(name) for name in _FROM_THE_SCALER if name in shared}
        vars(self).update(given)
        if args or kwargs:  # for a step that takes more than a closure
            shared["step"] = functools.partial(self.optimizer.step, *args, **kwargs)
        try:
            result = super().step(closure)
        finally:
            for name in (*given, _CLIPPED_BY):
                vars(self).pop(name, None)
        shared.update(given)  # the scaler deletes them
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop(_CLIPPED_BY, None)
        super().zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """An unused one has no key of ours: as a template for `torch.distributed.checkpoint.load`,
        it must fit a checkpoint from a run without guarded."""
        if self.has_begun or self.has_loaded_counts:
            return super().state_dict()
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.has_loaded_counts = "guarded" in state_dict


class _Engine(ProtectedOptimizer):
    """The protection of one of the script's DeepSpeed engines."""


@dataclasses.dataclass
class Protector:
    settings: Settings  # from the flags
    options: Options
    ranks: str | None
    tally: Tally

    def __post_init__(self) -> None:
        # None for an optimizer that is left alone, and for a twin.
        self._known = weakref.WeakKeyDictionary[Optimizer, Adopted | None]()
        self._adopted: list[Adopted] = []  # also those whose last verdicts outlive their optimizer
        self._stepping: list[Adopted] = []
        self._own: list[ProtectedOptimizer] = []  # engines, and what the script protects itself
        self._diverters: set[Any] = set()
        self._has_probed = self._may_have_an_engine = False

    def install(self) -> None:
        _wrap(Optimizer, "__init__", self._made)
        _wrap(Optimizer, "__setstate__", self._unpickled)
        _wrap(Optimizer, "add_param_group", self._grown)
        _wrap(ProtectedOptimizer, "__init__", self._protected)
        _wrap(torch.amp.GradScaler, "scale", self._scale)
        _wrap(torch.amp.GradScaler, "step", self._scaler_step)
        _wrap(torch.autograd, "backward", self._backward)
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            _wrap(owner, "clip_grad_norm_", self._clip)
        _wrap(torch.nn.utils, "clip_grads_with_norm_", self._clip_with_norm)
        _wrap(signal, "signal", terminating.set_handler)
        _wrap(signal, "getsignal", terminating.get_handler)

    def finish(self) -> None:
        for protected in (*self._adopted, *self._own):
            self._count(protected)
        self._adopted, self._own = [], []

    def _count(self, protected: ProtectedOptimizer) -> None:
        if not isinstance(protected, Adopted) or protected.has_begun:
            self.tally.add(protected)

    def _made(self, init: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Not later, since the first batch may be the bad one."""
        init(optimizer, *args, **kwargs)
        self._divert(type(optimizer))
        self._adopt(optimizer)

    def _unpickled(self, set_state: Any, optimizer: Optimizer, state: Any) -> None:
        """Most copies are never stepped, so this one is adopted only when it is used."""
        set_state(optimizer, state)
        if not isinstance(optimizer, Several):
            self._divert(type(optimizer))

    def _grown(self, add: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        add(optimizer, *args, **kwargs)
        if (adopted := self._known.get(optimizer)) is not None:
            adopted.configure(model=models.model_of(adopted.parameters))

    def _protected(self, init: Any, protected: Any, inner: Any, *args: Any) -> None:
        init(protected, inner, *args)
        if isinstance(protected, Adopted):
            return
        if not isinstance(protected, _Engine):
            remark("the script protects an optimizer itself, and its options replace the flags")
        inner = inner.basic_optimizer if zero.is_engine(inner) else inner
        for member in inner.optimizers if isinstance(inner, Several) else [inner]:
            self._leave_alone(member)
        self._own.append(protected)

    def _protect_engines(self) -> None:
        """ZeRO steps the script's optimizer on flat partitions, once for each group."""
        for found in filter(zero.is_engine, parallel.live(torch.nn.Module)):
            inner = vars(found).get("basic_optimizer")
            if inner is not None and self._known.get(inner) and found.zero_optimization():
                _Engine(found, dataclasses.replace(self.settings, run_log=self._free_log()))
                self.tally.begin()

    def _adopt(self, optimizer: Optimizer) -> None:
        self._leave_alone(optimizer)
        self._let_go_of_the_dead()
        if optimizer.defaults.get("differentiable"):
            remark("an optimizer with differentiable=True is not protected")
            return
        model = models.model_of([p for group in optimizer.param_groups for p in group["params"]])
        others = models.others_with_state()
        settings = dataclasses.replace(self.settings, model=model, others=others, run_log=None)
        adopted = self._known[optimizer] = Adopted(optimizer, settings)
        self._known[adopted.optimizer] = None
        self._adopted.append(adopted)
        self._may_have_an_engine = True

    def _leave_alone(self, optimizer: Optimizer) -> None:
        if (adopted := self._known.get(optimizer)) is not None:
            self._adopted.remove(adopted)
        self._known[optimizer] = None

    def _let_go_of_the_dead(self) -> None:
        for adopted in [adopted for adopted in self._adopted if adopted.original() is None]:
            self._adopted.remove(adopted)
            try:
                adopted.settle()
            finally:
                self._count(adopted)

    def _divert(self, kind: type[Optimizer]) -> None:
        for name in ("step", "zero_grad", *_STATE_METHODS):
            if (method := getattr(kind, name)) not in self._diverters:
                diverter = _wrap(kind, name, functools.partial(self._call, name))
                if getattr(method, "hooked", False):  # torch's step without its hooks stays there
                    diverter.__wrapped__ = method.__wrapped__
                self._diverters.add(diverter)
        for name in dir(kind):
            if own_steps.is_own_step(kind, name) and getattr(kind, name) not in self._diverters:
                self._diverters.add(_wrap(kind, name, self._own_step))

    def _own_step(self, method: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._known.get(optimizer) is None:  # it is left alone, or a protected step calls it
            return method(optimizer, *args, **kwargs)
        remark(
            f"the script steps {type(optimizer).__name__} through methods of its own, so the host "
            "waits in each, to keep the weights finite"
        )
        return own_steps.keeping_weights_finite(method, optimizer, *args, **kwargs)

    def _call(self, name: str, method: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("step", "zero_grad") and optimizer not in self._known:
            self._adopt(optimizer)
        if name == "step":
            self._before_step(optimizer)
        adopted = self._known.get(optimizer)
        if adopted is None or (name in _STATE_METHODS and not adopted.keeps_counts):
            return method(optimizer, *args, **kwargs)
        self._stepping.append(adopted)
        try:
            with _hidden(optimizer, name):
                result = getattr(adopted, name)(*args, **kwargs)
        finally:
            self._stepping.remove(adopted)
        if name == "step" and not adopted.knows_all_models:
            # The script has made its other modules by now. First let go of those that it has
            # dropped, as the model of an earlier fold, or they would be found again.
            adopted.knows_all_models = True
            adopted.configure(others=())
            adopted.configure(others=models.others_with_state())
        return result

    def _before_step(self, optimizer: Optimizer) -> None:
        if (adopted := self._known[optimizer]) is None or adopted.has_begun:
            return
        self._let_go_of_the_dead()
        held = set(map(id, adopted.parameters))
        if engine.in_backward():
            remark("an optimizer that steps inside the backward pass is not protected")
            self._leave_alone(optimizer)
        elif any(not held.isdisjoint(map(id, outer.parameters)) for outer in self._stepping):
            self._leave_alone(optimizer)  # a wrapper, such as Lookahead, is protected in its stead
        else:
            self._begin(adopted)

    def _begin(self, adopted: Adopted) -> None:
        """By its first step the script has set up its ranks, and put DDP around the model."""
        sharing = models.sharing_of(adopted.parameters, self.ranks)
        adopted.configure(run_log=self._free_log(), **sharing)
        adopted.has_begun = True
        self.tally.begin()

    def _free_log(self) -> str | None:
        """A log tells of one optimizer at a time: `run.jsonl`, then `run.2.jsonl` and so on."""
        if self.settings.run_log is None:
            return None
        stem, extension = os.path.splitext(self.settings.run_log)
        others = (f"{stem}.{number}{extension}" for number in itertools.count(2))
        taken = {adopted.settings.run_log for adopted in self._adopted}
        free = (p for p in itertools.chain([stem + extension], others) if p not in taken)
        return next(p for p in free if may_append_to(path_of_rank(p, current_rank())))

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and self._is_loss(outputs):  # the run log wants it unscaled
            probe_with(outputs, self.options)
            self._has_probed = True
        return scale(scaler, outputs)

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """A loss that eager code has computed can be Inf while its gradients are finite."""
        if self._may_have_an_engine and "deepspeed" in sys.modules:
            self._may_have_an_engine = False
            self._protect_engines()
        if self._stepping and not self._stepping[-1].has_closure:
            remark("a backward that an optimizer runs inside its own step is not protected")
        has_probed, self._has_probed = self._has_probed, False
        if not has_probed and self._is_loss(tensors):
            probe_with(tensors, self.options)
        backward(tensors, *args, **kwargs)

    def _is_loss(self, value: Any) -> bool:
        is_one = isinstance(value, Tensor) and value.requires_grad and value.numel() == 1
        return is_one and bool(self._adopted) and not engine.in_backward()

    def _scaler_step(self, step: Any, scaler: Any, optimizer: Any, *args: Any, **more: Any) -> Any:
        """Have the scaler hand its finding over. It would wait for it, and skip the step unseen."""
        if (adopted := self._known.get(optimizer)) is None:
            return step(scaler, optimizer, *args, **more)
        if adopted.settings.scaler is not scaler:
            adopted.configure(scaler=scaler)
        with replaced(optimizer, "_step_supports_amp_scaling", True):
            return step(scaler, optimizer, *args, **more)

    def _clip(self, clip: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
        """Ours does not spread one NaN to every gradient. For shards it returns no DTensor."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        clip = clip if is_sharded(parameters) else clip_grad_norm_
        total = clip(parameters, max_norm, *args, **kwargs)
        self._note_clip(parameters, max_norm, total)
        return total

    def _clip_with_norm(
        self, clip: Any, parameters: Any, max_norm: Any, total_norm: Any, foreach: Any = None
    ) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        clip(parameters, max_norm, total_norm, foreach)
        self._note_clip(parameters, max_norm, total_norm)

    def _note_clip(self, parameters: list[Tensor], max_norm: Any, total: Tensor) -> None:
        """Spikes and the run log need the norm from before the script's clip."""
        over = excess(as_scalar(total).float(), max_norm)
        over, clipped = over.masked_fill(is_non_finite(over), 1), set(map(id, parameters))
        for adopted in self._adopted:
            held = {id(parameter) for parameter in adopted.parameters if parameter.grad is not None}
            if held and held <= clipped:
                vars(adopted)[_CLIPPED_BY] = over
            elif not held.isdisjoint(clipped):
                remark(
                    "the script clips only a part of an optimizer's gradients at a time, so "
                    "--spikes and the run log see their norm after that clip"
                )


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> Any:
    """From now on, `around` gets the original function and then the arguments of each call."""
    original, around = getattr(owner, name), torch.compiler.disable(around)

    @functools.wraps(original)
    @frames.never_traced
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper


@contextlib.contextmanager
def _hidden(optimizer: Optimizer, name: str) -> Iterator[None]:
    """What a scheduler or a trainer has put around this object's method has run already."""
    with replaced(optimizer, name, None):
        del vars(optimizer)[name]
        yield
