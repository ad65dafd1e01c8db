"""The words in which a rewind is told."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from guarded.fault import Fault, NonFiniteError, as_report
from guarded.optim.rewinding.rows import Action, Order, Reason

_CAUSES = {
    Reason.LOSS: "the loss has diverged",
    Reason.FAILURES: "steps keep failing, and the weights are to blame",
    Reason.WEIGHT: "a weight or its optimizer state is not finite",
}


@dataclasses.dataclass(frozen=True)
class Rewound:
    """An order that has replaced the weights. `str()` is the report."""

    order: Order
    step: int  # the first one on the weights that were loaded
    to: int  # the step before which those were saved
    attempt: int  # of this incident
    rate_factor: float
    moved: Sequence[tuple[str, str]]  # modules, each with what it did
    saved: str | None = None  # where the state of a run that was given up is, or why nowhere

    def to_dict(self) -> dict[str, Any]:
        assert self.order.action is not None
        return {
            "action": self.order.action.value,
            "reason": self.order.reason.name.lower(),
            "step": self.step,
            "to": self.to,
            "modules": [module for module, _ in self.moved],
            "rate_factor": self.rate_factor,
        }

    def __str__(self) -> str:
        action, cause = self.order.action, _CAUSES[self.order.reason]
        if action is Action.FORWARD:
            return self._forward()
        rows = [("moved", text) for _, text in self.moved]
        if self.order.losses is not None:
            rows.insert(0, ("loss", "{:.4g}, up from {:.4g}".format(*self.order.losses)))
        if action is Action.GIVE_UP:
            rewinds = "1 rewind" if self.attempt == 1 else f"{self.attempt} rewinds"
            rows.append(("model", f"it holds the last good state, from before step {self.to}"))
            rows.append(("saved", self.saved or "nowhere; guarded.Rewind(path=...) would write it"))
            return as_report(f"Gave up the run at step {self.step}, after {rewinds}: {cause}", rows)
        if self.attempt > 1:
            rate = f"rate_factor is now {self.rate_factor:.3g}"
            rows.append(("again", f"this is rewind {self.attempt} for this incident, and {rate}"))
        rows.append(("next", "a few steps update nothing, to test these weights"))
        return as_report(f"Rewound from step {self.step} to step {self.to}: {cause}", rows)

    def _forward(self) -> str:
        found = "steps failed on both the old weights and these, or on neither"
        if self.order.losses is not None:
            found = "the old weights had a loss of {:.4g}, and these {:.4g}"
            found = found.format(*self.order.losses)
        headline = f"Undid the rewind at step {self.step}: the old weights do no better"
        model = f"it goes on from where it was before step {self.to}"
        rows = [("test", found), ("why", "the data has changed, or the trouble has passed")]
        return as_report(headline, [*rows, ("model", model)])


class GivenUpError(NonFiniteError):
    """`fault` is the last one of the incident, or else a spike that stands for the loss's rise."""

    def __init__(self, fault: Fault, report: str) -> None:
        super().__init__(fault)
        self.args = fault, report

    def __str__(self) -> str:
        return str(self.args[1])
