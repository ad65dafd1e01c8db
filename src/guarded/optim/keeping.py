"""Which models' state a protected optimizer takes back, and what it reports about that state."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from guarded import migration
from guarded.blame import names
from guarded.blame.finding import Finding
from guarded.compiler.frames import uncompiled
from guarded.fault import Fault
from guarded.optim.decisions import Decision
from guarded.optim.explaining import SPOILT_SINCE
from guarded.optim.ownership import Holdings
from guarded.optim.settings import Settings
from guarded.records.program import Program
from guarded.runtime import core
from guarded.state.models import ModelState
from guarded.state.snapshot import Spoilt

log = logging.getLogger("guarded")


class Keeper:
    def __init__(self, holdings: Holdings, settings: Settings) -> None:
        self._holdings, self.state = holdings, ModelState(lambda: holdings.ids)
        self._forward = core.runtime.latest  # the newest one that a step has dealt with
        self._had_run = bool(core.runtime.latest.records)
        self.configure(settings)
        self.consider(list(core.runtime.compiled_models))

    def configure(self, settings: Settings) -> None:
        models = [] if settings.model is None else [uncompiled(settings.model)]
        others = list(map(uncompiled, settings.others))
        for model in models + others:
            migration.remove_old_hooks(model)
        self.state.add(models)
        self.state.set_others(others)

    def consider(self, models: Sequence[nn.Module], in_a_forward: bool = False) -> None:
        """Keep the state of those that hold a parameter of this optimizer."""
        self._holdings.refresh()
        ours = [model for model in models if not self._holdings.ids.isdisjoint(_weights(model))]
        self.state.add(ours, in_a_forward)

    def meet(self, program: Program, arguments: Sequence[Any], root: Any) -> None:
        """A graph is about to run for a module that it has not served since this was made."""
        self.state.look_next_time()
        self.consider(names.models(root), in_a_forward=True)
        ids, given = self._holdings.ids, set(map(id, arguments))
        holds_weights = not ids.isdisjoint(given)
        if root is None and holds_weights:
            # A compiled function. Its graph may now serve another model than it was traced with.
            traced = [m for reference in program.modules if (m := reference()) is not None]
            if any(not (ids & given).isdisjoint(_weights(module)) for module in traced):
                self.state.add(traced, in_a_forward=True)
        if holds_weights or self.state.holds_any(given):
            updated = [arguments[index] for index in program.updated_buffers]
            self.state.meet(arguments, updated, program.trains, program.options.ignores)

    def after_step(self) -> None:
        self._forward, self._had_run = core.runtime.latest, bool(core.runtime.latest.records)
        self.state.tell_other_optimizers()

    def first_bad(self, is_interrupted: bool) -> Finding | None:
        """A buffer that is not safe to save. What a batch has spoilt since the last step goes back
        first, as the next step would take it back."""
        found = self.state.first_bad()
        has_run = (
            core.runtime.latest is not self._forward
            or bool(core.runtime.latest.records) > self._had_run
        )
        if found and (has_run or is_interrupted) and self.state.is_restored(found[0].path):
            log.warning(
                "`%s` was spoilt after the last step, so the buffers are back to what that left",
                found[0].path,
            )
            self.state.look()
            self.state.put_back()
            found = self.state.first_bad()
        if found is None:
            return None
        slot, kind = found
        why = "no skip has put it back; check initialisation, loading and the code that writes it"
        module = slot.path.rpartition(".")[0] or None
        return Finding("parameter", kind, module=module, tensor=slot.path, exact=True, why=why)

    def note_fault(self, decision: Decision, fault: Fault) -> None:
        """A buffer that only holds a figure for a log must not skip step after step."""
        self.state.look_next_time()
        if math.isfinite(decision.outcome().norm) and not decision.captured:
            for slot, _ in filter(None, map(Spoilt.culprit, decision.spoilt)):
                if slot.path == fault.tensor and self.state.stops_judging(slot, fault.step):
                    log.warning(
                        "`%s` keeps turning NaN while the gradients stay finite, so that is taken "
                        "to be meant, and skips no more steps",
                        slot.path,
                    )

    def blamed_on_the_batch(self, fault: Fault) -> Fault:
        """Blame takes a buffer that was bad when it was read for bad from the start. If its copy
        is finite, a batch has spoilt it since the last step."""
        if fault.phase != "parameter" or not self.state.is_restored(fault.tensor or ""):
            return fault
        rows = ((k, SPOILT_SINCE if k == "why" else text) for k, text in fault.details)
        return dataclasses.replace(fault, details=tuple(rows))


def _weights(model: nn.Module) -> list[int]:
    return list(map(id, model.parameters()))
