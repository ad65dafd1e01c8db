"""The buffers and tensor attributes of some models, as the last good step left them.

Nobody is asked who wrote a tensor. Each step looks at which tensors the models now hold, and then
either puts the snapshot back or takes a new one.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import parallel, private
from guarded.fault import Kind
from guarded.state import assigning, loading
from guarded.state.checksums import Checksums
from guarded.state.inventory import Inventory
from guarded.state.slots import ABSENT, Slot, bytes_of, can_be_copied
from guarded.state.snapshot import Overwritten, Snapshot

# The bytes for copies of large tensors that have not been seen to change. There is more room in the
# first step, which shows most of those that do.
_ROOM, _FIRST_ROOM, _FIRST_SHARE_OF_WEIGHTS = 2**20, 2**22, 0.02
_FALSE_ALARMS, _WITHIN = 3, 32  # steps
# Models without state are searched for some in each of their first steps. After that the searches
# are spaced so that they cost as much as one of this many modules in each step would.
_FIRST_STEPS, _MODULES_A_STEP = 16, 4

_alive: "weakref.WeakSet[ModelState]" = weakref.WeakSet()


class ModelState:
    """A step calls `look`, and then `put_back`, or `end_step` after `take` or a select."""

    def __init__(self, weights: Callable[[], Collection[int]]) -> None:
        """`weights` gives the ids of the optimizer's parameters."""
        self._weights = weights
        self._trained: list[nn.Module] = []  # the modules that it trains
        self._loose = nn.Module()  # holds what graphs update outside the models
        self._models: list[nn.Module] = [self._loose]
        self._others: list[nn.Module] = []  # whose tensors are named after their class
        self.inventory = Inventory([])
        self.snapshot = Snapshot[Slot]({})
        self._checksums = Checksums()
        self._steps = 0  # without those that the host knows to be skipped
        self._has_skipped = False
        self.was_loaded = False  # a checkpoint has been, maybe into the trained modules
        self._surprises: list[Slot] = []  # changes in this step that no select could take back
        self._is_stale = False  # the next step must take the models as they then are
        self._next_look, self._registrations = 0, 0  # a step, and torch's count at the last look
        _alive.add(self)

    def add(self, models: Iterable[nn.Module], in_a_forward: bool = False) -> None:
        """Keep these for good. A model replaces any of its parts that were added before."""
        known = {id(part) for model in self._models for part in model.modules()}
        parts = known.difference(map(id, self._models))
        if fresh := [m for m in models if id(m) not in known and not _only_lists(m, parts)]:
            inner = {id(part) for model in fresh for part in [*model.modules()][1:]}
            self._models = [model for model in self._models + fresh if id(model) not in inner]
            self._scan(in_a_forward)
            self._lay_out()

    def set_others(self, models: list[nn.Module]) -> None:
        """Keep these too, in place of the last ones that were set."""
        if models or self._others:
            self._others = models
            self._scan()
            self._lay_out()

    def meet(
        self,
        arguments: Sequence[Any],
        updated: Sequence[Tensor],
        are_probed: bool,
        ignores: Callable[[str], bool],
    ) -> None:
        """A guarded graph is about to run for the first time, and to update some arguments."""
        given, written = set(map(id, arguments)), set(map(id, updated))
        held = {id(slot.now()) for slot in self.inventory.slots}
        for tensor in (tensor for tensor in updated if id(tensor) not in held):
            holder = nn.Module()
            private.buffers_of(holder)["buffer"] = tensor
            self._loose.add_module(f"unnamed{len(private.children_of(self._loose))}", holder)
        if not held >= written:
            self._scan(in_a_forward=True)
        met = [slot for slot in self.inventory.slots if slot.is_state and id(slot.now()) in given]
        for slot in met:
            if not (self._steps or slot.is_met) and slot.has_moved():
                slot.note_change(0)
            slot.is_ignored |= ignores(slot.path)
            slot.changes |= id(slot.now()) in written
            slot.is_probed |= are_probed and id(slot.now()) in written
        if written or any(slot.is_ignored for slot in met):
            self._lay_out()
        if not (self._steps or self._has_skipped):
            # Training starts from what the user has set by hand since `protect`.
            self._renew([slot for slot in met if not (slot.is_met or slot.bad_kind())])
        for slot in met:
            slot.is_met = True

    def holds_any(self, ids: Collection[int]) -> bool:
        return any(slot.is_state and id(slot.now()) in ids for slot in self.inventory.slots)

    def look(self) -> None:
        """Find what has been assigned since the last step."""
        if self._steps < self._next_look and self._registrations == parallel.seen.registrations:
            return
        if self.inventory.is_out_of_date():
            self._scan()
        self._surprises = self.inventory.new_tensors() if self._is_stale else []
        if not self.inventory.holds_the_same_tensors():
            moved = [slot for slot in self.inventory.tensors if slot.has_moved()]
            assigning.take_from_graphs(moved)
            self._surprises += assigning.follow(moved, self.snapshot, self._steps)
            self.inventory.note_tensors()
        self._next_look, self._registrations = 0, parallel.seen.registrations
        has_state = self.snapshot or self._checksums.slots or self._surprises or self._is_stale
        if not has_state and self._steps >= _FIRST_STEPS:
            self._next_look = self._steps + 2 + len(self.inventory.modules) // _MODULES_A_STEP

    def look_next_time(self) -> None:
        """A tensor may have been assigned to a plain attribute, which no hook of torch's shows."""
        self._next_look = 0

    def needs_the_host(self, device: torch.device, is_scaled: bool) -> bool:
        """Whether this step can only be taken back by a host that knows its verdict."""
        if self._surprises:
            return True
        if not self._steps and (self._checksums.slots or (is_scaled and self.snapshot)):
            return True
        return self.snapshot.has_changed_on_the_host(device)

    def take(self) -> None:
        if not self._surprises:  # else `end_step` copies all
            self.snapshot.take()

    def end_step(self) -> None:
        """Not inside a capture, where nothing can be set up."""
        for slot in self._surprises:
            slot.note_change(self._steps)
        self._steps += 1
        for slot in self.inventory.unsettled:
            self._is_stale |= slot.has_settled(self._steps)
        if self._surprises or self._is_stale:
            self._start_again()
        if self._checksums.slots:
            for slot in (changed := self._checksums.changed(self._steps)):
                slot.changes = True
            if changed or self._steps == 1:
                self._lay_out()

    def put_back(self, only_overflowed: bool = False) -> Overwritten:
        """The step was skipped. A loss scale that was too high may have been the only cause."""
        if self._next_look:
            self.look_next_time()
            self.look()
        is_first = not (self._steps or self._has_skipped)
        if only_overflowed and is_first and not self._is_spoilt():
            # Float16 runs begin like this, and must keep what was set by hand. In eager code that
            # cannot be told from what the forward has written, so both stay.
            unseen = (slot for slot in self.inventory.slots if not slot.is_met)
            self._renew([slot for slot in unseen if not _keeps_statistics(slot.module)])
            self.look()
        self._has_skipped = True
        overwritten = self.snapshot.put_back()
        # A tensor of a new shape stays unless its module is spoilt: the module may also keep its
        # length as a Python number, which we could not take back.
        spoilt = {id(slot.module) for slot in self._surprises if slot.bad_kind()}
        for slot in self._surprises:
            if isinstance(now := slot.now(), nn.Parameter):
                goes_back = slot.has_shape_of(now) and now.grad is None
            else:
                goes_back = slot.has_shape_of(now) or id(slot.module) in spoilt
            if goes_back and now is not ABSENT:
                slot.put_back()
        if not self._steps:
            self._reset_spoilt_statistics()
        if self._surprises or self._is_stale:
            self._start_again()
        return overwritten

    def renew_if_finite(self) -> None:
        """For a trainer, after hooks that may have reset or set state on purpose. This waits."""
        if not self._is_spoilt():
            self._renew_copies(self.inventory.slots)

    def tell_other_optimizers(self) -> None:
        """Their skips must not undo what this one's step has left in the modules that it trains."""
        for other in list(_alive) if self.snapshot else ():
            if other is not self:
                other._renew_copies(other.inventory.of(self._trained))

    def own_tensors(self) -> dict[Slot, Tensor]:
        """All that a skip takes back, except in modules that another optimizer trains."""
        is_ours = self.inventory.trained_by(self._weights())
        slots = (s for s in self.inventory.slots if is_ours[id(s.module)] is not False)
        return {s: s.now() for s in slots if s in self.snapshot and can_be_copied(s.now())}

    def keep_own_tensors(self) -> None:
        """A rewind has written to them, and no optimizer's skip must undo that."""
        modules = {id(slot.module): slot.module for slot in self.own_tensors()}
        for state in list(_alive):
            state._renew_copies(state.inventory.of(modules.values()))

    def main_model(self) -> nn.Module | None:
        """The one that holds all of the optimizer's parameters, if there is one."""
        held = ((model, {id(p) for p in model.parameters()}) for model in self._models)
        return next((model for model, ids in held if ids.issuperset(self._weights())), None)

    def first_bad(self) -> tuple[Slot, Kind] | None:
        """A buffer that is not safe to save. This waits."""
        for slot in Inventory(self._named(), self.inventory).slots:
            is_saved = slot.is_buffer or (slot.changes and slot.is_state and slot.is_parameter())
            if is_saved and not slot.is_ignored and (kind := slot.bad_kind()):
                return slot, kind
        return None

    def is_restored(self, path: str) -> bool:
        """Whether a skip gives the tensor of this name finite values again. This waits."""
        slots = (s for s in self.inventory.slots if s.path == path and s in self.snapshot)
        return any(bool(self.snapshot.copy_of(slot).isfinite().all()) for slot in slots)

    def stops_judging(self, slot: Slot, step: int) -> bool:
        """This step was skipped for a NaN in that buffer alone. If that is usual, it is meant."""
        slot.spoilt_at = (*slot.spoilt_at, step)[-_FALSE_ALARMS:]
        is_usual = len(slot.spoilt_at) == _FALSE_ALARMS and step - slot.spoilt_at[0] < _WITHIN
        if not is_usual or slot.is_statistic() or slot.is_ignored:
            return False
        slot.is_ignored = True
        self._lay_out()
        return True

    def _is_spoilt(self) -> bool:
        return any(slot.bad_kind() for slot in self.inventory.slots if slot in self.snapshot)

    def _renew_copies(self, slots: list[Slot]) -> None:
        self._take_anew([slot for slot in slots if slot in self.snapshot])

    def _renew(self, slots: list[Slot]) -> None:
        """Also of those that have only a checksum, as after a load."""
        self._take_anew(slots)
        self._checksums.restart(slots)

    def _take_anew(self, slots: list[Slot]) -> None:
        """From now on a skip goes back to what these slots now hold."""
        slots = [slot for slot in slots if not (slot.is_trained or slot.is_left_out)]
        if not slots:
            return
        moved = [s for s in slots if (s.has_moved() if s.is_state else can_be_copied(s.now()))]
        assigning.take_from_graphs(moved)
        fits = all(slot in self.snapshot and slot.fits() for slot in moved)
        for slot in moved:
            slot.hold(slot.now())
        if not fits:
            self._lay_out(fresh=set(slots))
        else:
            for slot in moved:
                self.snapshot.replace(slot, slot.memory())
            self.snapshot.take([slot for slot in slots if slot in self.snapshot])

    def _reset_spoilt_statistics(self) -> None:
        """A layer that was lazy, or that ran before its model was known, has no earlier ones."""
        for slot in self.inventory.slots:
            if slot.is_statistic() and slot.module.training and slot.bad_kind():
                slot.module.reset_running_stats()  # type: ignore[operator]
                self._is_stale = True

    def _named(self) -> list[tuple[nn.Module, str]]:
        return [(m, "") for m in self._models] + [(m, type(m).__name__) for m in self._others]

    def _scan(self, in_a_forward: bool = False) -> None:
        loading.listen(_after_load)
        self._is_stale |= in_a_forward or self.inventory.is_out_of_date()
        self.inventory = Inventory(self._named(), self.inventory, in_a_forward)
        if not in_a_forward and assigning.take_from_graphs(self.inventory.slots):
            self.inventory.sort()

    def _start_again(self) -> None:
        """Take the models as they now are."""
        self._scan()
        moved = [slot for slot in self.inventory.slots if slot.has_moved()]
        for slot in self.inventory.slots:
            slot.hold(slot.now())
        self._lay_out(fresh=set(self.inventory.slots))
        self._checksums.restart(moved)
        self._surprises, self._is_stale = [], False

    def _lay_out(self, fresh: Collection[Slot] = ()) -> None:
        """Choose what is copied. The copies that there are stay, except those of `fresh` slots."""
        inventory, self._next_look = self.inventory, 0
        # Frozen weights that change are a codebook, unless they are as large as a teacher.
        weights = [s for s in inventory.slots if s.is_state and s.changes and s.is_parameter()]
        if sum(bytes_of(s.value) for s in weights) > max(_ROOM, inventory.trained_bytes / 2):
            for slot in weights:
                slot.leave_out()
        inventory.sort()
        state = [slot for slot in inventory.tensors if slot.is_state]
        copied = [slot for slot in state if slot.changes or slot.is_small()]
        large = [slot for slot in state if not (slot.changes or slot.is_small())]
        large.sort(key=lambda slot: (slot.is_parameter(), bytes_of(slot.value)))
        lasting = _fitting([slot for slot in large if not slot.is_parameter()], _ROOM)
        summed = large[len(lasting) :]
        first_room = max(_FIRST_ROOM, _FIRST_SHARE_OF_WEIGHTS * inventory.trained_bytes)
        copied += lasting if self._steps else _fitting(large, first_room)
        for slot in set(summed).difference(copied):
            slot.alias = None if slot.is_parameter() else slot.alias
        is_ours = inventory.trained_by(self._weights())
        self._trained = [module for key, module in inventory.modules.items() if is_ours[key]]
        # A bad value in a model that another optimizer trains skips no step of this one.
        judged = {s for s in copied if s.is_buffer and is_ours[id(s.module)] is not False}
        self.snapshot = Snapshot(
            {slot: slot.memory() for slot in copied},
            self.snapshot,
            fresh,
            judged={s: s.is_statistic() for s in judged if not (s.is_probed or s.is_ignored)},
            recalled={slot for slot in copied if not slot.changes},
        )
        self._checksums.track(summed)


def _only_lists(model: nn.Module, parts: set[int]) -> bool:
    """As `model[:2]` does, which is a new module each time."""
    return type(model) is nn.Sequential and parts.issuperset(map(id, model.children()))


def _after_load(model: nn.Module | None) -> None:
    ids = set() if model is None else set(map(id, model.modules()))
    for state in list(_alive):
        inventory = state.inventory
        state.was_loaded |= model is None or not ids.isdisjoint(map(id, state._trained))
        state._renew(inventory.slots if model is None else inventory.of(model.modules()))


def _fitting(slots: list[Slot], room: float) -> list[Slot]:
    totals = itertools.accumulate(bytes_of(slot.value) for slot in slots)
    return [slot for slot, total in zip(slots, totals, strict=True) if total < room]


def _keeps_statistics(module: nn.Module) -> bool:
    return module.training and hasattr(module, "reset_running_stats")
