"""Every example in a docstring runs."""

import doctest
import importlib
from pathlib import Path

import pytest
import torch

import guarded

SOURCE = Path(guarded.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE.rglob("*.py")
    if ">>>" in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        if not name.startswith("guarded.integrations."):
            raise
        pytest.skip(str(error))
    # Some classes give the package as their module, so that they pickle under their public name.
    finder = doctest.DocTestFinder()
    finder._from_module = lambda _, found: getattr(found, "__module__", name) in (name, "guarded")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in finder.find(module, globs={"torch": torch, "guarded": guarded}):
        guarded.reset()
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize(
    "name", [name for name in guarded.__all__ if name not in ("passes", "testing")]
)
def test_each_public_name_has_an_example(name):
    assert ">>>" in getattr(guarded, name).__doc__
