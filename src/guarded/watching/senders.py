"""Where blame starts for the gradients that came back to a watched module."""

from guarded.passes.plan import Probe, Role
from guarded.records.entry import Entry
from guarded.records.record import Record, Sink, eager_nodes


def sender(outputs: int, entry: Entry, sink: Sink) -> Sink:
    """If a guarded graph sent the gradient, blame can go on inside that graph."""
    entering, probe, _ = sink
    for run in entry.records[: entry.records.index(entering)] if probe.subject < outputs else ():
        for index in run.fired():
            if _came_through(run, run.program.probes[index], entering):
                return run, run.program.probes[index], run.readings.read()[index]  # type: ignore[union-attr]
    return sink


def _came_through(run: Record, probe: Probe, entering: Record) -> bool:
    link = run.forward.links.get(probe.subject) if run.forward else None
    if probe.role is not Role.GRADIENT or link is None or link.grad_fn is None:
        return False
    nodes = eager_nodes(link.grad_fn)
    return any(getattr(node, "watched_run", None) is entering.forward for node in nodes)
