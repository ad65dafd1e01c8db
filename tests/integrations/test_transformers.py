import json
import logging
import math

import pytest
import torch
from support import source_of
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from guarded.testing import held_back

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from guarded.integrations.transformers import GuardedTrainer  # noqa: E402


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        features = torch.log(x)
        prediction = self.head(self.body(features).tanh()).squeeze(1)
        return {"loss": (prediction - labels).square().mean(), "logits": prediction}


def samples(count=6, bad=()):
    generator = torch.Generator().manual_seed(1)
    rows = torch.rand(count, 5, generator=generator) + 0.5
    return [
        {"x": row[:4] * (-1 if i in bad else 1), "labels": row[4]} for i, row in enumerate(rows)
    ]


def gpt():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 16, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def texts(count=8):
    ids = torch.randint(16, (count, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in ids]


@pytest.fixture
def make(tmp_path):
    def make(model, data, kind=GuardedTrainer, arguments=None, **options):
        defaults = {
            "per_device_train_batch_size": 1,
            "num_train_epochs": 1,
            "learning_rate": 0.01,
            "lr_scheduler_type": "constant",
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        settings = {**defaults, **(arguments or {})}
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path), **settings)
        if issubclass(kind, GuardedTrainer):
            options.setdefault("backend", guarded.backend(inner="aot_eager"))
        return kind(model=model, args=args, train_dataset=data, **options)

    return make


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row and "grad_norm" in row]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_grad_norm": 0.1, "gradient_accumulation_steps": 3, "activation_checkpointing": True},
        {"max_grad_norm": 0, "label_smoothing_factor": 0.1, "optim": "adamw_torch"},
    ],
    ids=["clipped, accumulated and checkpointed", "unclipped with a loss outside the model"],
)
def test_a_healthy_run_is_that_of_trainer(make, arguments):
    trainers = [
        make(gpt(), texts(), kind, {**arguments, "adam_epsilon": 1e-3}, eval_dataset=texts(2))
        for kind in (transformers.Trainer, GuardedTrainer)
    ]
    results = []
    for trainer in trainers:
        torch.manual_seed(0)  # for dropout
        results.append(trainer.train())
    stock, ours = results
    assert ours.training_loss == pytest.approx(stock.training_loss)
    assert_same_weights(*trainers)
    for name in ("loss", "grad_norm"):
        assert logged(trainers[1], name) == pytest.approx(logged(trainers[0], name), rel=1e-4)
    assert trainers[1].evaluate()["eval_loss"] == pytest.approx(trainers[0].evaluate()["eval_loss"])
    assert "transformer.wte.weight" in guarded.backward_norms()  # so the model was compiled
    assert trainers[1].model._compiled_call_impl is None
    assert trainers[1].args.logging_nan_inf_filter


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("max_grad_norm", [0, 0.1])
def test_a_bad_step_is_skipped_logged_and_blamed(make, caplog, delay, max_grad_norm):
    arguments = {"gradient_accumulation_steps": 2, "max_grad_norm": max_grad_norm}
    data = samples(bad={3})
    reference = make(Regression(), data[:2] + data[4:], transformers.Trainer, arguments)
    reference.train()
    trainer = make(Regression(), data, arguments=arguments)
    with caplog.at_level(logging.WARNING, "guarded"), held_back(delay):
        result = trainer.train()

    assert_same_weights(trainer, reference)
    assert logged(trainer, "loss") == pytest.approx(logged(reference, "loss"), rel=1e-4)
    assert logged(trainer, "skipped_steps") == [0, 1, 1]
    assert {type(norm) for norm in logged(trainer, "grad_norm")} == {float}
    assert result.metrics["skipped_steps"] == 1
    assert math.isfinite(result.training_loss)
    fault = trainer.protected_optimizer.last_fault
    assert (fault.op, fault.step, fault.microbatch) == ("log", 1, 1)
    assert source_of(fault) == "features = torch.log(x)"
    (message,) = (record.getMessage() for record in caplog.records if record.name == "guarded")
    assert "torch.log(x)" in message


@pytest.mark.parametrize(
    "arguments",
    [{"bf16": True}, pytest.param({"fp16": True, "use_cpu": False}, marks=pytest.mark.gpu)],
)
def test_mixed_precision(make, arguments):
    trainer = make(Regression(), samples(bad={5}), arguments=arguments)
    trainer.train()
    assert trainer.protected_optimizer.last_fault.op == "log"
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_an_overflow_is_left_to_the_scaler(make):
    trainer = make(Regression(), samples(3))
    scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    overflows = iter([math.inf, 1, 1])
    trainer.model.head.bias.register_hook(lambda gradient: gradient * next(overflows))
    trainer.train()
    reference = make(Regression(), samples(3)[1:], transformers.Trainer)
    reference.train()
    assert_same_weights(trainer, reference)
    assert logged(trainer, "grad_norm")[1:] == pytest.approx(logged(reference, "grad_norm"))
    assert (scaler.get_scale(), logged(trainer, "skipped_steps")) == (32, [1, 1, 1])
    assert trainer.protected_optimizer.last_fault is None


def test_train_loss_is_the_mean_of_the_finite_losses(make):
    trainer = make(Regression(), samples(bad={2}))
    result = trainer.train()
    finite = [loss for loss in logged(trainer, "loss") if math.isfinite(loss)]
    assert result.training_loss == pytest.approx(sum(finite) / 5)


def test_raising_leaves_clean_weights_and_saves_no_checkpoint(make, tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 2}
    trainer = make(Regression(), samples(bad={1}), arguments=arguments, on_fault="raise")
    with pytest.raises(guarded.NonFiniteError, match="log"), held_back(3):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_bad_evaluation_shows_and_skips_nothing(make):
    arguments = {"eval_strategy": "steps", "eval_steps": 2}
    trainer = make(Regression(), samples(4), arguments=arguments, eval_dataset=samples(2, bad={0}))
    assert trainer.train().metrics["skipped_steps"] == 0
    losses = [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]
    assert list(map(math.isnan, losses)) == [True, True]


@pytest.mark.parametrize("kind", [GuardedTrainer, transformers.Trainer])
def test_resuming(make, tmp_path, kind):
    arguments = {"save_strategy": "steps", "save_steps": 3}
    whole = make(Regression(), samples(bad={1}), arguments=arguments)
    whole.train()
    resumed = make(Regression(), samples(bad={1}), kind)
    result = resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same_weights(resumed, whole)
    if kind is GuardedTrainer:
        assert (result.metrics["skipped_steps"], resumed.protected_optimizer.stats.steps) == (1, 6)


def test_steps_count_on_from_the_checkpoint_of_a_plain_trainer(make, tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 3}
    make(Regression(), samples(), transformers.Trainer, arguments).train()
    resumed = make(Regression(), samples(bad={4}))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert resumed.protected_optimizer.last_fault.step == 4


def test_checkpoints_keep_their_names(make, tmp_path):
    trainer = make(gpt(), texts(1), arguments={"save_strategy": "epoch"})
    trainer.train()
    loaded, problems = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "checkpoint-1", output_loading_info=True
    )
    assert not any(problems.values())
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict())


def test_health_goes_to_the_loggers_and_not_to_the_console(make, capsys, monkeypatch):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(logs)

    monkeypatch.setattr(guarded.integrations.transformers, "_FULL_LOGS_KEPT", 2)
    seen, trainer = [], make(Regression(), samples(), callbacks=[Logger])
    trainer.train()
    norms = [math.hypot(row["grad_norm/body"], row["grad_norm/head"]) for row in seen[:-1]]
    assert norms == pytest.approx(logged(trainer, "grad_norm"))
    assert any(name.startswith("activation/") for name in seen[-2])
    assert len(logged(trainer, "grad_norm/head")) == 2
    printed = capsys.readouterr().out
    assert "skipped_steps" in printed
    assert "grad_norm/" not in printed


def test_a_spike_is_skipped_also_just_after_a_resume(make, tmp_path):
    data, arguments = samples(42), {"save_strategy": "steps", "save_steps": 38}
    data[40]["labels"] = torch.tensor(1e4)
    for checkpoint in (None, str(tmp_path / "checkpoint-38")):
        trainer = make(Regression(), data, arguments={**arguments, "learning_rate": 0}, spikes=True)
        assert trainer.train(checkpoint).metrics["skipped_steps"] == 1
        fault = trainer.protected_optimizer.last_fault
        assert (fault.kind, fault.step) == ("spike", 40)


def test_training_twice_with_an_optimizer_of_ones_own(make):
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = make(model, samples(3, bad={0}), optimizers=(optimizer, None))
    assert [trainer.train().metrics["skipped_steps"] for _ in range(2)] == [1, 2]
    assert trainer.protected_optimizer.optimizer is optimizer


def test_as_a_mixin_with_a_loss_of_ones_own(make):
    class Mine(GuardedTrainer, transformers.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            penalty = math.inf if self.state.global_step == 1 else 0  # the gradients stay finite
            return model(**inputs)["loss"] + penalty

    trainer = make(Regression(), samples(3), Mine)
    trainer.train()
    assert logged(trainer, "skipped_steps") == [0, 1, 1]
    assert len(logged(trainer, "loss")) == 2


class Reads(TorchDispatchMode):
    """Counts the times that the host asks for the value of a tensor."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


def test_no_loss_is_read_between_micro_batches(make):
    def reads_after_micro_batches(kind):
        reads = Reads()

        class Counting(kind):
            def training_step(self, *args):
                loss = super().training_step(*args)
                reads.__enter__()
                return loss

            def floating_point_ops(self, inputs):  # the next call that Trainer makes
                reads.__exit__(None, None, None)
                return 0

        make(Regression(), samples(4), Counting).train()
        return reads.count

    assert reads_after_micro_batches(transformers.Trainer) >= 4
    assert reads_after_micro_batches(GuardedTrainer) == 0


def test_the_metrics_reach_tensorboard(make, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    make(Regression(), samples(3, bad={1}), arguments={"report_to": "tensorboard"}).train()
    (file,) = tmp_path.rglob("events.out.*")
    board = events.EventAccumulator(str(file)).Reload()
    assert [event.value for event in board.Scalars("train/skipped_steps")][:3] == [0, 1, 1]
    assert board.Scalars("train/grad_norm")[2].value > 0


@pytest.mark.parametrize(
    "arguments", [{"torch_compile": True}, {"torch_compile_backend": "guarded"}]
)
def test_accelerate_is_not_asked_to_compile(make, arguments):
    trainer = make(Regression(), samples(2, bad={1}), arguments=arguments)
    trainer.train()
    assert type(trainer.model_wrapped) is Regression
    assert trainer.protected_optimizer.last_fault.exact


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "inductor"}, "guarded.backend"),
        ({"on_fault": "warn"}, "on_fault"),
        ({"arguments": {"torch_compile_backend": "eager"}}, "torch_compile_backend"),
        ({"arguments": {"optim": "galore_adamw_layerwise"}}, "inside backward"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(Regression(), samples(), **options)


def test_a_compiled_model_is_refused(make):
    with pytest.raises(ValueError, match="pass the model itself"):
        make(torch.compile(Regression(), backend="eager"), samples())


def test_tensors_in_a_log_become_numbers_and_large_ones_are_left_out(make):
    class Logging(GuardedTrainer):
        def log(self, logs, *args, **kwargs):
            extras = {"one": torch.tensor([2.0]), "listed": [torch.tensor(3.0)], "kept": [1, 2]}
            super().log({**logs, **extras, "many": torch.zeros(32768)}, *args, **kwargs)

    trainer = make(Regression(), samples(2), Logging)
    with pytest.warns(RuntimeWarning, match="32768") as caught:
        trainer.train()
    assert sum("32768" in str(warning.message) for warning in caught) == 1
    names = ("one", "listed", "kept", "many")
    assert [logged(trainer, name) for name in names] == [[2, 2], [3, 3], [[1, 2]] * 2, []]


def checkpointed(kind):
    torch.manual_seed(0)
    if kind == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            **sizes, vocab_size=16, num_hidden_layers=2, use_cache=False
        )
        return transformers.LlamaForCausalLM(config), "model.layers.1.mlp"
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_heads": 2,
        "num_layers": 1,
        "dropout_rate": 0.0,
    }
    config = transformers.T5Config(
        **sizes, vocab_size=16, decoder_start_token_id=0, use_cache=False
    )
    return transformers.T5ForConditionalGeneration(config), "encoder.block.0.layer.1.DenseReluDense"


@pytest.mark.filterwarnings("error:guarded. torch.compile could not trace")
@pytest.mark.parametrize(
    ("kind", "reentrant"),
    [("llama", False), ("llama", True), pytest.param("t5", False, marks=pytest.mark.slow)],
)
def test_layers_inside_gradient_checkpoints_are_probed(make, kind, reentrant):
    model, name = checkpointed(kind)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    class Spoil(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            for parameter in (
                model.get_submodule(name).parameters() if state.global_step == 2 else ()
            ):
                parameter.data.mul_(1e22)

    data = [
        {"input_ids": row["input_ids"][: 4 + i], "labels": row["labels"][: 4 + i]}
        for i, row in enumerate(texts(3))
    ]
    trainer = make(model, data, callbacks=[Spoil])
    trainer.train()
    fault = trainer.protected_optimizer.last_fault
    assert (trainer.protected_optimizer.stats.skipped, fault.step) == (1, 2)
    assert fault.module.startswith(name), fault


def test_outside_the_trainer_a_checkpoint_that_is_not_compiled_is_warned_of():
    model, _ = checkpointed("llama")
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    forward = torch.compile(model.train(), backend=guarded.backend(inner="aot_eager"))
    with pytest.warns(RuntimeWarning, match="could not trace a gradient checkpoint"):
        forward(input_ids=texts()[0]["input_ids"][None])


def test_the_run_log_has_the_loss_that_the_trainer_logs(make, tmp_path):
    path, arguments = tmp_path / "run.jsonl", {"gradient_accumulation_steps": 3}
    trainer = make(Regression(), samples(), arguments=arguments, run_log=path)
    trainer.train()
    trainer.protected_optimizer._stepper.ledger._run_log.flush()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    losses = [line["loss"] for line in lines if line["type"] == "step"]
    assert losses == pytest.approx(logged(trainer, "loss"), rel=1e-3)


def test_train_loss_with_a_bad_step_and_a_short_last_one(make):
    arguments = {"gradient_accumulation_steps": 4}
    trainer = make(Regression(), samples(9, bad={4, 5, 6, 7}), arguments=arguments)
    result = trainer.train()
    first, last = logged(trainer, "loss")
    assert result.training_loss == pytest.approx((first + last) / 2)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_skipped_step_stays_out_of_the_logged_mean_and_of_a_teachers_state(make, delay):
    class Distilling(GuardedTrainer):
        def compute_loss(self, model, inputs, **options):
            self.teacher(inputs["x"].log().view(4, 1))
            return super().compute_loss(model, inputs, **options)

    trainer = make(Regression(), samples(bad={1}), Distilling, {"logging_steps": 3})
    trainer.teacher = torch.nn.BatchNorm1d(1, affine=False)
    with held_back(delay):
        trainer.train()
    reference = make(Regression(), samples()[:1] + samples()[2:], transformers.Trainer)
    reference.train()
    each = logged(reference, "loss")
    assert logged(trainer, "loss") == pytest.approx([sum(each[:2]) / 2, sum(each[2:]) / 3], 1e-4)
    assert trainer.teacher.num_batches_tracked == 5
