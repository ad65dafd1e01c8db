"""Which batches belong to the next step of an optimizer."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import engine, parallel
from guarded.records.record import Batch


class Holdings:
    """The parameters of an optimizer, which may gain more at any time."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[Tensor] = []
        self.ids: frozenset[int] = frozenset()  # also of what stands in for them in a graph
        self._order: list[int] = []
        self._ungathered: list[Any] = []

    def refresh(self) -> list[Tensor]:
        """The same list for as long as the parameters are the same."""
        now = [p for group in self._optimizer.param_groups for p in group["params"]]
        order = list(map(id, now))
        if order != self._order:
            self.parameters, self._order, self.ids = now, order, frozenset(order)
            self._ungathered = parallel.fsdp_records(now)
        if self._ungathered and (found := parallel.gathered(self._ungathered)):
            self.ids |= set(map(id, found))
            self._ungathered = [r for r in self._ungathered if not parallel.gathered([r])]
        return self.parameters

    def take_part_in(self, batch: Batch, had_the_last: bool) -> bool:
        self.refresh()
        if any(id(leaf) in self.ids and leaf.requires_grad for leaf in _leaves(batch)):
            return True
        if any(run.alarm is not None for run in batch.runs):
            # Watched tables have no optimizer, so they go with the rest of their backward.
            return any(map(engine.reaches, self.parameters))
        # A detached loss belongs with the batch before it.
        detached = not any(run.program.trains or run.forward for run in batch.runs)
        return had_the_last and detached and next(_leaves(batch), None) is None


def _leaves(batch: Batch) -> Iterator[Tensor]:
    """What the graphs of a batch were given, and then the leaves further upstream."""
    forwards = [run.forward or run for run in batch.runs]
    for run in forwards:
        yield from (value for value in run.state if isinstance(value, Tensor))
    starts = [link.grad_fn for run in forwards for link in run.links.values() if link.grad_fn]
    for node in engine.upstream(*starts, stop=lambda _: False):
        if hasattr(node, "variable"):
            yield node.variable
