"""transformers' Trainer and Lightning on two gloo ranks. The last rank has the faults."""

import contextlib
import os

import accelerate
import lightning.pytorch as pl
import pytest
import scenario
import torch
import torch.distributed as dist
import transformers.distributed
from ranks import Ranks
from scenario import BAD_BATCH, BAD_LAYER, SAVED, STEPS

import guarded
from guarded.integrations.lightning import GuardedCallback
from guarded.integrations.transformers import GuardedTrainer

pytestmark = pytest.mark.slow
BACKEND = guarded.backend(inner="aot_eager")


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


def assert_the_blame(rank, faults):
    last = dist.get_world_size() - 1
    assert [(f.step, f.rank) for f in faults] == [(BAD_BATCH, last), (BAD_LAYER, last)], faults
    if rank == last:
        assert os.path.basename(faults[0].file) == "loss_utils.py", faults[0]
        scenario.assert_blames_the_layer(faults[1])


def as_torchrun_would(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())


def trainer_of(model, folder, **arguments):
    arguments = {**scenario.ARGUMENTS, "ddp_backend": "gloo", **arguments}
    args = transformers.TrainingArguments(folder, **arguments)
    if "fsdp" in arguments:  # accelerate allows it only on accelerators, though gloo can run it
        args.distributed_state.distributed_type = accelerate.DistributedType.MULTI_XPU
    options = {"callbacks": [scenario.Planting], "backend": BACKEND}
    return GuardedTrainer(model, args, train_dataset=scenario.rows(args.world_size), **options)


def with_transformers(rank, folder, arguments):
    as_torchrun_would(rank)
    faults = scenario.train_and_resume(lambda: trainer_of(scenario.llama(), folder, **arguments))
    assert_the_blame(rank, faults)


def test_transformers_with_ddp(ranks, tmp_path):
    ranks.run(with_transformers, str(tmp_path), {"ddp_broadcast_buffers": False})


def sharded_when_loaded(rank, folder):
    """transformers cannot resume such a run."""
    as_torchrun_would(rank)
    sharding = transformers.distributed.DistributedConfig(fsdp_size=2)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=sharding)
    with scenario.skipped_steps() as faults:
        trainer_of(scenario.tempered(model), folder, save_strategy="no").train()
    assert_the_blame(rank, faults)
    assert all(weight.isfinite().all() for weight in scenario.weights(model))


def test_transformers_with_its_own_fsdp2(ranks, tmp_path):
    scenario.llama().save_pretrained(tmp_path)
    ranks.run(sharded_when_loaded, str(tmp_path))


def test_transformers_with_the_fsdp2_of_accelerate(ranks, tmp_path):
    ranks.run(with_transformers, str(tmp_path), {"fsdp": True, "fsdp_config": {"version": 2}})
    ranks.close()  # accelerate remembers how a process is distributed


def test_transformers_with_deepspeed(tmp_path):
    """Without an accelerator, accelerate runs DeepSpeed in one process only."""
    pytest.importorskip("deepspeed")
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    arguments = {"deepspeed": {**config, "zero_optimization": {"stage": 2}}, "use_cpu": False}
    with contextlib.closing(Ranks(1)) as rank:
        rank.run(with_transformers, str(tmp_path), arguments)


def with_lightning(rank, layout, folder):
    as_torchrun_would(rank)

    def fit(steps, checkpoint=None):
        if layout == "ddp":
            strategy = pl.strategies.DDPStrategy(broadcast_buffers=False)
        else:
            strategy = pl.strategies.ModelParallelStrategy(2, 1)
        model, guard = scenario.Lit(scenario.llama()), GuardedCallback(backend=BACKEND)
        saving = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_epochs=1, save_top_k=-1)
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            max_steps=STEPS,
            limit_train_batches=SAVED,
            gradient_clip_val=0.5,
            logger=False,
            enable_progress_bar=False,
            callbacks=[guard, saving],
        )
        batches = (scenario.batch(step, rank, rank == 1) for step in steps)
        trainer.fit(model, batches, ckpt_path=checkpoint)
        stats = guard.protected_optimizers[0].stats
        assert (stats.steps, stats.skipped) == (STEPS, 2), stats
        return scenario.weights(model)

    with scenario.skipped_steps() as faults:
        whole = fit(range(STEPS))
    assert_the_blame(rank, faults)
    assert all(weight.isfinite().all() for weight in whole)
    torch.testing.assert_close(fit(range(SAVED, STEPS), f"{folder}/step={SAVED}.ckpt"), whole)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_lightning(ranks, tmp_path, layout):
    ranks.run(with_lightning, layout, str(tmp_path))
