"""The hooks on a watched module, and what they record."""

import collections
import dataclasses
import functools
import inspect
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame import places
from guarded.compiler import engine, frames, private
from guarded.options import Options
from guarded.passes.plan import Role
from guarded.records.entry import Entry
from guarded.records.program import Place, Program
from guarded.records.record import Call, Record
from guarded.records.verdict import Readings
from guarded.runtime import backward, calls, core, eager, pending
from guarded.watching import features, sharding
from guarded.watching.features import Layout
from guarded.watching.gate import Gate
from guarded.watching.senders import sender
from guarded.watching.witness import Witness

_MOST_WITNESSES = 4096

_watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class _Call:
    """What must be noted when the module returns, though its result may come later."""

    module: nn.Module
    call: Call
    place: Place | None
    inputs: list[tuple[Tensor, Layout]]
    is_final: bool  # no gradient will tell whether a NaN in the result matters


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_forward(module: nn.Module, args: tuple[Any, ...]) -> None:
    """The safe point comes before the module starts any collective."""
    calls.join_eagerly()


class Watch:
    """A forward hook. A copy of the module gets its own."""

    def __init__(self, options: Options, stop: bool, process_group: Any) -> None:
        self.configure(options, stop, process_group)
        _follow_sharding()
        self._hooked = WeakIdKeyDictionary()
        self._in_backward: tuple[int, weakref.ref[Record], Witness] | None = None

    def configure(self, options: Options, stop: bool, process_group: Any) -> None:
        self.options, self.stop, self.process_group = options, stop, process_group
        self._programs: dict[tuple[Any, ...], Program] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self.options, self.stop, self.process_group)

    def __deepcopy__(self, memo: object) -> "Watch":
        return Watch(self.options, self.stop, self.process_group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> Any:
        if any(isinstance(value, torch.fx.Proxy) for value in (result, *args, *kwargs.values())):
            return result  # it is being traced, as TorchRec's pipelines do
        joined, in_compiled_call = calls.join_eagerly()
        is_last = _is_root(module, joined) or not torch.is_grad_enabled()
        is_final = is_last and not (
            in_compiled_call or engine.in_function_forward() or engine.in_backward()
        )
        call = _Call(module, joined, _caller(), _inputs(module, args, kwargs), is_final)
        if sharding.is_awaitable(result):
            sharding.when_ready(result, functools.partial(self._probe, call))
            return result
        return sharding.awaitable_like(self._probe(call, sharding.waited(result)), result)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _probe(self, call: _Call, result: Any) -> Any:
        found = features.find(result)
        if not found:
            warnings.warn(
                f"guarded.watch found no floating tensor in the {type(result).__name__} that "
                f"{type(call.module).__name__} returned, so this call is not guarded",
                RuntimeWarning,
                stacklevel=2,
            )
            return result
        # Those with a gradient come first, so that both verdicts number them alike.
        found.sort(key=lambda piece: not piece[0].requires_grad)
        run, witness = self._record(call, found)
        trained = [(tensor, layout) for tensor, layout in found if tensor.requires_grad]
        if trained and torch.is_grad_enabled():
            self._follow_parameters(call.module)
            group = self.process_group or sharding.process_group_of(call.module)
            judge = functools.partial(
                self._judge, run, witness, [layout for _, layout in found], group
            )
            tensors = [tensor for tensor, _ in trained]
            gated = iter(Gate.apply(run, judge, *tensors))
            return features.rebuild(result, lambda t, _: next(gated) if t.requires_grad else t)
        if call.is_final:
            run.finals = range(len(witness.outputs))
            pending.submit(Entry([run], trains=False))
            run.step.finished = True
            if _is_root(call.module, run.call):
                pending.safe_point(run.step.thread)
        return result

    def _record(self, call: _Call, found: list[tuple[Tensor, Layout]]) -> tuple[Record, Witness]:
        outputs, inputs = _names(found), _names(call.inputs)
        float16 = any(tensor.dtype is torch.float16 for tensor, _ in found)
        program = self._program((Role.RESULT,) * (len(outputs) + len(inputs)), float16)
        readings = Readings(features.read([*found, *call.inputs], found[0][0].device))
        witness = Witness(
            module=weakref.ref(call.module),
            root=call.call.root,
            place=call.place,
            program=program,
            outputs=outputs,
            inputs=inputs,
            computed=frozenset(_names([p for p in call.inputs if p[0].grad_fn is not None])),
            forward=readings,
            stops=self.stop,
        )
        step = call.call.step
        step.witnesses = step.witnesses or collections.deque(maxlen=_MOST_WITNESSES)
        step.witnesses.append(witness.amend)  # type: ignore[attr-defined]
        return Record(
            program, call.call, readings, [], module=witness.module, explain=witness.explain
        ), witness

    def _judge(
        self,
        run: Record,
        witness: Witness,
        layouts: Sequence[Layout],
        group: Any,
        gradients: Sequence[Tensor | None],
        used: Tensor,
    ) -> Tensor | None:
        padded = [*gradients, *[None] * (len(layouts) - len(gradients))]
        peaks = features.read(list(zip(padded, layouts, strict=True)), used.device)
        zero = peaks.new_zeros(1)
        here = torch.cat([peaks, zero.masked_fill(used, math.nan)])
        stop = ~here.amax().isfinite()
        others = [zero, zero]
        if group is not None:
            # A shard takes gradients from every rank, so all must stop theirs. Integers, since a
            # maximum over ranks can lose a NaN.
            world = dist.get_world_size()
            shared = (stop.int() * (world - dist.get_rank())).reshape(1)
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=group)
            others = [zero.masked_fill((shared > 0) & ~stop, math.inf), zero + (world - shared)]
            stop = shared[0] > 0
        readings = witness.backward = Readings(torch.cat([here, *others]))
        # A protected optimizer passes on the fault of another rank itself.
        elsewhere = Role.EVIDENCE if core.runtime.owners else Role.GRADIENT
        roles = (*[Role.GRADIENT] * len(here), elsewhere, Role.EVIDENCE)
        program = self._program(roles, run.program.uses_float16, alarms=True)
        cause = functools.partial(sender, len(witness.outputs))
        record = Record(program, run.call, readings, [], run, cause=cause, explain=witness.explain)
        backward.join().records.append(record)
        run.step.finished = True
        self._in_backward = engine.backward_id(), weakref.ref(run), witness
        return stop if self.stop else None

    def _follow_parameters(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in self._hooked:
                self._hooked[parameter] = True
                hook = functools.partial(self._probe_parameter, weakref.ref(parameter))
                hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
                parameter.register_hook(hook)

    def _probe_parameter(self, parameter: "weakref.ref[Tensor]", gradient: Tensor | None) -> None:
        number, reference, witness = self._in_backward or (None, None, None)
        run = reference() if reference and number == engine.backward_id() else None
        leaf = parameter()
        if run is not None and witness is not None and leaf is not None and gradient is not None:
            vector = features.read([(gradient, Layout(["gradient"]))], gradient.device)
            explain = witness.explain_parameter
            backward.join().records.append(
                eager.probe_gradients([leaf], run, vector, explain=explain)
            )

    def _program(self, roles: tuple[Role, ...], float16: bool, alarms: bool = False) -> Program:
        """Each watched module has its own, so they also stand for its history."""
        if (roles, float16) not in self._programs:
            self._programs[roles, float16] = Program.of_readings(
                roles, self.options, uses_float16=float16, backward=alarms, alarms=alarms
            )
        return self._programs[roles, float16]


def attach(module: nn.Module, options: Options, stop: bool, process_group: Any) -> None:
    hook = _hook_of(module)
    if hook is not None:
        hook.configure(options, stop, process_group)
        return
    hook = Watch(options, stop, process_group)
    module.register_forward_pre_hook(before_forward)
    module.register_forward_hook(hook, with_kwargs=True)
    _watched.add(module)


def _is_root(module: nn.Module, call: Call) -> bool:
    return call.root is not None and call.root() is module


def _hook_of(module: nn.Module) -> Watch | None:
    return next(
        (h for h in private.forward_hooks_of(module).values() if isinstance(h, Watch)), None
    )


@functools.cache
def _follow_sharding() -> None:
    """TorchRec shards a module by putting another in its place, which would end the watch."""

    @frames.never_traced
    def carry_over(parent: nn.Module, name: str, new: nn.Module) -> None:
        if not sharding.is_sharded(new) or _hook_of(new) is not None:
            return
        replaced = private.children_of(parent).get(name)
        for old in (replaced, *(m for m in _watched if sharding.stands_in_for(new, m))):
            if old is not None and (hook := _hook_of(old)) is not None:
                attach(new, hook.options, hook.stop, hook.process_group)
                return

    nn.modules.module.register_module_module_registration_hook(carry_over)


def _names(found: Sequence[tuple[Tensor, Layout]]) -> list[str]:
    return [name for _, layout in found for name in layout.names]


def _inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[Tensor, Layout]]:
    known = _argument_names(type(module).forward)
    named = {known[i] if i < len(known) else f"args[{i}]": arg for i, arg in enumerate(args)}
    return features.find({**named, **kwargs})


@functools.lru_cache(maxsize=256)
def _argument_names(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _caller() -> Place | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not places.is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
