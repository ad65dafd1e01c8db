"""Write long.jsonl, a synthetic run log to time `guarded report` on.

python tests/files/runlog/long_run.py [STEPS [MODULES]]
"""

import dataclasses
import math
import sys
import time
from pathlib import Path

import numpy as np

import guarded
from guarded.files.runlog.writing import RunLog

MEASURES = ("activation", "headroom", "weight_norm", "update_ratio")


def main(steps=100_000, count=48):
    Path("long.jsonl").unlink(missing_ok=True)
    log, modules = RunLog("long.jsonl"), tuple(f"layers.{i}" for i in range(count))
    rows = np.random.default_rng(0).lognormal(-2.2, 0.2, (9973, count)).tolist()
    bad_step, drifting = int(0.613 * steps), modules[count // 2]
    began = time.thread_time(), time.process_time()
    for step in range(steps):
        bad = step == bad_step
        norms = [math.nan] * count if bad else rows[step % len(rows)]
        loss, norm = 2 + 8 / (1 + step / 2e4) + norms[0], math.hypot(*norms)
        log.step(step, loss=loss, norm=norm, clip=1.0, skipped=bad, modules=modules, norms=norms)
        if step % 50 == 0:
            values = list(zip(modules, rows[step // 50 % len(rows)], strict=True))
            log.health(step, {(m, name): 1e4 * v for m in MEASURES for name, v in values})
        if 0 < (left := bad_step - step) < 140:
            log.health(step, {("headroom", drifting): 1.05**left})
        if left == 32:
            alert = guarded.Alert(drifting, "headroom", step, 1.05**left)
            log.alert(dataclasses.asdict(alert), str(alert))
        if bad:
            log.fault(guarded.Fault("forward", "inf", "linear", drifting, step=step, exact=True))
    log.flush()
    here, everywhere = time.thread_time() - began[0], time.process_time() - began[1]
    here, writer = 1e6 * here / steps, 1e6 * (everywhere - here) / steps
    print(f"CPU microseconds a step: {here:.1f} in the loop, {writer:.1f} in the writer")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
