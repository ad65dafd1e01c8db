"""Give the policy the rows of a protected optimizer, and carry out its orders.

Orders are carried out at the end of a step, the same one on all ranks. `check()` cannot wait for
that, so it loads a snapshot early. Its rank then holds the updates of all ranks until the order is
due, and loads the snapshot again with them.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.devices import LAZY_DEVICES, moved
from guarded.fault import Fault
from guarded.health.level import WINDOW
from guarded.optim import explaining
from guarded.optim.decisions import Decider, Decision, Notes
from guarded.optim.evidence import Flag
from guarded.optim.keeping import Keeper
from guarded.optim.monitor import Monitor
from guarded.optim.ownership import Holdings
from guarded.optim.rewinding import rates
from guarded.optim.rewinding.options import Rewind
from guarded.optim.rewinding.policy import FAR_WORSE, Policy
from guarded.optim.rewinding.rates import Brake
from guarded.optim.rewinding.reporter import Reporter
from guarded.optim.rewinding.rows import TEST_STEPS, Action, Order, Reason, Row
from guarded.optim.rewinding.signals import Said, Signals
from guarded.optim.rewinding.vault import Vault
from guarded.optim.settings import Settings
from guarded.optim.updates import Updater
from guarded.optim.warning import WarnOnce
from guarded.records.entry import Entry
from guarded.records.verdict import is_capturing


class Rewinder:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        updaters: Sequence[Updater],
        holdings: Holdings,
        decider: Decider,
        keeper: Keeper,
        monitor: Monitor,
    ) -> None:
        self._optimizers, self._updaters = optimizers, updaters
        self._decider, self._keeper, self._monitor = decider, keeper, monitor
        self._holdings, self._parameters = holdings, list[Tensor]()
        self.reporter = Reporter(holdings, decider, keeper, monitor)
        self._vault, self._signals = Vault(optimizers), Signals()
        self.was_captured = self._has_joined = self._has_room = False
        self._warn_once = WarnOnce()
        self.restart(0, Brake())

    @property
    def _settings(self) -> Settings:
        return self._monitor.settings

    @property
    def _options(self) -> Rewind:
        assert self._settings.rewind is not None
        return self._settings.rewind

    def restart(self, rewinds: int, brake: Brake) -> None:
        """Other state has been loaded, so the snapshots are no longer of this run."""
        self.policy = Policy(self._options, brake, rewinds)
        self._orders: list[Order] = []
        self._early: Order | None = None  # it has been carried out before it was due
        self._scans: dict[int, int] = {}  # by slot, the steps of snapshots that may not be finite
        self._alarm: Reason | None = None
        self._blames_the_weights = False
        self._test_steps = 0  # still to come
        self._without_a_loss = 0  # steps in a row
        self._has_begun = False
        if self.was_captured:
            self._send()

    def require_fit(self) -> None:
        if any(weight.device.type in LAZY_DEVICES for weight in self._holdings.refresh()):
            raise ValueError("rewind does not work on a lazy device, such as XLA's")
        self._vault.require_room(self._others(), is_whole=False)

    @property
    def factor(self) -> float:
        return self.policy.brake.factor_at(self._monitor.rate())

    def notes(self, entries: list[Entry], device: torch.device, is_shared: bool) -> Notes:
        """For the row of the step that is being decided."""
        self._send(device)
        if not is_shared:
            return self._signals.notes((), None)
        places = explaining.losses_of(entries)
        losses = [moved(run.vector[index : index + 1], device) for run, index in places]
        count = min(len(losses), 1) if self._monitor.losses_are_divided else len(losses)
        return self._signals.notes(losses, count)

    @contextlib.contextmanager
    def updating(self, steps: int, is_hooked: Callable[[], bool]) -> Iterator[None]:
        factor: float | Tensor = self.factor
        if is_capturing():  # the graph must read the factors that are still to come
            self.was_captured, factor = True, self._signals.factor
            # The optimizer may have had no state at the start, and the graph cannot lose that.
            self.policy.shelf.forget_the_given()
            if not rates.can_be_lowered_in_a_graph(self._optimizers):
                self._warn_once(
                    "a captured step keeps a learning rate that is a number, so a rewind cannot "
                    "lower it; give the optimizer a tensor on the device as its lr"
                )
        else:
            self._before_an_update(steps)
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                if not type(optimizer).__module__.startswith("torch.optim."):
                    stack.enter_context(self._vault.watching_groups(optimizer))
                if isinstance(factor, Tensor) or factor != 1:
                    stack.enter_context(rates.lowered(optimizer, factor, is_hooked()))
            yield
        self._test_steps = max(0, self._test_steps - 1)

    def _before_an_update(self, steps: int) -> None:
        self._vault.join()
        if (parameters := self._holdings.refresh()) is not self._parameters:
            self._parameters = parameters
            self._vault.note_weights()
        # The very first update may be too large.
        if not (self._has_begun or self.was_captured) and (order := self.policy.snapshot(steps)):
            self._save(order)
        self._has_begun = True

    def note_fault(self, fault: Fault, may_be_the_weights: bool, is_not_finite: bool) -> None:
        """Of the step that is read next. `is_not_finite` is of a weight or its state."""
        self.reporter.fault, self._blames_the_weights = fault, may_be_the_weights
        if is_not_finite:
            self._alarm = Reason.WEIGHT

    def read(self, decision: Decision, is_stuck: bool, due: int) -> bool:
        """Take in a step. Returns whether a rewind is dealing with what went wrong in it."""
        if decision.joins and not self._has_joined:
            self._has_joined = True
            self.restart(self.policy.rewinds, self.policy.brake)
            self._warn_once("under Join the ranks see different steps, so rewind is now off")
        if self._has_joined:
            return False
        self._read_scans(decision)
        row = self._row_of(decision, is_stuck)
        self.reporter.fault = None if row.is_taken else self.reporter.fault
        order = self.policy.read(row, due)
        if order is None and decision.members:  # ranks must all know the same when they plan one
            order = self.policy.snapshot(due)
        self._orders += filter(None, [order])
        return self.policy.test is not None or row.steps <= self.policy.loaded_at

    def carry_out(self, steps: int) -> None:
        """The orders that are due after so many steps. Call it only between two steps."""
        if not self._has_room and any(optimizer.state for optimizer in self._optimizers):
            self._has_room = True
            self._vault.require_room(self._others(), is_whole=True)
        if self._decider.layout is None:  # however late its verdicts are
            self._orders += filter(None, [self.policy.snapshot(steps)])
        while self._orders and self._orders[0].due <= steps:
            order = self._orders.pop(0)
            if order.load is None:
                self._save(order)
                continue
            self._alarm, self._blames_the_weights = None, False
            is_tested = order.action in (Action.BACK, Action.CROSS_CHECK)
            self._test_steps = TEST_STEPS if is_tested else 0
            self._load(order, is_due=True)
        if self.was_captured:
            self._send()

    def go_back_now(self, reason: Reason | None, steps: int, due: int) -> bool:
        """For `check()`, which has read all rows, and may have found a `reason` of its own.

        The next row tells the other ranks of that. Returns whether the weights were replaced.
        """
        if reason is None and self.policy.has_jumped and self._is_the_jump_the_weights():
            reason = Reason.LOSS
        if (order := self.policy.before_a_save(reason, steps, due)) is not None:
            self._orders.append(order)
            self._alarm = order.reason
        self._orders = [order for order in self._orders if order.load is not None] or self._orders
        last = self._orders[-1] if self._orders else None
        if last is None or last is self._early or last.action in (None, Action.CROSS_CHECK):
            return False
        try:
            self._load(last, is_due=False)
        finally:
            if self.was_captured:
                self._send()
        return True

    def _is_the_jump_the_weights(self) -> bool:
        """A rank with a part of the model goes only by what all know, so the parts will match."""
        level, layout = self.policy.level, self._decider.layout
        if rates.has_risen(level.recent_rate, level.proven_rate):
            return True
        if layout is not None and not layout.has_copies_only:
            return level.is_rising(FAR_WORSE)
        trusted = self._vault.copies[self.policy.shelf.trusted[-1].slot]
        now = self._vault.present_norms(self._decider.head.device)
        return bool(self._monitor.moved_weights(trusted.steps(), trusted.norms(), now))

    def raise_if_given_up(self) -> None:
        """In `check()`, and with no step since."""
        if self._early is not None and self._early.action is Action.GIVE_UP:
            raise self.reporter.error()

    def _send(self, device: torch.device | None = None) -> None:
        is_tested = self.policy.test is not None if self.was_captured else self._test_steps > 0
        holds = is_tested or any(order.load is not None for order in self._orders)
        factor = self.factor
        # A rank on its own has no use for its rate, and to send that would take an operator.
        rate = (self._monitor.rate() or 0.0) * factor if self._decider.layout else 0.0
        blames = self.reporter.have_weights_moved if is_tested else self._blames_the_weights
        said = Said(holds, blames, self._keeper.state.was_loaded, rate, self._alarm)
        self._keeper.state.was_loaded = False
        self._signals.send(said, factor, device or self._decider.head.device)

    def _row_of(self, decision: Decision, is_stuck: bool) -> Row:
        outcome, notes = decision.outcome(), decision.notes()
        said, loss = Said.of(notes), decision.loss
        if decision.members:
            loss = notes[-2] / notes[-1] if notes[-1] else None
            ranks = 1 if math.isinf(self._settings.norm_type) else len(decision.members)
            said = said._replace(rate=said.rate / ranks)
        else:  # it need not wait until its own signals come back
            rate = decision.pace.rate_in_effect
            blames = said.blames_the_weights if said.is_held else self._blames_the_weights
            said = said._replace(blames_the_weights=blames, rate=rate, alarm=self._alarm)
        if said.alarm is not None and said.alarm >= (self._alarm or 0):
            self._alarm = None
        if said.alarm is None and is_stuck and said.blames_the_weights and not said.is_held:
            said = said._replace(alarm=Reason.FAILURES)
        self._note_loss(loss)
        loss = self._monitor.sign * loss if loss is not None and math.isfinite(loss) else None
        return Row(int(outcome.steps), loss, not outcome.skip, outcome.suspect > 0, *said)

    def _read_scans(self, decision: Decision) -> None:
        """Each has arrived before the row of any later step, so this does not wait."""
        for slot, due in list(self._scans.items()):
            is_here = not decision.captured or self._vault.copies[slot].verdict.arrived()
            if is_here and decision.outcome().steps > due:
                del self._scans[slot]
                if not self._vault.is_finite(slot):
                    self._alarm = Reason.WEIGHT

    def _note_loss(self, loss: float | None) -> None:
        self._without_a_loss = self._without_a_loss + 1 if loss is None else 0
        if self._without_a_loss == WINDOW:
            self._warn_once(
                "no loss is known, so only failing steps can set off a rewind; pass the loss "
                "through guarded.probe_loss before its backward"
            )

    def _others(self) -> dict[Hashable, Tensor]:
        """All that goes back beside the optimizer's own weights and state."""
        found: dict[Hashable, Tensor] = dict(self._keeper.state.own_tensors().items())
        for thing in self._options.also:
            if isinstance(thing, Tensor):
                found[id(thing)] = thing
            else:
                named = *thing.named_parameters(), *thing.named_buffers()
                found.update(((id(thing), name), tensor) for name, tensor in named)
        # Steps that fail have lowered it, and it would take thousands of steps to rise again.
        if (scale := private.loss_scale_of(self._settings.scaler)) is not None:
            found["loss scale"] = scale
        return found

    def _save(self, order: Order) -> None:
        assert order.save is not None
        steps = self._decider.head[Flag.STEPS : Flag.STEPS + 1]
        overlaps = order.load is None and not self.was_captured
        with torch.inference_mode(False), torch.no_grad():
            self._vault.save(order.save, self._others(), steps, overlaps)
        if order.load is None:
            self._scans[order.save] = order.due

    def _load(self, order: Order, is_due: bool) -> None:
        assert order.load is not None
        is_told, self._early, self._scans = order is self._early, None if is_due else order, {}
        if order.save is not None and not is_told:
            self._save(order)
        with torch.inference_mode(False), torch.no_grad():
            self._vault.load(order.load, self._others())
            self._keeper.state.keep_own_tensors()
            for updater in self._updaters:
                updater.forget_state()
        if not is_told:
            self.reporter.tell(
                order, self._vault, self.policy.incident.rewinds, self.factor, is_due
            )
        self._monitor.after_a_load(order.due)
        if order.action is Action.GIVE_UP:
            # A launcher stops all ranks when the first ends, so all must have written by then.
            if is_due and (layout := self._decider.layout) is not None:
                dist.barrier(layout.group)
            # Also a second time, since `check()` may have raised it in a thread that only saves.
            raise self.reporter.error()
