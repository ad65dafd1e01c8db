"""Follow the steps of a protected optimizer: its metrics, its alerts and its run log's figures.

An ordinary step adds no operator: its figures are in the row that reaches the host anyway. Once in
`every` steps a sample of the dearer figures follows that row, and is read when it has arrived.
"""

import collections
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import dispatch
from guarded.devices import LAZY_DEVICES
from guarded.files.runlog.lines import Pace, metric_name
from guarded.files.runlog.writing import RunLog
from guarded.health import sampling, weights
from guarded.health.alerts import Alert
from guarded.health.figures import Dial, Figures, Name
from guarded.health.losses import LossWatch
from guarded.health.movers import Move, first_to_move
from guarded.optim import explaining, sharing
from guarded.optim.decisions import Decision, Outcome
from guarded.optim.ownership import Holdings
from guarded.optim.rule import HEAD
from guarded.optim.settings import Settings
from guarded.passes.gauges import Gauge
from guarded.records import streams
from guarded.records.entry import Entry
from guarded.records.record import Call, Record
from guarded.records.verdict import Verdict, is_capturing, joined

_EARLY_SAMPLES = (0, 2, 13, 26)  # so that a short run has figures too
_MOST_GRAPHS = 4096
_STEPS_KEPT = 128  # whose gradient norms may show where a rise of the loss began

_Range = tuple[Gauge, Dial | None, float, float]  # with the lowest and highest value in one call


@dataclasses.dataclass
class Sample:
    """The dear figures of one step, on their way to the host."""

    step: Verdict
    verdict: Verdict  # some rows with a column for each parameter, then a range for each gauge
    parameters: list[Tensor]
    rows: int
    gauges: list[tuple[Gauge, Dial | None]]


class _Read(NamedTuple):
    """A step that has been read. Its figures by module are worked out only when they are needed."""

    outcome: Outcome
    parameters: list[Tensor]
    norms: list[float]  # of their gradients
    loss: float | None
    pace: Pace


class Monitor:
    def __init__(
        self,
        holdings: Holdings,
        paced: Optimizer,
        settings: Settings,
        names: Callable[[Decision], dict[int, str]],
    ) -> None:
        """The first group of `paced` has the learning rate that is reported."""
        self._paced = paced
        self.sign = -1 if paced.defaults.get("maximize") else 1  # makes a rise of the loss bad
        self.losses_are_divided = False  # by the number of micro-batches, before they are probed
        self._holdings, self._every, self.settings = holdings, settings.health_every, settings
        self.names = weakref.WeakMethod(names)  # of the ledger, which holds this
        self.figures = Figures()
        self.run_log: RunLog | None = None
        self.samples: collections.deque[Sample] = collections.deque()
        self.request: sampling.SampleRequest | None = None  # while the open step is to be sampled
        self._update: weights.Update | None = None
        self._dials: dict[sampling.Key, list[Dial | None]] = {}  # for each gauge of a graph
        self._named: list[Tensor] | None = None  # the parameters that the next three are for
        self._modules: tuple[str, ...] = ()
        self._owners: dict[int, str] = {}  # by id of a parameter, its module
        self._is_sharded = False
        self._steps = 0  # it never restarts, since the ranks must take their samples together
        self.restart()
        self._ask_if_due()

    def restart(self) -> None:
        self.figures.restart()
        self.samples.clear()
        self._number = -1  # of the newest step that has been read
        self._recent: collections.deque[_Read] = collections.deque(maxlen=_STEPS_KEPT)
        self.losses = LossWatch()
        self._loaded_at = 0  # the steps up to here ran on weights that a rewind has replaced

    def given_rate(self) -> Any:
        groups = self._paced.param_groups
        return groups[0].get("lr") if groups else None

    def rate(self) -> float | None:
        """One on a device is that of the newest step that has been read."""
        if type(rate := self.given_rate()) is float:
            return rate
        if isinstance(rate, Tensor) and not rate.is_cpu:
            return self._recent[-1].pace.lr if self._recent else None
        return float(rate) if isinstance(rate, Real | Tensor) else None

    def after_a_load(self, steps: int) -> None:
        self.figures.restart()
        self.losses.begin_again()
        self._loaded_at = steps

    def before_update(self) -> None:
        """Only for a step that has a `request`."""
        parameters = self._holdings.refresh()
        is_lazy = any(p.device.type in LAZY_DEVICES for p in parameters)
        # A sample of shards takes a second collective, which a trial step should not have.
        is_early = self._steps == 0 and weights.has_shards(parameters)
        if not (is_lazy or is_early or is_capturing() or dispatch.is_tracing()):
            with torch.no_grad():
                self._update = weights.Update(parameters)

    def after_update(self, decision: Decision) -> None:
        if self.request is not None:
            request, update, self.request, self._update = self.request, self._update, None, None
            if update is not None and update.parameters:
                self.samples.append(self._sample(decision, request, update))
        self._steps += 1
        self._ask_if_due()

    def read(self, decision: Decision, values: list[float]) -> None:
        """Take in a step whose row has arrived with these values, unless it is known already."""
        outcome = Outcome(*values[:HEAD])
        number, entries = int(outcome.steps) - 1, decision.entries
        if number <= self._number:
            return
        norms = values[decision.norms_at : decision.norms_at + len(decision.parameters)]
        self._number = number
        decision.loss = explaining.mean_loss(entries, self.losses_are_divided)
        if decision.has_rate:
            decision.pace = decision.pace._replace(lr=decision.rate())
        if self.settings.rewind is not None and any(decision.notes()[:1]):
            decision.pace = decision.pace._replace(is_test=True)
        step = _Read(outcome, decision.parameters, norms, decision.loss, decision.pace)
        self._recent.append(step)
        if self._named is not self._holdings.parameters:
            self._name_modules(decision)
        if self.run_log is not None:
            self._log_step(self.run_log, step)
        self._follow_the_loss(step)
        if self._every is not None and sampling.sampler.has_probed_gauges():
            found = _peaks(self._probed(entries))
            alerts = self.figures.turn(number, found)
            if self.run_log is not None:
                always = bool(alerts) or number % self._every == 0
                _log_figures(self.run_log, number, self.figures.notable(found, always), alerts)

    def alert(self, alert: Alert) -> None:
        """Give an alert that is about the whole run."""
        self.figures.announce(alert)
        if self.run_log is not None:
            _log_figures(self.run_log, alert.step, {}, [alert])

    def collect(self, wait: bool) -> None:
        """Read the samples that have arrived, of the steps that have been read."""
        while self.samples and (wait or self.samples[0].verdict.arrived()):
            outcome = Outcome(*self.samples[0].step.values()[:HEAD])
            if outcome.steps - 1 > self._number:
                return
            self._read_sample(self.samples.popleft(), outcome)

    def metrics(self) -> dict[str, float]:
        if not self._recent:
            return {}
        outcome = (newest := self._recent[-1]).outcome
        found = {"step": float(self._number), "grad_norm": outcome.norm, "skipped": outcome.skipped}
        if newest.loss is not None:
            found["loss"] = newest.loss
        if newest.pace.lr is not None:
            found["lr"] = newest.pace.lr
        if not self._is_sharded:
            totals = self._gradient_norms(newest)
            found.update((f"grad_norm/{m}", totals[m]) for m in self._modules if m in totals)
        # What has not been measured for two rounds, as in the replays of a CUDA graph, is dropped.
        recent = self.figures.newest(self._number - 2 * (self._every or 0))
        return found | {metric_name(*name): value for name, value in recent.items()}

    def moved_first(self) -> list[Move]:
        histories = self.figures.histories()
        steps = [step for step in self._recent if step.outcome.steps > self._loaded_at]
        norms = [self._gradient_norms(step) for step in steps]
        numbers = [int(step.outcome.steps) - 1 for step in steps]
        for module in self._modules:
            # The lower of two neighbours, since one batch may be unusual.
            lows = map(min, itertools.pairwise(some.get(module, 0.0) for some in norms))
            pairs = zip(numbers, lows, strict=False)
            histories["grad_norm", module] = [pair for pair in pairs if math.isfinite(pair[1])]
        return first_to_move(histories, self.losses.calm_step)

    def moved_weights(self, step: int, *sizes: Mapping[Any, float]) -> list[Move]:
        """From the norms of the weights by their ids, after that step and now."""
        parameters = [p for p in self._holdings.parameters if all(id(p) in s for s in sizes)]
        each = ([by_id[id(parameter)] for parameter in parameters] for by_id in sizes)
        then, now = (weights.by_module(parameters, norms, self._owners) for norms in each)
        pairs = {("weight_norm", m): [(step, then[m]), (step + 1, now[m])] for m in then}
        return first_to_move(pairs, step)

    def _follow_the_loss(self, step: _Read) -> None:
        is_of_these_weights = self._number >= self._loaded_at and not step.pace.is_test
        if step.loss is None or not (math.isfinite(step.loss) and is_of_these_weights):
            return
        self.losses.add(self._number, self.sign * step.loss, step.pace.rate_in_effect)
        if self.losses.is_due(self._number):
            rewinds = self.settings.rewind is not None
            self.alert(self.losses.alert(self._number, self.moved_first(), rewinds))

    def _ask_if_due(self) -> None:
        """Ask for a sample of the step that begins now."""
        is_early = self._steps in _EARLY_SAMPLES
        if self._every is not None and (is_early or self._steps % self._every == 0):
            self.request = sampling.sampler.ask()
            if is_early:
                self._named = None  # the first step may not have shown the model

    def _name_modules(self, decision: Decision) -> None:
        self._named = parameters = self._holdings.parameters
        known = self.names()(decision)  # type: ignore[misc]
        self._owners = explaining.modules_of(parameters, known)
        self._modules = tuple(dict.fromkeys(self._owners.values()))
        self._is_sharded = bool(decision.members) and weights.has_shards(parameters)

    def _gradient_norms(self, step: _Read) -> dict[str, float]:
        return weights.by_module(step.parameters, step.norms, self._owners, self.settings.norm_type)

    def _log_step(self, run_log: RunLog, step: _Read) -> None:
        totals = self._gradient_norms(step)
        run_log.step(
            self._number,
            loss=step.loss,
            norm=step.outcome.norm,
            clip=step.outcome.clip,
            skipped=bool(step.outcome.in_a_row if step.pace.is_test else step.outcome.skip),
            modules=self._modules,
            norms=[totals.get(module, 0.0) for module in self._modules],
            pace=step.pace,
        )

    def _dials_of(self, record: Record, plan: sampling.GaugePlan) -> list[Dial | None]:
        key = plan.key_of(record)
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

    def _probed(self, entries: list[Entry]) -> Iterator[_Range]:
        """The gauges that probes read in every step. Most graphs have none."""
        for record, plan in _forwards(entries):
            if plan.probed:
                readings, dials = record.read(), self._dials_of(record, plan)
                for index, probe in plan.probed.items():
                    yield plan.gauges[index], dials[index], readings[probe], readings[probe]

    def _sample(
        self, decision: Decision, request: sampling.SampleRequest, update: weights.Update
    ) -> Sample:
        row = decision.ruling.row
        norms, factors = update.measure(row.device)
        norms = norms * sharing.constant(factors, row.dtype, row.device)
        if decision.members and (shards := weights.shards_by_group(update.parameters)):
            # The row has the gradients' norms of this rank's shards, so they are added up here too.
            places = {id(p): index + 1 for index, p in enumerate(decision.parameters)}
            order = [places.get(id(parameter), 0) for parameter in update.parameters]
            each = torch.cat([row.new_zeros(1), row[decision.norms_at :]])
            gradients = each[sharing.constant(order, torch.int64, row.device)]
            masks = {g: sharing.constant(s, torch.bool, row.device) for g, s in shards.items()}
            norms = weights.of_all_shards(torch.cat([norms, gradients[None]]), masks)
        ends, gauges = [], list[tuple[Gauge, Dial | None]]()
        for record, plan in _forwards(decision.entries):
            for ranges in request.samples.pop(plan.key_of(record), ()):
                dials = self._dials_of(record, plan)
                gauges += [(plan.gauges[index], dials[index]) for index in ranges.gauges]
                ends.append(ranges.ends)
        streams.take_over(ends)
        verdict = Verdict(joined([norms.flatten(), *(some.vector for some in ends)], row.device))
        return Sample(decision.verdict, verdict, update.parameters, len(norms), gauges)

    def _read_sample(self, sample: Sample, outcome: Outcome) -> None:
        values, width = sample.verdict.values(), len(sample.parameters)
        number, starts = int(outcome.steps) - 1, range(0, sample.rows * width, width)
        sizes, updates, *gradients = (
            weights.by_module(sample.parameters, values[start : start + width], self._owners)
            for start in starts
        )
        plain: dict[Name, float] = {}
        for module, size in sizes.items():
            plain["weight_norm", module] = size
            if size and not outcome.skip:
                plain["update_ratio", module] = updates[module] / size
            if gradients and self.settings.norm_type == 2:
                plain["grad_norm", module] = gradients[0][module]
        plain = {name: value for name, value in plain.items() if math.isfinite(value)}
        self.figures.note(number, plain)
        ends = values[sample.rows * width :]
        ranges = zip(sample.gauges, ends[::2], ends[1::2], strict=True)
        found = _peaks((*pair, lowest, highest) for pair, lowest, highest in ranges)
        alerts = self.figures.turn(number, found)
        if self.run_log is not None:
            figures = {name: value for name, value in plain.items() if name[0] != "grad_norm"}
            _log_figures(self.run_log, number, figures | self.figures.notable(found, True), alerts)


def _forwards(entries: list[Entry]) -> Iterator[tuple[Record, sampling.GaugePlan]]:
    for entry in entries:
        for record in entry.around:
            if record.program.trains:
                yield record, sampling.sampler.plan_of(record.program)


def _peaks(ranges: Iterable[_Range]) -> dict[Dial, float]:
    """The largest finite figure of each dial."""
    found: dict[Dial, float] = {}
    for gauge, dial, lowest, highest in ranges:
        value = sampling.value_of(gauge, lowest, highest)
        if dial is not None and math.isfinite(value):
            found[dial] = max(value, found.get(dial, value))
    return found


def _log_figures(
    run_log: RunLog, step: int, figures: dict[Name, float], alerts: list[Alert]
) -> None:
    if figures:
        run_log.health(step, figures)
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
