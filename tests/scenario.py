"""One story for every trainer: a tiny Llama meets a bad batch and a fault inside, and resumes.

Of six steps, step 1 has the bad batch and step 4 the fault. A checkpoint is saved after three.
"""

import contextlib

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

from guarded.optim.ledger import Ledger

STEPS, BAD_BATCH, SAVED, BAD_LAYER = 6, 1, 3, 4
LAYER, LINE = "model.layers.1.mlp.act_fn", "return nn.functional.silu(x) / self.temperature"


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.ones(()), persistent=False)

    def forward(self, x):
        return nn.functional.silu(x) / self.temperature


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=16, num_hidden_layers=2, use_cache=False)
    return tempered(transformers.LlamaForCausalLM(config))


def tempered(model):
    for layer in model.model.layers:
        layer.mlp.act_fn = Tempered()
    return model


def before_step(model, step, is_guilty=True):
    """Plant the fault inside the model, or take it away."""
    *_, layer = (module for module in model.modules() if type(module).__name__ == "Tempered")
    if float(layer.temperature) != (temperature := float(not (is_guilty and step == BAD_LAYER))):
        layer.temperature = torch.full_like(layer.temperature, temperature)


def batch(step, rank=0, is_guilty=True):
    """The bad one has nothing to predict, so its loss is 0 / 0."""
    ids = torch.randint(3, 16, (2, 6), generator=torch.Generator().manual_seed(10 * step + rank))
    is_bad = is_guilty and step == BAD_BATCH
    return {"input_ids": ids, "labels": torch.full_like(ids, -100) if is_bad else ids}


class Planting(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        before_step(model, state.global_step, args.process_index == args.world_size - 1)


class Lit(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.llama = model.train()

    def configure_model(self):
        if self.device_mesh is not None:
            for part in (*self.llama.model.layers, self.llama):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_start(self, *_):
        before_step(self, self.global_step, self.global_rank == self.trainer.world_size - 1)

    def training_step(self, batch):
        return self.llama(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


# For any kind of TrainingArguments.
ARGUMENTS = {
    "max_steps": STEPS,
    "save_steps": SAVED,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "train_sampling_strategy": "sequential",
    "average_tokens_across_devices": False,
    "logging_steps": 1,
    "disable_tqdm": True,
    "use_cpu": True,
}


def rows(ranks=1):
    """The batches in the order in which a Trainer hands them out."""
    batches = (batch(step, r, r == ranks - 1) for step in range(STEPS) for r in range(ranks))
    return [{name: some[name][i] for name in some} for some in batches for i in range(2)]


def weights(model):
    whole = (getattr(w, "full_tensor", w.detach)() for w in model.parameters())
    return [weight.detach().clone() for weight in whole]


def train_and_resume(make_trainer):
    """Returns the faults of the whole run, once a run from its checkpoint has ended alike."""
    trainer = make_trainer()
    start = weights(trainer.model)
    with skipped_steps() as faults:
        trainer.train()
    assert [fault.step for fault in faults] == [BAD_BATCH, BAD_LAYER], faults
    logs = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert [row["skipped_steps"] for row in logs] == [0, 1, 1, 1, 2, 2]
    assert [step for step, row in enumerate(logs) if "loss" not in row] == [BAD_BATCH, BAD_LAYER]
    end = weights(trainer.model)
    assert not all(map(torch.equal, start, end))
    assert all(a.isfinite().equal(b.isfinite()) for a, b in zip(start, end, strict=True))

    resumed = make_trainer()
    resumed.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-{SAVED}")
    torch.testing.assert_close(weights(resumed.model), end, equal_nan=True)
    stats = resumed.protected_optimizer.stats
    assert (stats.steps, stats.skipped) == (STEPS, 2), stats
    return faults


@contextlib.contextmanager
def skipped_steps():
    """Collects the fault of each skipped step."""
    faults, announce = [], Ledger._announce
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Ledger, "_announce", lambda *a: (faults.append(a[1]), announce(*a)))
        yield faults


def assert_blames_the_layer(fault):
    assert (fault.step, fault.kind, fault.op) == (BAD_LAYER, "inf", "div"), fault
    assert fault.module.endswith(LAYER), fault
    assert LINE in str(fault), fault
