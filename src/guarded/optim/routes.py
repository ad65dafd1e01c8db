"""Choose how an optimizer's step can be skipped, from its options, weights and state."""

import enum
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.devices import LAZY_DEVICES, STREAM_DEVICES
from guarded.optim import hazards
from guarded.optim.traced import python_state
from guarded.optim.traced.rehearsal import is_laid_out_alike

# The steps of torch's optimizers that treat each parameter alone and read nothing but its counts.
_NEVER_READ = {
    *("Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "Muon"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
}
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MUST_BE_NUMBERS = ("weight_decay", "momentum", "dampening", "eps")

# Elsewhere, as on Apple's MPS, a fused kernel may ignore the flag that it is given.
_OBEY_A_FLAG = ("cpu", *STREAM_DEVICES)


class Route(enum.IntEnum):
    """From the cheapest to the dearest."""

    FOLD = 0  # a fused kernel clips and skips
    TRACE = 1  # the step is compiled, with the clip and the skip inside
    CREATE = 2  # the host reads the verdict, since no flag on the device could take new state back
    WAIT = 3  # the host reads the verdict in every step
    CHECK = 4  # and the result too, since the set-up can make a NaN from finite gradients


class Router:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        step = inspect.unwrap(type(optimizer).step)
        self.is_torchs = step.__module__.startswith("torch.optim.")
        self.kind = step.__qualname__.partition(".")[0] if self.is_torchs else None
        self.is_fused = False  # by the user's own choice, as of the last `choose`
        # By id of a parameter: its step count, its gradient's form, and the route that they fit.
        self.fitted: dict[int, tuple[object, object, Route]] = {}
        self.fits = 0  # how often a parameter's state has been found new
        # Of an optimizer from elsewhere: by id of each parameter that its own step has seen,
        # whether that left it any state.
        self.stepped: dict[int, bool] = {}
        # Why its step cannot be traced, once that is known.
        self.refusal = None if self.is_torchs else python_state.obstacle(optimizer)
        self._masked: set[int] = set()
        if optimizer.state:
            self.find_masks()

    def find_masks(self) -> None:
        """A fused kernel's weight decay makes a NaN of an Inf in a weight. This waits, so it is for
        the moments when state is created or loaded."""
        if self.kind == "Adam":
            weights = [p for group in self._optimizer.param_groups for p in group["params"]]
            self._masked = hazards.infinite_among(weights)

    def choose(self, device: torch.device) -> Route:
        """For a step whose verdict is on `device`."""
        optimizer, kind, fitted, stepped = self._optimizer, self.kind, self.fitted, self.stepped
        route, self.is_fused, on_cpu = Route.FOLD, self.is_torchs, device.type == "cpu"
        if device.type not in _OBEY_A_FLAG and device.type not in LAZY_DEVICES:
            route = Route.WAIT
        reads = self.is_torchs and kind not in _NEVER_READ
        # By id, since a tensor is hashed in Python.
        states = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        for group in optimizer.param_groups:
            if not group.get("fused"):
                self.is_fused = False
                is_default = group.get("fused") is None and group.get("foreach") is None
                options = *map(group.get, _MUST_BE_NUMBERS), *(group.get("betas") or ())
                if reads or private.has_patched_step(optimizer):
                    route = max(route, Route.WAIT)
                elif kind not in ("Adam", "SGD") or not is_default or Tensor in map(type, options):
                    route = max(route, Route.TRACE)
            elif not self.is_torchs or device.type not in _OBEY_A_FLAG:
                route = max(route, Route.WAIT)
            has_state = kind != "SGD" or group["momentum"] != 0
            eps = group.get("eps") if kind != "Muon" and not group.get("fused") else None
            is_tiny = isinstance(eps, float | int) and eps < hazards.LEAST_FLOAT16
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if is_tiny and (eps == 0 or parameter.dtype is torch.float16):
                    return Route.CHECK
                state = states.get(id(parameter)) if has_state else None
                if self.is_torchs:
                    is_new = has_state and not state
                else:
                    is_new = stepped.get(id(parameter)) != bool(state)
                if gradient.layout is not torch.strided or parameter.is_cpu != on_cpu:
                    fit = Route.WAIT
                elif is_new:
                    fit = Route.CREATE
                elif route >= Route.WAIT or group.get("fused") or not self.is_torchs:
                    continue
                else:
                    known = fitted.get(id(parameter))
                    mark = state.get("step", state) if state else None
                    if (
                        not known
                        or known[0] is not mark
                        or known[1] != (gradient.stride(), gradient.dtype, device)
                    ):
                        known = fitted[id(parameter)] = self._fit(parameter, state or {}, device)
                    fit = known[2]
                if fit > route:
                    route = fit
        return Route.WAIT if self.refusal and route is not Route.FOLD else route

    def _fit(
        self, parameter: Any, state: dict[str, Any], at: torch.device
    ) -> tuple[Any, Any, Route]:
        device, gradient = parameter.device, parameter.grad
        self.fits += 1
        is_plain = type(parameter) in (nn.Parameter, Tensor) and type(gradient) is Tensor
        is_sharded = hasattr(parameter, "device_mesh")
        tensors = [gradient, *(v for key, v in state.items() if key != "step")]
        if not (is_plain or is_sharded) or not all(isinstance(t, Tensor) for t in tensors):
            route = Route.WAIT
        elif (
            self.kind in ("Adam", "SGD")
            and id(parameter) not in self._masked
            and device.type in _OBEY_A_FLAG
            and parameter.dtype in _FUSED_DTYPES
            and state.get("step", torch.empty(0, dtype=torch.float32)).dtype is torch.float32
            # A fused kernel walks through memory, so all must lie in it alike.
            and all(_is_laid_out_like(tensor, parameter) for tensor in tensors)
            # On a CPU, fused SGD leaves half-precision weights as they are.
            and not (
                self.kind == "SGD"
                and (is_sharded or (parameter.is_cpu and parameter.dtype is not torch.float32))
            )
        ):
            route = Route.FOLD
        else:
            route = Route.TRACE
        return (
            state.get("step", state) if state else None,
            (gradient.stride(), gradient.dtype, at),
            route,
        )


def _is_laid_out_like(tensor: Tensor, parameter: Tensor) -> bool:
    return (
        tensor.dtype is parameter.dtype
        and getattr(tensor, "placements", None) == getattr(parameter, "placements", None)
        and is_laid_out_alike(tensor, parameter)
    )
