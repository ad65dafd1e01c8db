"""Find where a NaN was born in compiled training, without making the host wait."""

from guarded import migration as _migration
from guarded import passes, testing
from guarded.backends import backend
from guarded.backends import targets as _targets  # noqa: F401
from guarded.blame.names import register
from guarded.fault import Fault, NonFiniteError
from guarded.files.faults.loading import load_fault
from guarded.frontends.anomaly.mode import detect_anomaly
from guarded.frontends.traced.instrument import instrument
from guarded.frontends.watching.watch import watch
from guarded.health.alerts import Alert
from guarded.measuring.benchmark import benchmark
from guarded.optim.clipping import clip_grad_norm_, grad_norm
from guarded.optim.losses import probe_loss
from guarded.optim.protection import protect
from guarded.optim.rewinding.options import Rewind
from guarded.optim.scalars import as_scalar
from guarded.optim.spikes import Spikes
from guarded.runtime.control import check, coverage, poll, reset
from guarded.runtime.fused_norms import backward_norms

__all__ = [
    "Alert",
    "Fault",
    "NonFiniteError",
    "Rewind",
    "Spikes",
    "as_scalar",
    "backend",
    "backward_norms",
    "benchmark",
    "check",
    "clip_grad_norm_",
    "coverage",
    "detect_anomaly",
    "grad_norm",
    "instrument",
    "load_fault",
    "passes",
    "poll",
    "probe_loss",
    "protect",
    "register",
    "reset",
    "testing",
    "watch",
]

_migration.install()
