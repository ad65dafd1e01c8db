"""Find where a NaN was born in compiled training, without making the host wait."""

from guarded import passes
from guarded.backends import backend
from guarded.blame.names import register
from guarded.fault import Fault, NonFiniteError
from guarded.runtime.control import check, reset
from guarded.runtime.fused_norms import backward_norms

__all__ = [
    "Fault",
    "NonFiniteError",
    "backend",
    "backward_norms",
    "check",
    "passes",
    "register",
    "reset",
]
