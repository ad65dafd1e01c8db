"""The hooks on a watched module, and what they record."""

import collections
import dataclasses
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame import names, places
from guarded.compiler import engine, frames, private
from guarded.frontends.watching import features, sharding
from guarded.frontends.watching.features import Features
from guarded.frontends.watching.gate import Gate
from guarded.frontends.watching.sighting import ReadingsOf, Sighting
from guarded.options import Options
from guarded.passes.plan import Role
from guarded.records.entry import Entry
from guarded.records.program import Place, Program
from guarded.records.record import Call, Record
from guarded.runtime import backward, calls, core, eager, pending

_MOST_SIGHTINGS = 4096

# Only to find the original of a module that TorchRec has sharded.
_watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class _Call:
    """What must be noted when the module returns, though its result may come later."""

    module: nn.Module
    call: Call
    place: Place | None
    inputs: list[tuple[Tensor, Features]]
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
        self._in_backward: tuple[int, weakref.ref[Record], Sighting] | None = None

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
        inputs = features.find(names.of_arguments(module, args, kwargs))
        call = _Call(module, joined, places.user_place(frames.callers()), inputs, is_final)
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
        # Those with a gradient come first, so that a gradient has the index of its output.
        found.sort(key=lambda piece: not piece[0].requires_grad)
        run, sighting = self._record(call, found)
        trained = [tensor for tensor, _ in found if tensor.requires_grad]
        if trained and torch.is_grad_enabled():
            self._follow_parameters(call.module)
            group = self.process_group or sharding.process_group_of(call.module)
            judge = functools.partial(self._judge, run, sighting, group)
            gated = iter(Gate.apply(run, judge, *trained))
            return features.rebuild(result, lambda t, _: next(gated) if t.requires_grad else t)
        if call.is_final:
            run.finals = range(len(sighting.outputs))
            pending.submit(Entry([run], trains=False))
            run.step.finished = True
            if _is_root(call.module, run.call):
                pending.safe_point(run.step.thread)
        return result

    def _record(self, call: _Call, found: list[tuple[Tensor, Features]]) -> tuple[Record, Sighting]:
        outputs, inputs = _names(found), _names(call.inputs)
        float16 = any(tensor.dtype is torch.float16 for tensor, _ in found)
        program = self._program((Role.RESULT,) * (len(outputs) + len(inputs)), float16)
        vector = features.read([*found, *call.inputs], found[0][0].device)
        run = Record(program, call.call, vector, [], module=weakref.ref(call.module))
        sighting = Sighting(
            module=weakref.ref(call.module),
            root=call.call.root,
            place=call.place,
            program=program,
            features=[named for _, named in found],
            inputs=inputs,
            computed=frozenset(_names([p for p in call.inputs if p[0].grad_fn is not None])),
            forward=ReadingsOf(run),
            stops=self.stop,
        )
        step = call.call.step
        step.witnesses = step.witnesses or collections.deque(maxlen=_MOST_SIGHTINGS)
        step.witnesses.append(sighting.amend)  # type: ignore[attr-defined]
        run.explain = sighting.explain
        return run, sighting

    def _judge(
        self,
        run: Record,
        sighting: Sighting,
        group: Any,
        gradients: Sequence[Tensor | None],
        used: Tensor,
    ) -> Tensor | None:
        given = itertools.zip_longest(gradients, sighting.features)
        peaks = features.read(list(given), used.device)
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
        vector = torch.cat([here, *others])
        # A protected optimizer tells its ranks of a fault, so it needs no alarm from here.
        elsewhere = Role.EVIDENCE if core.runtime.owners else Role.GRADIENT
        roles = (*[Role.GRADIENT] * len(here), elsewhere, Role.EVIDENCE)
        program = self._program(roles, run.program.uses_float16, alarms=True)
        cause, explain = sighting.sender, sighting.explain
        record = Record(program, run.call, vector, [], run, cause=cause, explain=explain)
        sighting.backward = ReadingsOf(record)
        backward.join().records.append(record)
        run.step.finished = True
        self._in_backward = engine.backward_id(), weakref.ref(run), sighting
        return stop if self.stop else None

    def _follow_parameters(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in self._hooked:
                self._hooked[parameter] = True
                hook = functools.partial(self._probe_parameter, weakref.ref(parameter))
                hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
                parameter.register_hook(hook)

    def _probe_parameter(self, parameter: "weakref.ref[Tensor]", gradient: Tensor | None) -> None:
        number, reference, sighting = self._in_backward or (None, None, None)
        run = reference() if reference and number == engine.backward_id() else None
        leaf = parameter()
        if run is not None and sighting is not None and leaf is not None and gradient is not None:
            vector = features.read([(gradient, Features(["gradient"]))], gradient.device)
            explain = sighting.explain_parameter
            backward.join().records.append(
                eager.probe_gradients([leaf], run, vector, explain=explain)
            )

    def _program(self, roles: tuple[Role, ...], float16: bool, alarms: bool = False) -> Program:
        """Modules share no program, because what is known as harmless is kept by program."""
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


def _names(found: Sequence[tuple[Tensor, Features]]) -> list[str]:
    return [name for _, named in found for name in named.names]
