"""`rewind=` in the trainers. Each run has 90 steps on noisy data, and is harmed before step 60."""

import contextlib
import csv
import math

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import guarded
from guarded.testing import held_back

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pl = pytest.importorskip("lightning.pytorch")

from guarded.integrations.lightning import GuardedCallback  # noqa: E402
from guarded.integrations.transformers import GuardedTrainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
STEPS, HARMED = 90, 60
HARMS = pytest.mark.parametrize(
    ("factor", "delay"), [(math.nan, 0), (math.nan, 2), (1e3, 0)], ids=["NaN", "late", "diverged"]
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.head(self.body(x).tanh())[..., 0] - labels).square().mean()}


def batches():
    rows = torch.randn(STEPS, 64, 5, generator=torch.Generator().manual_seed(1))
    return [{"x": row[:, :4], "labels": row[:, 0] + 0.3 * row[:, 4]} for row in rows]


def assert_good(state):
    assert all(weight.abs().max() < 5 for weight in state.values())


@contextlib.contextmanager
def late_by(steps):
    with held_back(steps) as clock, register_optimizer_step_post_hook(lambda *_: clock.tick()):
        yield


def backend():
    return guarded.backend(inner="aot_eager")


@pytest.mark.parametrize("make", [GuardedTrainer, GuardedCallback])
def test_a_wrong_value_is_refused_at_once(make):
    with pytest.raises(TypeError, match="rewind must be"):
        make(rewind=100)


def trainer_of(folder, factor, rewind=True, after_the_harm=lambda trainer: None, **arguments):
    class Harm(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == HARMED:
                model.head.weight.data.mul_(factor)
                after_the_harm(trainer)

    defaults = {
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 0.02,
        "logging_steps": 5,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    args = transformers.TrainingArguments(str(folder), **{**defaults, **arguments})
    options = {"callbacks": [Harm()], "backend": backend(), "rewind": rewind}
    trainer = GuardedTrainer(Net(), args, train_dataset=batches(), **options)
    return trainer


@HARMS
def test_the_trainer_rewinds_and_goes_on(tmp_path, factor, delay):
    trainer = trainer_of(tmp_path, factor)
    with late_by(delay):
        result = trainer.train()
    assert_good(trainer.model.state_dict())
    assert trainer.state.global_step == trainer.lr_scheduler.last_epoch == STEPS
    logs = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert [(row["rewinds"], row["rate_factor"]) for row in (logs[0], logs[-1])] == [(0, 1), (1, 1)]
    losses = [row["loss"] for row in logs[10:] if "loss" in row]
    assert losses[-1] < 0.3
    if math.isnan(factor):  # steps that update nothing neither raise a mean nor dilute it
        assert all(0.08 < loss < 0.3 for loss in losses)
        assert math.isfinite(result.training_loss)


def test_what_the_trainer_saves_just_after_the_harm_is_good(tmp_path):
    from safetensors.torch import load_file

    def save(trainer):
        trainer.save_model(tmp_path / "model")

    trainer_of(tmp_path, math.nan, after_the_harm=save, max_steps=HARMED).train()
    assert_good(load_file(tmp_path / "model" / "model.safetensors"))

    def lower(trainer):
        trainer.protected_optimizer.rate_factor = 0.5

    trainer_of(tmp_path, math.nan, True, lower, save_strategy="steps", save_steps=HARMED).train()
    checkpoint = tmp_path / f"checkpoint-{HARMED}"
    assert_good(load_file(checkpoint / "model.safetensors"))
    resumed = trainer_of(tmp_path, 1.0)
    metrics = resumed.train(resume_from_checkpoint=str(checkpoint)).metrics
    assert (metrics["rewinds"], metrics["rate_factor"]) == (1, 0.5)


def test_the_trainer_gives_up(tmp_path):
    trainer = trainer_of(tmp_path, math.nan, guarded.Rewind(attempts=0, path=tmp_path / "good.pt"))
    with pytest.raises(guarded.NonFiniteError, match="Gave up the run"):
        trainer.train()
    assert_good(torch.load(tmp_path / "good.pt")["model"])
    trainer.save_model()


class Module(pl.LightningModule):
    def __init__(self, factor, after_the_harm=lambda trainer: None):
        super().__init__()
        self.net, self.factor, self.after_the_harm = Net(), factor, after_the_harm

    def training_step(self, batch):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        return loss

    def on_train_batch_end(self, *_):
        if self.global_step == HARMED:
            self.net.head.weight.data.mul_(self.factor)
            self.after_the_harm(self.trainer)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(module, rewind=True, ckpt_path=None, **options):
    quiet = ["enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"]
    options = {"max_epochs": 1, "accelerator": "cpu", **dict.fromkeys(quiet, False), **options}
    trainer = pl.Trainer(callbacks=[GuardedCallback(backend=backend(), rewind=rewind)], **options)
    loader = torch.utils.data.DataLoader(batches(), batch_size=None)
    trainer.fit(module, loader, ckpt_path=ckpt_path)
    return trainer


@HARMS
def test_a_fit_rewinds_and_goes_on(tmp_path, factor, delay):
    logger = pl.loggers.CSVLogger(tmp_path)
    with late_by(delay):
        trainer = fit(module := Module(factor), logger=logger, log_every_n_steps=1)
    assert_good(module.state_dict())
    assert trainer.global_step == trainer.lr_scheduler_configs[0].scheduler.last_epoch == STEPS
    logged = trainer.callback_metrics
    assert (logged["guarded/rewinds"], logged["guarded/rate_factor"]) == (1, 1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        losses = [float(row["loss_step"]) for row in csv.DictReader(file) if row["loss_step"]]
    finite = list(filter(math.isfinite, losses))
    assert losses[-1] < 0.3
    assert logged["loss_epoch"] == pytest.approx(sum(finite) / len(finite), rel=1e-4)


@pytest.mark.parametrize("weights_only", [True, False])
def test_what_lightning_saves_just_after_the_harm_is_good(tmp_path, weights_only):
    def save(trainer):
        trainer.callbacks[0].protected_optimizers[0].rate_factor = 0.5
        trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only)

    def copy(module, state, *_):  # as a strategy does that gathers the weights
        state.update({name: value.clone() for name, value in state.items()})

    module = Module(math.nan, save)
    module.register_state_dict_post_hook(copy)
    fit(module, max_steps=HARMED)
    assert_good(torch.load(tmp_path / "last.ckpt")["state_dict"])
    if not weights_only:
        resumed = fit(Module(1.0), ckpt_path=tmp_path / "last.ckpt", max_steps=HARMED + 3)
        logged = resumed.callback_metrics
        assert (logged["guarded/rewinds"], logged["guarded/rate_factor"]) == (1, 0.5)


def test_a_fit_gives_up_and_each_optimizer_has_its_own_path(tmp_path):
    class Manual(Module):
        def training_step(self, batch):
            self.manual_backward(self.net(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 0.02) for part in self.net.children()]

    module = Manual(math.nan)
    module.automatic_optimization = False
    with pytest.raises(guarded.NonFiniteError, match="Gave up the run"):
        fit(module, guarded.Rewind(attempts=0, path=tmp_path / "good.pt"))
    assert [file.name for file in tmp_path.iterdir()] == ["good_1.pt"]
    assert_good(torch.load(tmp_path / "good_1.pt")["model"])
