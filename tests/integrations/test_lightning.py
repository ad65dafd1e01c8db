import copy
import csv
import math

import pytest
import torch
from support import source_of
from torch import nn

import guarded
from guarded.testing import held_back

pl = pytest.importorskip("lightning.pytorch")

from guarded.integrations.lightning import GuardedCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Features(nn.Linear):
    def forward(self, x):
        logarithm = torch.log(x)
        return super().forward(logarithm)


class Regression(pl.LightningModule):
    def __init__(self, **adam):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(Features(4, 4), nn.Tanh(), nn.Linear(4, 1))
        self.adam, self.norms_seen = adam, []

    def training_step(self, batch):
        loss = (self.net(batch[:, :4]).float() - batch[:, 4:]).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch[:, :4]).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-3, **self.adam)

    def on_before_optimizer_step(self, optimizer):
        self.norms_seen.append(guarded.grad_norm(self.parameters()).item())


class Scheduled(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward((self.net(batch[:, :4]) - batch[:, 4:]).square().mean())
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[i].parameters(), lr=0.1) for i in (0, 2)]


def batches(count=6, bad=(), without=()):
    rows = torch.rand(count, 2, 5, generator=torch.Generator().manual_seed(1)) + 0.5
    kept = [-row if i in bad else row for i, row in enumerate(rows) if i not in without]
    return torch.utils.data.DataLoader(kept, batch_size=None)


def guard(**options):
    return GuardedCallback(backend=guarded.backend(inner="aot_eager"), **options)


def trainer_with(*callbacks, **options):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
    defaults = {"max_epochs": 1, "accelerator": "cpu", "enable_checkpointing": False, **quiet}
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(model, data, *callbacks, **options):
    trainer_with(*callbacks, limit_val_batches=0, **options).fit(model, data)
    return model


def assert_same_weights(first, second, **tolerances):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerances)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_a_healthy_fit_is_unchanged(algorithm):
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    stock = fit(Scheduled(), batches(), accumulate_grad_batches=2, **options)
    ours = fit(Scheduled(), batches(), guard(), accumulate_grad_batches=2, **options)
    assert_same_weights(ours, stock)
    assert ours.norms_seen == pytest.approx(stock.norms_seen)
    assert "training_step" not in vars(ours)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_bad_step_is_skipped_and_blamed(delay):
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    reference = fit(Regression(), batches(without={2, 3}), **options)
    callback = guard()
    with held_back(delay):
        model = fit(Regression(), batches(bad={3}), callback, **options)
    assert_same_weights(model, reference)
    (optimizer,) = callback.protected_optimizers
    fault = optimizer.last_fault
    assert (fault.op, fault.module, fault.step, fault.microbatch) == ("log", "net.0", 1, 1)
    assert source_of(fault) == "logarithm = torch.log(x)"
    assert optimizer.stats.skipped == 1


def test_manual_optimization_with_two_optimizers():
    callback = guard()
    model = fit(Manual(), batches(bad={3}), callback)
    assert_same_weights(model, fit(Manual(), batches(without={3})))
    assert [p.last_fault.op for p in callback.protected_optimizers] == ["log", "log"]


def test_manual_optimization_compiles_parts_that_are_all_torchs():
    model = Manual()
    model.net[0] = nn.Linear(4, 4)
    fit(model, batches(1), guard())
    assert {"net.0.weight", "net.2.weight"} <= set(guarded.backward_norms())


def test_raising_leaves_the_module_as_it_was():
    model = Regression()
    with pytest.raises(guarded.NonFiniteError, match="log"):
        fit(model, batches(bad={1}), guard(on_fault="raise"))
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert "training_step" not in vars(model)


@pytest.mark.parametrize("fused", [False, True])
def test_float16_hooks_see_unscaled_gradients_and_clipping_works(fused):
    def float16():
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        return {"plugins": pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)}

    reference = fit(Regression(), batches(without={5}), gradient_clip_val=0.1, **float16())
    callback = guard()
    model = Regression(fused=fused)
    fit(model, batches(bad={5}), callback, gradient_clip_val=0.1, **float16())
    assert model.norms_seen[:5] == pytest.approx(reference.norms_seen, rel=1e-2)
    assert_same_weights(model, reference, atol=1e-3, rtol=0)
    assert callback.protected_optimizers[0].last_fault.op == "log"


def test_a_bad_validation_shows_and_skips_nothing():
    trainer = trainer_with(guard(), val_check_interval=2)
    trainer.fit(Regression(), batches(4), batches(1, bad={0}))
    assert math.isnan(trainer.callback_metrics["val_loss"])
    assert trainer.callback_metrics["guarded/skipped_steps"] == 0


def test_resuming(tmp_path):
    whole = fit(Scheduled(), batches(3, bad={1}), guard(), max_epochs=2)
    first = trainer_with(guard(), limit_val_batches=0)
    first.fit(Scheduled(), batches(3, bad={1}))
    first.save_checkpoint(path := tmp_path / "first.ckpt")
    assert list(torch.load(path, weights_only=True)["state_dict"]) == list(whole.state_dict())

    callback, resumed = guard(), Scheduled()
    second = trainer_with(callback, max_epochs=2, limit_val_batches=0)
    second.fit(resumed, batches(3, bad={1}), ckpt_path=path)
    assert_same_weights(resumed, whole)
    stats = callback.protected_optimizers[0].stats
    assert (stats.steps, stats.skipped) == (6, 2)


def test_the_metrics_reach_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger, monitor = pl.loggers.TensorBoardLogger(tmp_path), pl.callbacks.LearningRateMonitor()
    model = Scheduled()
    fit(model, batches(3, bad={1}), guard(), monitor, logger=logger, log_every_n_steps=1)
    board = events.EventAccumulator(logger.log_dir).Reload()
    assert [event.value for event in board.Scalars("guarded/skipped_steps")] == [0, 1, 1]
    norms = [event.value for event in board.Scalars("guarded/grad_norm")]
    assert norms == pytest.approx(model.norms_seen, nan_ok=True)
    assert math.isnan(board.Scalars("loss")[1].value)
    assert list(monitor.lrs) == ["lr-Adam"]


def test_health_goes_to_the_loggers_once_in_each_logged_step(tmp_path):
    model, logger = Regression(), pl.loggers.CSVLogger(tmp_path)
    fit(model, batches(8), guard(), logger=logger, log_every_n_steps=2, accumulate_grad_batches=2)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["guarded/grad_norm/net.0"]]
    assert [row["step"] for row in rows] == ["1", "3"]
    norms = [math.hypot(*(float(r[f"guarded/grad_norm/net.{i}"]) for i in (0, 2))) for r in rows]
    assert norms == pytest.approx(model.norms_seen[1::2])


def test_a_spike_is_skipped_also_just_after_a_resume(tmp_path):
    first = trainer_with(guard(spikes=True), limit_val_batches=0)
    first.fit(Regression(), batches(40))
    first.save_checkpoint(path := tmp_path / "first.ckpt")
    rows, callback = batches(3), guard(spikes=True)
    rows.dataset[1][:, 4] = 1e4
    trainer_with(callback, max_epochs=2, limit_val_batches=0).fit(
        Regression(), rows, ckpt_path=path
    )
    (optimizer,) = callback.protected_optimizers
    assert (optimizer.last_fault.kind, optimizer.last_fault.step) == ("spike", 41)
    assert optimizer.stats.skipped == 1


def test_an_overflow_that_is_clipped_by_value_is_still_skipped():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value", "plugins": [plugin]}
    callback = guard()
    model = fit(Regression(), batches(3), callback, **options)
    assert_same_weights(model, Regression(), rtol=0, atol=0)
    assert (callback.protected_optimizers[0].stats.skipped, scaler.get_scale()) == (3, 2.0**27)


@pytest.mark.parametrize("kind", [Regression, Manual])
def test_a_copy_made_during_a_fit_runs_its_own_weights(kind):
    class Copies(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            self.twin = copy.deepcopy(module, {id(trainer): None})

    copies, rows = Copies(), torch.ones(2, 5)
    model = fit(kind(), batches(1), guard(), copies)
    assert torch.equal(copies.twin.net(rows[:, :4]), kind().net(rows[:, :4]))
    assert not torch.equal(copies.twin.net(rows[:, :4]), model.net(rows[:, :4]))
    if kind is Regression:
        copies.twin.training_step(rows).backward()
        assert copies.twin.net[0].weight.grad is not None


def test_a_step_past_lightning_is_said_to_be_unprotected(recwarn):
    class Bare(Manual):
        def optimizers(self):
            return super().optimizers(use_pl_optimizer=False)

    fit(Manual(), batches(), guard())
    assert not [w for w in recwarn if "guarded" in str(w.message)]
    fit(Bare(), batches(), guard())
    assert sum("past Lightning" in str(w.message) for w in recwarn) == 1


@pytest.mark.filterwarnings("error:guarded")
def test_an_epoch_that_only_renews_statistics_is_no_reason_to_warn():
    model = Regression()
    model.net.insert(1, nn.BatchNorm1d(4))
    averaging = pl.callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=1, annealing_epochs=1)
    fit(model, batches(3), callback := guard(), averaging, max_epochs=2)
    assert callback.protected_optimizers[0].stats.skipped == 0


def test_a_second_fit_goes_on_counting():
    trainer, model = trainer_with(callback := guard(), limit_val_batches=0), Regression()
    trainer.fit(model, batches())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, batches(bad={2}))
    assert callback.protected_optimizers[0].last_fault.step == 8


class Logging(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.epochs = []

    def training_step(self, batch):
        self.seen += 1
        loss = super().training_step(batch)
        self.log("mean", loss, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=True, on_epoch=True, reduce_fx="max")
        return loss

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        self.epochs.append(
            [float(self.seen), *(float(logged[k]) for k in ("loss", "mean", "worst"))]
        )
        self.seen.zero_()


@pytest.mark.parametrize("group", [1, 2])
def test_a_skipped_step_stays_out_of_what_callbacks_watch(group, delivery):
    options = {"max_epochs": 2, "accumulate_grad_batches": group}
    stopping = pl.callbacks.EarlyStopping("mean", patience=9, check_on_train_epoch_end=True)
    ours = fit(Logging(), batches(8, bad={0, 7}), guard(), stopping, **options)
    left_out = {*range(group), *range(8 - group, 8)}
    stock = fit(Logging(), batches(8, without=left_out), **options)
    torch.testing.assert_close(ours.epochs, stock.epochs, rtol=1e-4, atol=0)
