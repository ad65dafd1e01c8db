"""Make an outermost call again, eagerly and under a tracer, to see where its value was born.

The run leaves no trace: what it writes is put back, its gradients go nowhere, and it ends before
any collective.
"""

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from guarded.blame import draws, marks, places
from guarded.blame.eager.restoring import Counter, Journal
from guarded.blame.eager.stretch import may_be_a_loss
from guarded.blame.finding import Finding
from guarded.blame.marks import Mark
from guarded.blame.replay import NotReplayable
from guarded.blame.tracing import report
from guarded.blame.tracing.apart import apart, compilation_off
from guarded.blame.tracing.calls import ModelTracer, label_arguments
from guarded.blame.tracing.events import Event
from guarded.blame.tracing.ledger import writers
from guarded.compiler import dispatch, engine, frames, parallel, private, targets
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.compiler.private import pytree
from guarded.passes.graphs import written_arguments
from guarded.passes.operators import HIDE_A_NAN, name_of
from guarded.records.memory import Invocation
from guarded.records.outputs import tensors_of_result

_thread = threading.local()


class StaysFinite(NotReplayable):
    """The call has run again, and nothing in it went wrong."""


class _AtCollective(NotReplayable):
    """The call would go on with one."""

    def losses(self) -> list[Tensor]:
        """The scalars with a history that the interrupted code held, the newest first."""
        callers = (frame for frame, _ in traceback.walk_tb(self.__traceback__))
        users = (frame for frame in callers if places.is_user_file(frame.f_code.co_filename))
        held = (value for frame in users for value in frames.variables_of(frame).values())
        return sorted(
            filter(may_be_a_loss, held), key=lambda value: -dispatch.node_number(value.grad_fn)
        )


def is_running() -> bool:
    """Whether this thread's code is a second run, of which nothing may be recorded."""
    return hasattr(_thread, "runs")


def find(kept: Invocation, trains: bool, tangents: Sequence[Tensor], reached: str) -> Finding:
    """Raises NotReplayable unless the fault comes back.

    `tangents` are gradients that came back to the call's results, where they are known.
    """
    now = [private.version_of(value) for value in kept.held if not value.is_inference()]
    if kept.target is None or now != kept.versions:
        raise NotReplayable("the arguments of the call have been changed or let go since")

    def attempts() -> Finding:
        _thread.runs = True
        first = _Run(kept, trains, tangents, reached)
        found = first.find(())
        # The first run may have spoilt a buffer that it updates. Does it fail with a clean one too?
        if first.spoilt:
            found = _Run(kept, trains, tangents, reached).find(first.spoilt) or found
        elif first.counters:  # which the faulty step has moved on too
            earlier = None
            with contextlib.suppress(Exception):  # one that has wrapped around is set back wrongly
                earlier = _Run(kept, trains, tangents, reached).find((), first.counters)
            if _rows_of(earlier) != _rows_of(found) and (either := earlier or found):
                found = _unsure(either, "depends on a counter that it changes")
        if found is None:
            raise StaysFinite("a second, eager run of the call stayed finite")
        return found

    return apart(attempts)


class _Run(ModelTracer):
    keeps_culprits = True

    def __init__(
        self, kept: Invocation, trains: bool, tangents: Sequence[Tensor], reached: str
    ) -> None:
        super().__init__()
        self.kept, self.trains, self.tangents, self.reached = kept, trains, tangents, reached
        self.journal, self.thread = Journal(), threading.get_ident()
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}  # of the modules that it has called
        self.spoilt: list[Tensor] = []  # buffers that it updates, and that were not finite before
        self.hidden: list[Mark] = []  # values that were turned into integers
        self.were_bad: set[tuple[nn.Module, str]] = set()  # of the buffers
        self.has_drawn = False
        self.counters: list[Counter] = []  # that the call has moved on

    def find(self, to_clean: Sequence[Tensor], counters: Sequence[Counter] = ()) -> Finding | None:
        kept, target = self.kept, self.kept.target
        target = frames.uncompiled(target) if isinstance(target, nn.Module) else target
        with self.journal, self._as_it_was():
            self.journal.set_back(counters)
            for buffer in to_clean:
                self.journal.note_tensor(buffer)
                buffer.detach().nan_to_num_(0.0, 0.0, 0.0)
            self.journal.written.clear()
            changes_arguments = self.journal.note_object((kept.args, kept.kwargs))
            args, kwargs = kept.args, kept.kwargs
            if (module := targets.module_behind(target)) is not None:
                self._enter(frames.uncompiled(module))
            label_arguments(self.ledger, module or target, args, kwargs)
            self.journal.note_containers_of(kept.owner)
            try:
                with self:
                    result = target(*args, **kwargs)
            except _AtCollective as stop:  # trainers gather their metrics once they have the loss
                if (mark := next(self._faults(stop.losses()), None)) is None:
                    raise
                found = report.fault_behind(mark, self.reached, self.ledger.epoch)
                return dataclasses.replace(found, exact=False, caveat=f"{stop}, and ended there")
            self.counters = self.journal.counters()
            mark = next(self._faults(tensors_of_result(result)), None)
            if mark is None:
                return None
            found = report.fault_behind(mark, self.reached, self.ledger.epoch)
            if changes_arguments():
                return _unsure(found, "changes its arguments")
            return _unsure(found, "draws from a generator") if self.journal.has_drawn() else found

    def before(self, op: Any, args: Sequence[Any], callers: Callers) -> None:
        if getattr(op, "namespace", None) in (*private.COLLECTIVE_NAMESPACES, "guarded"):
            raise _AtCollective(f"a second run of the call would repeat `{op}`")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with dispatch.unobserved():
            for value in pytree.tree_leaves(written_arguments(op, args, kwargs)):
                if isinstance(value, Tensor) and not all(
                    map(self.ledger.has_made, dense_parts(value))
                ):
                    self.journal.note_tensor(value)
            if (generator := kwargs.get("generator")) is not None:
                self.journal.note_generator(generator)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self.has_drawn |= _draws(op, args, kwargs)
        if not self.trains and name_of(op) in HIDE_A_NAN and _has_integers(result):
            self.hidden += self._marks(args[:1])
        return result

    def revise(self, event: Event, kind: str) -> None:
        event.in_forward = True
        if self.has_drawn:  # a compiler draws other numbers, so the operands may have been others
            event.rows = ()

    def _faults(self, results: list[Tensor]) -> Iterator[Mark]:
        """The values that would be faults, the surest first."""
        trained = [value for value in results if value.requires_grad]
        losses = [value for value in trained if value.numel() == 1]
        updated = self._updated_buffers()
        yield from self._marks(losses)
        yield from self._marks(() if trained else results, marks.NAN)
        yield from self._marks(updated)
        yield from (mark for mark in reversed(self.hidden) if mark.kind == "nan")
        if trained:
            yield from self._marks(self._gradients(losses or trained))
        # A loss outside the call may have met one of these.
        yield from self._marks(trained, marks.NAN)
        for mark in (*self._marks(trained or results), *reversed(self.hidden)):
            if not getattr(marks.find_birth(mark, writers).mark.site, "literal", True):
                yield mark

    def _marks(self, values: Sequence[Tensor | None], least: int = marks.INF) -> Iterator[Mark]:
        for dense in (part for value in values if value is not None for part in dense_parts(value)):
            with dispatch.unobserved():
                mark = self.read(dense, Callers([]))
            if mark is not None and mark.codes.max() >= least:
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

    def _updated_buffers(self) -> list[Tensor]:
        updated = []
        for (module, name), before in self.buffers.items():
            now = private.buffers_of(module).get(name)
            keys = (private.storage_key(dense) for dense in dense_parts(before))
            if now is not None and (now is not before or not self.journal.written.isdisjoint(keys)):
                # A buffer that is replaced may be a mask.
                if now.is_floating_point() and (now is before or not marks.is_mask_like(now)):
                    updated.append(now)
                self.spoilt += [before] if (module, name) in self.were_bad else []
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
                if self.buffers.setdefault((module, name), buffer) is buffer and (
                    marks.codes_of(buffer) is not None
                ):
                    self.were_bad.add((module, name))

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        states = self.kept.random_states or {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(compilation_off())
            stack.enter_context(draws.rewound(states))
            stack.enter_context(torch.inference_mode(self.kept.inference))
            stack.enter_context(torch.set_grad_enabled(self.trains))
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._enter))
            for device in states:
                if device.type != "cpu":
                    stack.enter_context(torch.get_device_module(device).device(device))
            if self.kept.autocast is not None:
                stack.enter_context(torch.autocast(*self.kept.autocast, cache_enabled=False))
            # A reentrant checkpoint would add to `.grad`, so its function is simply called.
            CheckpointFunction.apply = _without_checkpoint  # type: ignore[method-assign]
            stack.callback(delattr, CheckpointFunction, "apply")
            yield


def _unsure(found: Finding, reason: str) -> Finding:
    caveat = f"the call {reason}, so a second run of it may differ"
    seen = [row for row in found.seen if row[0] != "inputs"]
    return dataclasses.replace(found, exact=False, caveat=caveat, seen=seen)


def _rows_of(found: Finding | None) -> object:
    return found and (found.op, found.place, list(found.seen))


def _has_integers(result: Any) -> bool:
    kinds = {value.dtype for value in pytree.tree_leaves(result)}
    return any(
        not (kind.is_floating_point or kind.is_complex or kind is torch.bool) for kind in kinds
    )


def _without_checkpoint(function: Any, preserves_random_state: bool, *args: Any) -> Any:
    return function(*args)


def _draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    names = (argument.name for argument in private.schema_of(op).arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    return "attention" not in op.name() or bool(given.get("dropout_p"))
