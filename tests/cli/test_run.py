import subprocess
import sys
import textwrap

import pytest

import guarded

FAULTY = """
import torch

def loss_of(x):
    return x.log().sum()

{}
run(-torch.ones(2, requires_grad=True)).backward()
"""


@pytest.mark.parametrize(
    "compiling",
    [
        "run = torch.compile(loss_of)",
        "run = torch.compile(fullgraph=True)(loss_of)",
        "run = torch.compile(loss_of, backend='inductor', mode='max-autotune')",
        "from torch import compile; run = compile(model=loss_of, options={'max_autotune': True})",
        "run = type('M', (torch.nn.Module,), {'forward': staticmethod(loss_of)})(); run.compile()",
        "run = torch.compile(lambda x: torch.compile(loss_of)(x * 2))",
    ],
)
def test_each_way_to_compile_is_guarded(run, capsys, compiling):
    assert run(FAULTY.format(compiling)) == 1
    shown = capsys.readouterr().err
    assert "NonFiniteError: NaN born in the forward pass of `log`" in shown
    assert "train.py:5   return x.log().sum()" in shown
    assert "runpy" not in shown
    assert "nothing was guarded" not in shown


def test_the_script_runs_as_under_python(run, capsys, tmp_path):
    (tmp_path / "beside_the_script.py").write_text("")
    script = """
        import sys, beside_the_script
        print(__name__, sys.argv[1:])
        sys.exit(7)
    """
    with pytest.raises(SystemExit, match="7"):
        run(script, "train.py", "--help", "--level", "x", "--", "-m")
    assert capsys.readouterr().out == "__main__ ['--help', '--level', 'x', '--', '-m']\n"


def test_a_module_runs_and_flags_reach_the_backend(run, tmp_path):
    script = FAULTY.format("import os; os.chdir('..'); run = torch.compile(loss_of)")
    with pytest.warns(RuntimeWarning, match="born in the forward pass"):
        assert run(script, "--on-fault=warn", "--fault-dir", "faults", "-m", "train") == 0
    assert guarded.load_fault(*(tmp_path / "faults").iterdir()).replay().op == "log"


def test_a_verdict_still_on_its_way_fails_a_script_that_exits_with_0(run, capsys):
    script = """
        import sys, torch
        from guarded.testing import held_back
        with held_back(5):
            torch.compile(torch.log)(-torch.ones(2))
        sys.exit(0)
    """
    assert run(script) == 1
    assert "NaN born" in capsys.readouterr().err


def test_what_is_left_unguarded_is_said(run, capsys):
    assert run(FAULTY.format("run = torch.compile(loss_of, backend='eager')")) == 0
    shown = capsys.readouterr().err
    assert "asks for the backend 'eager', and is not guarded" in shown
    assert "nothing was guarded" in shown


def test_under_torchrun_each_rank_saves_its_fault(tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.compile(torch.log)(-torch.ones(2))
        dist.barrier()
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    ours = "-m guarded run --inner aot_eager --on-fault warn --fault-dir faults train.py"
    subprocess.run(
        [sys.executable, *torchrun.split(), *ours.split()], cwd=tmp_path, check=True, timeout=400
    )
    files = sorted((tmp_path / "faults").iterdir())
    assert [guarded.load_fault(file).replay().rank for file in files] == [0, 1]


def test_a_spawned_process_is_guarded_and_its_log_is_flushed_at_exit(tmp_path):
    script = """
        import torch, guarded

        def train(rank):
            weight = torch.nn.Parameter(-torch.ones(2))
            optimizer = guarded.protect(torch.optim.SGD([weight]), run_log="run.jsonl")
            torch.compile(lambda w: w.sqrt().sum())(weight).backward()
            optimizer.step()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "guarded", "run", "--inner", "aot_eager", "train.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=400)
    assert "NaN born in the forward pass of `sqrt`" in (tmp_path / "run.jsonl").read_text()
    assert '{"type":"end","how":"exit"}' in (tmp_path / "run.jsonl").read_text()


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_a_handler_at_exit_can_pickle_the_scripts_classes(tmp_path, words):
    script = (
        "import atexit, pickle\nclass A: pass\natexit.register(lambda: print(pickle.dumps(A())))"
    )
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "-m", "guarded", "run", *words]
    assert (
        "__main__" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    )
