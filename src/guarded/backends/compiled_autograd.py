"""Judge the gradients of a backward that compiled autograd runs in a graph of its own.

Nothing says which values of that graph are gradients, so they are read from `.grad` afterwards.
"""

import dataclasses
import math
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from guarded.blame import advice, names
from guarded.compiler import frames
from guarded.fault import Fault, kind_of
from guarded.passes import readings
from guarded.passes.plan import Probe, Role
from guarded.passes.values import static_numel
from guarded.records.record import Batch, Run, Sink, run_of
from guarded.records.verdict import Verdict
from guarded.runtime import eager, pending

_NOTE = "not exact: compiled autograd ran this backward; turn it off to get the operator and line"


class _Thread(threading.local):
    taken: Sequence["weakref.ref[Run]"] = ()  # the forwards of the backward that is under way


_thread = _Thread()


@dataclasses.dataclass(eq=False, kw_only=True)
class _Gradients(Run):
    forwards: Sequence[Run]

    def cause(self, batch: Batch, probe: Probe, value: float) -> Sink:
        """A loss that was non-finite already can be followed back to its birth."""
        for run in self.forwards:
            for other, reading in run.readings() if run.is_unusual() else ():
                is_number = static_numel(run.program.nodes[other.node]) == 1
                if other.role is Role.RESULT and is_number and not math.isfinite(reading):
                    return run, other, reading
        return self, probe, value

    def own_fault(self) -> Fault:
        assert self.forward is not None
        sinks = list(self.sinks())
        leaf = self.forward.state[sinks[0][0].subject]
        name = names.parameter_name(self, leaf) or names.unnamed(leaf)
        rows = ("reached", advice.gradients_reached(name, len(sinks))), ("note", _NOTE)
        return Fault("backward", kind_of(sum(value for _, value in sinks)), details=rows)


@frames.never_traced
def take_over(node: Any) -> None:
    """Compiled autograd is about to run the backward of this node."""
    forward = run_of(node)
    if forward is not None:
        forward.had_backward = forward.step.finished = True
        forward.accumulates = bool(_with_gradients([forward]))
        _thread.taken = [*(known for known in _thread.taken if known()), weakref.ref(forward)]
    warn()


def warn() -> None:
    warnings.warn(
        "guarded: compiled autograd runs this backward in a graph of its own, so a fault in it has "
        "no operator or line. It is found in `.grad` if guarded compiles that graph too, and by "
        "guarded.protect(optimizer) in any case",
        RuntimeWarning,
        stacklevel=1,
    )


def around_backward(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo sets `.grad` after the graph, so wait for the end of the call that it is in."""

    @frames.never_traced
    def guarded_backward(*arguments: Any) -> Any:
        results = compiled(*arguments)
        if (call := frames.innermost_compiled_call()) is not None:
            handling = sys.exc_info()[1]
            frames.on_return(call, lambda: _judge(failed=sys.exc_info()[1] is not handling))
        return results

    return guarded_backward


def _judge(failed: bool) -> None:
    forwards = [run for known in _thread.taken if (run := known()) is not None]
    _thread.taken = ()
    leaves = _with_gradients(forwards)
    if not leaves:
        return
    first = forwards[0]
    program, holder = eager.stand_in_for_backward(first, leaves)
    program.uses_float16 |= any(run.program.uses_float16 for run in forwards)
    verdict = Verdict(readings.pack([readings.peak(leaf.grad) for leaf in leaves]))
    run = _Gradients(program, first.step, None, holder, verdict, forwards=forwards)
    pending.submit(Batch([run], backward=True, accumulates=any(f.accumulates for f in forwards)))
    if not failed:
        pending.safe_point(first.step.thread)


def _with_gradients(forwards: Sequence[Run]) -> list[Tensor]:
    state = {id(value): value for run in forwards for value in run.state}
    leaves = (value for value in state.values() if isinstance(value, Tensor) and value.is_leaf)
    return [leaf for leaf in leaves if leaf.requires_grad and leaf.grad is not None]
