"""Some optimizers clear the gradients in their own step, so that the loop need not.

A skipped step must then clear them too, or one NaN would be added to in every later backward.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from guarded.optim.decisions import Decision
from guarded.optim.ownership import Holdings
from guarded.optim.updates import Updater
from guarded.passes.readings import stored


class Clearing:
    """For steps whose verdict the host has read. It reads one gradient of each optimizer, once."""

    def __init__(
        self, optimizer: Optimizer, updaters: Sequence[Updater], holdings: Holdings
    ) -> None:
        self._optimizer, self._holdings = optimizer, holdings
        self._sets_to_none = False
        # Optimizers from elsewhere that zero their gradients, and those that have yet to show it.
        self._zeroing: list[Updater] = []
        self._unseen = [updater for updater in updaters if not updater.router.is_torchs]

    def after_a_step(self, decision: Decision) -> None:
        if not decision.parameters or self._holdings.partitions is not None:
            return
        self._sets_to_none = decision.parameters[0].grad is None
        for updater in list(self._unseen):
            own = set(map(id, _weights(updater)))
            pairs = zip(decision.parameters, decision.norms(), strict=True)
            weight = next((weight for weight, norm in pairs if norm and id(weight) in own), None)
            if weight is None:
                continue
            self._unseen.remove(updater)
            if weight.grad is not None and not stored(weight.grad).any():
                self._zeroing.append(updater)
                updater.router.refusal = "it zeroes the gradients, which a skip must do too"

    def after_a_skip(self) -> None:
        if self._sets_to_none:
            self._optimizer.zero_grad()
        elif self._holdings.partitions is None:
            for updater in (*self._zeroing, *self._unseen):
                for weight in _weights(updater):
                    if weight.grad is not None:
                        weight.grad.zero_()


def _weights(updater: Updater) -> list[Tensor]:
    return [weight for group in updater.optimizer.param_groups for weight in group["params"]]
