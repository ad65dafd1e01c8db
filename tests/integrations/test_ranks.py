"""The trainers under DDP."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks

import guarded

transformers = pytest.importorskip("transformers")
pl = pytest.importorskip("lightning.pytorch")
pytest.importorskip("accelerate")

from guarded.integrations.lightning import GuardedCallback  # noqa: E402
from guarded.integrations.transformers import GuardedTrainer  # noqa: E402

BACKEND = guarded.backend(inner="aot_eager")


@pytest.fixture(scope="module")
def two_ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": (self.net(x.log()) - 1).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def samples(with_the_bad_step):
    """Each step takes four: two micro-batches on each rank. Rank 1 gets the odd ones."""
    rows = torch.rand(12, 4, generator=torch.Generator().manual_seed(1)) + 0.5
    rows[5] *= -1
    return [{"x": row} for i, row in enumerate(rows) if with_the_bad_step or i // 4 != 1]


def with_transformers(model, data, folder):
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        learning_rate=0.01,
        train_sampling_strategy="sequential",
        logging_steps=1,
        ddp_backend="gloo",
        use_cpu=True,
    )
    trainer = GuardedTrainer(model, args, train_dataset=data, backend=BACKEND)
    trainer.train()
    return trainer.protected_optimizer


def with_lightning(model, data, folder):
    callback = GuardedCallback(backend=BACKEND)
    trainer = pl.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        logger=False,
        callbacks=[callback],
    )
    trainer.fit(model, torch.utils.data.DataLoader(data[dist.get_rank() :: 2]))
    return callback.protected_optimizers[0]


def skip_together(rank, name, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    train = {"transformers": with_transformers, "lightning": with_lightning}[name]
    reference, model = Regression(), Regression()
    train(reference, samples(False), folder)
    optimizer = train(model, samples(True), folder)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert not torch.equal(model.net.weight, Regression().net.weight)
    fault = optimizer.last_fault
    return optimizer.stats.skipped, fault.step, fault.rank, fault.op


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_fault_on_one_rank_is_skipped_by_both(two_ranks, tmp_path, name):
    assert two_ranks.run(skip_together, name, tmp_path) == [(1, 1, 1, None), (1, 1, 1, "log")]
