"""Make an optimizer take a step, or leave everything as it was, as a flag on the device says."""

import contextlib
import copy
import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.optim.clipping import multiply_
from guarded.passes.readings import stored

# The steps of torch's optimizers that read no tensor, given capturable=True where they have it.
_NEVER_READ = {
    *("Adadelta", "Adam", "Adamax", "ASGD", "Muon"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
}
_KEPT_ON_THE_HOST = ("step", "mu_product")  # by torch, unless capturable=True
_CAPTURABLE_DEVICES = ("cuda", "xpu")


class Method(enum.Enum):
    FOLD = "fold"  # the fused kernel clips and skips
    UNDO = "undo"  # step, then select the old values back
    WAIT = "wait"  # the host reads the flag


def method_for(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Method:
    """For a step on these parameters, which all have a gradient."""
    step, groups = inspect.unwrap(type(optimizer).step), optimizer.param_groups
    if not step.__module__.startswith("torch.optim") or len({p.is_cpu for p in parameters}) > 1:
        return Method.WAIT
    if all(group.get("fused") for group in groups):
        return Method.FOLD
    if step.__qualname__.partition(".")[0] not in _NEVER_READ:
        return Method.WAIT
    kind = parameters[0].device.type if parameters else "cpu"
    counts_on_host = "capturable" in groups[0] and kind not in ("cpu", *_CAPTURABLE_DEVICES)
    is_sparse = any(p.grad.layout != torch.strided for p in parameters)  # type: ignore[union-attr]
    return Method.WAIT if counts_on_host or is_sparse else Method.UNDO


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it computes the gradients itself, maybe several times a step, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def creates_state(optimizer: Optimizer) -> bool:
    """Whether the next step would add state, which no flag on the device could take back."""
    state = optimizer.state
    for group in optimizer.param_groups:
        if not (isinstance(optimizer, torch.optim.SGD) and group["momentum"] == 0):
            for parameter in group["params"]:
                if parameter.grad is not None and not state.get(parameter):
                    return True
    return False


def fold(optimizer: Any, divisor: Tensor | None, skip: Tensor | None) -> None:
    optimizer.grad_scale = None if divisor is None else divisor.float()
    optimizer.found_inf = None if skip is None else skip.float()  # exactly 0 or 1
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def scale(parameters: Sequence[Tensor], divisor: Tensor | None, skip: Tensor | None = None) -> None:
    if divisor is not None:
        factor = divisor.reciprocal().reshape(())
        factor = factor if skip is None else factor.masked_fill(skip != 0, 1)
        multiply_([p.grad for p in parameters if p.grad is not None], factor)


def step_and_undo(optimizer: Optimizer, parameters: Sequence[Tensor], skip: Tensor) -> None:
    with _counting_on_the_device(optimizer, parameters):
        before = _mutable(optimizer, parameters)
        saved = [tensor.clone() for tensor in before]
        optimizer.step()
        flags = {device: skip.to(device) for device in {tensor.device for tensor in saved}}
        for tensor, old in zip(_mutable(optimizer, parameters), saved, strict=True):
            torch.where(flags[old.device], old, tensor, out=tensor)


def with_host_counts(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Put the counters that `step_and_undo` moved back where a bare optimizer keeps them."""
    state = dict(state_dict["state"])
    for group in state_dict["param_groups"]:
        if group.get("capturable") is False and not group.get("fused"):
            for index in state.keys() & group["params"]:
                state[index] = {
                    key: value.cpu() if key in _KEPT_ON_THE_HOST else value
                    for key, value in state[index].items()
                }
    return {**state_dict, "state": state}


def rollback_point(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Callable[[], None]:
    """Copy the parameters and all state, and return what puts them back."""
    values = [parameter.detach().clone() for parameter in parameters]
    state = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}

    def roll_back() -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)

    return roll_back


def _mutable(optimizer: Optimizer, parameters: Sequence[Tensor]) -> list[Tensor]:
    state = optimizer.state
    values = (value for parameter in parameters for value in state.get(parameter, {}).values())
    return [stored(value) for value in (*parameters, *values) if isinstance(value, Tensor)]


@contextlib.contextmanager
def _counting_on_the_device(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Iterator[None]:
    """A step count on the host could not be taken back without a wait."""
    groups = []
    if parameters and parameters[0].device.type in _CAPTURABLE_DEVICES:
        groups = [group for group in optimizer.param_groups if group.get("capturable") is False]
    for parameter in parameters if groups else ():
        state = optimizer.state[parameter]
        for key in _KEPT_ON_THE_HOST:
            if key in state and state[key].is_cpu:
                state[key] = state[key].to(parameter.device, non_blocking=True)
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False
