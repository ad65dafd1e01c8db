"""The work of one worker process, and its line to the process that started it."""

import contextlib
import dataclasses
import json
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, TextIO


@dataclasses.dataclass(frozen=True)
class Job:
    section: str
    workload: str
    variants: tuple[str, ...]
    device: str = "cpu"
    size: str = "cpu"
    inner: str = "inductor"
    mode: str | None = None
    seconds: float = 0  # how long it would like to measure
    cache: str | None = None  # "cold" or "warm": it has a compile cache of its own
    compile_until: float | None = None  # as from time.time()

    def __str__(self) -> str:
        variant = self.variants[0] if self.cache else None
        return " ".join(filter(None, (self.section, self.workload, self.mode, variant, self.cache)))

    def row(self, variant: str, **measures: Any) -> dict[str, Any]:
        key = {"section": self.section, "workload": self.workload, "mode": self.mode}
        return {**key, "variant": variant, **measures}


@dataclasses.dataclass
class Line:
    """Workers compile side by side, then take turns to measure on an otherwise idle machine."""

    job: Job
    out: TextIO

    def send(self, **message: Any) -> None:
        print(json.dumps(message), file=self.out, flush=True)

    def report(self, variant: str, **measures: Any) -> None:
        self.send(row=self.job.row(variant, **measures))

    def await_turn(self) -> float:
        """Returns when the machine is ours, with the seconds that we may measure for."""
        self.send(ready=True)
        answer = sys.stdin.readline()
        if not answer:
            raise SystemExit("the benchmark has ended")
        return float(answer)

    def require_time_to_compile(self) -> None:
        if self.job.compile_until is not None and time.time() > self.job.compile_until:
            raise TimeoutError("no time was left to compile it; raise --budget")

    @contextlib.contextmanager
    def attempt(self, variant: str) -> Iterator[None]:
        """An error in here is reported as the failure of one variant, and the job goes on."""
        self.send(at=variant)
        try:
            yield
        except Exception as error:
            self.fail(variant, error)
        self.send(at=None)

    def fail(self, variant: str, error: Exception) -> None:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        self.report(variant, failed=summary, traceback="".join(traceback.format_exception(error)))
