"""Follow the steps of a protected optimizer: its metrics, its alerts and its run log's figures.

An ordinary step adds no operator: its figures are in the row that reaches the host anyway. Once in
`every` steps a sample of the dearer figures follows that row, and is read when it has arrived.
"""

import collections
import dataclasses
import logging
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import dispatch
from guarded.health import sampling, weights
from guarded.health.alerts import Alert
from guarded.health.figures import Dial, Figures, Name
from guarded.optim import explaining, sharing
from guarded.optim.decisions import Decision, Outcome
from guarded.optim.growth import joined_norm
from guarded.optim.ownership import Holdings
from guarded.optim.rule import HEAD
from guarded.optim.settings import Settings
from guarded.passes.gauges import Gauge, Measure
from guarded.records.record import Call, Record
from guarded.records.verdict import LAZY_DEVICES, Verdict, is_capturing, joined
from guarded.runlog.lines import metric_name
from guarded.runlog.writing import RunLog

log = logging.getLogger("guarded")

_EARLY_SAMPLES = (0, 2, 13, 26)  # so that a short run has figures too
_MOST_GRAPHS = 4096


@dataclasses.dataclass
class Sample:
    """The dear figures of one step, on their way to the host."""

    step: Verdict
    verdict: Verdict  # some rows with a column for each parameter, then a range for each gauge
    parameters: list[Tensor]
    rows: int
    gauges: list[tuple[Gauge, Dial | None]]


class Monitor:
    def __init__(
        self, holdings: Holdings, settings: Settings, names: Callable[[Decision], dict[int, str]]
    ) -> None:
        self._holdings, self._every, self.settings = holdings, settings.health_every, settings
        self._names = weakref.WeakMethod(names)  # of the ledger, which holds this
        self.figures = Figures()
        self.run_log: RunLog | None = None
        self.samples: collections.deque[Sample] = collections.deque()
        self.request: sampling.Request | None = None  # while the open step is to be sampled
        self._update: weights.Update | None = None
        self._plans: dict[int, sampling.Plan] = {}  # by a program's key
        self._dials: dict[sampling.Key, list[Dial | None]] = {}  # for each gauge of a graph
        self._named: list[Tensor] | None = None  # the parameters that the next three are for
        self._modules: tuple[str, ...] = ()
        self._columns: dict[int, int] = {}  # by id of a parameter, its module's
        self._is_sharded = False
        # The steps made so far, and the count that calls for `after_update`. They never restart,
        # since the ranks must take their samples together.
        self.steps, self.due = 0, 1
        self.restart()
        self._ask()

    def restart(self) -> None:
        self.figures.restart()
        self.samples.clear()
        self._number = -1  # of the newest step that has been read
        self._newest: tuple[Outcome, float | None, list[Tensor], list[float]] | None = None

    def before_update(self) -> None:
        """Only for a step that has a `request`."""
        parameters = self._holdings.refresh()
        is_lazy = any(p.device.type in LAZY_DEVICES for p in parameters)
        # A sample of shards takes a second collective, which a trial step should not have.
        is_early = self.steps == 0 and bool(weights.shards_by_group(parameters))
        if not (is_lazy or is_early or is_capturing() or dispatch.is_tracing()):
            with torch.no_grad():
                self._update = weights.Update(parameters)

    def after_update(self, decision: Decision) -> None:
        """Only once `steps` has reached `due`: just before a step is sampled, and after it."""
        if self.request is not None:
            request, update, self.request, self._update = self.request, self._update, None, None
            if update is not None and update.parameters:
                self.samples.append(self._sample(decision, request, update))
        if self._every is None:
            self.due = sys.maxsize
            return
        regular = math.ceil(self.steps / self._every) * self._every
        self.due = min([regular, *(early for early in _EARLY_SAMPLES if early >= self.steps)])
        if self.due == self.steps:
            self.due += 1
            if self.steps in _EARLY_SAMPLES:
                self._named = None  # the first step may not have shown the model
            self._ask()

    def read(self, decision: Decision, values: list[float], divided: bool) -> None:
        """Take the figures of a step, whose row has arrived with these values. Once is enough."""
        outcome = Outcome(*values[:HEAD])
        number = int(outcome.steps) - 1
        if number <= self._number:
            return
        self._number, has_loss = number, False
        if self._named is not self._holdings.parameters:
            self._name_modules(decision)
        found: dict[Dial, float] = {}
        for entry in decision.entries:
            has_loss = True
            for record in entry.around if self._every else ():
                if (
                    record.program.trains
                    and (self._plans.get(record.program.key) or self._plan(record)).probed
                ):
                    self._read_probes(record, found)
        loss = explaining.mean_loss(decision.entries, divided) if has_loss else None
        norms = values[decision.norms_at : decision.norms_at + len(decision.parameters)]
        self._newest = outcome, loss, decision.parameters, norms
        if self.run_log is not None:
            self.run_log.step(
                number,
                loss=loss,
                norm=outcome.norm,
                clip=outcome.clip,
                skipped=bool(outcome.skip),
                modules=self._modules,
                norms=self._by_module(decision.parameters, norms, self.settings.norm_type),
            )
        if found:
            alerts = self.figures.turn(number, found)
            if self.run_log is not None:
                always = bool(alerts) or number % (self._every or 1) == 0
                self._write(self.run_log, number, self.figures.notable(found, always), alerts)

    def alert(self, alert: Alert) -> None:
        """One that no figure of a module has given."""
        self.figures.alerts.append(alert)
        log.warning("%s", alert)
        if self.run_log is not None:
            self._write(self.run_log, alert.step, {}, [alert])

    def collect(self, wait: bool) -> None:
        """Read the samples that have arrived, of the steps that have been read."""
        while self.samples and (wait or self.samples[0].verdict.arrived()):
            outcome = Outcome(*self.samples[0].step.values()[:HEAD])
            if outcome.steps - 1 > self._number:
                return
            self._read_sample(self.samples.popleft(), outcome)

    def metrics(self) -> dict[str, float]:
        if self._newest is None:
            return {}
        outcome, loss, parameters, norms = self._newest
        found = {"step": float(self._number), "grad_norm": outcome.norm, "skipped": outcome.skipped}
        if loss is not None:
            found["loss"] = loss
        if not self._is_sharded:
            columns = sorted({self._columns[id(p)] for p in parameters if id(p) in self._columns})
            totals = self._by_module(parameters, norms, self.settings.norm_type)
            found.update((f"grad_norm/{self._modules[at]}", totals[at]) for at in columns)
        # What has not been measured for two rounds, as in the replays of a CUDA graph, is dropped.
        recent = self.figures.newest(self._number - 2 * (self._every or 0))
        return found | {metric_name(*name): value for name, value in recent.items()}

    def _ask(self) -> None:
        if self._every is not None:
            self.request = sampling.Request()

    def _name_modules(self, decision: Decision) -> None:
        self._named = parameters = self._holdings.parameters
        owners = explaining.modules_of(parameters, self._names()(decision))  # type: ignore[misc]
        places = {name: i for i, name in enumerate(dict.fromkeys(owners.values()))}
        self._modules, self._columns = tuple(places), {k: places[v] for k, v in owners.items()}
        self._is_sharded = decision.group is not None and bool(weights.shards_by_group(parameters))

    def _by_module(
        self, parameters: Sequence[Tensor], norms: Sequence[float], p: float = 2
    ) -> list[float]:
        totals = [0.0] * len(self._modules)
        for parameter, norm in zip(parameters, norms, strict=True):
            if (at := self._columns.get(id(parameter))) is not None:
                total = totals[at]
                totals[at] = math.hypot(total, norm) if p == 2 else joined_norm(total, norm, p)
        return totals

    def _plan(self, record: Record) -> sampling.Plan:
        if len(self._plans) >= _MOST_GRAPHS:
            self._plans.clear()
        plan = self._plans[record.program.key] = sampling.plan_of(record.program)
        return plan

    def _dials_of(self, record: Record, plan: sampling.Plan) -> list[Dial | None]:
        key = sampling.key_of(record, plan)
        if key not in self._dials:
            if len(self._dials) >= _MOST_GRAPHS:
                self._dials.clear()
            # The backward of a GAN's generator also runs through a model that is not its own.
            root = record.call.root() if record.call.root else None
            held = [*record.state, *(() if root is None else root.parameters())]
            is_mine = plan.weight is None or not self._holdings.ids.isdisjoint(map(id, held))
            if (model := self.settings.model) is not None and is_mine:
                record = _called_by(model, record)
            none: list[Dial | None] = [None] * len(plan.gauges)
            self._dials[key] = self.figures.dials_for(record, plan.gauges) if is_mine else none
        return self._dials[key]

    def _read_probes(self, record: Record, found: dict[Dial, float]) -> None:
        assert record.readings is not None
        plan, readings = self._plans[record.program.key], record.readings.read()
        dials = self._dials_of(record, plan)
        for index, probe in plan.probed.items():
            value, dial = abs(readings[probe]), dials[index]
            if dial is not None and math.isfinite(value):
                if plan.gauges[index].measure is Measure.EXP_INPUT:
                    value = math.log(value) if value else -math.inf
                if value > found.get(dial, -math.inf):
                    found[dial] = value

    def _sample(
        self, decision: Decision, request: sampling.Request, update: weights.Update
    ) -> Sample:
        row = decision.ruling.row
        norms, factors = update.measure(row.device)
        norms = norms * sharing.constant(factors, row.dtype, row.device)
        if decision.group is not None and (shards := weights.shards_by_group(update.parameters)):
            # The row has the gradients' norms of this rank's shards, so they are added up here too.
            places = {id(p): index + 1 for index, p in enumerate(decision.parameters)}
            order = [places.get(id(parameter), 0) for parameter in update.parameters]
            each = torch.cat([row.new_zeros(1), row[decision.norms_at :]])
            gradients = each[sharing.constant(order, torch.int64, row.device)]
            masks = {g: sharing.constant(s, torch.bool, row.device) for g, s in shards.items()}
            norms = weights.of_all_shards(torch.cat([norms, gradients[None]]), masks)
        vectors, gauges = [norms.flatten()], list[tuple[Gauge, Dial | None]]()
        for record in (record for entry in decision.entries for record in entry.around):
            plan = sampling.plan_of(record.program)
            if not plan.sampled:
                continue
            for ranges in request.samples.pop(sampling.key_of(record, plan), ()):
                dials = self._dials_of(record, plan)
                gauges += [(plan.gauges[index], dials[index]) for index in plan.sampled]
                vectors.append(ranges)
        verdict = Verdict(joined(vectors, row.device))
        return Sample(decision.verdict, verdict, update.parameters, len(norms), gauges)

    def _read_sample(self, sample: Sample, outcome: Outcome) -> None:
        values, width = sample.verdict.values(), len(sample.parameters)
        number, starts = int(outcome.steps) - 1, range(0, sample.rows * width, width)
        sizes, updates, *gradients = (
            self._by_module(sample.parameters, values[start : start + width]) for start in starts
        )
        plain: dict[Name, float] = {}
        for at in sorted({self._columns.get(id(p), -1) for p in sample.parameters} - {-1}):
            module = self._modules[at]
            plain["weight_norm", module] = sizes[at]
            if sizes[at] and not outcome.skip:
                plain["update_ratio", module] = updates[at] / sizes[at]
            if gradients and self.settings.norm_type == 2:
                plain["grad_norm", module] = gradients[0][at]
        plain = {name: value for name, value in plain.items() if math.isfinite(value)}
        self.figures.note(number, plain)
        found: dict[Dial, float] = {}
        ranges: Any = iter(values[sample.rows * width :])
        for (gauge, dial), lowest, highest in zip(sample.gauges, ranges, ranges, strict=True):
            value = sampling.value_of(gauge, lowest, highest)
            if dial is not None and math.isfinite(value):
                found[dial] = max(value, found.get(dial, value))
        alerts = self.figures.turn(number, found)
        if self.run_log is not None:
            figures = {name: value for name, value in plain.items() if name[0] != "grad_norm"}
            self._write(self.run_log, number, figures | self.figures.notable(found, True), alerts)

    def _write(
        self, run_log: RunLog, number: int, figures: dict[Name, float], alerts: list[Alert]
    ) -> None:
        if figures:
            run_log.health(number, figures)
        for alert in alerts:
            run_log.alert(dataclasses.asdict(alert), str(alert))


def _called_by(model: nn.Module, record: Record) -> Record:
    """A record whose modules get the names that they have in `model`, as the parameters do."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    module = record.module() if record.module else None
    if {*map(id, model.parameters()), *map(id, model.modules())}.isdisjoint(
        map(id, [module, *record.state])
    ):
        return record
    return dataclasses.replace(record, call=Call(record.step, weakref.ref(model)))
