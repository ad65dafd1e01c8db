"""The gradient norms that the last backward computed on the way, and when they can be trusted."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.blame import names
from guarded.compiler.private import version_of
from guarded.passes import readings
from guarded.passes.plan import Role
from guarded.ranks import is_distributed
from guarded.records.record import Record

_DENSE = (torch.nn.Parameter, Tensor)
_MOST_REMEMBERED = 4096


@dataclasses.dataclass
class Norms:
    """Holds no parameter alive: records appear here without their tensors, parameters by id.

    A stamp tells whether `.grad` is the graph's own output. Taking one for each parameter costs
    host time, so it is done only on a model's first backward, for as long as that shows a gradient
    with several sources, and once anyone has asked for the norms.
    """

    parts: list[tuple[Any, ...]]
    stamps: dict[int, tuple[bool, int, int]]  # was the output; address; version

    @functools.cached_property
    def runs(self) -> list[tuple[Record, list[int]]]:
        """Each with the id of the leaf at each argument."""
        return [
            (Record(program, call, found, [], Record(half, call, None, [], module=module)), ids)
            for program, half, call, module, found, ids in self.parts
        ]

    def positions(self) -> dict[int, list[tuple[Record, int]]]:
        """By id of a leaf: the readings that hold a norm of a gradient for it."""
        _want_stamps()
        found: dict[int, list[tuple[Record, int]]] = {}
        for run, leaves in self.runs:
            for position, probe in enumerate(run.program.probes):
                if probe.role is Role.GRADIENT and leaves[probe.subject] != id(None):
                    found.setdefault(leaves[probe.subject], []).append((run, position))
        return found


latest: Norms | None = None
plain: dict[tuple[int, int], object] = {}  # by program and id of a weight: needs no more stamps
_wanted = False


def _want_stamps() -> None:
    global _wanted
    _wanted = True
    plain.clear()


def note(record: Record, outputs: Sequence[Any], notes: list[Any]) -> None:
    """For each leaf with no gradient yet: the address and version of the one made for it."""
    assert record.forward is not None
    state, made = record.forward.state, []
    for argument, position in record.program.gradient_positions:
        leaf, gradient = state[argument], outputs[position]
        if leaf is not None and leaf.grad is None:
            is_dense = type(leaf) in _DENSE and gradient.layout is torch.strided
            made.append((leaf, (gradient.data_ptr(), version_of(gradient)) if is_dense else None))
    notes.append((record.program, state[record.program.sample_leaf], made))  # type: ignore[index]


def remember(records: list[Record], notes: list[Any]) -> None:
    """Of a backward that has just ended."""
    global latest
    parts = []
    for record in records:
        if record.program.gradient_positions and (half := record.forward) is not None:
            ids = list(map(id, half.state))
            parts.append(
                (record.program, half.program, half.call, half.module, record.readings, ids)
            )
    latest = norms = Norms(parts, {})
    for program, sample, made in notes:
        shared = False
        for leaf, stamp in made:
            if type(gradient := leaf.grad) is Tensor and gradient.layout is torch.strided:
                now = gradient.data_ptr(), version_of(gradient)
                shared |= now != stamp
                norms.stamps[id(leaf)] = (now == stamp, *now)
        if not _wanted and (not shared or is_distributed()):  # DDP copies every gradient
            if len(plain) > _MOST_REMEMBERED:
                plain.clear()
            key = program.key, id(sample) if program.has_weights else 0
            forget_it = functools.partial(plain.pop, key)  # its id may come to mean another
            plain[key] = weakref.ref(sample, forget_it) if key[1] and sample is not None else None


def forget() -> None:
    global latest, _wanted
    latest, _wanted = None, False
    plain.clear()


def is_untouched(norms: Norms, parameter: Tensor) -> bool:
    """Whether `.grad` shows no change since the backward ended. Not every change shows."""
    stamp, gradient = norms.stamps.get(id(parameter)), parameter.grad
    if stamp is None or type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return False
    return stamp[1:] == (gradient.data_ptr(), version_of(gradient))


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
    norms = latest
    if norms is None:
        raise RuntimeError("backward_norms: no backward of a guarded graph has run yet")
    known = {
        id(parameter): (names.plain(name), parameter)
        for run, _ in norms.runs
        for root in reversed(names.roots(run))
        for name, parameter in root.named_parameters()
    }
    result: dict[str, Tensor] = {}
    for key, found in norms.positions().items():
        run, position = found[0]
        assert run.forward is not None
        assert run.readings is not None
        index = run.program.probes[position].subject
        if key not in known and not run.forward.program.arguments[index].is_state:
            continue  # an input that requires grad
        name, parameter = known.get(key) or (names.argument_name(run.forward, index), None)
        if name in result:
            raise RuntimeError(
                f"backward_norms: two parameters are called {name!r}; "
                "call guarded.register(model) on a module that holds both"
            )
        is_output = is_distributed() or norms.stamps.get(key, (True,))[0]
        if len(found) == 1 and is_output:
            result[name] = run.readings.vector[position]
            continue
        # The norm of a sum does not follow from the norms of its terms.
        if parameter is None or is_distributed() or not is_untouched(norms, parameter):
            raise RuntimeError(
                f"backward_norms: the gradient of {name!r} is a sum from several graphs, or from "
                "eager code too, and `.grad` no longer holds just that; use guarded.grad_norm"
            )
        result[name] = readings.pack([readings.norm(parameter.grad)])[0]
    return result
