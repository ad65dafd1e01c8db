"""The code that would run on a GPU: how many launches the probes add, and what those compute."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

# The most launches, and the largest share of bytes, that the probes may add to both halves.
BUDGETS = {
    "gpt2": (3, 0.005),
    "llama-block": (2, 0.005),
    "llama-block-bfloat16": (3, 0.05),
    "llama-block-dynamic": (3, 0.05),
    "llama-block-inference": (1, 0.005),
    "resnet": (2, 0.005),
    "mixed": (3, None),
    "mixed-block-pointers": (3, None),
    "long-batch": (3, 0.005),
}
SLOW_BUDGETS = {
    "gpt2-float16": (4, 0.015),
    "gpt2-dynamic": (3, 0.005),
    "gpt2-40-layers": (8, 0.005),
    "llama": (3, 0.03),
    "bert": (3, 0.005),
    "vit": (3, 0.005),
    "resnet-dynamic": (3, 0.005),
    "resnet-20-blocks": (6, 0.005),
}


def rows_of(tool, *arguments):
    command = [sys.executable, Path(__file__).parents[1] / tool, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    "budgets", [BUDGETS, pytest.param(SLOW_BUDGETS, marks=pytest.mark.slow)], ids=["few", "more"]
)
def test_the_probes_add_few_launches_and_bytes(budgets):
    rows = rows_of("lowering.py", *budgets)
    assert [row["model"] for row in rows] == list(budgets)
    for row in rows:
        launches, share = budgets[row["model"]]
        assert 0 < row["added_launches"] <= launches < row["launches"], row
        assert share is None or 0 < row["added_bytes"] <= share, row


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *("gpt2", "gpt2-float16", "llama-block-bfloat16", "llama-block-dynamic", "resnet"),
        *("mixed-dynamic", "mixed-float64"),
    ],
)
def test_triton_compiles_each_kernel_with_a_probe_for_an_h100(model):
    pytest.importorskip("triton")
    rows = rows_of("triton_kernels.py", "compile", model)
    assert len(rows) >= 2
    assert all(row["binaries"] for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mixed", "mixed-dynamic", "mixed-float64"])
def test_those_kernels_compute_the_readings_of_eager_mode(model):
    pytest.importorskip("triton")
    rows = rows_of("triton_kernels.py", "run", model)
    for row in rows:
        assert row["kernels"] == pytest.approx(row["eager"], rel=1e-3, abs=1e-5, nan_ok=True)
    has_a_nan = [any(reading != reading for reading in row["kernels"]) for row in rows]
    assert has_a_nan == [False, True, True] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "launches"), [("RMSprop", 2), ("NAdam", 3)])
def test_a_compiled_step_takes_few_launches_and_triton_compiles_them(kind, launches):
    assert rows_of("lowering.py", kind) == [{"optimizer": kind, "launches": launches}]
    pytest.importorskip("triton")
    rows = rows_of("triton_kernels.py", "update", kind)
    assert [bool(row["binaries"]) for row in rows] == [True] * launches
