"""The options of the backend, validated once."""

import dataclasses
import fnmatch
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from guarded.fault import Fault

Level = Literal["ends", "standard", "ops"]
LEVELS = ("ends", "standard", "ops")
PREFIX = "guarded."
Compiler = Callable[..., Callable[..., Any]]  # takes a graph and its example inputs


@dataclasses.dataclass(frozen=True)
class Options:
    level: Level = "standard"
    on_fault: str | Callable[[Fault], object] | None = None  # raise, unless a run is protected
    inner: str | Compiler = dataclasses.field(default="inductor", hash=False)
    replay_bytes: int | None = None
    loss_scaling: bool | None = None
    ignore: tuple[str, ...] = ()
    dump_dir: str | None = None
    fault_dir: str | None = None
    max_fault_files: int = 8
    max_fault_bytes: int = 4 * 2**30
    uninitialised: str | None = None
    rerun: bool | None = None  # None: only for a fault that is being raised

    def __post_init__(self) -> None:
        require_one_of("level", self.level, LEVELS)
        if not isinstance(self.inner, str) and not callable(self.inner):
            raise ValueError(f"inner must be a backend's name or a callable, not {self.inner!r}")
        require_one_of("loss_scaling", self.loss_scaling, (None, True, False))
        require_one_of("rerun", self.rerun, (None, True, False))
        require_one_of("uninitialised", self.uninitialised, (None, "nan", "zero"))
        if not callable(self.on_fault) and self.on_fault not in (None, "raise", "warn"):
            raise ValueError(
                f"on_fault must be 'raise', 'warn' or a callable, not {self.on_fault!r}; "
                "to skip bad steps, use guarded.protect(optimizer)"
            )
        if self.replay_bytes is not None:
            size = self.replay_bytes
            if isinstance(size, bool) or not isinstance(size, int | float) or not size >= 0:
                raise ValueError(f"replay_bytes must be a number of bytes >= 0, not {size!r}")
        for name in ("max_fault_files", "max_fault_bytes"):
            limit = getattr(self, name)
            if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 1:
                raise ValueError(f"{name} must be a number >= 1, not {limit!r}")
        object.__setattr__(self, "ignore", _patterns(self.ignore))
        for name in ("dump_dir", "fault_dir"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _folder(name, getattr(self, name)))

    @property
    def inner_is_foreign(self) -> bool:
        """Whether it is another compiler than the two that the probes are written for."""
        return self.inner not in ("inductor", "aot_eager")

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(self)]
        for name in changes:
            if name not in known:
                raise ValueError(f"unknown guarded option {name!r}; choose from {', '.join(known)}")
        return dataclasses.replace(self, **changes)

    def ignores(self, name: str | None) -> bool:
        """Whether a module or tensor name matches `ignore`, or lies under a name that does."""
        return name is not None and any(
            f"{name}.".startswith(f"{pattern}.")  # also where a name holds a bracket
            or fnmatch.fnmatchcase(name, pattern)
            or fnmatch.fnmatchcase(name, f"{pattern}.*")
            for pattern in self.ignore
        )


def name_of(backend: str | Compiler) -> str:
    if isinstance(backend, str):
        return backend
    return getattr(backend, "__name__", type(backend).__name__)


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the `options=` of torch.compile into ours, without the prefix, and the rest."""
    ours = {k.removeprefix(PREFIX): v for k, v in options.items() if k.startswith(PREFIX)}
    theirs = {k: v for k, v in options.items() if not k.startswith(PREFIX)}
    for field in dataclasses.fields(Options):
        if field.name in theirs:
            raise ValueError(f"in options=, write {PREFIX + field.name!r} for {field.name!r}")
    return ours, theirs


def require_one_of(name: str, value: object, allowed: Iterable[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _patterns(value: object) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"ignore must hold module name patterns like 'blocks.*', not {value!r}")
    return patterns


def _folder(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be the path of a folder, not {value!r}")
    if os.path.exists(value) and not os.path.isdir(value):
        raise ValueError(f"{name} must be a folder, but {os.fspath(value)!r} is a file")
    return os.fspath(value)
