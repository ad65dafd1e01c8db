"""The one table of what is a fault: a non-finite value that has reached one of these ends."""

import enum

from guarded.fault import Kind


class End(enum.Enum):
    LOSS = enum.auto()  # one number, which a backward starts from or passes through
    GRADIENT = enum.auto()  # of a leaf
    BUFFER = enum.auto()  # that the step has updated
    RESULT = enum.auto()  # of a call that has no backward


# An Inf in a result may be a mask, so it counts only if an overflow has made it.
_FAULTS: dict[End, tuple[Kind, ...]] = {
    End.LOSS: ("nan", "inf"),
    End.GRADIENT: ("nan", "inf"),
    End.BUFFER: ("nan", "inf"),
    End.RESULT: ("nan",),
}


def is_fault(end: End | None, kind: Kind, overflowed: bool = False) -> bool:
    return end is not None and (overflowed or kind in _FAULTS[end])
