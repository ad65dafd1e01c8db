"""Judge the gradients of a backward that compiled autograd runs in a graph of its own.

Nothing says which values of that graph are gradients, so they are read from `.grad` afterwards.
"""

import math
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from guarded.blame import advice, names
from guarded.blame.finding import Finding
from guarded.compiler import frames
from guarded.fault import kind_of
from guarded.passes.plan import Role
from guarded.passes.values import static_numel
from guarded.records.entry import Entry
from guarded.records.record import Record, Sink, record_of
from guarded.runtime import backward, core, eager, pending
from guarded.runtime.backward import Backward

_CAVEAT = "compiled autograd ran this backward; turn it off to get the operator and line"


class _Taken(threading.local):
    forwards: Sequence["weakref.ref[Record]"] = ()  # of the backward that is under way
    whole: Backward | None = None


def _cause(entry: Entry, sink: Sink) -> Sink:
    """A loss that was non-finite already can be followed back to its birth."""
    for run in sink[0].companions:
        for probe, reading in run.probed() if run.is_unusual() else ():
            is_number = static_numel(run.program.nodes[probe.node]) == 1
            if probe.role is Role.RESULT and is_number and not math.isfinite(reading):
                return run, probe, reading
    return sink


def _explain(entry: Entry, sink: Sink) -> Finding:
    gradients = sink[0]
    sinks, leaf = entry.sinks(gradients), gradients.state[sink[1].subject]
    name = names.parameter_name(gradients, leaf) or names.unnamed(leaf)
    kind = kind_of(sum(value for _, _, value in sinks))
    return Finding(
        "backward", kind, reached=advice.gradients_reached(name, len(sinks)), caveat=_CAVEAT
    )


@frames.never_traced
def take_over(node: Any) -> None:
    """Compiled autograd is about to run the backward of this node."""
    forward = record_of(node)
    if forward is not None:
        forward.went_back = forward.step.finished = True
        forward.losses = forward.losses or (*forward.finals,)  # it runs none of our hooks
        taken = core.runtime.part(_Taken)
        forwards = [known for known in taken.forwards if known()]
        if not forwards or taken.whole is None:
            backward.notice_cleared_gradients(zeroed_too=True)
            taken.whole = Backward(retained=False)
        for weight in _leaves([forward])[:1]:
            taken.whole.reach(weight)
        taken.forwards = [*forwards, weakref.ref(forward)]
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
    taken = core.runtime.part(_Taken)
    forwards = [run for known in taken.forwards if (run := known()) is not None]
    whole, taken.forwards, taken.whole = taken.whole, (), None
    leaves = [leaf for leaf in _leaves(forwards) if leaf.grad is not None]
    if whole is None or not leaves:
        return
    whole.records.append(
        eager.probe_gradients(
            leaves, forwards[0], companions=forwards, cause=_cause, explain=_explain
        )
    )
    entry = backward.submit(whole)
    if not failed:
        pending.safe_point(entry.thread, just_ended=entry)


def _leaves(forwards: Sequence[Record]) -> list[Tensor]:
    state = {id(value): value for run in forwards for value in run.state}
    leaves = (value for value in state.values() if isinstance(value, Tensor) and value.is_leaf)
    return [leaf for leaf in leaves if leaf.requires_grad]
