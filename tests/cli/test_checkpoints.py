"""`guarded run` on scripts that save their own checkpoints, with and without --rewind."""

import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from guarded.patching import replaced
from guarded.testing import held_back

START = """
import copy, os, pickle, sys, threading, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)

def train(steps):
    for _ in range(steps):
        x = torch.randn(64, 4)
        optimizer.zero_grad()
        (model(x) - x[:, :1] - 0.3 * torch.randn(64, 1)).square().mean().backward()
        optimizer.step()

def damage():
    model[0].weight.data[0, 0] = torch.nan

def copied(state):
    return {name: value.clone() for name, value in state.items()}
"""
SAVES = {
    "nanoGPT": "torch.save({'model': model.state_dict(), 'o': optimizer.state_dict()}, 'ckpt')",
    "copied": "torch.save({'model': copied(model.state_dict())}, 'ckpt')",
    "whole": "torch.save({'model': model}, f='ckpt')",
    "read long before": "torch.save({'model': early}, 'ckpt')",
    "pickle": "state = copied(model.state_dict()); file = open('ckpt', 'wb'); "
    "pickle.dump({'model': state}, file); file.close()",
    "safetensors": "from safetensors.torch import save_file; "
    "save_file(copied(model.state_dict()), 'ckpt')",
    "distributed": "import torch.distributed.checkpoint as dcp; "
    "dcp.save({'model': model}, checkpoint_id='ckpt')",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")


def script_of(*parts):
    return START + "\n".join(map(textwrap.dedent, parts))


def saved(way, path="ckpt"):
    if way == "safetensors":
        return pytest.importorskip("safetensors.torch").load(Path(path).read_bytes())
    if way == "pickle":
        return pickle.loads(Path(path).read_bytes())["model"]
    if way == "distributed":
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(path, path := "converted")
    model = torch.load(path, weights_only=False)["model"]
    return model if isinstance(model, dict) else model.state_dict()


def is_finite(state):
    return all(value.isfinite().all() for value in state.values())


@pytest.mark.parametrize("flag", ["--rewind", "--protect"])
@pytest.mark.parametrize("way", SAVES)
def test_dead_weights_are_never_saved(run, capsys, flag, way):
    if way == "safetensors":
        pytest.importorskip("safetensors")
    save = SAVES[way]
    script = script_of("early = model.state_dict(); train(20)", save, "damage()", save, "train(8)")
    assert run(script, flag, "train.py") == (flag == "--protect")
    assert is_finite(saved(way))
    shown = capsys.readouterr().err
    assert ("rewinds    1 since" if flag == "--rewind" else "20 steps, 0 skipped") in shown


@pytest.mark.parametrize("way", ["copied", "safetensors", "distributed"])
def test_a_script_that_saves_in_every_step(run, way):
    if way == "safetensors":
        pytest.importorskip("safetensors")
    loop = f"""
    train(20)
    for step in range(3):
        train(1)
        if step == 2:
            damage()
        {SAVES[way]}
    """
    assert run(script_of(loop), "--rewind", "train.py") == 0
    assert is_finite(saved(way))


def test_weights_on_which_steps_fail_do_not_replace_the_checkpoint(run, capsys, delivery):
    overflow = "model[2].weight.data.fill_(1e38); train(4)"
    script = script_of("train(5)", SAVES["nanoGPT"], overflow, SAVES["nanoGPT"])
    assert run(script, "--protect", "train.py") == 1
    assert saved("nanoGPT")["2.weight"].abs().max() < 1
    assert "keep the earlier checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "steps"), [(100.0, 30), (1e38, 1)], ids=["diverged", "failed"])
def test_a_checkpoint_in_doubt_is_saved_beside_the_earlier_one(run, capsys, size, steps):
    save, harm = SAVES["copied"], f"model[2].weight.data.fill_({size}); train({steps})"
    Path("ckpt.earlier").write_text("mine")
    script = script_of("train(30)", save, "train(30)", save, harm, save, save)
    assert run(script, "--protect", "train.py") == 0
    assert sorted(map(str, Path().glob("ckpt*"))) == ["ckpt", "ckpt.2.earlier", "ckpt.earlier"]
    assert saved("copied", "ckpt.2.earlier")["2.weight"].abs().max() < 5
    assert "is kept as ckpt.2.earlier" in capsys.readouterr().err


def test_only_one_earlier_checkpoint_is_kept(run):
    loop = f"""
    for _ in range(3):
        train(2)
        {SAVES["copied"]}
        model(torch.full((4,), torch.nan)).backward()
        optimizer.step()
        {SAVES["copied"]}
    """
    assert run(script_of(loop), "--protect", "train.py") == 0
    assert sorted(map(str, Path().glob("ckpt*"))) == ["ckpt", "ckpt.earlier"]


def test_a_state_dict_in_traced_code_breaks_no_graph(run):
    script = """
    @torch.compile(fullgraph=True)
    def average(x):  # torch 2.11 cannot trace the dict that state_dict makes by default
        return x + sum(value.sum() for value in model.state_dict(destination={}).values())

    train(2)
    average(x := torch.ones(4))
    torch.export.export(model, (x,))
    """
    assert run(script_of(script), "--rewind", "train.py") == 0


def test_what_is_no_checkpoint_is_saved_whatever_the_weights(run):
    script = script_of(
        "train(3); damage(); torch.save([torch.ones(2), nn.Linear(1, 1).state_dict()], 'batch')"
    )
    assert run(script, "--protect", "train.py") == 1
    assert Path("batch").exists()


EMA = """
ema = copy.deepcopy(model)

def train_with_ema(steps, after=lambda: None):
    for _ in range(steps):
        train(1)
        for old, new in zip(ema.state_dict().values(), model.state_dict().values()):
            old.lerp_(new, 0.1)
        after()
"""


def test_an_ema_that_reads_the_state_dict_does_not_wait_in_each_step(run, capsys):
    script = script_of(EMA, "train_with_ema(8, lambda: print(torch.clock.waits))")
    with held_back(1000) as clock, replaced(torch, "clock", clock):
        assert run(script, "--rewind", "train.py") == 0
    assert len(set(capsys.readouterr().out.split())) == 1


def test_an_ema_goes_back_with_the_model_and_a_trained_twin_does_not(run, capsys):
    script = """
    twin = copy.deepcopy(model)
    its_optimizer = torch.optim.SGD(twin.parameters())
    train_with_ema(20)
    twin[0].bias.data.fill_(7)
    damage()
    ema[0].weight.data[0, 0] = torch.nan
    torch.save({"model": copied(ema.state_dict())}, "ckpt")
    assert twin[0].bias[0] == 7
    """
    assert run(script_of(EMA, script), "--rewind", "train.py") == 0
    assert is_finite(saved("copied"))
    assert "is rewound with it (Sequential)" in capsys.readouterr().err


def test_a_divergence_is_rewound(run, capsys):
    script = "train(100); model[2].weight.data.mul_(1e4); train(30)"
    assert run(script_of(script, SAVES["nanoGPT"]), "--rewind-every=10", "train.py") == 0
    assert saved("nanoGPT")["2.weight"].abs().max() < 5
    assert "rewinds    1 since" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "ending",
    ["train(20)", "(t := threading.Thread(target=model.state_dict)).start(); t.join()"],
    ids=["in a step", "in a thread"],
)
def test_a_run_that_is_given_up_fails_and_each_optimizer_has_its_own_path(run, capsys, ending):
    script = """
    train(1)
    first, optimizer = optimizer, torch.optim.Adam((model := copy.deepcopy(model)).parameters())
    train(20)
    damage()
    """
    flags = "--rewind-attempts=0", "--rewind-path=good.pt"
    assert run(script_of(script, ending), *flags, "train.py") == 1
    assert "Gave up the run at step" in capsys.readouterr().err
    assert is_finite(saved("nanoGPT", "good.2.pt"))
    assert not Path("good.pt").exists()


@pytest.mark.parametrize("flag", ["--rewind-every=0", "--rewind-attempts=-1", "--rewind-path=."])
def test_a_wrong_flag_is_refused_before_the_script_starts(run, capsys, flag):
    assert run("print('started')", flag, "train.py") == 2
    shown = capsys.readouterr()
    assert (shown.out, shown.err[:25]) == ("", "guarded: error: --rewind:")


@pytest.mark.slow
def test_the_first_of_two_ranks_saves_alone(tmp_path, monkeypatch):
    script = f"""
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), nn.parallel.DistributedDataParallel(bare := model)
    torch.manual_seed(rank)
    train(30)
    bare[0].weight.data[0, 0] = torch.nan
    if rank == 0:
        {SAVES["copied"]}
    train(20)
    torch.save(dict(model=bare.state_dict()), f"end{{rank}}")
    dist.destroy_process_group()
    """
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(script_of(script))
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *torchrun.split(), "-m", "guarded", "run", "--rewind", "train.py"]
    subprocess.run(command, check=True, timeout=400)
    assert is_finite(saved("copied"))
    torch.testing.assert_close(saved("copied", "end0"), saved("copied", "end1"), rtol=0, atol=0)
