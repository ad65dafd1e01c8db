"""Give the policy the rows of a protected optimizer, and carry out its orders.

Orders are carried out at the end of a step, the same one on all ranks. `check()` cannot wait for
that, so it loads a snapshot early. Its rank then holds the updates of all ranks until the order is
due, and loads the snapshot again with them.
"""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import private
from guarded.compiler.frames import uncompiled
from guarded.devices import LAZY_DEVICES, moved
from guarded.fault import Fault
from guarded.files.runlog.lines import path_of_rank
from guarded.health.alerts import quoted
from guarded.health.level import WINDOW
from guarded.optim import explaining
from guarded.optim.decisions import Decider, Decision, Notes
from guarded.optim.evidence import Flag
from guarded.optim.keeping import Keeper
from guarded.optim.monitor import Monitor
from guarded.optim.rewinding import rates, reports
from guarded.optim.rewinding.options import Rewind
from guarded.optim.rewinding.policy import TEST_STEPS, Action, Order, Policy, Reason, Row
from guarded.optim.rewinding.rates import Brake
from guarded.optim.rewinding.signals import Said, Signals
from guarded.optim.rewinding.vault import Vault
from guarded.optim.settings import Settings
from guarded.optim.updates import Updater
from guarded.ranks import current_rank
from guarded.records.entry import Entry
from guarded.records.verdict import is_capturing

log = logging.getLogger("guarded")


class Rewinder:
    state_dict: Callable[[], Any]  # a weak reference to that method of the protected optimizer

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        updaters: Sequence[Updater],
        decider: Decider,
        keeper: Keeper,
        monitor: Monitor,
    ) -> None:
        self._optimizers, self._updaters = optimizers, updaters
        self._decider, self._keeper, self._monitor = decider, keeper, monitor
        self._vault, self._signals = Vault(optimizers), Signals()
        self.was_captured = self._has_joined = False
        self._warned: set[str] = set()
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
        self._moved: list[tuple[str, str]] = []
        self._fault: Fault | None = None  # the last, unless a step has been taken since
        if self.was_captured:
            self._send()

    def require_fit(self) -> None:
        weights = [p for o in self._optimizers for group in o.param_groups for p in group["params"]]
        if any(weight.device.type in LAZY_DEVICES for weight in weights):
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
    def updating(self, is_hooked: Callable[[], bool]) -> Iterator[None]:
        factor: float | Tensor = self.factor
        if is_capturing():  # the graph must read the factors that are still to come
            self.was_captured, factor = True, self._signals.factor
            if not rates.can_be_lowered_in_a_graph(self._optimizers):
                self._warn_once(
                    "a captured step keeps a learning rate that is a number, so a rewind cannot "
                    "lower it; give the optimizer a tensor on the device as its lr"
                )
        else:
            self._vault.join()
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                if not type(optimizer).__module__.startswith("torch.optim."):
                    stack.enter_context(self._vault.watching_groups(optimizer))
                if isinstance(factor, Tensor) or factor != 1:
                    stack.enter_context(rates.lowered(optimizer, factor, is_hooked()))
            yield
        self._test_steps = max(0, self._test_steps - 1)

    def note_fault(self, fault: Fault, may_be_the_weights: bool, is_not_finite: bool) -> None:
        """Of the step that is read next. `is_not_finite` is of a weight or its state."""
        self._fault, self._blames_the_weights = fault, may_be_the_weights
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
        outcome, notes, loss = decision.outcome(), decision.notes(), decision.loss
        self._read_scans(decision)
        said = Said.of(notes)
        if decision.members:
            loss = notes[-2] / notes[-1] if notes[-1] else None
        else:
            said = Said(said.holds, self._blames_the_weights, self._alarm)
        if said.alarm is not None and said.alarm >= (self._alarm or 0):
            self._alarm = None
        alarm = said.alarm or (Reason.FAILURES if is_stuck and said.blames_the_weights else None)
        self._note_loss(loss)
        row = Row(
            steps=int(outcome.steps),
            loss=loss if loss is not None and math.isfinite(loss) else None,
            rate=(decision.pace.lr or 0.0) * decision.pace.rate_factor,
            is_taken=not outcome.skip,
            has_failed=outcome.suspect > 0,
            is_held=said.holds,
            alarm=alarm,
        )
        self._fault = None if row.is_taken else self._fault
        order = self.policy.read(row, due)
        if order is None and decision.members:  # ranks must all know the same when they plan one
            order = self.policy.snapshot(due)
        self._orders += filter(None, [order])
        return self.policy.test is not None or row.steps <= self.policy.loaded_at

    def carry_out(self, steps: int) -> None:
        """The orders that are due after so many steps. Call it only between two steps."""
        if self._decider.layout is None and steps:  # however late its verdicts are
            self._orders += filter(None, [self.policy.snapshot(steps)])
        while self._orders and self._orders[0].due <= steps:
            order = self._orders.pop(0)
            if order.load is None and order.save is not None:
                self._save(order)
                self._scans[order.save] = order.due
                continue
            self._alarm, self._blames_the_weights = None, False
            self._test_steps = TEST_STEPS if order.action is Action.BACK else 0
            self._load(order, is_due=True)
        if self.was_captured:
            self._send()

    def go_back_now(self, reason: Reason | None, steps: int, due: int) -> bool:
        """For `check()`, which has read all rows, and may have found a `reason` of its own.

        The next row tells the other ranks of that. Returns whether the weights were replaced.
        """
        policy = self.policy
        if reason is None and policy.level.is_rising:
            reason = Reason.LOSS
        is_free = policy.loaded_at <= steps and (policy.test is None or reason is Reason.WEIGHT)
        if reason is not None and is_free and (order := policy.go_back(reason, due)) is not None:
            self._orders.append(order)
            self._alarm = reason
        self._orders = [order for order in self._orders if order.load is not None] or self._orders
        if not self._orders or self._orders[-1].load is None or self._orders[-1] is self._early:
            return False
        try:
            self._load(self._orders[-1], is_due=False)
        finally:
            if self.was_captured:
                self._send()
        return True

    def _send(self, device: torch.device | None = None) -> None:
        is_tested = self.policy.test is not None if self.was_captured else self._test_steps > 0
        holds = is_tested or any(order.load is not None for order in self._orders)
        said = Said(holds, self._blames_the_weights, self._alarm)
        with torch.inference_mode(False):
            self._signals.send(said, self.factor, device or self._decider.head.device)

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
        error = None if is_told else self._tell(order, is_due)
        self._monitor.after_a_load(order.due)
        if is_due and order.action is Action.GIVE_UP and (layout := self._decider.layout):
            # A launcher stops all ranks when the first ends, so all must have written by then.
            dist.barrier(layout.group)
        if error is not None:
            raise error

    def _tell(self, order: Order, is_due: bool) -> Exception | None:
        """Returns the error with which the run ends, if it does."""
        assert order.load is not None
        loaded, fault = self._vault.copies[order.load], self._fault
        if order.save is not None:
            left = self._vault.copies[order.save]
            sizes = [(copy.steps() - 1, copy.norms()) for copy in (loaded, left)]
            self._moved = self._moved_first(sizes)
        elif order.action is Action.GIVE_UP:
            self._moved = self._moved or self._moved_first([])
        gives_up = order.action is Action.GIVE_UP
        event = reports.Rewound(
            order,
            step=int(self._decider.head[Flag.STEPS]),
            to=loaded.steps(),
            attempt=self._options.attempts if gives_up else self.policy.incident.rewinds,
            rate_factor=self.factor,
            moved=() if order.action is Action.FORWARD else self._moved,
            saved=self._write(loaded.steps(), is_due) if gives_up else None,
        )
        if self._monitor.run_log is not None:
            self._monitor.run_log.rewind(event.to_dict(), str(event))
        if gives_up:
            fault = fault or Fault("optimizer", "spike", step=event.step, rank=current_rank())
            return reports.GivenUpError(fault, str(event))
        log.warning("%s", event)
        return None

    def _moved_first(self, sizes: list[tuple[int, dict[Hashable, float]]]) -> list[tuple[str, str]]:
        moved = {move.module: str(move) for move in self._monitor.moved_first(sizes)}
        if self._fault is not None and (module := self._fault.module) is not None:
            moved.setdefault(module, f"{quoted(module)}: step {self._fault.step} failed there")
        return list(moved.items())

    def _write(self, step: int, is_with_all_ranks: bool) -> str | None:
        if (path := self._options.path) is None:
            return None
        rank, layout = current_rank(), self._decider.layout
        if layout is not None and layout.has_copies_only and is_with_all_ranks:
            if rank != layout.members[0]:
                return f"by rank {layout.members[0]}"
            rank = 0 if len(layout.members) == dist.get_world_size() else rank
        model = self._settings.model or self._keeper.state.main_model()
        if model is None:
            weights = (p for o in self._optimizers for g in o.param_groups for p in g["params"])
            model = nn.ParameterList(weights)
        state = {
            "model": uncompiled(model).state_dict(),
            "optimizer": self.state_dict()(),
            "also": list(map(reports.state_of, self._options.also)),
            "step": step,
        }
        return reports.write(path_of_rank(str(path), rank), state)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"guarded.protect: {message}", RuntimeWarning, stacklevel=2)
