"""Keep what it takes to make an outermost call again, in case its eager code turns out at fault.

That is a few references and the state of the random generators, once for each forward. A call that
is all one graph keeps nothing here.
"""

import collections
import copy
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from guarded.blame.eager import rerun
from guarded.compiler import engine, frames
from guarded.compiler.private import version_of
from guarded.options import Options
from guarded.records import verdict
from guarded.records.allowance import charge
from guarded.records.memory import Invocation, generator_of
from guarded.records.outputs import tensors_in
from guarded.records.program import Program
from guarded.records.record import Call
from guarded.runtime import steps

_MOST_AWAITING = 8
_GRAD_FN = operator.attrgetter("grad_fn")

# An argument may come to hold a result, whose autograd node holds the call. Only a backward would
# break that cycle, so the oldest of the calls that have had none lets go of its arguments.
_awaiting: "collections.deque[weakref.ref[Invocation]]" = collections.deque()


def keep(call: Call, variables: Any, program: Program, autocast: Any) -> None:
    memory = call.invocation = []
    limit = program.options.replay_bytes
    if not (variables and program.options.rerun) or limit == 0 or call.captured or call.recomputes:
        return
    outer = call.frame
    while outer is not None and outer.f_code is not frames.MODULE_CALL:
        outer = outer.f_back
    is_function = outer is None and call.frame is not None  # with no module around it
    if is_function:
        variables = call.frame.f_locals  # type: ignore[union-attr]
    args, kwargs = variables["args"], variables["kwargs"]
    tensors, size = tensors_in([*args, *kwargs.values()]), 0
    if not is_function or call.root is None:
        call.given = {}
        for value in tensors:
            call.given[id(value)] = () if value.is_nested else value.shape
    if engine.saved_tensor_hooks(True) and any(map(_GRAD_FN, tensors)):
        return  # activations that a checkpoint or an offload is there to free
    for value in tensors:
        size += value.numel() * value.element_size()
    if not program.generators:
        program.generators = {device: generator_of(device) for device in program.devices}
    states = map(operator.methodcaller("get_state"), program.generators.values())
    kept = object.__new__(Invocation)
    vars(kept).update(
        target=variables["fn" if is_function else "self"], args=args, kwargs=kwargs, held=tensors,
        versions=list(map(version_of, itertools.filterfalse(Tensor.is_inference, tensors))),
        random_states=dict(zip(program.generators, states, strict=True)),
        autocast=autocast, inference=torch.is_inference_mode_enabled(), size=size,
    )  # fmt: skip
    memory.append(kept)
    if not program.trains and engine.in_function_forward():  # a reentrant checkpoint
        call.step.invocation = memory
    if limit is not None or not (program.trains or verdict.reads_at_once(program.devices[-1])):
        charge(limit, call.step, memory)
    _awaiting.append(weakref.ref(kept))
    if len(_awaiting) > _MOST_AWAITING and (old := _awaiting.popleft()()) and not old.went_back:
        vars(old).update(target=None, args=(), kwargs={}, held=[])


def compute_loss(
    function: Callable[[Any], Any], inputs: Any, owner: Any, device: torch.device, options: Options
) -> Any:
    """Call a trainer's function from a batch to its loss, and keep that call with the step."""
    is_wanted = options.rerun and options.replay_bytes != 0 and torch.is_grad_enabled()
    if not is_wanted or rerun.is_running():
        return function(inputs)

    def again(inputs: Any) -> Any:
        return function(copy.copy(inputs))  # it may take the labels out

    held = tensors_in(inputs)
    has_generators = hasattr(torch.get_device_module(device), "default_generators")  # not MPS
    devices = [torch.device("cpu"), *[device] * has_generators]
    states = {place: generator_of(place).get_state() for place in devices}
    kept = Invocation(held, sum(value.numel() * value.element_size() for value in held), states)
    kept.target, kept.args, kept.kwargs, kept.owner = again, (copy.copy(inputs),), {}, owner
    kept.versions = [version_of(value) for value in held if not value.is_inference()]
    kept.autocast, kept.inference = current_autocast(), False
    loss = function(inputs)
    steps.current().loss_call = [kept]
    return loss


def current_autocast() -> tuple[str, torch.dtype] | None:
    kinds = filter(torch.is_autocast_enabled, ("cuda", "xpu", "mps", "cpu"))
    return next(((kind, torch.get_autocast_dtype(kind)) for kind in kinds), None)
