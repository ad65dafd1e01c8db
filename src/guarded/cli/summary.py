"""The summary with which `guarded run --protect` ends."""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path

import guarded
from guarded.cli.remarks import remark
from guarded.fault import Fault, short_path
from guarded.files.runlog import writing
from guarded.health.level import Level
from guarded.optim.protection import ProtectedOptimizer, stepper_of
from guarded.optim.zero import Partitions
from guarded.ranks import current_rank

_NO_STEP = "0: no torch.optim.Optimizer stepped in this process, so no weight was protected in it"
_NO_COVERAGE = "none: the script compiled nothing"


@dataclasses.dataclass
class _Counts:
    steps: int = 0
    skipped: int = 0
    last_fault: Fault | None = None
    alerts: list[guarded.Alert] = dataclasses.field(default_factory=list)
    ending: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # rows


@dataclasses.dataclass
class Tally:
    fault_dir: str | None
    has_compiled: Callable[[], bool]
    rank: int = dataclasses.field(default_factory=current_rank)
    earlier_logs: int = dataclasses.field(default_factory=lambda: len(writing.opened))
    counts: dict[str, _Counts] = dataclasses.field(default_factory=dict)  # by optimizer

    def begin(self) -> None:
        self.rank = current_rank()  # by the end, the process group is gone
        if not (self.rank or self.has_compiled()):
            remark(
                "the script has compiled nothing, so no operator is probed. Its weights are "
                "protected all the same. For probes, add `model = torch.compile(model)`"
            )

    def add(self, protected: ProtectedOptimizer) -> None:
        size = sum(p.numel() for group in protected.param_groups for p in group["params"])
        kind = type(protected.optimizer)
        name = f"{'DeepSpeed' if kind is Partitions else kind.__name__}, {size:,} weights"
        stats, (loaded_steps, loaded_skips) = protected.stats, stepper_of(protected).ledger.loaded
        if steps := int(stats.steps - loaded_steps):  # those of this process
            counts = self.counts.setdefault(name, _Counts())
            counts.steps += steps
            counts.skipped += int(stats.skipped - loaded_skips)
            counts.last_fault = protected.last_fault or counts.last_fault
            counts.alerts += protected.alerts
            counts.ending = _loss_rows(stepper_of(protected).ledger.monitor.losses)
            if rewinds := int(stats.rewinds):
                factor = f"rate_factor is {protected.rate_factor:.3g}"
                counts.ending.append(("rewinds", f"{rewinds} since the run began; {factor}"))

    def show(self) -> None:
        """Ranks take their steps together, so only the first and one with a fault speak."""
        faults = [counts.last_fault for counts in self.counts.values() if counts.last_fault]
        if self.rank and not any(fault.rank == self.rank for fault in faults):
            return
        rows = [] if self.counts else [("steps", _NO_STEP)]
        for name, counts in self.counts.items():
            steps = "1 step" if counts.steps == 1 else f"{counts.steps} steps"
            rows.append(("steps", f"{steps}, {counts.skipped} skipped ({name})"))
            rows += counts.ending
            if (fault := counts.last_fault) is not None:
                where = f", at {short_path(fault.file)}:{fault.line}" if fault.file else ""
                rows.append(("last skip", str(fault).partition("\n")[0] + where))
            if counts.alerts:
                first = str(counts.alerts[0]).partition("\n")[0]
                rows.append(("alerts", f"{len(counts.alerts)}; the first: {first}"))
        rows.append(("coverage", str(guarded.coverage()) if self.has_compiled() else _NO_COVERAGE))
        rows.append(("files", "\n".join(self._files()) or "none; see --run-log and --fault-dir"))
        lines = [f"guarded: summary{f' of rank {self.rank}' if self.rank else ''}"]
        for label, text in rows:
            lines.append(f"  {label:<10} " + text.replace("\n", "\n" + " " * 13))
        sys.stderr.write("\n".join(lines) + "\n")

    def _files(self) -> list[str]:
        writing.flush_all()  # a log may still get another name when it is written
        logs = dict.fromkeys(writing.opened[self.earlier_logs :])
        files = [f"{short_path(log)} (open it with `guarded report`)" for log in logs]
        if self.fault_dir is not None and os.path.isdir(self.fault_dir):
            saved = sorted(Path(self.fault_dir).glob(f"*-rank{self.rank}.guarded"))
            files += [f"{short_path(str(file))} (open it with `guarded replay`)" for file in saved]
        return files


def _loss_rows(losses: Level) -> list[tuple[str, str]]:
    """No row if the loss is not known, or the run was too short for it to have a level."""
    if losses.level is None:
        return []
    verdict = "diverged: " if losses.has_diverged else ""
    best = f"its best was {losses.best:.4g}, at step {losses.best_step}"
    return [("loss", f"{verdict}from {losses.first:.4g} to {losses.level:.4g}; {best}")]
