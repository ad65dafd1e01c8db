"""Make an optimizer take a step, or leave everything as it was, as a flag on the device says.

The user's groups are never changed. A twin of the optimizer, which shares its state, steps with the
options that a route needs. The user's hooks run once, around all of that.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.optim.evidence import Flag
from guarded.optim.routes import CAPTURABLE_DEVICES, KEPT_ON_THE_HOST, Router
from guarded.records.verdict import LAZY_DEVICES, Verdict
from guarded.state.selecting import Copy, bits_of

_PIECES = 8  # an undone step copies about this share of the weights and state at a time
_SMALLEST_PIECE = 2**20  # elements


class Updater:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.router = optimizer, Router(optimizer)
        self._bits: dict[int, tuple[Tensor, int, Tensor]] = {}  # by id: a tensor, where, its bits
        # Counts on the host that a step has advanced, each with its value from before.
        self._owed: list[tuple[Verdict, list[tuple[Tensor, Any]]]] = []

    def fold(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """The fused kernel divides the gradients, and does nothing if `skip` is 1."""
        scale = None if divisor is None else divisor.float()
        given = {"grad_scale": scale, "found_inf": None if skip is None else skip.float()}
        is_observed = private.is_step_observed(self.optimizer)
        if not self.router.is_fused:
            step = functools.partial(_fold_in_twin, given)
            (Optimizer.profile_hook_step(step) if is_observed else step)(self.optimizer)
            return
        vars(self.optimizer).update(given)
        try:
            self.optimizer.step() if is_observed else private.step_without_hooks(self.optimizer)
        finally:
            del self.optimizer.grad_scale, self.optimizer.found_inf  # type: ignore[attr-defined]

    def step_and_undo(self, skip: Tensor, verdict: Verdict) -> None:
        self.repay(wait=skip.device.type in LAZY_DEVICES)
        Optimizer.profile_hook_step(functools.partial(self._undone, skip, verdict))(self.optimizer)

    def repay(self, wait: bool) -> None:
        """Take back the counts that live on the host, for the skips that have become known."""
        while self._owed and (wait or self._owed[0][0].arrived()):
            verdict, counts = self._owed.pop(0)
            for count, before in counts if verdict.values()[Flag.SKIP] else ():
                count.sub_(1) if before is None else count.copy_(before)

    def forget_state(self) -> None:
        self._bits.clear()
        self._owed.clear()
        self.router.fitted.clear()
        self.router.find_masks()

    def _undone(self, skip: Tensor, verdict: Verdict, optimizer: Optimizer) -> None:
        known, self._bits, counts = self._bits, {}, []

        def bits(tensor: Tensor) -> Tensor:
            if tensor.device.type in LAZY_DEVICES or hasattr(tensor, "placements"):
                return bits_of(tensor)
            found = known.get(id(tensor))
            if found is None or found[1] != tensor.data_ptr():
                found = tensor, tensor.data_ptr(), bits_of(tensor)
            self._bits[id(tensor)] = found
            return found[2]

        for group in _pieces(optimizer):
            weights, state = group["params"], []
            for parameter in weights:
                for key, value in optimizer.state.get(parameter, {}).items():
                    if value.is_cpu and not parameter.is_cpu:
                        counts.append((value, None if key == "step" else value.clone()))
                    else:
                        state.append(bits(value))
            weight_bits = list(map(bits, weights))
            parts = [([*weight_bits, *state], skip)]
            if weights[0].device.type in CAPTURABLE_DEVICES and group.get("capturable") is False:
                group["capturable"] = True
                # With that, Adam computes 0 / 0 at a learning rate of 0, where no weight may move.
                if isinstance(rate := group["lr"], Tensor) or rate == 0:
                    still = (skip + (rate == 0)).clamp(max=1).reshape(())
                    parts = [(weight_bits, still), (state, skip)]
            copies = [(Copy(tensors), flag) for tensors, flag in parts]
            try:
                private.step_twin(optimizer, [group], {})
                _put_back(copies)
            except BaseException:  # as Ctrl-C, whose handler may save the weights
                _put_back(copies)
                raise
            del copies
        if counts:
            self._owed.append((verdict, counts))


def _put_back(copies: list[tuple[Copy, Tensor]]) -> None:
    for before, flag in copies:
        before.put_back_if(flag)


def _fold_in_twin(given: dict[str, Any], optimizer: Optimizer) -> None:
    groups = []
    for group in optimizer.param_groups:
        is_plain = {torch.nn.Parameter, Tensor}.issuperset(map(type, group["params"]))
        for part in [group["params"]] if is_plain else _by_mesh(group["params"]):
            groups.append({**group, "params": part, "fused": True, "capturable": True})
    private.step_twin(optimizer, groups, given)


def _by_mesh(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    parts: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(parts.values())


def _pieces(optimizer: Optimizer) -> Iterator[dict[str, Any]]:
    """Its groups, cut so that each holds a small share of the parameters with a gradient."""
    groups = [(g, [p for p in g["params"] if p.grad is not None]) for g in optimizer.param_groups]
    most = max(_SMALLEST_PIECE, sum(p.numel() for _, some in groups for p in some) // _PIECES)
    for group, parameters in groups:
        piece: list[Tensor] = []
        size = 0
        for parameter in parameters:
            if piece and size + parameter.numel() > most:
                yield {**group, "params": piece}
                piece, size = [], 0
            piece.append(parameter)
            size += parameter.numel()
        if piece:
            yield {**group, "params": piece}


def with_host_counts(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Put the counts that a route has moved back where a bare optimizer keeps them."""
    if "state" not in state_dict:
        return state_dict
    state = dict(state_dict["state"])
    for group in state_dict.get("param_groups", ()):
        if group.get("capturable") is False and not group.get("fused"):
            for index in state.keys() & group["params"]:
                state[index] = {
                    key: value.cpu()
                    if key in KEPT_ON_THE_HOST and isinstance(value, Tensor)
                    else value
                    for key, value in state[index].items()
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
