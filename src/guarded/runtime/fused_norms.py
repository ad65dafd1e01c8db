"""The gradient norms that the last backward computed on the way, and when they can be trusted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.blame import names
from guarded.compiler.private import version_of
from guarded.passes import readings
from guarded.passes.plan import Role
from guarded.ranks import is_distributed
from guarded.records.record import Record
from guarded.runtime import core

Stamp = tuple[int, int] | None  # the address and the version of a dense gradient


class Reading(NamedTuple):
    """One that holds the norm of a weight's gradient."""

    vector: Tensor
    position: int
    run: Record  # of the forward, without its tensors
    argument: int


class Norms:
    """Of a backward that has just ended. Holds no weight alive.

    A stamp tells whether `.grad` is the graph's own output. Taking one for each weight costs host
    time, so it is done only on a graph's first backward, for as long as that shows a gradient with
    several sources, and once anyone has asked for the norms.
    """

    def __init__(self, records: list[Record], stamps: list[Any]) -> None:
        self._graphs = [(r.program, r.vector, r.forward.binding) for r in records if r.forward]
        self._stamps: dict[int, Stamp] = {}
        self.summed: set[int] = set()  # the ids of weights whose `.grad` is not one graph's output
        for binding, made in stamps:
            now = {id(leaf): _stamp_of(leaf.grad) for leaf, _ in made}
            summed = {id(leaf) for leaf, stamp in made if now[id(leaf)] not in (stamp, None)}
            self._stamps |= now
            self.summed |= summed
            # DDP copies every gradient.
            binding.needs_stamps = core.runtime.wants_stamps or bool(
                summed and not is_distributed()
            )

    def by_weight(self) -> dict[int, list[Reading]]:
        if not core.runtime.wants_stamps:
            core.runtime.wants_stamps = True
            for binding in list(core.runtime.bindings.values()):
                binding.needs_stamps = True
        found: dict[int, list[Reading]] = {}
        for program, vector, binding in self._graphs:
            for position, probe in enumerate(program.probes if binding else ()):
                if probe.role is Role.GRADIENT and probe.subject in binding.ids:
                    reading = Reading(vector, position, binding.run, probe.subject)
                    found.setdefault(binding.ids[probe.subject], []).append(reading)
        return found

    def is_untouched(self, weight: Tensor) -> bool:
        """Whether `.grad` shows no change since the backward ended. Not every change shows."""
        stamp = self._stamps.get(id(weight))
        return stamp is not None and stamp == _stamp_of(weight.grad)


def stamp(record: Record, outputs: Sequence[Any]) -> tuple[Any, list[tuple[Tensor, Stamp]]]:
    """For each leaf with no gradient yet: the stamp of the one that this graph has made for it."""
    assert record.forward is not None
    state = record.forward.state
    made = [(state[argument], outputs[at]) for argument, at in record.program.gradient_positions]
    fresh = [(leaf, _stamp_of(g)) for leaf, g in made if leaf is not None and leaf.grad is None]
    return record.forward.binding, fresh


def _stamp_of(gradient: Any) -> Stamp:
    is_dense = type(gradient) is Tensor and gradient.layout is torch.strided
    return (gradient.data_ptr(), version_of(gradient)) if is_dense else None


def backward_norms() -> dict[str, Tensor]:
    """The 2-norm of each parameter's gradient in the last compiled backward, on this rank.

    The norms were computed inside that backward, so this reads no gradient and never waits. They
    describe that one backward: not what has accumulated in `.grad`, and before any unscaling.

    >>> model = torch.nn.Linear(4, 1)
    >>> compiled = torch.compile(model, backend=guarded.backend(inner="aot_eager"))
    >>> compiled(torch.ones(4)).backward()
    >>> {name: round(norm.item(), 6) for name, norm in sorted(guarded.backward_norms().items())}
    {'bias': 1.0, 'weight': 2.0}
    """
    norms: Norms | None = core.runtime.norms
    if norms is None:
        raise RuntimeError("backward_norms: no backward of a guarded graph has run yet")
    by_weight = norms.by_weight()
    roots = {root: None for found in by_weight.values() for root in names.roots(found[0].run)}
    known = {id(p): (names.plain(n), p) for r in reversed(roots) for n, p in r.named_parameters()}
    result: dict[str, Tensor] = {}
    for key, (first, *more) in by_weight.items():
        name, parameter = known.get(key) or (names.argument_name(first.run, first.argument), None)
        if name in result:
            raise RuntimeError(
                f"backward_norms: two parameters are called {name!r}; "
                "call guarded.register(model) on a module that holds both"
            )
        if not more and (is_distributed() or key not in norms.summed):
            result[name] = first.vector[first.position]
            continue
        # The norm of a sum does not follow from the norms of its terms.
        if parameter is None or is_distributed() or not norms.is_untouched(parameter):
            raise RuntimeError(
                f"backward_norms: the gradient of {name!r} is a sum from several graphs, or from "
                "eager code too, and `.grad` no longer holds just that; use guarded.grad_norm"
            )
        result[name] = readings.pack([readings.norm(parameter.grad)])[0]
    return result
