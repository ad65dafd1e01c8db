"""What the probes around one call of a watched module say about a fault."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from guarded.blame import names
from guarded.blame.advice import LOOK_INSIDE
from guarded.fault import Fault, Kind, kind_of
from guarded.passes import readings
from guarded.records.program import Place, Program
from guarded.records.verdict import Verdict

_MOST_FEATURES_SHOWN = 8

Found = dict[str, Kind]


@dataclasses.dataclass(eq=False)
class Witness:
    """It holds no tensor but its verdicts, so its step may keep it."""

    module: "weakref.ref[nn.Module]"
    root: "weakref.ref[nn.Module] | None"
    place: Place | None
    program: Program
    outputs: Sequence[str]
    inputs: Sequence[str]
    computed: frozenset[str]  # the inputs that are not data
    forward: Verdict  # the outputs, then the inputs
    stops: bool
    backward: Verdict | None = None  # the gradients of the outputs, then the three below

    @property
    def used(self) -> int:
        """The reading that is NaN if a non-finite output took a gradient, so was not masked."""
        return len(self.outputs)

    @property
    def elsewhere(self) -> int:
        """The reading that is Inf if only other ranks saw a fault. The next is the first one."""
        return len(self.outputs) + 1

    def fault(self) -> Fault:
        """The fault, where no graph can say more."""
        assert self.backward is not None or self._bad_outputs()
        if self.backward is None:
            return self._born_here([("reached", "the result")], 0, 0)
        gradients = self._bad_gradients()
        if not gradients and not self._outputs_mattered("nan"):
            why = "the report of that rank has the blame"
            return self._fault("outside", "nan", details=(("why", why),))
        why = f"the gradient was born in eager code after this module; {LOOK_INSIDE}"
        return self._fault(
            "outside",
            _worst(gradients),
            tensor=next(iter(gradients), None),
            details=(("why", why),),
        )

    def fault_in_parameter(self, parameter: object, reading: float) -> Fault:
        name = self._parameter_name(parameter)
        why = f"the gradients that entered this module were finite; {LOOK_INSIDE}"
        rows = (("reached", f"the gradient of {name}"), ("why", why))
        return self._fault("backward", kind_of(reading), tensor=name, details=rows)

    def amend(self, fault: Fault) -> Fault:
        """Add what was seen here to a fault of the same step."""
        claimed = any(label == "outputs" for label, _ in fault.details)
        if not claimed and self._outputs_mattered(fault.kind):
            if fault.phase in ("input", "outside") or fault.module == self._name():
                reached = [row for row in fault.details if row[0] in ("reached", "stopped")]
                found = self._born_here(reached, fault.step, fault.rank)
                if fault.op is None or fault.phase == "outside":
                    fault = dataclasses.replace(found, microbatch=fault.microbatch)
            else:
                fault = _with_row(fault, "outputs", self._listed(self._bad_outputs()))
        if gradients := self._bad_gradients():
            rows = tuple(row for row in fault.details if row != ("reached", "a gradient"))
            label = "stopped" if self.stops else "reached"
            text = f"the gradient of {self._listed(gradients)}"
            fault = _with_row(dataclasses.replace(fault, details=rows), label, text)
        elif self.backward is not None and fault.module == self._name():
            alarm, rank = self.backward.values()[self.elsewhere :]
            if math.isinf(alarm) and fault.phase == "outside":
                fault = dataclasses.replace(fault, rank=int(rank))
        return fault

    def _born_here(self, rows: list[tuple[str, str]], step: int, rank: int) -> Fault:
        outputs, inputs = self._bad_outputs(), self._bad_inputs()
        fields: dict[str, Any] = {"step": step, "rank": rank}
        rows = [("outputs", self._listed(outputs)), *rows]
        if inputs:
            first = next(iter(inputs))
            if first not in self.computed:
                return self._fault("input", inputs[first], tensor=first, details=rows, **fields)
            rows.append(("why", f"it was in `{first}` before this module ran; {LOOK_INSIDE}"))
            return self._fault("outside", inputs[first], tensor=first, details=rows, **fields)
        if weight := self._bad_weight():
            return self._fault("parameter", weight[1], tensor=weight[0], details=rows, **fields)
        why = "the inputs were finite, so a row of a table holds it or this module computed it"
        rows.append(("why", why))
        first = next(iter(outputs))
        return self._fault("forward", _worst(outputs), tensor=first, details=rows, **fields)

    def _fault(self, phase: Any, kind: Kind, details: Any, **fields: Any) -> Fault:
        file, line = self.place or (None, None)
        return Fault(
            phase,
            kind,
            module=self._name(),
            module_type=type(self.module()).__name__ if self.module() is not None else None,
            file=file,
            line=line,
            suspects=(self.place,) if self.place else (),
            details=tuple(details),
            **fields,
        )

    def _outputs_mattered(self, kind: Kind) -> bool:
        found = self._bad_outputs()
        if self.backward is None:
            return not {"nan", kind}.isdisjoint(found.values())
        return bool(found) and math.isnan(self.backward.values()[self.used])

    def _bad_outputs(self) -> Found:
        return self._unusual(self.outputs, 0)

    def _bad_inputs(self) -> Found:
        return self._unusual(self.inputs, len(self.outputs))

    def _bad_gradients(self) -> Found:
        fired = self.backward.fired() if self.backward else ()
        values = self.backward.values() if self.backward else ()
        return {self.outputs[i]: kind_of(values[i]) for i in fired if i < len(self.outputs)}

    def _unusual(self, labels: Sequence[str], start: int) -> Found:
        """An Inf that healthy steps had too is a mask."""
        values = self.forward.values()
        return {
            labels[index - start]: kind_of(values[index])
            for index in self.forward.fired()
            if 0 <= index - start < len(labels)
            and (index not in self.program.usual or math.isnan(values[index]))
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
        named = module.named_parameters() if module is not None else ()
        own = next((name for name, candidate in named if candidate is parameter), "a parameter")
        return ".".join(filter(None, [self._name(), names.plain(own)]))

    def _name(self) -> str:
        module = self.module()
        roots = names.models(self.root)
        known = (name for root in roots for name, m in root.named_modules() if m is module)
        return names.plain(next(known, ""))

    def _listed(self, found: Found) -> str:
        shown = [f"`{name}` ({'NaN' if kind == 'nan' else 'Inf'})" for name, kind in found.items()]
        if len(shown) > _MOST_FEATURES_SHOWN:
            shown[_MOST_FEATURES_SHOWN:] = [f"and {len(shown) - _MOST_FEATURES_SHOWN} more"]
        return f"{', '.join(shown)} of {self._name() or type(self.module()).__name__}"


def _with_row(fault: Fault, label: str, text: str) -> Fault:
    """Facts go before the advice."""
    rows = list(fault.details)
    advice = (i for i, (other, _) in enumerate(rows) if other in ("why", "note"))
    rows.insert(next(advice, len(rows)), (label, text))
    return dataclasses.replace(fault, details=tuple(rows))


def _worst(found: Found) -> Kind:
    return "inf" if set(found.values()) == {"inf"} else "nan"
