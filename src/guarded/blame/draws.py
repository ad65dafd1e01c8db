"""Make a replay draw the random numbers that its run did."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from guarded.compiler.randomness import SEEDS, STAND_INS
from guarded.passes.operators import name_of
from guarded.passes.values import dtype_of
from guarded.records.memory import random_states, set_random_states
from guarded.records.record import Record


@contextlib.contextmanager
def rewound(states: Mapping[torch.device, Tensor]) -> Iterator[None]:
    """Put the generators back to these states, and leave no trace in them afterwards."""
    now = random_states({torch.device("cpu"), *states})
    try:
        set_random_states(states)
        yield
    finally:
        set_random_states(now)


def is_rounded_only_on_paper(node: Node) -> bool:
    """Whether a node casts random numbers for a mask, which a kernel compares as drawn."""
    return (
        name_of(node.target) == "convert_element_type"
        and name_of(node.all_input_nodes[0].target) == "inductor_random"
        and all(dtype_of(user) is torch.bool for user in node.users)
    )


class Seeds:
    """Inductor draws its seeds either where the graph says, or before all else.

    Where that makes a difference, the run has a reading of the largest seed.
    """

    def __init__(self, run: Record) -> None:
        nodes = ((run.program.nodes[probe.node], value) for probe, value in run.probed())
        self._readings = {node: abs(value) for node, value in nodes if node.target is SEEDS}
        self._early: dict[Node, Tensor] = {}

    def draw_early(self) -> None:
        for node in self._readings:
            before = random_states([node.meta["val"].device])
            if (seeds := self.draw(node)) is not None:
                self._early[node] = seeds
            else:
                set_random_states(before)

    def draw(self, node: Node) -> Tensor | None:
        """None if they are not the seeds of the run."""
        if node in self._early:
            return self._early.pop(node)
        seeds = STAND_INS[SEEDS](*node.args)
        largest = seeds.float().abs().max().item()
        same = math.isclose(self._readings.get(node, largest), largest, rel_tol=1e-6)
        return seeds if same else None
