"""Keep the arguments of an outermost call, in case its eager code turns out at fault.

Blame looks for a NaN in them, and may make the call again. A call that is all one graph keeps
nothing here.
"""

import collections
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

from guarded.blame.eager import rerun
from guarded.blame.eager.rerun import Invocation
from guarded.compiler import engine, frames
from guarded.options import Options
from guarded.records import verdict
from guarded.records.allowance import charge
from guarded.records.memory import random_states
from guarded.records.outputs import tensors_in
from guarded.records.program import Program
from guarded.records.record import Call
from guarded.runtime import core, steps

_MOST_AWAITING = 8


class _Awaiting(collections.deque["weakref.ref[Invocation]"]):
    """An argument may come to hold a result, whose autograd node holds the call. Only a backward
    would break that cycle, so the oldest of the calls that have had none lets go of its arguments.
    """


def keep(call: Call, variables: Any, program: Program) -> None:
    memory = call.invocation = []
    options = program.options
    if not variables or options.replay_bytes == 0 or call.captured or call.recomputes:
        return
    target, args, kwargs = frames.outermost_call(call.frame, variables)
    kept = _invocation(target, args, kwargs, program.autocast)
    if engine.saved_tensor_hooks(True) and any(value.grad_fn for value in kept.held):
        return  # activations that a checkpoint or an offload is there to free
    if _may_run_again(options):
        kept.random_states = random_states(program.devices)
    memory.append(kept)
    if not program.trains and engine.in_function_forward():  # a reentrant checkpoint
        call.step.invocation = memory
    waits_for_a_verdict = not (program.trains or verdict.reads_at_once(program.devices[-1]))
    if options.replay_bytes is not None or waits_for_a_verdict:
        charge(options.replay_bytes, call.step, memory)
    awaiting = core.runtime.part(_Awaiting)
    awaiting.append(weakref.ref(kept))
    if len(awaiting) > _MOST_AWAITING and (old := awaiting.popleft()()) and not old.went_back:
        old.let_go()


def keep_without_graph(target: Any, args: Any, kwargs: Any) -> None:
    """For a compiled call in which Dynamo found no graph. No record tells of its step."""
    step = steps.begin() if steps.current().finished else steps.current()
    step.invocation = [_invocation(target, args, kwargs, None)]


def compute_loss(
    function: Callable[[Any], Any], inputs: Any, owner: Any, device: torch.device, options: Options
) -> Any:
    """Call a trainer's function from a batch to its loss, and keep that call with the step."""
    is_wanted = _may_run_again(options) and options.replay_bytes != 0 and torch.is_grad_enabled()
    if not is_wanted or rerun.is_running():
        return function(inputs)

    def again(inputs: Any) -> Any:
        return function(copy.copy(inputs))  # it may take the labels out

    kept = _invocation(again, (copy.copy(inputs),), {}, current_autocast())
    kept.random_states = random_states([torch.device("cpu"), device])
    kept.owner = owner
    loss = function(inputs)
    steps.current().loss_call = [kept]
    return loss


def current_autocast() -> tuple[str, torch.dtype] | None:
    kinds = filter(torch.is_autocast_enabled, ("cuda", "xpu", "mps", "cpu"))
    return next(((kind, torch.get_autocast_dtype(kind)) for kind in kinds), None)


def _invocation(target: Any, args: Any, kwargs: Any, autocast: Any) -> Invocation:
    tensors = tensors_in([*args, *kwargs.values()])
    return Invocation(
        tensors,
        sum(value.numel() * value.element_size() for value in tensors),
        target=target,
        args=args,
        kwargs=kwargs,
        versions=rerun.versions_of(tensors),
        inference=torch.is_inference_mode_enabled(),
        autocast=autocast,
    )


def _may_run_again(options: Options) -> bool:
    """By default only before a raise, and a protected optimizer skips a step in place of that."""
    if options.rerun is not None:
        return options.rerun
    if options.on_fault is None and (owners := core.runtime.live_owners()):
        return any(owner.raises for owner in owners)
    return options.on_fault in (None, "raise")
