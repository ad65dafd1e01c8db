import contextlib
import multiprocessing.spawn
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch

from guarded.cli import main, optimizers, remarks


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The command in this process, and afterwards all that it took over as it was."""
    monkeypatch.chdir(tmp_path)
    # Dynamo patches nn.Module once, and undoing our patch must not take that one off.
    torch._dynamo.mutation_guard.install_generation_tagging_init()

    def run(script, *words):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        with pytest.MonkeyPatch.context() as patches:
            for owner, name in (
                (torch, "compile"),
                (multiprocessing.spawn, "get_preparation_data"),
                (subprocess.Popen, "__init__"),
                (sys, "argv"),
            ):
                patches.setattr(owner, name, getattr(owner, name))
            patches.setattr(sys, "path", list(sys.path))
            patches.setitem(sys.modules, "__main__", sys.modules["__main__"])
            patches.setattr(remarks, "said", set())
            patches.setattr(optimizers, "setattr", patches.setattr, raising=False)
            return main(["run", "--inner", "aot_eager", *(words or ["train.py"])])

    return run


@pytest.fixture
def run_plainly(tmp_path, monkeypatch):
    """The same script without guarded, and with nothing compiled."""
    monkeypatch.chdir(tmp_path)

    def run(script, *words):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(sys, "argv", ["", *words])
            return runpy.run_path("train.py", run_name="__main__")

    return run
