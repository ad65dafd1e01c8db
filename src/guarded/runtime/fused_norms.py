"""The gradient norms that the last backward computed on the way, and when they can be trusted."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.blame import names
from guarded.compiler import private
from guarded.passes import readings
from guarded.passes.plan import Role
from guarded.ranks import is_distributed
from guarded.records.record import Run

_DENSE = (torch.nn.Parameter, Tensor)
_ADDED_TO = -1  # `.grad` was there before the backward
_OTHER = -2  # `.grad` is not the graph's output: it was copied, or other code contributed


class Norms:
    """Holds no parameter alive: runs appear here without their tensors, parameters by id.

    A stamp tells whether `.grad` is the graph's own output. Taking one for each parameter costs
    host time, so it is done only on the first backwards of a graph, for as long as they show a
    gradient with several sources, and once anyone has asked for the norms.
    """

    def __init__(self) -> None:
        self.records: list[tuple[Any, ...]] = []
        self.stamps: dict[int, tuple[bool, int, int]] = {}  # was the output; address; version
        self.accumulated: set[int] = set()

    @functools.cached_property
    def runs(self) -> list[tuple[Run, list[int]]]:
        """Each with the id of the leaf at each argument."""
        return [
            (
                Run(program, step, None, Run(half, step, None, module=module, root=root), verdict),
                ids,
            )
            for program, half, step, module, root, verdict, ids in self.records
        ]

    def positions(self) -> dict[int, list[tuple[Run, int]]]:
        """By id of a leaf: the readings that hold a norm of a gradient for it."""
        global _wanted
        _wanted = True
        found: dict[int, list[tuple[Run, int]]] = {}
        for run, leaves in self.runs:
            for position, probe in enumerate(run.program.probes):
                if probe.role is Role.GRADIENT and leaves[probe.subject] != id(None):
                    found.setdefault(leaves[probe.subject], []).append((run, position))
        return found


latest: Norms | None = None
_wanted = False


def note(run: Run, outputs: Sequence[Any]) -> None:
    """For each leaf: its argument, and the address and version of the gradient made for it."""
    assert run.forward is not None
    program, state = run.program, run.forward.state
    if not _wanted and not program.backwards_to_stamp:
        leaf = None if program.sample_leaf is None else state[program.sample_leaf]
        run.accumulates = leaf is not None and leaf.grad is not None
        return
    found = run.gradients = []
    for argument, position in program.gradient_positions:
        leaf, gradient = state[argument], outputs[position]
        if leaf is not None:
            if leaf.grad is not None:
                run.accumulates = True
                found.append((argument, _ADDED_TO, 0))
            elif type(leaf) not in _DENSE or gradient.layout is not torch.strided:
                found.append((argument, _OTHER, 0))
            else:
                found.append((argument, gradient.data_ptr(), private.version_of(gradient)))


def remember(runs: list[Run]) -> bool:
    """Note a backward that has just ended. Returns whether it added to earlier gradients."""
    global latest
    norms, accumulates = Norms(), False
    for run in runs:
        forward = run.forward
        if forward is None or not run.program.gradient_positions:
            continue
        accumulates |= run.accumulates
        ids = list(map(id, forward.state))
        norms.records.append(
            (run.program, forward.program, run.step, forward.module, forward.root, run.verdict, ids)
        )
        if run.gradients:
            _stamp(norms, run, forward.state)
    latest = norms
    return accumulates


def _stamp(norms: Norms, run: Run, state: Sequence[Any]) -> None:
    shared = False
    for argument, address, version in run.gradients:
        leaf = state[argument]
        gradient = leaf.grad
        if address == _ADDED_TO:
            norms.accumulated.add(id(leaf))
        elif type(gradient) is Tensor and gradient.layout is torch.strided:
            now = gradient.data_ptr(), private.version_of(gradient)
            shared |= now != (address, version)
            norms.stamps[id(leaf)] = (now == (address, version), *now)
    program = run.program
    keeps_on = shared and not is_distributed()  # DDP copies every gradient
    program.backwards_to_stamp = math.inf if keeps_on else max(program.backwards_to_stamp - 1, 0)


def forget() -> None:
    global latest, _wanted
    latest, _wanted = None, False


def is_untouched(norms: Norms, parameter: Tensor) -> bool:
    """Whether `.grad` shows no change since the backward ended. Not every change shows."""
    global _wanted
    _wanted = True
    stamp, gradient = norms.stamps.get(id(parameter)), parameter.grad
    if stamp is None or type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return False
    return stamp[1:] == (gradient.data_ptr(), private.version_of(gradient))


def backward_norms() -> dict[str, Tensor]:
    """The 2-norm of each parameter's gradient in the last compiled backward, on this rank.

    The norms were computed inside that backward, so this reads no gradient and never waits. They
    describe that one backward: not what has accumulated in `.grad`, and before any unscaling.

    >>> model = torch.nn.Linear(4, 1)
    >>> compiled = torch.compile(model, backend=guarded.backend(inner="aot_eager"))
    >>> compiled(torch.ones(4)).backward()
    >>> {name: norm.item() for name, norm in sorted(guarded.backward_norms().items())}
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
        assert run.verdict is not None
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
            result[name] = run.verdict.vector[position]
            continue
        # The norm of a sum does not follow from the norms of its terms.
        if parameter is None or is_distributed() or not is_untouched(norms, parameter):
            raise RuntimeError(
                f"backward_norms: the gradient of {name!r} is a sum from several graphs, or from "
                "eager code too, and `.grad` no longer holds just that; use guarded.grad_norm"
            )
        result[name] = readings.pack([readings.norm(parameter.grad)])[0]
    return result
