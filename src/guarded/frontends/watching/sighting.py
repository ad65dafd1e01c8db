"""What the probes around one call of a watched module say about a fault."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from guarded.blame import names
from guarded.blame.advice import LOOK_INSIDE, SOME_GRADIENT
from guarded.blame.finding import Finding
from guarded.fault import Kind, kind_of
from guarded.frontends.watching.features import Features
from guarded.passes import readings
from guarded.passes.plan import Probe, Role
from guarded.records.ends import End, is_fault
from guarded.records.entry import Entry
from guarded.records.program import Place, Program
from guarded.records.record import Record, Sink, eager_nodes
from guarded.records.verdict import Readings
from guarded.runtime import core

_MOST_FEATURES_SHOWN = 8

Found = dict[str, Kind]


class ReadingsOf(Readings):
    """Those of a record, which it does not keep alive."""

    def __init__(self, record: Record) -> None:
        super().__init__(record.vector)
        self.stream, self._record = record.stream, weakref.ref(record)

    def read(self) -> list[float]:
        return super().read() if (record := self._record()) is None else record.read()


@dataclasses.dataclass(eq=False)
class Sighting:
    """What one call showed. It holds no tensor but its readings, so its step may keep it."""

    module: "weakref.ref[nn.Module]"
    root: "weakref.ref[nn.Module] | None"
    place: Place | None
    program: Program
    features: Sequence[Features]  # of each output
    inputs: Sequence[str]
    computed: frozenset[str]  # the inputs that are not data
    forward: Readings  # the outputs, then the inputs
    stops: bool
    backward: Readings | None = None  # the gradients of the outputs, `used`, `elsewhere`, a rank

    @functools.cached_property
    def outputs(self) -> Sequence[str]:
        return [name for features in self.features for name in features.names]

    @property
    def used(self) -> int:
        """The reading that is NaN if a non-finite output took a gradient, so was not masked."""
        return len(self.outputs)

    @property
    def elsewhere(self) -> int:
        """The reading that is Inf if only other ranks saw a fault. The lowest of them follows."""
        return len(self.outputs) + 1

    def sender(self, entry: Entry, sink: Sink) -> Sink:
        """If a guarded graph sent the gradient, blame can go on inside that graph."""
        entering, probe, _ = sink
        earlier = entry.records[: entry.records.index(entering)]
        for run in earlier if probe.subject < len(self.outputs) else ():
            for other, reading in run.probed():
                if not math.isfinite(reading) and _came_through(run, other, entering):
                    return run, other, reading
        return sink

    def explain(self, entry: Entry, sink: Sink) -> Finding:
        """The fault, where no graph can say more."""
        if self.backward is None:
            return self._born_here("the result")
        gradients = self._bad_gradients()
        if not gradients and not self._outputs_mattered("nan"):
            return self._here("outside", "nan", why="the report of that rank has the blame")
        why = f"the gradient was born in eager code after this module; {LOOK_INSIDE}"
        return self._here("outside", _worst(gradients), tensor=next(iter(gradients), None), why=why)

    def explain_parameter(self, entry: Entry, sink: Sink) -> Finding:
        name = self._parameter_name(sink[0].state[0])
        why = f"the gradients that entered this module were finite; {LOOK_INSIDE}"
        reached = f"the gradient of {name}"
        return self._here("backward", kind_of(sink[2]), tensor=name, reached=reached, why=why)

    def amend(self, found: Finding) -> Finding:
        """Add what was seen here to a fault of the same step."""
        if found.outputs is None and self._outputs_mattered(found.kind):
            if found.phase not in ("input", "outside") and found.module != self._name():
                found = dataclasses.replace(found, outputs=self._listed(self._bad_outputs()))
            elif found.op is None or found.phase == "outside":
                here = self._born_here(found.reached)
                found = dataclasses.replace(here, rank=found.rank, gradients=found.gradients)
        if gradients := self._bad_gradients():
            row = (
                "stopped" if self.stops else "reached",
                f"the gradient of {self._listed(gradients)}",
            )
            reached = None if found.reached == SOME_GRADIENT else found.reached
            found = dataclasses.replace(found, reached=reached, gradients=(*found.gradients, row))
        elif self.backward is not None and found.module == self._name():
            alarm, rank = self.backward.read()[self.elsewhere :]
            if math.isinf(alarm) and found.phase == "outside":
                found = dataclasses.replace(found, rank=int(rank))
        return found

    def _born_here(self, reached: str | None) -> Finding:
        outputs, inputs = self._bad_outputs(), self._bad_inputs()
        here = functools.partial(self._here, outputs=self._listed(outputs), reached=reached)
        if inputs:
            first = next(iter(inputs))
            if first not in self.computed:
                return here("input", inputs[first], tensor=first)
            why = f"it was in `{first}` before this module ran; {LOOK_INSIDE}"
            return here("outside", inputs[first], tensor=first, why=why)
        if weight := self._bad_weight():
            return here("parameter", weight[1], tensor=weight[0])
        why = "the inputs were finite, so a row of a table holds it or this module computed it"
        return here("forward", _worst(outputs), tensor=next(iter(outputs)), why=why)

    def _here(self, phase: Any, kind: Kind, **fields: Any) -> Finding:
        module_type = type(self.module()).__name__ if self.module() is not None else None
        return Finding(phase, kind, None, self._name(), module_type, place=self.place, **fields)

    def _outputs_mattered(self, kind: Kind) -> bool:
        found = self._bad_outputs()
        if self.backward is None:
            return any(seen == kind or is_fault(End.RESULT, seen) for seen in found.values())
        return bool(found) and math.isnan(self.backward.read()[self.used])

    def _bad_outputs(self) -> Found:
        return self._unusual(self.outputs, 0)

    def _bad_inputs(self) -> Found:
        return self._unusual(self.inputs, len(self.outputs))

    def _bad_gradients(self) -> Found:
        fired = self.backward.fired() if self.backward else ()
        values = self.backward.read() if self.backward else ()
        return {self.outputs[i]: kind_of(values[i]) for i in fired if i < len(self.outputs)}

    def _unusual(self, labels: Sequence[str], start: int) -> Found:
        """The features that were not finite, less an Inf that healthy steps had too: a mask."""
        values = self.forward.read()
        return {
            labels[index - start]: kind_of(values[index])
            for index in self.forward.fired()
            if 0 <= index - start < len(labels)
            and (
                index not in core.runtime.history.harmless(self.program, self.program)
                or math.isnan(values[index])
            )
        }

    def _bad_weight(self) -> tuple[str, Kind] | None:
        module = self.module()
        for weight in module.parameters() if module is not None else ():
            peak = readings.peak(readings.stored(weight)) if type(weight) is nn.Parameter else None
            if peak is not None and not peak.is_meta and not math.isfinite(value := peak.item()):
                return self._parameter_name(weight), kind_of(value)
        return None

    def _parameter_name(self, parameter: object) -> str:
        module = self.module()
        own = names.of_tensor(parameter, [] if module is None else [module])
        return ".".join(filter(None, [self._name(), own or "a parameter"]))

    def _name(self) -> str:
        return names.of_module(self.module(), names.models(self.root)) or ""

    def _listed(self, found: Found) -> str:
        shown = [f"`{name}` ({'NaN' if kind == 'nan' else 'Inf'})" for name, kind in found.items()]
        if len(shown) > _MOST_FEATURES_SHOWN:
            shown[_MOST_FEATURES_SHOWN:] = [f"and {len(shown) - _MOST_FEATURES_SHOWN} more"]
        return f"{', '.join(shown)} of {self._name() or type(self.module()).__name__}"


def _came_through(run: Record, probe: Probe, entering: Record) -> bool:
    link = run.forward.links.get(probe.subject) if run.forward else None
    if probe.role is not Role.GRADIENT or link is None or link.grad_fn is None:
        return False
    nodes = eager_nodes(link.grad_fn)
    return any(getattr(node, "watched_run", None) is entering.forward for node in nodes)


def _worst(found: Found) -> Kind:
    return "inf" if set(found.values()) == {"inf"} else "nan"
