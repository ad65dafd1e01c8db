"""What release 61311a1 pickled still opens.

Each optimizer was pickled with its model, after three steps of which the second was skipped.
"""

import copy
import math
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import fault_of

import guarded

FOLDER = Path(__file__).parent / "61311a1"
BATCH = torch.arange(8.0).view(4, 2)


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["one", "several", "prepared"])
def test_a_protected_optimizer_goes_on_and_still_skips(name):
    if name == "prepared":
        pytest.importorskip("accelerate").Accelerator(cpu=True)
    model, optimizer = load(name)
    for scale in (math.nan, 1.0):
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        model(BATCH * scale).square().sum().backward()
        optimizer.step()
        for key in ("0.weight", "1.running_mean", "2.weight"):
            assert torch.equal(model.state_dict()[key], before[key]) == math.isnan(scale)
    guarded.check()
    assert (optimizer.stats.steps, optimizer.stats.skipped, optimizer.max_norm) == (5, 2, 1.0)
    assert b"guarded" not in pickle.dumps(model)


def test_the_old_default_of_rerun_becomes_the_new_one():
    default, never = load("backends")
    assert default == guarded.backend(inner="aot_eager", on_fault="raise")
    assert never == guarded.backend(inner="aot_eager", on_fault="raise", rerun=False)


@pytest.mark.parametrize("rerun", [None, True, False])
def test_a_new_pickle_keeps_its_rerun(rerun):
    backend = guarded.backend(rerun=rerun)
    assert pickle.loads(pickle.dumps(backend)) == copy.deepcopy(backend) == backend


def test_a_watched_model_is_still_watched():
    model = load("watched")

    def step():
        model(BATCH * math.nan).sum().backward()
        guarded.check()

    assert fault_of(step).module == "2"


def test_a_pickle_opens_from_a_package_that_is_gone_when_nothing_else_imports_guarded(tmp_path):
    source = shutil.copytree(Path(guarded.__file__).parent, tmp_path / "guarded") / "migration.py"
    row = 'MOVED = {\n    "guarded.gone.away": "guarded.fault",'
    source.write_text(source.read_text().replace("MOVED = {", row))
    program = f"""if True:
        import pickle
        print(pickle.loads(b"cguarded.gone.away\\nFault\\n.").__module__)
        print(pickle.load(open({str(FOLDER / "one.pickle")!r}, "rb"))[1].stats.steps)
    """
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["guarded.fault", "3"], done.stderr
