"""Each example in passes/ ends its docstring with what it prints."""

import runpy
from pathlib import Path

import pytest

import guarded

FOLDER = Path(__file__).parents[2] / "passes"


@pytest.mark.parametrize("name", guarded.passes.__all__)
def test_each_pass_has_an_example_that_is_true(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    stem = getattr(guarded.passes, name).__module__.rpartition(".")[2]
    documented = runpy.run_path(str(FOLDER / f"{stem}.py"))["__doc__"]
    assert capsys.readouterr().out == documented[documented.index("Before:") :]
