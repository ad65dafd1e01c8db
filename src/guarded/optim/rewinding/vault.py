"""The snapshots of a run: its weights, optimizer state and buffers, and all that `also` names."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.compiler.dispatch import dense_parts
from guarded.devices import moved
from guarded.optim.hazards import can_be_read
from guarded.optim.rewinding.shelf import SLOTS
from guarded.passes.readings import stored
from guarded.records import streams
from guarded.records.verdict import Verdict
from guarded.runtime.norms import norms_of
from guarded.state import host
from guarded.state.slots import can_be_copied
from guarded.state.snapshot import Snapshot

Tensors = dict[Hashable, Tensor]


class _Stored(NamedTuple):
    """Stands in an optimizer's state for a tensor that a snapshot has copied."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    like: Tensor | None  # for one of a subclass, should it have to be made anew


@dataclasses.dataclass
class Copy:
    """One snapshot. It holds no tensor on a device."""

    model: Snapshot[Hashable]
    state: Snapshot[Hashable]
    # For each optimizer: by each key of its state, the leaves by their paths, and their structure.
    trees: list[dict[Any, tuple[dict[Any, Any], Any]]]
    groups: list[list[dict[str, Any]]]
    scanned: list[Hashable]  # the weights and the state
    verdict: Verdict  # the number of steps, and then the norms of those

    def steps(self) -> int:
        return int(self.verdict.values()[0])

    def norms(self) -> dict[Hashable, float]:
        """By the id of a weight, and by other keys those of the state."""
        return dict(zip(self.scanned, self.verdict.values()[1:], strict=True))


class Vault:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.copies: dict[int, Copy] = {}
        self._was_finite: dict[Hashable, bool] = {}  # at first sight; a mask never is
        self._newcomers: list[Snapshot[Hashable]] = []  # of weights, as they joined the optimizer
        self._known: set[Hashable] = set()
        self._written: set[str] = set()  # the keys of a group that the step itself writes
        self._in_flight: tuple[Any, Tensors] | None = None  # a stream, and what it is reading

    def require_room(self, others: Mapping[Hashable, Tensor], is_whole: bool) -> None:
        """Before its first step an optimizer has no state, so the size is not `is_whole`."""
        tensors = {**self._weights(), **others, **self._state()[0]}
        tensors = {key: t for key, t in tensors.items() if not nn.parameter.is_lazy(t)}
        once = {id(tensor): dense_parts(tensor) or [stored(tensor)] for tensor in tensors.values()}
        taken = sum(copy.model.nbytes() + copy.state.nbytes() for copy in self.copies.values())
        parts = [part for some in once.values() for part in some]
        host.require_room(SLOTS, parts, taken, is_whole)

    def save(
        self, slot: int, others: Mapping[Hashable, Tensor], steps: Tensor, overlaps: bool
    ) -> None:
        """It never waits. If it `overlaps` with later work, `join` must come before an update."""
        self.join()
        if not self.copies:
            self.require_room(others, is_whole=False)
        self.copies[slot] = self._copy(self.copies.get(slot), others, steps, overlaps)

    def join(self) -> None:
        """Let the device, not the host, wait until the optimizer's state has been copied."""
        if self._in_flight is not None:
            (stream, _), self._in_flight = self._in_flight, None
            streams.current(stream.device).wait_stream(stream)

    def is_finite(self, slot: int) -> bool:
        norms = self.copies[slot].norms()
        now = {key: math.isfinite(norm) for key, norm in norms.items()}
        self._was_finite = now | self._was_finite
        return all(is_finite or not self._was_finite[key] for key, is_finite in now.items())

    def present_norms(self, device: torch.device) -> dict[Hashable, float]:
        """By the id of each weight. This waits."""
        weights = {key: w.detach() for key, w in self._weights().items() if can_be_read(w)}
        return dict(zip(weights, norms_of(list(weights.values()), 2, device).tolist(), strict=True))

    def note_weights(self) -> None:
        """Before an update. A weight that is new to the optimizer was the same in all snapshots."""
        weights = self._weights()
        if self.copies and (new := {k: w for k, w in weights.items() if k not in self._known}):
            self._newcomers.append(Snapshot(_parts(new), on_host=True))
        self._known.update(weights)

    def load(self, slot: int, others: Mapping[Hashable, Tensor]) -> None:
        """In place, so that compiled and captured graphs go on. This waits."""
        copy, model = self.copies[slot], {**self._weights(), **others}
        for device in {tensor.device for tensor in model.values()}:
            streams.finish_all(device)
        self._rebuild_state(copy)
        parts = _parts(model)
        for snapshot in (*self._newcomers, copy.model):
            snapshot.put_back_in(parts)
        copy.state.put_back_in(_parts(self._state()[0]))
        for optimizer, groups in zip(self._optimizers, copy.groups, strict=True):
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: saved[key] for key in self._written.intersection(saved)})

    @contextlib.contextmanager
    def watching_groups(self, optimizer: Optimizer) -> Iterator[None]:
        """Some optimizers keep state in their groups, as Prodigy keeps its estimate of the rate."""
        before = list(map(dict, optimizer.param_groups))
        yield
        for old, group in zip(before, optimizer.param_groups, strict=False):
            self._written.update(key for key, value in group.items() if old.get(key) is not value)
        self._written -= {"lr", "params"}

    def _copy(
        self, earlier: Copy | None, others: Mapping[Hashable, Tensor], steps: Tensor, overlaps: bool
    ) -> Copy:
        weights, (state, trees) = self._weights(), self._state()
        scanned = {key: t for key, t in {**weights, **state}.items() if can_be_read(t)}
        norms = norms_of([tensor.detach() for tensor in scanned.values()], 2, steps.device)
        verdict = Verdict(torch.cat([moved(steps, norms.device, norms.dtype), norms]))
        # The user may write to the weights at any time, but only a step writes to its state.
        old_model, old_state = (None, None) if earlier is None else (earlier.model, earlier.state)
        model = Snapshot(_parts({**weights, **others}), old_model, on_host=True)
        stream = streams.beside(steps.device) if overlaps else None
        self._in_flight = None if stream is None else (stream, state)
        with streams.switched_to(stream):
            of_state = Snapshot(_parts(state), old_state, on_host=True)
        groups = [list(map(dict, optimizer.param_groups)) for optimizer in self._optimizers]
        return Copy(model, of_state, trees, groups, list(scanned), verdict)

    def _weights(self) -> Tensors:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(p): p for g in groups for p in g["params"] if not nn.parameter.is_lazy(p)}

    def _state(self) -> tuple[Tensors, list[dict[Any, tuple[dict[Any, Any], Any]]]]:
        tensors: Tensors = {}
        trees: list[dict[Any, tuple[dict[Any, Any], Any]]] = [{} for _ in self._optimizers]
        for index, optimizer in enumerate(self._optimizers):
            for key, state in optimizer.state.items():
                pairs, structure = private.pytree.tree_flatten_with_path(state)
                leaves = dict(pairs)
                for path, leaf in pairs:
                    if isinstance(leaf, Tensor) and leaf.layout is not torch.strided:
                        leaves[path] = leaf.clone()  # a sparse one changes its size
                    elif isinstance(leaf, Tensor):
                        tensors[index, _name(key), path] = leaf
                        leaves[path] = _Stored(
                            leaf.shape, leaf.dtype, leaf.device, _like(leaf, key)
                        )
                trees[index][key] = leaves, structure
        return tensors, trees

    def _rebuild_state(self, copy: Copy) -> None:
        """Give the state its old structure and numbers, around the tensors that it has now."""
        tensors = self._state()[0]
        for index, (optimizer, trees) in enumerate(zip(self._optimizers, copy.trees, strict=True)):
            for key in [key for key in optimizer.state if key not in trees]:
                del optimizer.state[key]
            for key, (leaves, structure) in trees.items():
                pairs = ((leaf, tensors.get((index, _name(key), p))) for p, leaf in leaves.items())
                state = private.pytree.tree_unflatten([_leaf(*pair) for pair in pairs], structure)
                if isinstance(present := optimizer.state.get(key), dict):
                    present.clear()
                    present.update(state)
                else:
                    optimizer.state[key] = state


def _leaf(saved: Any, present: Tensor | None) -> Any:
    if not isinstance(saved, _Stored):
        return saved.clone() if isinstance(saved, Tensor) else saved
    if present is not None and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        return present
    if saved.like is not None:
        return torch.empty_like(saved.like, dtype=saved.dtype, requires_grad=False)
    return torch.empty(saved.shape, dtype=saved.dtype, device=saved.device)


def _like(leaf: Tensor, key: Any) -> Tensor | None:
    """Its weight if that will do, since the leaf itself would keep its memory."""
    is_alike = isinstance(key, Tensor) and key.shape == leaf.shape and key.device == leaf.device
    if is_alike and (type(leaf) is type(key) or (type(leaf), type(key)) == (Tensor, nn.Parameter)):
        return key  # type: ignore[no-any-return]
    return None if type(leaf) is Tensor else leaf


def _name(key: Any) -> Hashable:
    """Tensors compare by their elements, so in a tuple they cannot serve as a key."""
    return id(key) if isinstance(key, Tensor) else key


def _parts(tensors: Mapping[Hashable, Tensor]) -> Tensors:
    """This rank's memory of them, once each, and without their version counters."""
    once = {id(tensor): (key, tensor) for key, tensor in reversed(list(tensors.items()))}
    return {
        (key, index): part.data
        for key, tensor in once.values()
        for index, part in enumerate(dense_parts(tensor))
        if can_be_copied(part.data)
    }
