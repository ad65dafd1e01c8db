"""The options of rewinding, validated once."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from guarded.files import disk
from guarded.optim.spikes import require_whole


@dataclasses.dataclass(frozen=True)
class Rewind:
    """How `protect` takes a run back to earlier weights when the present ones have gone bad.

    Args:
        every: the steps between two snapshots. They come sooner while that is over a tenth of
            the run so far.
        also: more modules and tensors that go back with the model, such as an EMA.
        attempts: how many rewinds one incident may take. If it then comes back, the run is given
            up: the last good state is left in the model, and a `NonFiniteError` is raised.
        path: where that state is written then.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = guarded.protect(torch.optim.SGD([weight]), rewind=guarded.Rewind(every=5))
    >>> for step in range(20):
    ...     if step == 15:
    ...         weight.data[0] = float("nan")
    ...     optimizer.zero_grad()
    ...     guarded.probe_loss(weight.square().sum()).backward()
    ...     optimizer.step()
    >>> optimizer.stats.rewinds, bool(weight.isfinite().all())
    (1, True)
    """

    __module__ = "guarded"

    every: int = 100
    also: Iterable[nn.Module | Tensor] = ()
    attempts: int = 4
    path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        require_whole("every", self.every, 1, 2**53)
        require_whole("attempts", self.attempts, 0, 2**53)
        object.__setattr__(self, "also", _listed(self.also))
        if self.path is not None:
            object.__setattr__(self, "path", _writable(self.path))


def rewind_of(given: object) -> Rewind | None:
    """From what was passed as `rewind=`."""
    if isinstance(given, bool):
        return Rewind() if given else None
    if not isinstance(given, Rewind | None):
        raise TypeError(f"rewind must be True, False or guarded.Rewind(), not {given!r}")
    return given


def _listed(also: Any) -> tuple[nn.Module | Tensor, ...]:
    is_one = isinstance(also, nn.Module | Tensor) or not isinstance(also, Iterable)
    things = (also,) if is_one else tuple(also)
    for thing in things:
        if not isinstance(thing, nn.Module | Tensor):
            raise TypeError(
                f"also takes modules and tensors, not {type(thing).__name__}; "
                "pass the module or the tensors that it holds"
            )
    return things


def _writable(given: object) -> str:
    """Now, and not in the night."""
    path = disk.file_path("path", given)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        tempfile.TemporaryFile(dir=os.path.dirname(path)).close()
    except OSError as error:
        raise ValueError(f"cannot write to the path {path!r}: {error}") from error
    return path
