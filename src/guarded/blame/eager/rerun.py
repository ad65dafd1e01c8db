"""Make an outermost call again, eagerly and under a tracer, to see where its value was born.

The tensors and attributes that it writes are put back, its gradients go nowhere, and it ends before
any collective. What else the user's code does, such as to take from an iterator, is done twice.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from guarded.blame import marks
from guarded.blame.eager.restoring import Counter, Journal
from guarded.blame.finding import Finding
from guarded.blame.marks import Mark
from guarded.blame.replay import NotReplayable
from guarded.blame.tracing import report
from guarded.blame.tracing.apart import apart, compilation_off
from guarded.blame.tracing.calls import ModelTracer, label_arguments
from guarded.blame.tracing.events import Event
from guarded.blame.tracing.logbook import writers
from guarded.compiler import dispatch, engine, frames, parallel, private, targets
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.frames import Callers
from guarded.compiler.private import pytree
from guarded.passes.graphs import written_arguments
from guarded.passes.operators import HIDE_A_NAN, name_of
from guarded.patching import replaced
from guarded.records.ends import End, is_fault
from guarded.records.memory import Kept
from guarded.records.outputs import tensors_in, tensors_of_result

_thread = threading.local()


@dataclasses.dataclass(eq=False, kw_only=True)
class Invocation(Kept):
    """An outermost call with eager code in it. `held` has the tensors among its arguments."""

    target: Any  # the module or function; None once the arguments have been let go
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    versions: list[int]  # of those tensors
    inference: bool  # it ran under `inference_mode`
    autocast: tuple[str, torch.dtype] | None
    owner: Any = None  # an object that is no module, and in whose attributes the call keeps notes

    def is_intact(self) -> bool:
        return self.target is not None and versions_of(self.held) == self.versions

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor among the arguments, with the name of the argument that holds it."""
        function, module = self.target, targets.module_behind(self.target)
        is_method = inspect.ismethod(function) and not function.__name__.startswith("_")
        if module is not None and not is_method:
            function = frames.uncompiled(module).forward
        try:
            given = inspect.signature(function).bind_partial(*self.args, **self.kwargs).arguments
        except (TypeError, ValueError):  # a builtin, or a call that a hook will change
            given = {"args": self.args, **self.kwargs}
        return ((name, value) for name in given for value in tensors_in([given[name]]))

    def let_go(self) -> None:
        self.target, self.args, self.kwargs, self.held = None, (), {}, []


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return [private.version_of(value) for value in tensors if not value.is_inference()]


def is_running() -> bool:
    """Whether this thread's code is a second run, of which nothing may be recorded."""
    return hasattr(_thread, "runs")


def find(kept: Invocation, trains: bool, tangents: Sequence[Tensor], reached: str) -> Finding:
    """Raises NotReplayable unless the fault comes back.

    `tangents` are gradients that came back to the call's results, where they are known.
    """

    def attempt() -> Finding:
        _thread.runs = True
        first = _Run(kept, trains, tangents)
        found = first.find(reached)
        if not first.counters:
            return found
        # The faulty call has moved those counters on too, which may have changed what it does.
        try:
            earlier = _Run(kept, trains, tangents).find(reached, first.counters)
        except Exception:  # one that has wrapped around is set back wrongly
            return _unsure(found, "a counter")
        is_same = (earlier.place, list(earlier.seen)) == (found.place, list(found.seen))
        return found if is_same else _unsure(earlier, "a counter")

    return apart(attempt)


class _Run(ModelTracer):
    keeps_culprits = True

    def __init__(self, kept: Invocation, trains: bool, tangents: Sequence[Tensor]) -> None:
        super().__init__()
        self.kept, self.trains, self.tangents = kept, trains, tangents
        self.journal, self.thread = Journal(), threading.get_ident()
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}  # of the modules that it has called
        self.bad_buffers: set[int] = set()  # the ids of those that were not finite before it
        self.hidden: list[Mark] = []  # values that were turned into integers
        self.has_drawn = False
        self.counters: list[Counter] = []  # that the call has moved on
        # Other threads may draw from torch's generators, so this run draws from copies of its own.
        self.generators = {
            device: torch.Generator(device).set_state(state)
            for device, state in (kept.random_states or {}).items()
        }

    def find(self, reached: str, counters: Sequence[Counter] = ()) -> Finding:
        kept, target = self.kept, self.kept.target
        target = frames.uncompiled(target) if isinstance(target, nn.Module) else target
        with self.journal, self._as_it_was():
            self.journal.set_back(counters)
            changes_arguments = self.journal.note_object((kept.args, kept.kwargs))
            if (module := targets.module_behind(target)) is not None:
                self._enter(frames.uncompiled(module))
            label_arguments(self.logbook, module or target, kept.args, kept.kwargs)
            self.journal.note_containers_of(kept.owner)
            with self:
                result = target(*kept.args, **kept.kwargs)
            self.counters = self.journal.counters()
            mark = next(self._faults(tensors_of_result(result)), None)
            if mark is None:
                raise NotReplayable("a second, eager run of the call stayed finite")
            found = report.fault_behind(mark, reached, self.logbook.epoch)
            if found.phase == "parameter" and found.tensor in self._updated_buffers():
                raise NotReplayable(f"the faulty step itself may have spoilt `{found.tensor}`")
            return _unsure(found, "its arguments") if changes_arguments() else found

    def before(self, op: Any, args: Sequence[Any], callers: Callers) -> None:
        if getattr(op, "namespace", None) in (*private.COLLECTIVE_NAMESPACES, "guarded"):
            raise NotReplayable(f"a second run of the call would repeat `{op}`")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with dispatch.unobserved():
            for value in pytree.tree_leaves(written_arguments(op, args, kwargs)):
                if isinstance(value, Tensor):
                    self._before_writing(value)
        if _draws(op, args, kwargs):
            self.has_drawn = True
            op, kwargs = self._with_own_generator(op, args, kwargs)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if not self.trains and name_of(op) in HIDE_A_NAN and _has_integers(result):
            self.hidden += self._marks(args[:1])
        return result

    def _before_writing(self, value: Tensor) -> None:
        if not all(map(self.logbook.has_made, dense_parts(value))):
            self.journal.note_tensor(value)
        # The faulty step has updated this buffer too. Its NaN would hide the cause in this run.
        if id(value) in self.bad_buffers:
            self.bad_buffers.remove(id(value))
            value.detach().nan_to_num_(0.0, 0.0, 0.0)

    def _with_own_generator(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """An operator that takes no generator draws new numbers from torch's."""
        like = next((value for value in args if isinstance(value, Tensor)), None)
        device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
        own, variant = self.generators.get(device), _taking_a_generator(op)
        if own is None or variant is None or kwargs.get("generator") is not None:
            return op, kwargs
        return variant, {**kwargs, "generator": own}

    def revise(self, event: Event, kind: str) -> None:
        event.in_forward = True
        if self.has_drawn:  # a compiler draws other numbers, so the operands may have been others
            event.rows = ()

    def _faults(self, results: list[Tensor]) -> Iterator[Mark]:
        """The values that would be faults, the surest first."""
        passed_on = []
        for end, mark in self._ends(results):
            if is_fault(end, mark.kind):
                yield mark
            passed_on.append((end, mark))
        for end, mark in passed_on:
            origin = marks.find_birth(mark, writers).mark.site
            if is_fault(end, mark.kind, overflowed=not getattr(origin, "literal", True)):
                yield mark

    def _ends(self, results: list[Tensor]) -> Iterator[tuple[End, Mark]]:
        """Each non-finite value that has reached an end. The backward runs only if it is needed."""
        trained = [value for value in results if value.requires_grad]
        losses = [value for value in trained if value.numel() == 1]
        yield from ((End.LOSS, mark) for mark in self._marks(losses))
        yield from ((End.RESULT, mark) for mark in self._marks(() if trained else results))
        yield from ((End.BUFFER, mark) for mark in self._marks(self._updated_buffers().values()))
        yield from ((End.RESULT, mark) for mark in reversed(self.hidden))
        if trained:
            gradients = self._gradients(losses or trained)
            yield from ((End.GRADIENT, mark) for mark in self._marks(gradients))
        # A loss outside the call may have met one of these.
        yield from ((End.RESULT, mark) for mark in self._marks(trained))

    def _marks(self, values: Iterable[Tensor | None]) -> Iterator[Mark]:
        for dense in (part for value in values if value is not None for part in dense_parts(value)):
            with dispatch.unobserved():
                mark = self.read(dense, Callers([]))
            if mark is not None:
                yield mark

    def _gradients(self, results: list[Tensor]) -> Sequence[Tensor | None]:
        """Of the leaves, and of the arguments that have a history, which stays untouched."""
        given = {value.grad_fn: value for value in self.kept.held if value.grad_fn is not None}
        nodes = engine.upstream([result.grad_fn for result in results], known=given)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        fitting = {(t.shape, t.dtype): t for t in self.tangents if marks.codes_of(t) is None}
        seeds = [fitting.get((r.shape, r.dtype), torch.ones_like(r)) for r in results]
        # The history of an argument has been run and freed, so the search cannot go on into it.
        ends = list(given.values()) if given.keys() & set(nodes) else []
        behind = {id(getattr(n, "variable", None)) for n in engine.upstream(given)}
        if not (wanted := [*ends, *(leaf for leaf in leaves if id(leaf) not in behind)]):
            return ()
        with self, engine.without_autocast():
            return torch.autograd.grad(results, wanted, seeds, allow_unused=True)

    def _updated_buffers(self) -> dict[str, Tensor]:
        updated = {}
        for (module, name), before in self.buffers.items():
            now = private.buffers_of(module).get(name)
            keys = (private.storage_key(dense) for dense in dense_parts(before))
            if now is None or (now is before and self.journal.written.isdisjoint(keys)):
                continue
            # A buffer that is replaced may be a mask.
            if now.is_floating_point() and (now is before or not marks.is_mask_like(now)):
                updated[f"{self.names.of(module)}.{name}".lstrip(".")] = now
        return updated

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        if parallel.communicates(module):
            raise NotReplayable(
                f"a second run of {type(module).__name__} would involve other ranks"
            )
        with dispatch.unobserved():
            if self.names.of(module) is None:
                self.names.learn(module)
            self.journal.note_object(module)
            for name, buffer in module.named_buffers(recurse=False):
                if (module, name) not in self.buffers:
                    self.buffers[module, name] = buffer
                    self.bad_buffers |= set() if marks.codes_of(buffer) is None else {id(buffer)}

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        devices = {*self.generators, *(value.device for value in self.kept.held)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(compilation_off())
            stack.enter_context(torch.inference_mode(self.kept.inference))
            stack.enter_context(torch.set_grad_enabled(self.trains))
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._enter))
            for device in devices:  # a new thread starts on the first of each type
                if device.type in ("cuda", "xpu"):
                    stack.enter_context(torch.get_device_module(device).device(device))
            if self.kept.autocast is not None:
                stack.enter_context(torch.autocast(*self.kept.autocast, cache_enabled=False))
            apply = functools.partial(_without_checkpoint, CheckpointFunction.apply)
            stack.enter_context(replaced(CheckpointFunction, "apply", staticmethod(apply)))
            yield


def _unsure(found: Finding, changed: str) -> Finding:
    caveat = f"the call changes {changed}, so a second run of it may differ"
    seen = [row for row in found.seen if row[0] != "inputs"]
    return dataclasses.replace(found, exact=False, caveat=caveat, seen=seen)


def _has_integers(result: Any) -> bool:
    kinds = {value.dtype for value in pytree.tree_leaves(result)}
    return any(
        not (kind.is_floating_point or kind.is_complex or kind is torch.bool) for kind in kinds
    )


def _without_checkpoint(apply: Any, function: Any, preserves_random_state: bool, *args: Any) -> Any:
    """A reentrant checkpoint would add to `.grad`. Other threads still get theirs."""
    return function(*args) if is_running() else apply(function, preserves_random_state, *args)


def _taking_a_generator(op: Any) -> Any:
    """The overload of an operator that has the same arguments, and a generator."""

    def arguments(overload: Any) -> list[str]:
        return [f"{a.name}: {a.type}" for a in private.schema_of(overload).arguments]

    generator = "generator: Optional[Generator]"
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    wanted = {*arguments(op), generator}
    return next((overload for overload in overloads if set(arguments(overload)) == wanted), None)


def _draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    names = (argument.name for argument in private.schema_of(op).arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    return "attention" not in op.name() or bool(given.get("dropout_p"))
