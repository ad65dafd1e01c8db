"""One step of a protected optimizer: decide, update by the cheapest safe route, and record."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from typing import Any

import torch
from torch.optim import Optimizer

from guarded.compiler import frames, private
from guarded.optim import updates
from guarded.optim.clearing import Clearing
from guarded.optim.decisions import Decision
from guarded.optim.ledger import Ledger
from guarded.optim.routes import Route
from guarded.optim.rule import Scaling
from guarded.optim.scalars import as_scalar
from guarded.optim.settings import Settings
from guarded.optim.several import Several
from guarded.optim.updates import Updater
from guarded.optim.warning import WarnOnce
from guarded.records import verdict
from guarded.runtime import backward, core, pending

_FIRST_STEPS = 3  # in which the set-up is looked at
_MANY_WAITS = 16
_AS_IT_IS = contextlib.nullcontext()


class _BadEvaluation(Exception):
    """Leaves the step of an optimizer that calls the closure itself."""


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it computes the gradients itself, maybe several times a step, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


class Stepper:
    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self.optimizer, self.settings = optimizer, settings
        members = optimizer.optimizers if isinstance(optimizer, Several) else [optimizer]
        self.updaters = list(map(Updater, members))
        self.ledger = Ledger(optimizer, self.updaters, settings)
        self._needs_closure = needs_closure(optimizer)
        # Of an optimizer from elsewhere, which may use a closure in its own way, as SAM does.
        is_foreign = not isinstance(optimizer, Several) and not self.updaters[0].router.is_torchs
        self._takes_closure = (
            is_foreign and "closure" in inspect.signature(optimizer.step).parameters
        )
        self._evaluates_first = False  # it has been seen to call a closure once, before all else
        self._clearing = Clearing(optimizer, self.updaters, self.ledger.holdings)
        self._steps, self.is_new = 0, True
        self._had_graphs, self._forward = False, -1
        self._waits = 0  # for the sake of the models' state
        self._warn_once = WarnOnce()

    def configure(self, **changes: Any) -> None:
        """Change settings between steps. Whether it skips spikes or rewinds is fixed by now."""
        self.settings = dataclasses.replace(self.settings, **changes)
        self.ledger.configure(self.settings)

    def step(self, closure: Any, scaler_says: dict[str, Any]) -> Any:
        """`scaler_says` has the `found_inf` and `grad_scale` of a GradScaler that is calling.

        Under `guarded run` it also has `clipped_by`, what the script's own clipping divided by.
        """
        if self._steps < _FIRST_STEPS:
            self._look_at_the_set_up()
        ledger, loss, decision = self.ledger, None, None
        if ledger.monitor.request is not None:
            ledger.monitor.before_update()
        if self._needs_closure or (closure is not None and self._takes_closure):
            with self._updating():
                loss, decision = self._step_with_evaluations(closure, scaler_says)
            if decision is None and self._needs_closure:
                return loss
        if decision is None and closure is not None:
            with torch.enable_grad():
                loss = closure()
        # A thread that checks the weights must not see an update that is yet to be checked.
        with ledger.lock, torch.no_grad():
            if decision is None:
                decision = self._decide(scaler_says)
                with self._updating():
                    self._update(decision)
            else:
                self._end_state(decision, is_skipped=bool(decision.outcome().skip), is_known=True)
            ledger.add(decision)
        if decision.claims and decision.claims[0].entry.records[0].program.backward:
            self._had_graphs, self._forward = True, core.runtime.latest.number
        elif self._had_graphs and decision.parameters and not self._had_a_forward():
            self._warn_once(
                "no guarded graph ran in this step, but one did before. Past its recompile limit "
                "torch.compile runs eagerly, and a CUDA graph must hold the optimizer's step too. "
                "Bad gradients are still skipped, but not blamed"
            )
        if decision.joins and self.settings.spikes is not None:
            self._warn_once(
                "under Join the ranks see different steps and could not agree on a spike, so none "
                "is skipped; give all ranks equally many steps"
            )
        if not decision.captured:
            ledger.settle(wait=False)
            pending.safe_point(threading.get_ident())
        return loss

    def abandon(self) -> None:
        """The step was interrupted, maybe before it could take a bad batch's state back."""
        with self.ledger.lock, torch.no_grad():
            self.ledger.keeper.state.look()
            self.ledger.keeper.state.put_back()

    def _updating(self) -> contextlib.AbstractContextManager[None]:
        rewinder = self.ledger.rewinder
        if rewinder is None:
            return _AS_IT_IS
        return rewinder.updating(self.ledger.steps_taken(), self._is_hooked)

    def _had_a_forward(self) -> bool:
        """With no backward, as in an epoch that only renews the statistics of BatchNorm."""
        latest, before = core.runtime.latest, self._forward
        self._forward = latest.number
        return latest.first_node is not None and latest.number != before

    def _look_at_the_set_up(self) -> None:
        if not self._steps:
            self.ledger.search.note_start(self.ledger.holdings.refresh())
            self.ledger.open_log()
        self._steps, self.is_new = self._steps + 1, False
        for updater in self.updaters:
            private.mark_stepped(updater.optimizer)
        if frames.outermost_compiled_call() is not None:
            self._warn_once(
                "torch.compile does not compile a protected step, which keeps its own books. It "
                "runs eagerly, with a fused kernel where the optimizer has one"
            )

    def _decide(self, scaler_says: dict[str, Any], may_be_a_spike: bool = True) -> Decision:
        if core.runtime.backwards:
            backward.close_abandoned()
        captured, scaler = verdict.is_capturing(), self.settings.scaler
        claims = self.ledger.open_step.take(captured)
        if (found := scaler_says.get("found_inf")) is not None:
            scale = in_gradients = scaler_says.get("grad_scale")
            if scale is None and scaler is not None:
                scale = scaler.scale(torch.ones_like(found, dtype=torch.float32))
            given = (in_gradients, scale, found)
            scaling = Scaling(True, *(s if s is None else as_scalar(s) for s in given))
        else:
            is_told = any(claim.entry.records[0].program.options.loss_scaling for claim in claims)
            scaling = Scaling(is_told if scaler is None else scaler.is_enabled())
        state, clipped_by = self.ledger.keeper.state, scaler_says.get("clipped_by")
        state.look()
        rewinder = self.ledger.rewinder
        return self.ledger.decider.decide(
            self.settings,
            claims,
            scaling,
            captured,
            state.snapshot,
            clipped_by,
            may_be_a_spike,
            self.ledger.monitor.given_rate(),
            None if rewinder is None else rewinder.notes,
        )

    def _update(self, decision: Decision) -> None:
        skip: Any = decision.ruling.skip
        divisor, routes = decision.ruling.divisor, []
        for updater in self.updaters:
            routes.append(updater.router.choose(skip.device))
        dearest, at_once = max(routes), skip.is_cpu and verdict.clock is None
        state = self.ledger.keeper.state
        if at_once or dearest >= Route.CREATE or self._waits_for_state(decision):
            if not at_once:
                self._own_up_to_waiting(decision, self.updaters[routes.index(dearest)], dearest)
            outcome, skip = decision.outcome(), None
            if outcome.skip:
                self._clearing.after_a_skip()
                self._end_state(decision, is_skipped=True, is_known=True)
                return
            if outcome.over == 1 and decision.scaling.in_gradients is None:
                divisor = None
            elif outcome.over > 1e30 or dearest >= Route.WAIT:  # too much for a fused kernel
                updates.divide(decision.parameters, divisor)
                divisor = None
        elif state.snapshot:  # before the update, so that its hooks see what stays
            decision.overwritten = state.snapshot.put_back_if(skip)
        if len(routes) > 1 and private.has_step_hooks(self.optimizer):
            hooked = Optimizer.profile_hook_step(
                lambda _: self._take(decision, routes, divisor, skip)
            )
            hooked(self.optimizer)
        else:
            self._take(decision, routes, divisor, skip)
        if skip is None:
            self._clearing.after_a_step(decision)
        self._end_state(decision, is_skipped=False, is_known=skip is None)

    def _waits_for_state(self, decision: Decision) -> bool:
        state, device = self.ledger.keeper.state, decision.ruling.skip.device
        if decision.captured or not state.needs_the_host(device, decision.scaling.assumed):
            return False
        self._waits += 1
        if self._waits == _MANY_WAITS:
            self._warn_once(
                "the host waits for the device in each step that changes the shape of a tensor in "
                "the model, or one that lies on the CPU, since only the host could take that back; "
                "keep such state in a buffer of a fixed shape"
            )
        return True

    def _end_state(self, decision: Decision, is_skipped: bool, is_known: bool) -> None:
        """If the verdict is not known, the device has selected the state already."""
        state = self.ledger.keeper.state
        if is_skipped:
            decision.overwritten = state.put_back(only_overflowed=not decision.outcome().suspect)
        elif state.snapshot and self._is_hooked():
            state.look()
            if is_known:
                state.take()
            else:  # hooks run in a skipped step too, and what they write then must not stay
                state.snapshot.put_back_if(decision.ruling.skip)
        elif is_known:
            state.take()
        if not (decision.captured or is_skipped):
            state.end_step()
        self.ledger.keeper.after_step()

    def _is_hooked(self) -> bool:
        members = [self.optimizer, *(updater.optimizer for updater in self.updaters)]
        return private.has_global_step_hooks() or any(map(private.has_step_hooks, members))

    def _take(self, decision: Decision, routes: list[Route], divisor: Any, skip: Any) -> None:
        """`skip` is None if the step is known to be good."""
        flag, captured = decision.ruling.skip, decision.captured
        if Route.CHECK in routes:
            self._take_and_check(decision, routes)
        for updater, route in zip(self.updaters, routes, strict=True):
            if route is Route.FOLD or (route is Route.CREATE and updater.router.is_fused):
                updater.fold(divisor, skip, captured)
            # Also in a step that is known to be good, since its counts live on the device.
            elif route is Route.TRACE and (skip is not None or not flag.is_cpu):
                is_bad = functools.partial(self._waited_verdict, decision, updater)
                updater.trace(divisor, flag, captured, is_bad)
            elif route is not Route.CHECK:
                updater.step_plainly(divisor)
            if route is Route.CREATE:
                updater.note_new_state(decision.parameters, flag)

    def _waited_verdict(self, decision: Decision, updater: Updater) -> bool:
        """Whether the step is skipped, for an optimizer whose tracing has just failed."""
        self._own_up_to_waiting(decision, updater, Route.WAIT)
        if is_skipped := bool(decision.outcome().skip):
            self._clearing.after_a_skip()
        return is_skipped

    def _take_and_check(self, decision: Decision, routes: list[Route]) -> None:
        """Such a fault lies in the set-up and would come back, so it is raised, not skipped."""
        risky = [
            u.optimizer for u, r in zip(self.updaters, routes, strict=True) if r is Route.CHECK
        ]
        ledger, ways_back = self.ledger, list(map(updates.rollback_point, risky))

        def step_and_check(left: list[Optimizer], optimizer: Optimizer) -> None:
            private.step_without_hooks(optimizer)
            if left:  # inside, so that no hook runs before all have been checked
                Optimizer.profile_hook_step(functools.partial(step_and_check, left[1:]))(left[0])
            elif (found := ledger.search_after_update(decision)) is not None:
                ledger.refuse(decision, dataclasses.replace(found, exact=True))
            else:
                ways_back.clear()

        try:
            Optimizer.profile_hook_step(functools.partial(step_and_check, risky[1:]))(risky[0])
        finally:  # also at Ctrl-C, before the update has been checked
            for roll_back in ways_back:
                roll_back()

    def _step_with_evaluations(self, closure: Any, scaler_says: Any) -> tuple[Any, Decision | None]:
        """Judge and clip each evaluation. One that is bad takes the whole step back."""
        if closure is None:
            raise TypeError(f"{type(self.optimizer).__name__}.step needs a closure")
        roll_back = None if self._evaluates_first else updates.rollback_point(self.optimizer)
        parameters = self.ledger.holdings.refresh()
        versions = list(map(private.version_of, parameters))
        losses: list[Any] = []
        decisions: list[Decision] = []

        def evaluate() -> Any:
            is_first = not losses and versions == list(map(private.version_of, parameters))
            self._evaluates_first = is_first and self._evaluates_first
            firsts.append(is_first)
            losses.append(closure())
            with torch.no_grad():
                # A line search tries far-off points on purpose, so only the first can be a spike.
                decision = self._decide(scaler_says, may_be_a_spike=not decisions)
                if decisions:
                    earlier = decisions.pop()
                    decision.claims[:0] = earlier.claims
                    decision.ruling = decision.ruling._replace(history=earlier.ruling.history)
                decisions.append(decision)
                if not verdict.reads_at_once(decision.ruling.skip.device):
                    self._own_up_to_waiting(decision, self.updaters[0], Route.WAIT)
                if decision.outcome().skip:
                    raise _BadEvaluation
                updates.divide(decision.parameters, decision.ruling.divisor)
            return losses[-1]

        firsts: list[bool] = []
        try:
            loss = self.optimizer.step(evaluate)
            self._evaluates_first = firsts == [True] and not self._needs_closure
        except _BadEvaluation:
            loss = losses[0]
            if roll_back is not None:
                roll_back()
        except (KeyboardInterrupt, SystemExit):
            if roll_back is not None:
                roll_back()
            raise
        if not decisions and not self._needs_closure:  # it ignores closures, so stepped unjudged
            self._takes_closure = False
            if roll_back is not None:
                roll_back()
        return loss, decisions[0] if decisions else None

    def _own_up_to_waiting(self, decision: Decision, updater: Updater, route: Route) -> None:
        name, refusal = type(updater.optimizer).__name__, updater.router.refusal
        why = f": {refusal}" if refusal else ""
        if decision.captured:
            raise RuntimeError(
                f"this step of {name} makes the host wait, so it cannot be captured{why}; use one "
                "of torch's optimizers, and step it once before the capture"
            )
        if route is Route.CHECK:
            self._warn_once(
                f"{name}'s eps is 0 in the dtype of its weights, so the host waits in each step, "
                "and the weights and state are copied and checked; raise eps, or use float32"
            )
        elif route is Route.WAIT:
            self._warn_once(
                f"the host waits for the device in each step of this {name}, "
                f"whose update cannot be skipped on the device{why}"
            )
