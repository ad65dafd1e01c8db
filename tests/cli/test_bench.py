"""`guarded bench`."""

import json
import sys

import pytest

from guarded.cli import main

MODELS = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x, scale=1.0):
        return super().forward(x) * scale

def build():
    print("a model may print")
    return Model(2, 2), torch.ones(2)

def by_keyword():
    return Model(2, 2), {"x": torch.ones(2), "scale": 2.0}, torch.sum

def faulty():
    return Model(2, 2), (torch.ones(2), float("nan"))

def needy(size):
    return build()

def bare():
    return Model(2, 2)
"""
QUICK = ["--inner", "aot_eager", "--seconds", "0"]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_it_prints_a_table_and_shows_progress(capsys):
    assert main(["bench", "my_models:by_keyword", "--optimizer", "AdamW", *QUICK]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Whole steps with clipping and AdamW of Model on the CPU")
    assert "95% interval" in out
    assert "compiling, guarded" in err


def test_json_is_all_that_goes_to_standard_output(capsys):
    assert main(["bench", "my_models.py:build", "--json", *QUICK]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["interval"][0] <= figures["ratio"] <= figures["interval"][1]
    assert figures["coverage"] == {"probed": [""], "eager": []}
    assert figures["guarded"]["peak_bytes"] > 0


def test_with_no_model_it_takes_a_transformer(capsys):
    assert main(["bench", "--quiet", *QUICK]) == 0
    assert "TransformerEncoderLayer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["my_models.py"], 2, "write file.py:function"),
        (["missing.py:build"], 2, "missing.py"),
        (["missing:build"], 2, "no module named 'missing'"),
        (["my_models.py:biuld"], 2, "has no function 'biuld'"),
        (["my_models.py:bare"], 2, "must return (model, inputs)"),
        (["my_models.py:build", "--seconds", "-1"], 2, "seconds must be"),
        (["my_models.py:build", "--inner", "nothing"], 2, "not 'nothing'"),
        (["my_models.py:faulty"], 1, "only healthy steps"),
    ],
)
def test_what_cannot_be_measured_is_named(words, status, message, capsys):
    assert main(["bench", *QUICK, *words]) == status
    out, err = capsys.readouterr()
    assert message in err
    assert out == ""


def test_a_file_that_parses_its_arguments_does_not_see_ours(tmp_path, capsys, monkeypatch):
    (tmp_path / "train.py").write_text("import argparse; argparse.ArgumentParser().parse_args()")
    monkeypatch.setattr(sys, "argv", words := ["guarded", "bench", f"{tmp_path}/train.py:build"])
    assert main(words[1:]) == 2
    assert "has no function 'build'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [(["my_models:needy"], "must take no arguments"), (["--mode", "fast"], "reduce-overhead")],
)
def test_a_wrong_mode_or_function_is_refused_in_one_line(capsys, words, said):
    assert main(["bench", *words]) == 2
    assert said in capsys.readouterr().err
