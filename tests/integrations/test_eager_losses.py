"""A subclass of Trainer computes its loss outside the compiled model, as those of trl do."""

import collections
import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from support import source_of

import guarded
from guarded.testing import held_back

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from guarded.integrations.transformers import GuardedTrainer  # noqa: E402

STEPS, BAD = 5, 2
# The old log-probability and the mask of the bad row; the operator at fault and a part of its line.
OVERFLOW = (-200.0, 0.0), "exp", "ratio = "  # the loss stays finite
SQUARE = (1e30, 1.0), "pow", "drift = "


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.drop = torch.nn.Linear(4, 3), torch.nn.Dropout(0.1)

    def forward(self, x):
        return self.drop(self.head(x)).log_softmax(-1)[:, 0]


class Clipped(GuardedTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.notes, self.calls = {"train": collections.defaultdict(list)}, 0

    def compute_loss(self, model, inputs, **_):
        old, mask = inputs.pop("old"), inputs.pop("mask")
        now = model(**inputs)
        ratio = (now - old).exp()
        drift = (now - old).square()
        loss = ((0.01 * drift - ratio.clamp(0.8, 1.2)) * mask).mean()
        self.notes["train"]["mask"].append(self.accelerator.gather(mask).sum().item())
        self.calls += 1
        return loss


def train(folder, bad_row, ranks=1, callbacks=(), bad_steps=(BAD,), **options):
    rows = [{"x": torch.ones(4), "old": -1.0, "mask": 1.0} for _ in range(STEPS * ranks)]
    for step in bad_steps:
        rows[(step + 1) * ranks - 1].update(zip(("old", "mask"), bad_row, strict=True))
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        max_steps=STEPS,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo" if ranks > 1 else None,
    )
    backend = guarded.backend(inner="aot_eager", **options)
    trainer = Clipped(Policy(), args, train_dataset=rows, backend=backend, callbacks=[*callbacks])
    trainer.train()
    assert trainer.protected_optimizer.stats.skipped == len(bad_steps)
    assert (trainer.calls, len(trainer.notes["train"]["mask"])) == (STEPS, STEPS)
    assert "compute_loss" not in vars(trainer)
    return trainer


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(("bad_row", "op", "line"), [OVERFLOW, SQUARE])
def test_one_bad_batch_gets_its_line_from_a_second_run(tmp_path, bad_row, op, line, is_late):
    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            clock and clock.tick()

    with held_back(2) if is_late else contextlib.nullcontext() as clock:
        fault = train(
            tmp_path, bad_row, callbacks=[Ticking], rerun=True
        ).protected_optimizer.last_fault
    assert (fault.step, fault.phase, fault.op, fault.exact) == (BAD, "outside", op, True), fault
    assert line in source_of(fault)


@pytest.mark.parametrize(("bad_row", "op", "line"), [OVERFLOW, SQUARE])
def test_a_second_bad_batch_gets_its_line_from_the_watch(tmp_path, bad_row, op, line):
    fault = train(tmp_path, bad_row, bad_steps=(1, 4)).protected_optimizer.last_fault
    assert (fault.step, fault.phase, fault.op, fault.exact) == (4, "outside", op, True), fault
    assert line in source_of(fault)


def test_the_second_run_changes_nothing_and_is_off_by_default(tmp_path):
    with_it, without = (train(tmp_path, OVERFLOW[0], rerun=rerun) for rerun in (True, None))
    assert not without.protected_optimizer.last_fault.exact
    torch.testing.assert_close(
        with_it.model.state_dict(), without.model.state_dict(), rtol=0, atol=0
    )


def on_a_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())
    for bad_row, op, line in (OVERFLOW, SQUARE):
        guarded.reset()
        trainer = train(folder, bad_row, ranks=2, bad_steps=(0, 4), rerun=True)
        fault = trainer.protected_optimizer.last_fault
        assert (fault.step, fault.rank) == (4, 1), fault
        if rank == 1:
            assert (fault.op, fault.exact) == (op, True), fault
            assert line in source_of(fault)


def test_on_two_ranks_the_watch_finds_what_a_gather_keeps_from_the_second_run(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:
        ranks.run(on_a_rank, str(tmp_path))
