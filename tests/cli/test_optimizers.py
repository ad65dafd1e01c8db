"""`guarded run --protect` on scripts that know nothing of it."""

import gc
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from guarded.files.runlog import writing
from guarded.patching import replaced
from guarded.testing import held_back

GPT = (Path(__file__).parent / "train_gpt.py").read_text()
GATE = "return x * weights.sqrt()[..., None]"
# Each script below follows this, and leaves its weights in result0.pt.
START = """
import sys, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
batches = list(torch.randn(5, 3, 4))
batches[2][0, 0] = torch.nan
if "clean" in sys.argv:
    del batches[2]

def loss_of(x):
    return model(x).square().mean()
"""
END = "\ntorch.save({'model': model.state_dict()}, 'result0.pt')\n"
LOOP = """
for x in batches:
    optimizer.zero_grad()
    loss_of(x).backward()
    optimizer.step()
"""
LIGHTNING = """
import lightning.pytorch as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, x):
        return self.net(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), eps=0.1)
"""


def script_of(*parts):
    return START + "\n".join(map(textwrap.dedent, parts)) + END


def result(rank=0):
    return torch.load(f"result{rank}.pt")


def assert_same(first, second, **tolerances):
    for part in ("model", "rates"):
        torch.testing.assert_close(first.get(part), second.get(part), **tolerances)


def rows_of(path, kind):
    for log in writing._logs:
        log.flush()
    lines = map(json.loads, Path(path).read_text().splitlines())
    return [line for line in lines if line["type"] == kind]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("settings", ["", "compile=False", "fused=True clip=0", "half=True"])
def test_a_bad_step_is_skipped_and_all_else_is_as_without_guarded(
    run, run_plainly, delivery, capsys, caplog, settings
):
    run_plainly(GPT, "leave_out=4", *settings.split())
    expected = result()
    assert run(GPT, "--protect", "train.py", "bad=4", *settings.split()) == 0
    assert_same(result(), expected, **({"atol": 1e-3, "rtol": 1e-2} if "half" in settings else {}))
    shown = capsys.readouterr().err
    assert "6 steps, 1 skipped (AdamW, 80 weights)" in shown
    assert "Skipped step 4" in caplog.text
    if "compile=False" in settings:
        assert "the script has compiled nothing" in shown
    else:
        assert "NaN born in the forward pass of `sqrt`, step 4, micro-batch 1, at train.py" in shown
        assert "gate (Gate)" in caplog.text
        assert GATE in caplog.text


def test_only_the_step_that_creates_the_state_waits(run, capsys):
    script = GPT.replace("    scheduler.step()", "    scheduler.step(); print(torch.clock.waits)")
    with held_back(1000) as clock, replaced(torch, "clock", clock):
        assert run(script, "--protect", "train.py", "half=True") == 0
    assert capsys.readouterr().out.split() == ["1"] * 6


@pytest.mark.parametrize("settings", ["compile=False", "half=True"])
def test_the_run_log_has_the_scripts_own_loss_and_norm(run, capsys, settings):
    assert run(GPT, "--run-log", "logs/run.jsonl", "train.py", settings) == 0
    steps = rows_of("logs/run.jsonl", "step")
    assert [step["loss"] for step in steps] == pytest.approx(result()["losses"], rel=1e-3)
    assert [step["norm"] for step in steps] == pytest.approx(result()["norms"], rel=1e-3)
    assert [step["clip"] * step["norm"] for step in steps] == pytest.approx([0.5] * 6, rel=1e-3)
    assert rows_of("logs/run.jsonl", "modules")[0]["names"] == ["embed", "norm"]
    assert "files      logs/run.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize("parts", [1, 2])
def test_a_loss_that_the_script_probes_too_counts_once(run, delivery, parts):
    loop = f"""
        import guarded
        optimizer, losses = torch.optim.SGD(model.parameters()), []
        for x in torch.randn(3, {parts}, 3, 4):
            optimizer.zero_grad()
            for part in x:
                losses.append(guarded.probe_loss(loss_of(part)))
                (losses[-1] / {parts}).backward() if {parts} > 1 else losses[-1].backward()
            optimizer.step()
        torch.save(torch.stack(losses).view(3, -1).mean(1).tolist(), "losses.pt")
    """
    assert run(script_of(loop), "--run-log", "run.jsonl", "train.py") == 0
    logged = [step["loss"] for step in rows_of("run.jsonl", "step")]
    assert logged == pytest.approx(torch.load("losses.pt"), rel=1e-5)


@pytest.mark.parametrize(("own", "flag"), [(0, 0.1), (0.5, 0.1), (0.1, 0.5)])
def test_the_tighter_of_two_clips_holds(run, run_plainly, own, flag):
    run_plainly(GPT, "clip=0.1")
    expected = result()
    assert run(GPT, f"--max-norm={flag}", "train.py", f"clip={own}", "compile=False") == 0
    assert_same(result(), expected)


def test_a_spike_is_seen_behind_the_scripts_clip_also_after_a_resume(run, run_plainly, caplog):
    run_plainly(GPT, "steps=52", "leave_out=50")
    expected = result()
    assert run(GPT, "--spikes", "train.py", "steps=48", "compile=False") == 0
    assert run(GPT, "--spikes", "train.py", "steps=52", "spike=50", "resume=True") == 0
    assert_same(result(), expected)
    assert "Skipped step 50" in caplog.text


@pytest.mark.parametrize("saved_under_guarded", [False, True])
def test_checkpoints_resume_with_and_without_guarded(run, run_plainly, capsys, saved_under_guarded):
    run_plainly(GPT, "leave_out=4")
    expected = result()
    if saved_under_guarded:
        assert run(GPT, "--protect", "train.py", "steps=3") == 0
        run_plainly(GPT, "resume=True", "leave_out=4")
    else:
        run_plainly(GPT, "steps=3")
        assert run(GPT, "--protect", "train.py", "resume=True", "bad=4") == 0
        assert "`sqrt`, step 4" in capsys.readouterr().err
    assert_same(result(), expected)


SHAPES = {
    "made after torch.compile": (
        "loss_of = torch.compile(loss_of); optimizer = torch.optim.RMSprop(model.parameters())",
        LOOP,
    ),
    "a closure": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(x)).backward()
            return loss
        for x in batches:
            optimizer.step(closure)
    """,
    "two for one model": """
        both = [torch.optim.SGD(model[0].parameters()), torch.optim.Adam(model[2].parameters())]
        for x in batches:
            torch.compile(loss_of)(x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in both:
                optimizer.step()
            model.zero_grad()
    """,
    "a subclass whose step takes more": """
        class Scaled(torch.optim.SGD):
            def step(self, closure=None, *, rate):
                self.param_groups[0]["lr"] = rate
                return super().step(closure)
        optimizer = Scaled(model.parameters(), momentum=0.9)
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step(rate=0.3)
    """,
    "one inside another": (
        """
        class Twice(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner
            def step(self):
                self.inner.step()
                self.inner.step()
        optimizer = Twice(torch.optim.Adam(model.parameters()))
        """,
        LOOP,
    ),
    "unpickled": (
        """
        import copy
        model, optimizer = copy.deepcopy((model, torch.optim.Adam(model.parameters())))
        """,
        LOOP,
    ),
    "with hooks": (
        """
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.register_step_post_hook(lambda *_: model[0].bias.data.mul_(0.5))
        """,
        LOOP,
    ),
    "the whole step compiled": """
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile
        def train(x):
            optimizer.zero_grad()
            loss_of(x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        for x in batches:
            train(x)
    """,
    "accelerate": """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        for x in torch.cat(batches).split(3):
            for part in (x[:1], x[1:]):
                with accelerator.accumulate(model):
                    accelerator.backward(torch.compile(loss_of)(part))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
    """,
    "transformers": """
        import transformers
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def forward(self, x):
                return {"loss": loss_of(x)}
        args = transformers.TrainingArguments(
            "out", per_device_train_batch_size=3, num_train_epochs=1, learning_rate=0.1,
            lr_scheduler_type="constant", train_sampling_strategy="sequential", use_cpu=True,
            torch_compile=True,
        )
        rows = [{"x": x} for x in torch.cat(batches)]
        transformers.Trainer(Model(), args, train_dataset=rows).train()
    """,
    "Lightning": (
        LIGHTNING,
        """
        half = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=0.1, plugins=half)
        trainer.fit(torch.compile(Model()), iter(batches))
        """,
    ),
    "protected by the script": (
        "import guarded; optimizer = guarded.protect(torch.optim.Adam(model.parameters()))",
        "loss_of = torch.compile(loss_of)",
        LOOP,
    ),
}


@pytest.mark.filterwarnings("ignore:guarded.protect. torch.compile does not compile")
@pytest.mark.parametrize("shape", SHAPES)
def test_optimizers_of_many_shapes(run, run_plainly, capsys, shape):
    script = script_of(*([SHAPES[shape]] if isinstance(SHAPES[shape], str) else SHAPES[shape]))
    run_plainly(script, "clean")
    expected = result()
    assert run(script, "--run-log", "run.jsonl", "train.py") == 0
    assert_same(result(), expected)
    count = 2 if shape == "two for one model" else 1
    shown = capsys.readouterr().err
    assert (shown.count("5 steps, 1 skipped"), shown.count(" steps, ")) == (count, count)
    assert ("NaN came in with the input" in shown) or "torch.compile" not in script.replace(
        "_", "."
    )
    assert Path("run.2.jsonl").exists() == (count == 2)


def test_a_dropped_optimizer_is_freed_and_still_counted(run, delivery, capsys):
    script = script_of(
        "import weakref; states = []",
        "for fold in range(3):",
    ).removesuffix(END)
    body = "optimizer = torch.optim.Adam(model.parameters())" + LOOP
    body += "states.append(weakref.ref(optimizer.state[model[0].bias]['exp_avg']))"
    script += "\n" + textwrap.indent(body, "    ") + "\nprint([s() is None for s in states])"
    assert run(script, "--protect", "train.py") == 0
    shown = capsys.readouterr()
    assert shown.out == "[True, True, False]\n"
    assert "15 steps, 3 skipped" in shown.err


def test_an_infinite_loss_with_finite_gradients_is_skipped(run, capsys):
    loop = LOOP.replace("loss_of(x).", "(loss_of(x.nan_to_num()) + x.nan_to_num(torch.inf).sum()).")
    script = script_of("optimizer = torch.optim.SGD(model.parameters())", loop)
    assert run(script, "--protect", "train.py") == 0
    assert "5 steps, 1 skipped" in capsys.readouterr().err


def test_a_nan_in_an_evaluation_warns_and_skips_nothing(run, capsys):
    script = script_of(
        "optimizer = torch.optim.SGD(model.parameters())",
        "with torch.no_grad(): torch.compile(loss_of)(batches.pop(2))",
        LOOP,
    )
    with pytest.warns(RuntimeWarning, match="NaN came in with the input `x`"):
        assert run(script, "--protect", "train.py") == 0
    assert "4 steps, 0 skipped" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--on-fault=raise", "--max-skips=0"])
def test_a_run_can_be_told_to_stop(run, capsys, flag):
    assert run(GPT, "--protect", flag, "--fault-dir=faults", "train.py", "bad=1") == 1
    shown = capsys.readouterr().err
    assert "NonFiniteError: NaN born" in shown
    assert "2 steps, 1 skipped" in shown
    assert "faults/fault-step1-rank0.guarded" in shown


def test_the_summary_comes_however_the_script_ends(run, capsys):
    script = script_of("optimizer = torch.optim.SGD(model.parameters())", LOOP)
    with pytest.raises(SystemExit, match="7"):
        run(script + "sys.exit(7)", "--protect", "train.py")
    assert run(script + "1 / 0", "--run-log", "run.jsonl", "train.py") == 1
    assert rows_of("run.jsonl", "end")[0]["error"] == "ZeroDivisionError: division by zero"
    assert run(script + "raise KeyboardInterrupt", "--protect", "train.py") == 130
    shown = capsys.readouterr().err
    assert shown.count("5 steps, 1 skipped") == 3
    assert "ZeroDivisionError" in shown


def test_what_is_not_protected_is_said(run, capsys):
    script = script_of("""
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight])
            weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
        loss_of(batches[0]).backward()
    """)
    assert run(script, "--protect", "train.py") == 0
    shown = capsys.readouterr().err
    assert shown.count("steps inside the backward pass is not protected") == 1
    assert "no weight was protected" in shown


def launch(launcher, script, *words):
    Path("train.py").write_text(script)
    ours = ["-m", "guarded", "run", "--inner=aot_eager", "--run-log=run.jsonl"]
    command = [sys.executable, *launcher.split(), *ours, "train.py", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stderr


TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def test_under_torchrun_all_ranks_skip_and_each_has_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = launch(TORCHRUN, GPT, "bad=4")
    torch.testing.assert_close(*(result(rank)["model"]["embed.weight"] for rank in (0, 1)))
    for log in ("run.jsonl", "run.rank1.jsonl"):
        assert [step["step"] for step in rows_of(log, "step") if step["skipped"]] == [4]
    assert "summary of rank 1" in shown
    assert GATE in shown


ON_EACH_RANK = """
import os, torch.distributed as dist
def join(rank):
    if rank == 0:
        batches[2].nan_to_num_()
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
"""
BY_HAND = """
def train(rank):
    optimizer = torch.optim.Adam(model.parameters())
    join(rank)
    for x in batches:
        torch.compile(loss_of)(x).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
join(int(os.environ["RANK"]))
fully_shard(model)
optimizer, probe = torch.optim.Adam(model.parameters()), nn.Linear(1, 1)
for x in batches:
    torch.compile(loss_of)(x).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    aside = torch.optim.SGD(probe.parameters())
    probe(torch.ones(1)).backward()
    aside.step()
dist.barrier()
dist.destroy_process_group()
"""
OWN_LAUNCHER = """
if "LOCAL_RANK" not in os.environ:
    batches[2].nan_to_num_()
trainer = pl.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp")
trainer.fit(torch.compile(Model()), iter(batches))
"""
ZERO = """
import deepspeed, gc
join(int(os.environ["RANK"]))
config = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 2}}
optimizer = torch.optim.Adam(model.parameters())
engine, *_ = deepspeed.initialize(model=torch.compile(model), optimizer=optimizer, config=config)
gc.freeze()
for x in batches:
    engine.backward(engine(x).square().mean())
    engine.step()
"""
ACCELERATE = "-m accelerate.commands.launch --cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "script", "guess"),
    [
        ("", BY_HAND, "every rank trains a copy"),
        (TORCHRUN, SHARDED, "each rank trains a model of its own"),
        ("", LIGHTNING + OWN_LAUNCHER, None),
        (TORCHRUN, ZERO, None),
    ],
    ids=["spawned and reduced by hand", "FSDP2 and a probe", "Lightning's launcher", "DeepSpeed"],
)
def test_other_ways_to_have_two_ranks(tmp_path, monkeypatch, launcher, script, guess):
    if script is ZERO:
        pytest.importorskip("deepspeed")
    monkeypatch.chdir(tmp_path)
    shown = launch(launcher, START + ON_EACH_RANK + script)
    for log in ("run.jsonl", "run.rank1.jsonl"):
        assert [step["step"] for step in rows_of(log, "step") if step["skipped"]] == [2], shown
    assert shown.count("5 steps, 1 skipped") == shown.count("guarded: summary") == 2, shown
    assert "born on rank 1" in shown
    # Behind the hooks of FSDP2, Dynamo leaves torch's own modules eager.
    assert "NaN came in with the input" in shown or script is SHARDED
    assert (guess in shown) if guess else ("assuming" not in shown)


@pytest.mark.slow
def test_under_accelerate_launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "5 steps, 1 skipped" in launch(ACCELERATE, script_of(SHAPES["accelerate"]))


ADAM = "optimizer = torch.optim.Adam(model.parameters())"
NORM = "model.insert(1, nn.{}BatchNorm1d({}))"
FINITE = "assert all(value.isfinite().all() for value in model.state_dict().values())"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("clears", ["model", "optimizer"])
def test_a_batch_that_the_script_drops_itself_costs_no_good_step(run, capsys, delivery, clears):
    loop = f"""
    for x in batches:
        loss_of(x).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        {clears}.zero_grad()
    """
    assert run(script_of(ADAM, loop), "--protect", "train.py") == 0
    assert "4 steps, 0 skipped" in capsys.readouterr().err


def test_a_bad_step_of_a_generator_costs_its_critic_none(run, capsys, delivery):
    script = """
    maker = nn.Linear(4, 4)
    of_maker = torch.optim.Adam(maker.parameters())
    for x in batches:
        model.zero_grad()
        loss_of(batches[0]).backward()
        optimizer.step()
        maker.zero_grad()
        loss_of(maker(x)).backward()
        of_maker.step()
    """
    assert run(script_of(ADAM, script), "--protect", "train.py") == 0
    shown = capsys.readouterr().err
    assert "5 steps, 0 skipped (Adam, 25 weights)" in shown
    assert "5 steps, 1 skipped (Adam, 20 weights)" in shown


@pytest.mark.parametrize(
    "set_up",
    [
        [NORM.format("Lazy", ""), ADAM],
        [
            "optimizer = torch.optim.Adam([nn.Parameter(torch.ones(1))])",
            NORM.format("", 4),
            "optimizer.add_param_group({'params': model.parameters()})",
        ],
        [
            NORM.format("", 4),
            ADAM,
            "import copy; model, optimizer = copy.deepcopy((model, optimizer)); del batches[:2]",
        ],
    ],
    ids=["lazy", "added later", "copied"],
)
def test_statistics_are_taken_back(run, capsys, set_up):
    assert run(script_of(*set_up, LOOP, FINITE), "--protect", "train.py") == 0
    assert "steps, 1 skipped" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:guarded.protect")
def test_an_optimizer_that_clears_the_gradients_itself_recovers(run, capsys, delivery):
    script = """
    class Tidy(torch.optim.SGD):
        def step(self):
            super().step()
            self.zero_grad()

    optimizer = Tidy(model.parameters())
    for x in batches:
        loss_of(x).backward()
        optimizer.step()
    """
    assert run(script_of(script), "--protect", "train.py") == 0
    assert "5 steps, 1 skipped" in capsys.readouterr().err


def test_a_backward_inside_a_step_is_said_to_be_unprotected(run, capsys):
    script = """
    class Whole(torch.optim.SGD):
        def step(self, loss):
            loss.backward()
            super().step()

    Whole(model.parameters()).step(loss_of(batches[0]))
    """
    assert run(script_of(script), "--protect", "train.py") == 0
    assert "inside its own step is not protected" in capsys.readouterr().err


@pytest.mark.parametrize(
    "load", ["optimizer.load_state_dict(first)", f"{ADAM}; optimizer.load_state_dict(last)"]
)
def test_the_summary_counts_the_steps_of_this_process(run, capsys, delivery, load):
    first, last = (f"{name} = optimizer.state_dict()" for name in ("first", "last"))
    assert run(script_of(ADAM, first, LOOP, last, load, LOOP), "--protect", "train.py") == 0
    assert "10 steps, 2 skipped" in capsys.readouterr().err


def test_a_group_that_is_added_in_the_middle_of_a_bad_step(run):
    loop = """
    for x in batches:
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.add_param_group({"params": (extra := nn.Linear(1, 1)).parameters()})
        optimizer.step()
    """
    assert run(script_of(NORM.format("", 4), ADAM, loop, FINITE), "--protect", "train.py") == 0


def test_the_state_of_a_loss_module_is_taken_back(run, capsys, delivery):
    script = """
    class Centred(nn.Module):
        def forward(self, y):
            self.centre = 0.5 * self.centre + 0.5 * y.detach().mean()
            return (y - self.centre).square().mean()

    loss = Centred()  # after the optimizer, and in no way tied to it
    loss.centre = torch.zeros(())
    loss_of = lambda x: loss(model(x))
    """
    assert run(script_of(ADAM, script, LOOP), "--protect", "train.py") == 0
    assert "5 steps, 1 skipped" in capsys.readouterr().err


@pytest.mark.parametrize("way_back", ["p.data = self.state[p]['old']", "p -= self.state[p]['up']"])
def test_an_optimizer_with_two_phases(run, run_plainly, capsys, way_back):
    script = f"""
    class SAM(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {{}})
            self.base = torch.optim.SGD(self.param_groups, 0.1)

        @torch.no_grad()
        def first_step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p].update(old=p.clone(), up=0.05 * p.grad)
                p += self.state[p]["up"]
            self.zero_grad()

        @torch.no_grad()
        def second_step(self):
            for p in self.param_groups[0]["params"]:
                {way_back}
            self.base.step()
            self.zero_grad()

    optimizer = SAM(model.parameters())
    for x in batches:
        for phase in (optimizer.first_step, optimizer.second_step):
            loss_of(x).backward()
            phase()
    """
    run_plainly(script_of(script), "clean")
    expected = result()
    assert run(script_of(script), "--protect", "train.py") == 0
    torch.testing.assert_close(result(), expected)
    assert "through methods of its own" in capsys.readouterr().err


def test_a_second_log_passes_over_a_file_of_the_users(run, capsys):
    Path("run.2.jsonl").write_text("mine\n")
    second = "first, optimizer = optimizer, torch.optim.SGD(model.parameters())"
    assert run(script_of(ADAM, LOOP, second, LOOP), "--run-log", "run.jsonl", "train.py") == 0
    assert "run.3.jsonl (open it" in capsys.readouterr().err
    assert Path("run.2.jsonl").read_text() == "mine\n"


def test_models_are_found_in_a_frozen_heap(run, capsys):
    frozen = f"import gc; gc.freeze(); {ADAM}"
    try:
        assert (
            run(script_of(NORM.format("", 4), frozen, LOOP, FINITE), "--protect", "train.py") == 0
        )
    finally:
        gc.unfreeze()
    assert "5 steps, 1 skipped" in capsys.readouterr().err


def test_a_module_that_is_made_in_a_compiled_call_breaks_no_graph(run, capsys):
    script = """
    class Square(nn.Module):
        def forward(self, y):
            return y.square()

    @torch.compile(fullgraph=True)
    def loss_of(x):
        y = Square()(model(x))
        return nn.L1Loss()(y, torch.zeros_like(y)) + nn.BCEWithLogitsLoss()(y, y.detach())

    loss_of(batches[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        nn.Linear(1, 1)
        loss_of(batches[0])
    """
    assert run(script_of(ADAM, script, LOOP), "--protect", "train.py") == 0
    assert "5 steps, 1 skipped" in capsys.readouterr().err


def test_another_error_that_ends_the_script_tells_of_the_nan(run, capsys):
    script = "torch.distributions.Normal(torch.compile(lambda x: model(x))(batches[2]), 1, True)"
    assert run(script_of(ADAM, script), "--protect", "train.py") == 1
    shown = capsys.readouterr().err
    assert "ValueError: Expected parameter loc" in shown
    assert "NaN came in with the input" in shown


def test_the_models_of_earlier_folds_are_freed(run):
    folds = f"""
    import gc, weakref
    earlier = []
    for fold in range(4):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        {ADAM}
        earlier.append(weakref.ref(model))
        for x in batches[:2]:
            loss_of(x).backward()
            optimizer.step()
    gc.collect()
    assert [fold() is not None for fold in earlier] == [False, False, False, True]
    """
    assert run(script_of(folds), "--protect", "train.py") == 0
