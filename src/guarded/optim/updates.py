"""Make an optimizer take a step, or leave everything as it was, as a flag on the device says.

The user's groups are never changed. A twin of the optimizer, which shares its state, steps with the
options that a route needs. The user's hooks run once, around all of that.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.devices import STREAM_DEVICES, moved
from guarded.optim.clipping import multiply_
from guarded.optim.routes import Route, Router
from guarded.optim.traced.operators import reason_for
from guarded.optim.traced.tracer import StepTracer
from guarded.ranks import has_peers
from guarded.runtime import capture

_KEPT_ON_THE_HOST = ("step", "mu_product")  # by torch, unless capturable or fused


class Updater:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.router = optimizer, Router(optimizer)
        self._tracer = StepTracer(optimizer, self.router.kind)
        # If the counts are on the device, where a flag can hold them back: as of which fit.
        self._moved_at: int | None = None
        self._was_captured = False

    def fold(self, divisor: Tensor | None, skip: Tensor | None, captured: bool) -> None:
        """The fused kernel divides the gradients, and does nothing if `skip` is 1."""
        self._move_counts(captured)
        scale = None if divisor is None else divisor.float()
        if scale is not None and has_peers():
            scale = scale.reshape(())  # DTensor warns of a vector of one
        given: dict[str, Any] = {
            "grad_scale": scale,
            "found_inf": None if skip is None else skip.float(),
        }
        is_observed = private.is_step_observed(self.optimizer)
        if not self.router.is_fused:
            step = functools.partial(_fold_in_twin, given)
            (Optimizer.profile_hook_step(step) if is_observed else step)(self.optimizer)
            return
        if captured:
            given.update(private.NO_CAPTURE_CHECK)
        vars(self.optimizer).update(given)
        try:
            self.optimizer.step() if is_observed else private.step_without_hooks(self.optimizer)
        finally:
            for name in given:
                delattr(self.optimizer, name)

    def trace(
        self, divisor: Tensor | None, skip: Tensor, captured: bool, is_bad: Callable[[], bool]
    ) -> None:
        """`is_bad` waits. It is asked only if the step turns out not to be traceable."""
        is_hooked = private.has_step_hooks(self.optimizer) or private.has_global_step_hooks()
        if is_hooked:  # they may look at the gradients, and expect them clipped
            self._divide(divisor, skip)
            divisor = None

        def step(optimizer: Optimizer) -> None:
            self._move_counts(captured)
            try:
                work = self._tracer.rehearse(captured)
            except Exception as error:  # if it is the step's own, the real step raises it again
                if captured:  # a step outside the graph may yet succeed
                    raise RuntimeError(
                        f"this step of {type(optimizer).__name__} cannot be captured: "
                        f"{reason_for(error)}. Warm up with the very step that you capture"
                    ) from error
                self.router.refusal = reason_for(error)
            else:
                self._tracer.launch(work, skip, divisor, captured)
                return
            if not is_bad():
                self._divide(divisor)
                self._fetch_counts()
                private.step_without_hooks(optimizer)

        is_observed = is_hooked or private.is_step_observed(self.optimizer)
        (Optimizer.profile_hook_step(step) if is_observed else step)(self.optimizer)

    def step_plainly(self, divisor: Tensor | None) -> None:
        """For a step that is known to be good."""
        self._divide(divisor)
        self._fetch_counts()
        self.optimizer.step()

    def note_new_state(self, weights: Sequence[Tensor], flag: Tensor) -> None:
        """Get ready for the next step now, since a capture allows no copy and no compilation."""
        self.router.stepped.update({id(w): bool(self.optimizer.state.get(w)) for w in weights})
        self.router.find_masks()
        if flag.device.type not in STREAM_DEVICES or not self.router.is_torchs:
            return
        if (route := self.router.choose(flag.device)) <= Route.TRACE:
            self._move_counts(captured=False)
        if route is Route.TRACE:
            try:
                work = self._tracer.rehearse(captured=False)
            except Exception as error:
                self.router.refusal = reason_for(error)
            else:  # a skipped step loads the kernels
                self._tracer.launch(work, torch.ones_like(flag), None, captured=False)

    def forget_state(self) -> None:
        """Other state has been loaded."""
        self.router.fitted.clear()
        self.router.stepped.clear()
        self.router.find_masks()
        if self._moved_at is not None:
            self._moved_at = None
            self._move_counts(captured=False)

    def moved_counts(self) -> list[tuple[dict[str, Any], str]]:
        """Each as its parameter's state and a key."""
        if self.router.kind == "ASGD":  # it keeps its own on the device
            return []
        return [(state, key) for _, state, key in self._counts() if not state[key].is_cpu]

    def _divide(self, divisor: Tensor | None, skip: Tensor | None = None) -> None:
        divide([p for group in self.optimizer.param_groups for p in group["params"]], divisor, skip)

    def _counts(self) -> list[tuple[Tensor, dict[str, Any], str]]:
        """Those that the bare optimizer keeps on the host: each weight, its state, and a key."""
        return [
            (parameter, state, key)
            for group in self.optimizer.param_groups
            if self.router.is_torchs and not (group.get("capturable") or group.get("fused"))
            for parameter in group["params"]
            if not parameter.is_cpu and (state := self.optimizer.state.get(parameter))
            for key in _KEPT_ON_THE_HOST
            if isinstance(state.get(key), Tensor)
        ]

    def _move_counts(self, captured: bool) -> None:
        self._was_captured |= captured
        if self._moved_at == self.router.fits:
            return
        for parameter, state, key in self._counts():
            if state[key].is_cpu:
                if captured:
                    raise capture.needs_warm_up()
                state[key] = moved(state[key], parameter.device)
        self._moved_at = self.router.fits

    def _fetch_counts(self) -> None:
        """In one copy, where the optimizer's own step would wait for each weight."""
        moved_at, self._moved_at = self._moved_at, None
        if moved_at is None or self._was_captured:  # a graph goes on counting in that memory
            return
        away = self.moved_counts()
        counts = _on_the_host([state[key] for state, key in away])
        for (state, key), count in zip(away, counts, strict=True):
            state[key] = count


def divide(parameters: list[Tensor], divisor: Tensor | None, skip: Tensor | None = None) -> None:
    if divisor is not None:
        factor = divisor.reciprocal().reshape(())
        factor = factor if skip is None else factor.masked_fill(skip != 0, 1)
        multiply_([p.grad for p in parameters if p.grad is not None], factor)


def _on_the_host(counts: Sequence[Tensor]) -> list[Tensor]:
    if not counts:
        return []
    device = counts[0].device
    fetched = torch.stack([count.to(device) for count in counts]).cpu()
    return [value.to(c.dtype, copy=True) for value, c in zip(fetched, counts, strict=True)]


def _fold_in_twin(given: dict[str, Any], optimizer: Optimizer) -> None:
    groups = []
    for group in optimizer.param_groups:
        is_plain = {torch.nn.Parameter, Tensor}.issuperset(map(type, group["params"]))
        for part in [group["params"]] if is_plain else _by_mesh(group["params"]):
            groups.append({**group, "params": part, "fused": True, "capturable": True})
    private.step_without_hooks(private.twin_of(optimizer, groups, given))


def _by_mesh(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    parts: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(parts.values())


def with_host_counts(state_dict: dict[str, Any], updaters: Sequence[Updater]) -> dict[str, Any]:
    """Put the counts that a route has moved back where a bare optimizer keeps them."""
    away = [state[key] for updater in updaters for state, key in updater.moved_counts()]
    if not away or "state" not in state_dict:
        return state_dict
    fetched = dict(zip(map(id, away), _on_the_host(away), strict=True))
    state = {
        index: {key: fetched.get(id(value), value) for key, value in values.items()}
        if isinstance(values, dict)
        else values
        for index, values in state_dict["state"].items()
    }
    return {**state_dict, "state": state}


def rollback_point(optimizer: Optimizer) -> Callable[[], None]:
    """Copy the parameters and all state, and return what puts them back."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    values = [parameter.detach().clone() for parameter in parameters]
    state = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}

    def roll_back() -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)

    return roll_back
