"""Probe the leaf gradients of a backward that passes through instrumented graphs."""

import functools
from collections.abc import Sequence

from torch import Tensor, nn

from guarded.compiler import dispatch, engine, frames
from guarded.frontends.anomaly.leaves import LeafHooks
from guarded.frontends.traced.explaining import explain_gradients
from guarded.frontends.traced.replay import Circumstances, Passage
from guarded.passes import readings
from guarded.records.allowance import charge
from guarded.records.memory import Kept
from guarded.records.record import Record
from guarded.records.verdict import reads_at_once
from guarded.runtime import backward, core, eager


class _HookedBackward:
    """A whole backward, with those that reentrant checkpoints nest in it."""

    def __init__(self) -> None:
        self.hooks = LeafHooks(self.read)
        self.passed: list[Passage] = []  # one for each forward that it went through, in its order
        self.readings: list[Tensor | None] = []  # one for each of `hooks.leaves`
        self.weight: Tensor | None = None

    def is_running(self) -> bool:
        """False once an error has ended it."""
        return engine.backward_id() == self.hooks.number or frames.is_nested_backward()

    def read(self, leaf: Tensor, gradient: Tensor) -> None:
        if not self.is_running():
            self.hooks.remove()
            return
        if isinstance(leaf, nn.Parameter) and self.passed:
            self.weight = leaf
        with dispatch.unobserved():
            parts = [readings.norm(part) for part in dispatch.dense_parts(gradient)]
            self.readings.append(readings.peak(parts))


class _Open(dict[int, _HookedBackward]):
    """Those that are under way, by the thread of their forward."""


def join(thread: int) -> _HookedBackward:
    """Probe the leaves that lie upstream of the autograd node that is running."""
    current = core.runtime.part(_Open).get(thread)
    if current is None or not current.is_running():
        close_abandoned(thread)
        current = core.runtime.part(_Open)[thread] = _HookedBackward()
        engine.queue_callback(functools.partial(_end, thread, current))
        backward.join()
    current.hooks.follow(parameters_only=frames.is_nested_backward())
    return current


def close_abandoned(thread: int) -> None:
    if (abandoned := core.runtime.part(_Open).pop(thread, None)) is not None:
        abandoned.hooks.remove()


def enter(run: Record, how: Circumstances, tangents: Sequence[Tensor | None]) -> None:
    run.went_back = True
    run.step.finished = True
    size = sum(value.numel() * value.element_size() for value in tangents if value is not None)
    memory = [Kept(list(tangents), size)] if run.memory else []
    if (limit := run.program.options.replay_bytes) is not None:
        charge(limit, run.step, memory)
    for kept in memory:  # copies, since autograd and compilers use this memory again
        kept.copy(range(len(tangents)))
    join(run.step.thread).passed.append((run, how, memory))


@frames.never_traced
def _end(thread: int, current: _HookedBackward) -> None:
    core.runtime.part(_Open).pop(thread, None)
    current.hooks.remove()
    if not current.passed:
        return
    forwards = [run for run, _, _ in reversed(current.passed)]
    explain = functools.partial(explain_gradients, current.passed)
    with dispatch.unobserved():
        vector = readings.pack(current.readings)
        record = eager.probe_gradients(
            current.hooks.leaves, forwards[-1], vector, companions=forwards, explain=explain
        )
    if not reads_at_once(vector.device):
        for run, _, tangents in current.passed:
            charge(run.program.options.replay_bytes, run.step, tangents, run.memory)
    whole = backward.join()
    whole.records.append(record)
    whole.weight, whole.accumulates = current.weight, current.hooks.accumulates
