"""DeepSpeed's engine on two gloo ranks. The last rank has the faults."""

import math
import os
import runpy
from pathlib import Path

import pytest
import scenario
import torch
from ranks import Ranks
from scenario import BAD_BATCH, BAD_LAYER, SAVED, STEPS
from support import code_of

import guarded

pytestmark = pytest.mark.slow
BACKEND = guarded.backend(inner="aot_eager")


@pytest.fixture(scope="module")
def ranks():
    pytest.importorskip("deepspeed")
    ranks = Ranks(2)
    yield ranks
    ranks.close()


def engine_of(rank, stage, wrap=lambda optimizer: optimizer, zero=(), **config):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    import deepspeed

    # DeepSpeed asks for a CPU that is fast in float16.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    model = scenario.llama()
    groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage, **dict(zero)},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **config,
    }
    optimizer = wrap(torch.optim.AdamW(groups, lr=0.01, eps=1e-3))
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, rank, steps, folder=None, has_faults=True, weight=lambda step: 1):
    for step in steps:
        for micro_step in range(2):
            is_guilty = has_faults and rank == micro_step == 1
            scenario.before_step(engine, step, is_guilty)
            loss = engine(**scenario.batch(step, 2 * rank + micro_step, is_guilty)).loss
            engine.backward(loss * weight(step))
            engine.step()
        if folder and step + 1 == SAVED:
            engine.save_checkpoint(folder)


def assert_as_without_the_bad_steps(engine, rank, stage, config, **tolerances):
    stock = engine_of(rank, stage, **config)
    train(stock, rank, [s for s in range(STEPS) if s not in (BAD_BATCH, BAD_LAYER)], None, False)
    torch.testing.assert_close(engine.module.state_dict(), stock.module.state_dict(), **tolerances)
    return stock


def skip_and_resume(rank, stage, config, folder):
    engine = engine_of(rank, stage, **config)
    engine.compile(backend=BACKEND)
    protected = guarded.protect(engine)
    with scenario.skipped_steps() as faults:
        train(engine, rank, range(STEPS), folder)
        guarded.check()
    assert [(f.step, f.rank) for f in faults] == [(BAD_BATCH, 1), (BAD_LAYER, 1)], faults
    if rank == 1:
        assert (faults[0].microbatch, os.path.basename(faults[0].file)) == (1, "loss_utils.py")
        scenario.assert_blames_the_layer(faults[1])
    is_half = "fp16" in config or "bf16" in config
    tolerances = {"atol": 5e-3, "rtol": 0} if is_half else {}
    stock = assert_as_without_the_bad_steps(engine, rank, stage, config, **tolerances)
    assert protected.stats.norm == pytest.approx(float(stock.get_global_grad_norm()), rel=0.02)

    resumed = engine_of(rank, stage, **config)
    resumed.compile(backend=BACKEND)
    protected = guarded.protect(resumed)
    resumed.load_checkpoint(folder)
    train(resumed, rank, range(SAVED, STEPS))
    torch.testing.assert_close(resumed.module.state_dict(), engine.module.state_dict())
    assert (protected.stats.steps, protected.stats.skipped, resumed.skipped_steps) == (STEPS, 2, 2)
    stock.load_checkpoint(folder)


@pytest.mark.parametrize(
    ("stage", "config"),
    [
        (1, {}),
        (2, {}),
        (2, {"bf16": {"enabled": True, "check_grad_overflow": False}}),
        (2, {"fp16": {"enabled": True, "initial_scale_power": 8}}),
        (2, {"zero": {"offload_optimizer": {"device": "cpu", "pin_memory": False}}}),
    ],
    ids=["1", "2", "2-bf16", "2-fp16", "2-offload"],
)
def test_bad_steps_are_skipped_and_the_run_resumes(ranks, tmp_path, stage, config):
    ranks.run(skip_and_resume, stage, config, str(tmp_path))


def protect_the_optimizer(rank):
    engine = engine_of(rank, 2, lambda optimizer: guarded.protect(optimizer, 0.5))
    engine.compile(backend=BACKEND)
    train(engine, rank, range(STEPS))
    assert_as_without_the_bad_steps(engine, rank, 2, {})
    protected = engine.basic_optimizer
    assert (protected.stats.steps, protected.stats.skipped) == (STEPS, 2)
    assert protected.last_fault.step == BAD_LAYER


def test_a_protected_optimizer_may_be_given_to_initialize(ranks):
    ranks.run(protect_the_optimizer)


def catch_errors(rank, stage, protects):
    """Both ranks have the faults, since without `protect` each raises for itself."""
    engine, faults = engine_of(rank, stage, gradient_accumulation_steps=1), []
    engine.compile(backend=BACKEND)
    if protects:
        guarded.protect(engine, on_fault="raise")
    for step in range(STEPS):
        scenario.before_step(engine, step)
        engine.backward(engine(**scenario.batch(step, rank)).loss)
        try:
            engine.step()
            guarded.check()
        except guarded.NonFiniteError as error:
            faults.append(error.fault)
    assert [fault.step for fault in faults] == [BAD_BATCH, BAD_LAYER]
    assert engine.global_steps == engine.micro_steps == STEPS
    assert all(weight.isfinite().all() for weight in engine.parameters())
    if rank == 0:
        scenario.assert_blames_the_layer(faults[1])


@pytest.mark.parametrize(("stage", "protects"), [(1, False), (2, False), (2, True)])
def test_an_error_leaves_the_engine_whole(ranks, stage, protects):
    ranks.run(catch_errors, stage, protects)


def skip_what_deepspeed_would_take(rank):
    engine = engine_of(rank, 2, fp16={"enabled": True, "initial_scale_power": 2, "hysteresis": 1})
    protected = guarded.protect(engine, spikes=True)
    train(engine, rank, range(50), has_faults=False, weight=lambda step: 200 if step == 48 else 1)
    assert (protected.last_fault.kind, protected.last_fault.step) == ("spike", 48)
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 4)
    train(engine, rank, [50], has_faults=False, weight=lambda step: 1e30)
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (2, 2)
    assert protected.last_fault.step == 48  # an overflow is the scaler's
    assert not math.isfinite(protected.stats.norm)


def test_a_spike_is_skipped_and_only_an_overflow_lowers_the_scale(ranks):
    ranks.run(skip_what_deepspeed_would_take)


def run_the_page(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    (script := Path(folder, f"page{rank}.py")).write_text(code_of("trainers.md", __file__))
    runpy.run_path(str(script))


def test_the_manual(ranks, tmp_path):
    ranks.run(run_the_page, str(tmp_path))


def refuse(rank):
    for stage in (0, 3):
        with pytest.raises(ValueError, match=f"stage 1 or 2, not with .* at stage {stage}"):
            guarded.protect(engine_of(rank, stage))
    guarded.protect(engine := engine_of(rank, 1))
    with pytest.raises(ValueError, match="protected already"):
        guarded.protect(engine)


def test_what_cannot_work_is_refused(ranks):
    ranks.run(refuse)


def rewind(rank, stage, config, factor, folder):
    """The harm is in one rank's float32 partition, from which DeepSpeed writes the weights."""
    engine = engine_of(rank, stage, gradient_accumulation_steps=1, **config)
    protected, losses = guarded.protect(engine, rewind=guarded.Rewind(every=10)), []
    for step in range(75):
        if step == 50 and rank == 1:
            engine.optimizer.single_partition_of_fp32_groups[0].data.mul_(factor)
        losses.append(loss := engine(**scenario.batch(0, rank, False)).loss)
        engine.backward(loss)
        engine.step()
    guarded.check()
    assert (protected.stats.rewinds, engine.global_steps) == (1, 75)
    assert losses[-1] < losses[30]
    protected.rate_factor = 0.5
    engine.save_checkpoint(folder)
    resumed = engine_of(rank, stage, gradient_accumulation_steps=1, **config)
    protected = guarded.protect(resumed, rewind=True)
    resumed.load_checkpoint(folder)
    assert (protected.stats.rewinds, protected.rate_factor) == (1, 0.5)
    return [weight.tolist() for weight in engine.parameters()]


@pytest.mark.parametrize("factor", [math.nan, -100.0])
@pytest.mark.parametrize(("stage", "config"), [(1, {}), (2, {"bf16": {"enabled": True}})])
def test_all_ranks_rewind_with_their_partitions(ranks, tmp_path, stage, config, factor):
    first, second = ranks.run(rewind, stage, config, factor, str(tmp_path))
    assert first == second
