"""In the trainers, neither LoRA nor gradient checkpointing changes the blame."""

import lightning.pytorch as pl
import peft
import pytest
import scenario
import transformers
from scenario import BAD_BATCH, STEPS

import guarded
from guarded.integrations.lightning import GuardedCallback
from guarded.integrations.transformers import GuardedTrainer

BACKEND = guarded.backend(inner="aot_eager")


def with_transformers(model, folder):
    args = transformers.TrainingArguments(str(folder), **scenario.ARGUMENTS)
    options = {"callbacks": [scenario.Planting], "backend": BACKEND}
    GuardedTrainer(model, args, train_dataset=scenario.rows(), **options).train()


def with_lightning(model, folder):
    callbacks = [GuardedCallback(backend=BACKEND)]
    trainer = pl.Trainer(
        accelerator="cpu", default_root_dir=folder, max_steps=STEPS, callbacks=callbacks
    )
    trainer.fit(scenario.Lit(model), map(scenario.batch, range(STEPS)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("train", "checkpoints", "adapters"),
    [
        (with_transformers, "none", "lora"),
        slow(with_transformers, "reentrant", "lora"),
        slow(with_lightning, "reentrant", "lora"),
        slow(with_lightning, "plain", "lora"),
    ],
)
def test_the_blame_is_that_of_the_bare_model(tmp_path, train, checkpoints, adapters):
    model = scenario.llama()
    if checkpoints != "none":
        model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    if adapters == "lora":
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    with scenario.skipped_steps() as faults:
        train(model, tmp_path)
    batch, layer = faults
    assert (batch.step, batch.phase) == (BAD_BATCH, "forward"), batch
    assert batch.file.endswith("loss_utils.py"), batch
    scenario.assert_blames_the_layer(layer)
    assert (layer.phase, layer.exact) == ("forward", True), layer
    assert not guarded.coverage().eager, guarded.coverage()
