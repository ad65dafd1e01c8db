"""Fine-tune distilgpt2 through one poisoned batch, and keep what it takes to look at it later.

python examples/distilgpt2.py out
guarded replay out/faults/*
guarded report out/run.jsonl
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import guarded
from guarded.integrations.transformers import GuardedTrainer

MODEL = "distilbert/distilgpt2"
TEXT = "A fault is a value that is not finite and has reached something that matters. "
LENGTH, STEPS, POISONED = 16, 6, 3


def make_data():
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT * 2 * STEPS, return_tensors="pt").input_ids
    rows = ids[0, : STEPS * LENGTH].view(STEPS, LENGTH)
    data = [{"input_ids": row, "labels": row.clone()} for row in rows]
    data[POISONED]["labels"][:] = -100  # as when truncation leaves only the prompt
    return data


def main(out):
    args = TrainingArguments(
        str(out),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
    )
    trainer = GuardedTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        args,
        train_dataset=make_data(),
        backend=guarded.backend(fault_dir=out / "faults"),
        run_log=out / "run.jsonl",
    )
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out"))
