"""Say which results of a compiled call are its losses, or else its final results."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import engine, frames
from guarded.passes.values import can_be_non_finite
from guarded.records.outputs import holds_a_nan, tensors_of_result
from guarded.records.record import Record
from guarded.runtime import eager


def declare(records: list[Record], result: Any) -> bool:
    """Returns whether a backward may follow. A result that eager code has made gains a record."""
    values = _surviving(records) if result is frames.UNKNOWN else tensors_of_result(result)
    trained = [value for value in values if value.requires_grad]
    if not trained:
        _declare_finals(records, values, result)
        return any(record.program.trains and not record.went_back for record in records)
    if numbers := [value for value in trained if value.numel() == 1 and not value.is_meta]:
        records[-1].step.finished = True
        _declare_losses(records, numbers, has_rivals=len(trained) > 1)
    return True


def are_its_own(record: Record, result: Any) -> bool:
    """Whether a call with one graph has returned that graph's results, and has no eager code."""
    if result is frames.UNKNOWN:
        return record.program.trains
    outputs = [reference() for reference in record.outputs if reference is not None]
    returned = tensors_of_result(result)
    if not record.program.trains:  # a number on the host may be a NaN, which only a look shows
        are_tensors = bool(outputs) and len(outputs) == len(record.outputs)
        return are_tensors and {*map(id, outputs)} == {*map(id, returned)}
    # A graph also returns what the code has stored in an attribute or freed, which is no result.
    made = {id(value) for value in outputs if value is None or value.requires_grad}
    return bool(made) and made == {id(value) for value in returned if value.requires_grad}


def declare_recomputed(records: list[Record], result: Any) -> None:
    """A reentrant checkpoint's first pass has no gradients, so only this one can show its loss."""
    for value in _surviving(records) if result is frames.UNKNOWN else tensors_of_result(result):
        if value.grad_fn is not None and value.numel() == 1:
            for record, index in _places_of(records, value):
                _await_use(record, index, value)


def note_numbers(record: Record) -> None:
    """Of a graph whose call has not ended: a backward may have started from one of them."""
    outputs = ((i, record.outputs[i]) for i in record.program.probed_results if record.outputs)
    for index, reference in outputs:
        value = None if reference is None else reference()
        if value is not None and value.grad_fn is not None and value.numel() == 1:
            record.numbers = {**record.numbers, engine.edge_of(value): index}


def _declare_losses(records: list[Record], numbers: list[Tensor], has_rivals: bool) -> None:
    """Beside other results, a number is a loss only once a backward has brought it a gradient."""
    places = [(value, *_place_of(records, value)) for value in numbers]
    known = [(record, i) for _, record, i in places if i in record.program.loss_results]
    for value, record, index in places:
        if value.grad_fn is not None:
            record.numbers = {**record.numbers, engine.edge_of(value): index}
        if not has_rivals or value.grad_fn is None:
            record.losses = (*record.losses, index)
            continue
        _await_use(record, index, value)
        if (record, index) in known or not known:  # for the case that no backward comes
            record.finals = (*record.finals, index)


def _await_use(record: Record, index: int, value: Any) -> None:
    hook = functools.partial(_note_use, weakref.ref(record), index, value.output_nr)
    value.grad_fn.register_prehook(hook)


@frames.never_traced
def _note_use(reference: Any, index: int, position: int, gradients: Sequence[Any]) -> None:
    if torch.compiler.is_compiling():  # compiled autograd
        return
    if gradients[position] is not None and (record := reference()) is not None:
        record.losses = (*record.losses, index)


def _declare_finals(records: list[Record], values: list[Tensor], result: Any) -> None:
    if result is not frames.UNKNOWN:
        values = _without_figures(records, values, result)
    for value in values:
        if next(_places_of(records, value), None) or (
            can_be_non_finite(value) and not value.is_meta
        ):
            record, index = _place_of(records, value)
            record.finals = (*record.finals, *{index} - record.program.ratios)
    if type(result) is not Tensor and holds_a_nan(result):
        for record in records:
            record.finals = [*record.program.probed_results - record.program.ratios]
    elif not values and result is not None:  # as a token or an image on the host
        for record in records:
            record.finals = record.program.hiding


def _without_figures(records: list[Record], values: list[Tensor], result: Any) -> list[Tensor]:
    """In an evaluation, the numbers and vectors beside one of torch's losses are only logged.

    The first result and one named "loss" stay, since a loss may also be written by hand.
    """
    losses = [
        value
        for value in values
        if any(index in run.program.loss_results for run, index in _places_of(records, value))
    ]
    if not losses:
        return values
    losses.append(result.get("loss") if isinstance(result, dict) else values[0])  # type: ignore[arg-type]
    return [value for value in values if value.dim() > 1 or any(value is v for v in losses)]


def _places_of(records: list[Record], value: Tensor) -> Iterator[tuple[Record, int]]:
    """The probed results of graphs that are this very tensor, the latest first."""
    reference = weakref.ref(value)
    for record in reversed(records):
        for index in record.program.probed_results if record.outputs else ():
            if record.outputs[index] is reference:
                yield record, index


def _place_of(records: list[Record], value: Tensor) -> tuple[Record, int]:
    if (place := next(_places_of(records, value), None)) is not None:
        return place
    last = records[-1]
    records.append(eager.probe_value(value, last.call, last.program.options, "result", last.module))
    return records[-1], 0


def _surviving(records: list[Record]) -> list[Tensor]:
    """Where torch does not show a call's result: the outputs that the user's code still holds."""
    ours = [id(value) for record in records for kept in record.memory for value in kept.held]
    references = [r for record in records[:-1] for r in record.outputs if r]
    references = [r for r in references if frames.is_held(r, ours.count(id(r())))]
    references += filter(None, records[-1].outputs)
    values = [value for reference in references if (value := reference()) is not None]
    # `self.total += x` hands the buffer back, to be stored again.
    state = {id(v) for record in records if record.program.signature.updates for v in record.state}
    return [value for value in values if id(value) not in state]
