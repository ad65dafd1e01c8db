"""`guarded run --protect`: protect each optimizer that a script makes, without replacing it.

The script keeps its own object, so types, schedulers and pickles are as without guarded. The
methods of its class lead to a protected optimizer, which steps a twin: a second object of that
class with the very same attributes. The twin also lets the script's object die when it is dropped.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded import terminating
from guarded.cli.checkpoints import Checkpoints, numbered
from guarded.cli.models import ScriptModules
from guarded.cli.remarks import remark
from guarded.cli.summary import Tally
from guarded.compiler import engine, frames
from guarded.files.runlog.lines import path_of_rank
from guarded.files.runlog.writing import may_append_to
from guarded.optim import own_steps, zero
from guarded.optim.clipping import clip_grad_norm_, excess, is_non_finite
from guarded.optim.layouts import is_sharded
from guarded.optim.losses import probe_with
from guarded.optim.protection import FROM_THE_SCALER, ProtectedOptimizer, stepper_of
from guarded.optim.scalars import as_scalar
from guarded.optim.settings import Settings
from guarded.optim.several import Several
from guarded.optim.stepping import Stepper
from guarded.options import Options
from guarded.patching import replaced
from guarded.ranks import current_rank

_STATE_METHODS = ("state_dict", "load_state_dict")
_WRITERS = {
    "torch": "save",
    "torch.distributed.checkpoint": "save",
    "safetensors.torch": "save_file",
}
_CLIPPED_BY = "clipped_by"  # the protected step reads it beside what a scaler has set


class _Adopted:
    """Leads the calls of one of the script's optimizers to the protected one."""

    def __init__(self, original: Optimizer, protected: ProtectedOptimizer) -> None:
        self.original, self.protected = weakref.ref(original), protected
        self.stepper = stepper_of(protected)
        self.stepper.ledger.monitor.losses_are_divided = True
        methods = (inspect.unwrap(getattr(type(original), name)) for name in _STATE_METHODS)
        # A key of ours in the state_dict is safe only if torch's own code reads that.
        self.keeps_counts = {method.__module__ for method in methods} == {Optimizer.__module__}
        self.has_stepped = self.has_loaded_counts = self.knows_all_models = False
        self.has_closure = False  # in its latest step

    @property
    def parameters(self) -> list[Tensor]:
        return self.stepper.ledger.holdings.refresh()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        closure = kwargs.pop("closure", None)
        if args and (args[0] is None or callable(args[0])):
            closure, *args = args  # type: ignore[assignment]
        self.has_closure, twin = closure is not None, self.protected.optimizer
        given = {name: vars(twin).pop(name) for name in FROM_THE_SCALER if name in vars(twin)}
        vars(self.protected).update(given)
        if args or kwargs:  # for a step that takes more than a closure
            vars(twin)["step"] = functools.partial(twin.step, *args, **kwargs)
        try:
            result = self.protected.step(closure)
        finally:
            for name in (*given, _CLIPPED_BY):
                vars(self.protected).pop(name, None)
        vars(twin).update(given)  # the scaler deletes them
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        vars(self.protected).pop(_CLIPPED_BY, None)
        self.protected.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """An unused one has no key of ours: as a template for `torch.distributed.checkpoint.load`,
        it must fit a checkpoint from a run without guarded."""
        is_used = self.has_stepped or self.has_loaded_counts
        return (self.protected if is_used else self.protected.optimizer).state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.protected.load_state_dict(state_dict)
        self.has_loaded_counts = "guarded" in state_dict


@dataclasses.dataclass
class Protector:
    settings: Settings  # from the flags
    options: Options
    ranks: str | None
    tally: Tally

    def __post_init__(self) -> None:
        # None for an optimizer that is left alone, and for a twin.
        self._known = weakref.WeakKeyDictionary[Optimizer, _Adopted | None]()
        self._adopted: list[_Adopted] = []  # also those whose last verdicts outlive the original
        self._stepping: list[_Adopted] = []
        self._own: list[ProtectedOptimizer] = []  # engines, and what the script protects itself
        self._diverters: set[Any] = set()
        self._modules = ScriptModules()
        path = self.settings.rewind and self.settings.rewind.path
        self._rewind_paths = numbered(str(path)) if path else iter(())
        self.checkpoints = Checkpoints(self._stepped)
        self._has_probed = self._may_have_an_engine = self._is_protecting = False

    def install(self) -> None:
        for name in ("__init__", "__setstate__"):
            _tell_after(nn.Module, name, self._modules.add)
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
        _tell_before(nn.Module, "state_dict", self.checkpoints.before_state_dict)
        for module, name in _WRITERS.items():
            with contextlib.suppress(ImportError):
                _wrap(importlib.import_module(module), name, self.checkpoints.around_writing)

    def finish(self) -> None:
        for protected in [a.protected for a in self._adopted if a.has_stepped] + self._own:
            self.tally.add(protected)
        self._adopted, self._own = [], []

    def _steppers(self) -> list[Stepper]:
        return [*(adopted.stepper for adopted in self._adopted), *map(stepper_of, self._own)]

    def _stepped(self) -> list[Stepper]:
        return [stepper for stepper in self._steppers() if not stepper.is_new]

    def _made(self, init: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """It is adopted at once, since the first batch may be the bad one."""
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
            adopted.stepper.configure(model=self._modules.model_of(adopted.parameters))

    def _protected(self, init: Any, protected: Any, inner: Any, *args: Any) -> None:
        init(protected, inner, *args)
        if not self._is_protecting:
            remark("the script protects an optimizer itself, and its options replace the flags")
            self._replace_adopted(inner, protected)

    def _replace_adopted(self, inner: Any, protected: ProtectedOptimizer) -> None:
        inner = inner.basic_optimizer if zero.is_engine(inner) else inner
        for member in inner.optimizers if isinstance(inner, Several) else [inner]:
            self._leave_alone(member)
        self._own.append(protected)

    def _protect(self, inner: Any, **changes: Any) -> ProtectedOptimizer:
        with replaced(self, "_is_protecting", True):
            return ProtectedOptimizer(inner, dataclasses.replace(self.settings, **changes))

    def _protect_engines(self) -> None:
        """ZeRO steps the script's optimizer on flat partitions, once for each group."""
        for found in filter(zero.is_engine, self._modules.all()):
            inner = vars(found).get("basic_optimizer")
            if inner is not None and self._known.get(inner) and found.zero_optimization():  # type: ignore[operator]
                protected = self._protect(found, run_log=self._free_log())
                self._replace_adopted(found, protected)
                self._set_up_rewinding(stepper_of(protected))
                self.tally.begin()

    def _adopt(self, optimizer: Optimizer) -> None:
        self._leave_alone(optimizer)
        self._let_go_of_the_dead()
        if optimizer.defaults.get("differentiable"):
            remark("an optimizer with differentiable=True is not protected")
            return
        twin = object.__new__(type(optimizer))
        twin.__dict__ = vars(optimizer)
        model = self._modules.model_of([p for group in twin.param_groups for p in group["params"]])
        protected = self._protect(
            twin, model=model, others=self._modules.with_state(), run_log=None
        )
        adopted = _Adopted(optimizer, protected)
        self._known.update({optimizer: adopted, twin: None})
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
                adopted.stepper.ledger.settle(wait=True)
            finally:
                if adopted.has_stepped:
                    self.tally.add(adopted.protected)

    def _divert(self, kind: type[Optimizer]) -> None:
        for name in ("step", "zero_grad", *_STATE_METHODS):
            if (method := getattr(kind, name)) not in self._diverters:
                diverter = _wrap(kind, name, functools.partial(self._call, name))
                if getattr(method, "hooked", False):  # keep the way to the step without its hooks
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
        if name == "state_dict" and adopted is not None and adopted.has_stepped:
            self.checkpoints.before_reading(adopted.stepper)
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
            adopted.stepper.configure(others=())
            adopted.stepper.configure(others=self._modules.with_state())
        return result

    def _before_step(self, optimizer: Optimizer) -> None:
        if (adopted := self._known[optimizer]) is None or adopted.has_stepped:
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

    def _begin(self, adopted: _Adopted) -> None:
        """By its first step the script has set up its ranks, and put DDP around the model."""
        sharing = self._modules.sharing_of(adopted.parameters, self.ranks)
        adopted.stepper.configure(run_log=self._free_log(), **sharing)
        self._set_up_rewinding(adopted.stepper)
        adopted.has_stepped = True
        self.tally.begin()

    def _set_up_rewinding(self, stepper: Stepper) -> None:
        """Give it a path of its own, and the copies of its model, which would keep the damage."""
        if (rewind := self.settings.rewind) is None or stepper.ledger.rewinder is None:
            return
        trained = {id(p) for some in self._steppers() for p in some.ledger.holdings.refresh()}
        copies = self._modules.copies_of(stepper.ledger.holdings.parameters, trained)
        if copies:
            names = ", ".join(dict.fromkeys(type(copy).__name__ for copy in copies))
            remark(f"a copy of the model that no optimizer trains is rewound with it ({names})")
        path = next(self._rewind_paths, None)
        stepper.configure(rewind=dataclasses.replace(rewind, path=path, also=copies))
        stepper.ledger.rewinder.require_fit()

    def _free_log(self) -> str | None:
        """A log tells of one optimizer at a time: `run.jsonl`, then `run.2.jsonl` and so on."""
        if self.settings.run_log is None:
            return None
        taken = {adopted.stepper.settings.run_log for adopted in self._adopted}
        free = (p for p in numbered(self.settings.run_log) if p not in taken)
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
        """Left to itself, the scaler would wait for the device and skip a step without telling."""
        if (adopted := self._known.get(optimizer)) is None:
            return step(scaler, optimizer, *args, **more)
        if adopted.stepper.settings.scaler is not scaler:
            adopted.stepper.configure(scaler=scaler)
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
                vars(adopted.protected)[_CLIPPED_BY] = over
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


def _tell_after(owner: type, name: str, tell: Callable[[Any], None]) -> None:
    """From now on, `tell` gets each object on which this method has run. Dynamo can trace it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @frames.never_traced
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            tell(self)

    setattr(owner, name, wrapper)


def _tell_before(owner: type, name: str, tell: Callable[..., None]) -> None:
    """From now on, `tell` first gets the arguments of each call. Dynamo can trace it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @frames.never_traced
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            tell(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def _hidden(optimizer: Optimizer, name: str) -> Iterator[None]:
    """Hide what a scheduler or a trainer has put around this method, or it would run twice."""
    with replaced(optimizer, name, None):
        del vars(optimizer)[name]
        yield
