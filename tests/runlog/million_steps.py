"""Write million.jsonl, a synthetic run log to time `guarded report` on.

python tests/runlog/million_steps.py [MODULES]
"""

import math
import sys
import time
from pathlib import Path

import numpy as np

from guarded.runlog.writing import RunLog

STEPS, BAD_STEP = 1_000_000, 613_060


def main(count=48):
    Path("million.jsonl").unlink(missing_ok=True)
    log, modules = RunLog("million.jsonl"), tuple(f"layers.{i}" for i in range(count))
    rows = np.random.default_rng(0).lognormal(-2.2, 0.2, (9973, count)).tolist()
    began = time.thread_time(), time.process_time()
    for step in range(STEPS):
        bad = step == BAD_STEP
        norms = [math.nan] * count if bad else rows[step % len(rows)]
        loss, norm = 2 + 8 / (1 + step / 2e4) + norms[0], math.hypot(*norms)
        log.step(step, loss=loss, norm=norm, clip=1.0, skipped=bad, modules=modules, norms=norms)
    log.close()
    here, everywhere = time.thread_time() - began[0], time.process_time() - began[1]
    print(f"CPU microseconds a step: {here:.1f} in the loop, {everywhere - here:.1f} in the writer")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
