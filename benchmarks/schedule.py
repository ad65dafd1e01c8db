"""Run jobs in worker processes: compile side by side, then measure one at a time."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.job import Job

_WAITING_PER_SLOT = 4  # a worker that awaits its turn holds its model in memory
_NO_NEW_COMPILES_AFTER = 0.5  # of the time that is left when a group of workers starts
_NO_MORE_WAITING_AFTER = 0.65
_SHARE_FOR_TIMING = 0.6  # the rest goes to warming up, counting and verifying
_OUT_OF_TIME = "out of time; raise --budget"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    def __init__(self, job: Job, folder: Path, inbox: queue.Queue) -> None:
        self.job = job
        self.at: str | None = None  # the variant that it is working on
        self.ready = self.ended = False
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as log:
            self.log = Path(log.name)
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", json.dumps(dataclasses.asdict(job))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=_environment(job, folder),
                start_new_session=True,  # so that its compilers can be ended with it
            )
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: queue.Queue) -> None:
        with self.process.stdout as messages:
            for message in messages:
                if message.startswith(b"{") and message.endswith(b"}\n"):  # imports may print
                    inbox.put((self, json.loads(message)))
        inbox.put((self, {"died": True}))

    def give_turn(self, seconds: float) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death is on the way to the inbox
            self.process.stdin.write(f"{seconds}\n".encode())

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process.stdin.close()


def _environment(job: Job, folder: Path) -> dict[str, str]:
    defaults = {
        # glibc would return large blocks to the system, and page faults would swamp the timings.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    }
    if job.cache is None:
        defaults["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, min(4, cores() // 4)))
    environment = {**defaults, **os.environ}
    paths = (str(Path(__file__).parents[1]), environment.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if job.cache is not None:
        own = folder / f"cache_{abs(hash((job.workload, job.variants)))}"
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(own)
        environment["TRITON_CACHE_DIR"] = str(own / "triton")
    return environment


@dataclasses.dataclass
class Schedule:
    slots: int
    budget: float
    record: Callable[[dict[str, Any]], None]

    def run(self, jobs: Sequence[Job]) -> None:
        self.began = time.time()
        self.inbox: queue.Queue = queue.Queue()
        self.workers: list[Worker] = []
        self.wanted = sum(job.seconds for job in jobs)
        self.total, self.finished = len(jobs), 0
        size = self.slots * _WAITING_PER_SLOT
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                for start in range(0, len(jobs), size):
                    for worker in self._compile(list(jobs[start : start + size]), Path(folder)):
                        self._measure(worker)
            finally:
                for worker in self.workers:
                    worker.end()

    def _left(self) -> float:
        return self.began + self.budget - time.time()

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.time() - self.began), 60)
        progress = f"[{minutes:2}:{seconds:02} {self.finished:2}/{self.total}]"
        print(progress, text, file=sys.stderr, flush=True)

    def _compile(self, jobs: list[Job], folder: Path) -> list[Worker]:
        """The workers of these jobs, in their order, once none of them is busy."""
        now, left = time.time(), self._left()
        deadline = now + _NO_MORE_WAITING_AFTER * left
        until = now + _NO_NEW_COMPILES_AFTER * left
        waiting = [(n, dataclasses.replace(j, compile_until=until)) for n, j in enumerate(jobs)]
        started: dict[int, Worker] = {}
        while True:
            busy = [worker for worker in started.values() if not (worker.ready or worker.ended)]
            if waiting and len(busy) < self.slots and time.time() < until:
                place, job = waiting.pop(0)
                started[place] = Worker(job, folder, self.inbox)
                self.workers.append(started[place])
                self._say(f"compiling  {job}")
            elif not busy or time.time() >= deadline:
                break
            elif (dead := self._receive(deadline - time.time())) and dead.at:
                # A crash costs one variant: the rest start again, from the compile cache.
                rest = tuple(name for name in dead.job.variants if name != dead.at)
                if dead.at != dead.job.variants[0] and not dead.ready:
                    place = next(place for place, worker in started.items() if worker is dead)
                    waiting.insert(0, (place, dataclasses.replace(dead.job, variants=rest)))
                    self.total += 1
                    self.wanted += dead.job.seconds
        for worker in busy:
            self._abandon(worker)
        for _, job in waiting:
            self._record(job.row("all", failed=_OUT_OF_TIME))
            self._count(job)
        return [started[place] for place in sorted(started)]

    def _measure(self, worker: Worker) -> None:
        if not worker.ended and self._left() > 0:
            self._say(f"measuring  {worker.job}")
            share = min(1.0, _SHARE_FOR_TIMING * self._left() / max(self.wanted, 1e-9))
            worker.give_turn(share * worker.job.seconds)
        while not worker.ended and self._left() > 0:
            self._receive(self._left())
        if not worker.ended:
            self._abandon(worker)

    def _receive(self, timeout: float) -> Worker | None:
        """Act on one message. Returns the worker if the message is that it has died."""
        try:
            worker, message = self.inbox.get(timeout=max(0.0, timeout))
        except queue.Empty:
            return None
        if worker.ended:
            return None
        if "row" in message:
            self._record(message["row"])
        elif "at" in message:
            worker.at = message["at"]
        elif "ready" in message:
            worker.ready = True
            self._say(f"compiled   {worker.job}")
        else:
            worker.end()
            self._count(worker.job)
        if "died" not in message:
            return None
        failed = f"the worker died with status {worker.process.returncode}"
        tail = worker.log.read_text(errors="replace")[-4000:]
        self._record(worker.job.row(worker.at or "all", failed=failed, traceback=tail))
        return worker

    def _abandon(self, worker: Worker) -> None:
        worker.end()
        self._record(worker.job.row("all", failed=_OUT_OF_TIME))
        self._count(worker.job)

    def _count(self, job: Job) -> None:
        self.finished += 1
        self.wanted -= job.seconds

    def _record(self, row: dict[str, Any]) -> None:
        self.record(row)
        name = f"{row['section']} {row['workload']} {row['variant']}"
        if "failed" in row:
            self._say(f"FAILED     {name}: {row['failed']}")
        elif "ratio" in row and row["variant"] not in ("plain", "stock"):
            self._say("           {}: {:.3f} [{:.3f}, {:.3f}]".format(name, *row["ratio"]))
