"""The process that runs one job: `python -m benchmarks.worker JOB`."""

import json
import os
import sys

import torch

from benchmarks.job import Job, Line
from benchmarks.plan import SECTIONS


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    line = Line(job, os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # what a model prints must not be taken for a message

    # All variants are compiled from one code object. Past the limit, Dynamo would run them eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch.manual_seed(0)
    try:
        SECTIONS[job.section](job, line)
    except Exception as error:
        line.fail("all", error)
    line.send(done=True)


if __name__ == "__main__":
    main()
