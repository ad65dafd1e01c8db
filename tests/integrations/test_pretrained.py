"""Fine-tune the real distilgpt2: in each trainer through a batch with no label, and by hand."""

from pydoc_data.topics import topics

import pytest
import torch
from support import source_of

import guarded

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

BACKEND = guarded.backend(inner="aot_eager")


@pytest.fixture
def model():
    """Only the last block trains, which keeps the test short."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.config.use_cache = False
    model.requires_grad_(False).transformer.h[-1].requires_grad_()
    return model.train()


def samples():
    ids = torch.tensor([464, 3290, 318, 319, 262, 2603, 13])
    return [{"input_ids": ids, "labels": labels} for labels in (ids, ids * 0 - 100, ids)]


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)


def with_transformers(model, folder):
    from guarded.integrations.transformers import GuardedTrainer

    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
    )
    trainer = GuardedTrainer(model, args, train_dataset=samples(), backend=BACKEND)
    trainer.train()
    return trainer.protected_optimizer


def with_lightning(model, folder):
    pl = pytest.importorskip("lightning.pytorch")
    from guarded.integrations.lightning import GuardedCallback

    class Tuning(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return adam(self)

    module, callback = Tuning(), GuardedCallback(backend=BACKEND)
    module.model = model
    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    trainer = pl.Trainer(max_epochs=1, callbacks=[callback], **options)
    trainer.fit(module, torch.utils.data.DataLoader(samples()))
    return callback.protected_optimizers[0]


def with_accelerate(model, folder):
    accelerator, protected = accelerate.Accelerator(cpu=True), guarded.protect(adam(model), 1.0)
    loader = torch.utils.data.DataLoader(samples())
    model, optimizer, loader = accelerator.prepare(model, protected, loader)
    compiled = torch.compile(model, backend=BACKEND)
    for batch in loader:
        accelerator.backward(compiled(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    guarded.check()
    return protected


@pytest.mark.parametrize("train", [with_transformers, with_lightning, with_accelerate])
def test_a_batch_without_labels_is_skipped_and_blamed(model, tmp_path, train):
    weight = model.transformer.h[-1].mlp.c_fc.weight
    before = weight.detach().clone()
    optimizer = train(model, tmp_path)
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (3, 1)
    fault = optimizer.last_fault
    assert (fault.phase, fault.kind, fault.step, fault.exact) == ("forward", "nan", 1, True), fault
    assert fault.file.endswith("loss_utils.py")
    assert weight.isfinite().all()
    assert not torch.equal(weight, before)


class Faulty(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        size = torch.sqrt((x.square() + 1) * self.gain)
        return self.activation(x) + 0 * size


def test_real_text_with_late_verdicts_is_silent_until_a_fault_is_planted(model, caplog):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = tokenizer(topics["exceptions"] + topics["naming"], return_tensors="pt").input_ids
    mlp = model.transformer.h[-1].mlp
    mlp.act, weight = Faulty(mlp.act), mlp.c_fc.weight
    forward, optimizer = torch.compile(model, backend=BACKEND), guarded.protect(adam(model), 1.0)
    with guarded.testing.held_back(2) as clock:
        for step, rows in enumerate(ids[0, : 8 * 16].view(8, 1, 16)):
            mlp.act.gain = torch.tensor(-1.0 if step == 5 else 1.0)
            before = weight.detach().clone()
            optimizer.zero_grad()
            forward(input_ids=rows, labels=rows).loss.backward()
            optimizer.step()
            clock.tick()
            assert torch.equal(weight, before) == (step == 5)
            assert (optimizer.last_fault is None) == (step < 7)
        assert clock.waits == 1  # in the step that creates the state
    guarded.check()
    fault = optimizer.last_fault
    assert (fault.step, fault.op, fault.module) == (5, "sqrt", "transformer.h.5.mlp.act"), fault
    assert "torch.sqrt" in source_of(fault)
    assert len([record for record in caplog.records if record.name == "guarded"]) == 1


@pytest.mark.slow
def test_distillation_on_inductor_loses_one_step_to_a_bad_batch_and_resumes(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = tokenizer(topics["exceptions"] + topics["naming"], return_tensors="pt").input_ids
    batches = list(ids[0, : 8 * 2 * 32].view(8, 2, 32))

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", use_cache=False
        ).eval()  # so that no dropout draws numbers for the bad batch

    original = load().requires_grad_(False)
    teacher = torch.compile(original, backend="guarded")

    def begin():
        student = load()
        return student, guarded.protect(adam(student), 1.0, model=student, spikes=True)

    def train(student, optimizer, batches, poisoned=()):
        forward = torch.compile(student, backend="guarded")
        with guarded.testing.held_back(2) as clock:
            for step, rows in enumerate(batches):
                embedded = original.transformer.wte(rows)
                if step in poisoned:
                    embedded[1, 5, 0] = torch.nan
                with torch.no_grad():
                    target = teacher(inputs_embeds=embedded).logits.softmax(-1)
                optimizer.zero_grad()
                out = forward(inputs_embeds=embedded, labels=rows)
                distance = -(target * out.logits.log_softmax(-1)).sum(-1).mean()
                guarded.probe_loss(out.loss + distance).backward()
                optimizer.step()
                clock.tick()
            assert clock.waits <= 1  # in the first step
            guarded.check()

    student, optimizer = begin()
    train(student, optimizer, [*batches[:3], batches[0], *batches[3:5]], poisoned={3})
    fault = optimizer.last_fault
    assert (fault.step, fault.phase, fault.samples) == (3, "input", (1,)), fault
    torch.save([student.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint.pt")

    student, optimizer = begin()
    for part, state in zip(
        (student, optimizer), torch.load(tmp_path / "checkpoint.pt"), strict=True
    ):
        part.load_state_dict(state)
    train(student, optimizer, batches[5:])
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (9, 1)

    clean, optimizer = begin()
    train(clean, optimizer, batches)
    torch.testing.assert_close(student.state_dict(), clean.state_dict(), rtol=0, atol=0)
    assert not torch.equal(student.lm_head.weight, original.lm_head.weight)
