"""The launches and bytes that the probes add on an H100, counted from Inductor's source for one."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.job import Job, Line

VARIANTS = ("standard",)
_LOWERING = Path(__file__).parents[2] / "tests" / "lowering.py"
_MODELS = (
    *("gpt2", "gpt2-float16", "gpt2-dynamic", "gpt2-40-layers"),
    *("llama-block", "llama-block-bfloat16", "llama-block-dynamic", "llama"),
    *("bert", "vit", "resnet"),
)


def workloads(size: str) -> tuple[str, ...]:
    return ("llama-block-bfloat16",) if size == "tiny" else _MODELS


def run(job: Job, line: Line) -> None:
    with line.attempt("standard"):
        done = subprocess.run(
            [sys.executable, _LOWERING, job.workload], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        counts = json.loads(done.stdout.splitlines()[-1])
        del counts["model"]
        line.report("standard", **counts)
