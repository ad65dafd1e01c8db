"""Decide on the device whether a step is taken, and by how much its gradients are scaled."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.optim import layouts, sharing
from guarded.optim.clipping import excess, is_non_finite
from guarded.optim.evidence import NEVER, Evidence, Sign
from guarded.optim.ownership import Holdings
from guarded.optim.reuse import reusable_norms
from guarded.optim.settings import Settings
from guarded.passes.readings import widest_dtype
from guarded.ranks import has_peers
from guarded.records.record import Batch
from guarded.records.verdict import Verdict
from guarded.runtime import norms
from guarded.runtime.loss_scaling import PATIENCE


class Scaling(NamedTuple):
    """What is known of a loss scale in one step."""

    assumed: bool = False
    in_gradients: Tensor | None = None  # the scale, if they have not been unscaled
    scale: Tensor | None = None


class Outcome(NamedTuple):
    """The head of a step's verdict. The reduced tickets follow, then each gradient's norm."""

    norm: Any
    clip: Any
    skipped: Any  # so far
    in_a_row: Any
    faults: Any  # steps so far that the device took for faults
    skip: Any
    bad: Any  # a step that is skipped but not bad was held
    suspect: Any  # bad, and maybe not by overflow alone
    certain: Any  # bad, and not by overflow alone


_HEAD = len(Outcome._fields)


@dataclasses.dataclass
class Decision:
    verdict: Verdict
    skip: Tensor
    divisor: Tensor | None
    parameters: list[Tensor]  # those with a gradient, in the order of their norms
    batches: list[Batch]
    group: Any  # of the ranks that share it

    def outcome(self) -> Outcome:
        """Waits unless the verdict has arrived. So do `tickets` and `norms`."""
        return Outcome(*self.verdict.values()[:_HEAD])

    def tickets(self) -> list[float]:
        values = self.verdict.values()
        return values[_HEAD : len(values) - len(self.parameters)]

    def norms(self) -> list[float]:
        values = self.verdict.values()
        return values[len(values) - len(self.parameters) :]


class Decider:
    """Holds the counts that live on the device."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._laid_out: list[Tensor] | None = None
        self._layout: layouts.Layout | None = None
        self._evidence = Evidence(shared=False)
        self.restart(0, 0)

    def restart(self, skipped: int, in_a_row: int) -> None:
        self.head = torch.tensor([0, 1, skipped, in_a_row, 0, 0, 0, 0, 0], dtype=torch.float64)

    def commit(self, decision: Decision) -> None:
        self.head = decision.verdict.vector

    def decide(
        self, settings: Settings, batches: list[Batch], scaling: Scaling, faults_seen: int
    ) -> Decision:
        parameters = self._holdings.refresh()
        layout = self._layout_for(parameters, settings)
        device = norms.main_device(parameters)
        if layout is not None:
            device = sharing.collective_device(layout.group, device)
            layouts.reduce_partial(parameters)
        if self.head.device != device:
            self.head = self.head.to(device, widest_dtype(device), non_blocking=self.head.is_cpu)
        counts = self.head[2:5]
        _, in_a_row, faults = counts.unbind()

        each, judged = self._norms(settings, batches, scaling, device)
        seen = self._evidence.first_seen(batches, self._holdings.ids, scaling.assumed, device)
        signs = None if seen is None else (seen < NEVER).unbind()
        stop = None if signs is None else signs[Sign.STOP]
        held = faults > faults_seen if settings.on_fault == "raise" else None
        certain = suspect = None  # without a scale, every bad step is both
        if scaling.assumed:
            certain = suspect = _is_incurable(in_a_row, scaling.scale)
            if signs is not None:
                certain = certain | signs[Sign.CERTAIN]
                suspect = certain | signs[Sign.NAN_RESULT]

        tickets = []
        if layout is None:
            narrow = norms.are_narrow(judged)
            total = norms.total_of(each, settings.norm_type, narrow)
        else:
            no = torch.zeros((), dtype=torch.bool, device=device)
            flags = [no if flag is None else flag for flag in (stop, held)]
            flags += [~no if flag is None else flag for flag in (certain, suspect)]
            places = {id(parameter): index for index, parameter in enumerate(parameters)}
            copies = [layout.copies(places[id(p)], p.grad) for p in judged]  # type: ignore[arg-type]
            claims = sharing.tickets(_claims(each, seen, no), layout.group)
            extras = torch.cat([torch.stack(flags), claims])
            total, extras = sharing.share(each, copies, settings.norm_type, layout.group, extras)
            stop, held, certain, suspect = (extras[:4] > 0).unbind()
            tickets = [extras[4:]]

        non_finite = is_non_finite(total)
        bad = non_finite if stop is None else stop | non_finite
        skip = bad if held is None else bad | held
        certain, suspect = (bad if flag is None else bad & flag for flag in (certain, suspect))
        divisor = scaling.in_gradients
        if settings.max_norm is None:
            clip = torch.ones_like(total)
        else:
            over = excess(total, settings.max_norm, non_finite)
            clip, divisor = over.reciprocal(), over if divisor is None else divisor * over
        # On a GPU each operator is a launch, and a `cat` of several dtypes is one for each part.
        marks = torch.stack([skip, bad, suspect, certain]).to(total.dtype)
        skipped, in_a_row, faults = (counts + marks[:3]).split(1)
        head = [total[None], clip[None], skipped, in_a_row * bad, faults, marks]
        verdict = Verdict(torch.cat([*head, *tickets, each]))
        return Decision(verdict, skip, divisor, judged, batches, layout and layout.group)

    def _layout_for(self, parameters: list[Tensor], settings: Settings) -> layouts.Layout | None:
        if parameters is not self._laid_out:
            self._layout = layouts.find_layout(
                parameters, settings.process_group, settings.model, settings.replicated
            )
            self._laid_out, self._evidence = parameters, Evidence(shared=self._layout is not None)
        return self._layout

    def _norms(
        self, settings: Settings, batches: Sequence[Batch], scaling: Scaling, device: torch.device
    ) -> tuple[Tensor, list[Tensor]]:
        """The unscaled norm of each gradient, and the parameters in that order."""
        fresh = [p for p in self._holdings.parameters if p.grad is not None]
        reused: list[Tensor] = []
        known = None
        maybe_unscaled = scaling.assumed and scaling.in_gradients is None
        reuses = settings.reuse_norm and settings.norm_type == 2
        if reuses and not maybe_unscaled and not has_peers():
            known, reused, fresh = reusable_norms(fresh, batches, device)
        each = norms.norms_of([p.grad for p in fresh], settings.norm_type, device)  # type: ignore[misc]
        if known is not None:
            each = torch.cat([known, each]) if fresh else known
        if scaling.in_gradients is not None:
            each = each / scaling.in_gradients.to(device, non_blocking=device.type != "cpu")
        return each, [*reused, *fresh]


def _is_incurable(in_a_row: Tensor, scale: Tensor | None) -> Tensor:
    """Whether one more bad step outlasts what lowering the scale could cure."""
    long = in_a_row >= PATIENCE
    return long if scale is None else long & (scale.to(in_a_row.device) <= 1)


def _claims(each: Tensor, seen: Tensor | None, no: Tensor) -> Tensor:
    has = is_non_finite(each).any()
    if seen is None:
        return torch.stack([has, no, no])
    made = seen[Sign.OWN] < seen[Sign.RECEIVED]
    return torch.stack([has, made, made & (seen[Sign.FORWARD] < NEVER)])
