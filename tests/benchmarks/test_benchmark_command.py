"""`python -m benchmarks`, with real workers."""

import json

import pytest
import torch

from benchmarks import results, summary
from benchmarks.__main__ import main
from benchmarks.job import Job

# It ends the whole process at the `ops` level, as a crash in a compiler would.
CRASHES_AT_OPS = """
import os, torch, guarded

class Inner(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x)

def build():
    backend = guarded.backend
    guarded.backend = lambda level, **more: (
        os._exit(7) if level == "ops" else backend(level=level, **more)
    )
    print("a model may print")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Inner())
    return model, torch.ones(2, 4), lambda output: output.sum()
"""


def saved(tmp_path, *rows):
    found = results.begin("cpu", "cpu", "inductor")
    for section, workload, variant, measures in rows:
        results.add(found, Job(section, workload, ()).row(variant, **measures))
    results.save(found, tmp_path / "saved.json")
    return found


def test_an_own_model_and_a_crash_that_costs_one_variant(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(CRASHES_AT_OPS)
    path = tmp_path / "out.json"
    flags = ["--model", f"{tmp_path / 'mine.py'}:build", "--json", str(path), "--seconds", "0"]
    assert main([*flags, "--inner", "aot_eager", "--variants", "ops", "ends"]) == 1
    rows = {row["variant"]: row for row in json.loads(path.read_text())["rows"]}
    assert rows["ops"]["failed"] == "the worker died with status 7"
    assert rows["ends"]["verified"]
    assert rows["ends"]["pairs"] == 6
    assert "ops: the worker died" in capsys.readouterr().out


def test_what_the_budget_leaves_out_is_named(tmp_path):
    path = tmp_path / "out.json"
    assert main(["--workloads", "gpt", "mlp", "--budget", "0.01", "--json", str(path)]) == 1
    failures = {row["workload"]: row["failed"] for row in json.loads(path.read_text())["rows"]}
    assert failures == dict.fromkeys(["gpt", "mlp"], "out of time; raise --budget")


def test_the_summary_leaves_out_the_tiny_mlp_and_what_failed(tmp_path):
    found = saved(
        tmp_path,
        ("steps", "gpt", "standard", {"ratio": [1.21, 1.2, 1.3]}),
        ("steps", "resnet", "standard", {"ratio": [1.0, 0.9, 1.1]}),
        ("steps", "mlp", "standard", {"ratio": [3.0, 2.9, 3.1]}),
        ("steps", "pointwise", "standard", {"ratio": [0.5, 0.4, 0.6]}),
        ("steps", "pointwise", "standard", {"failed": "it did not notice a planted NaN"}),
        ("compile", "gpt", "plain", {"cold_s": 10}),
        ("compile", "gpt", "standard", {"cold_s": 11}),
        ("compile", "gpt", "standard", {"warm_s": 2}),
    )
    figures = {row["figure"]: (row["value"], row["met"]) for row in summary.headlines(found)}
    assert figures == {
        "default level, geometric mean": (pytest.approx(1.1), False),
        "default level, worst": (1.21, False),
        "compile time, cold": (1.1, True),
    }


def test_saved_results_are_printed_and_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved(tmp_path, ("steps", "gpt", "standard", {"ratio": [1.012, 1.004, 1.02]}))
    chart = tmp_path / "chart.svg"
    assert main(["--show", str(tmp_path / "saved.json"), "--chart", str(chart)]) == 0
    assert "| gpt      | standard | 1.012 [1.004, 1.020] |" in capsys.readouterr().out
    assert "+1.2%" in chart.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "build"], "write file.py:function"),
        (["--model", "missing.py:build"], "missing.py"),
        (["--model", "json:build"], "json has no function 'build'"),
        (["--modes", "reduce-overhead"], "needs --device cuda"),
        (["--budget", "0"], "must be positive"),
        (["--show", "missing.json"], "missing.json"),
        pytest.param(
            ["--device", "cuda"],
            "sees no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
        ),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message, capsys, tmp_path):
    with pytest.raises(SystemExit):
        main([*flags, "--json", str(tmp_path / "out.json")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()


def test_the_summary_reports_a_short_step_apart(tmp_path):
    rows = [
        ("steps", workload, variant, {"ms": ms, "ratio": [ratio] * 3})
        for workload, ms, added in (("gpt", 14, 0.01), ("recommender", 2, 0.5))
        for variant, ratio in (("plain", 1), ("standard", 1 + added))
    ]
    figures = {row["figure"]: row["value"] for row in summary.headlines(saved(tmp_path, *rows))}
    assert figures["default level, worst"] == 1.01
    assert figures["default level, a step under 4 ms"] == 1.5
