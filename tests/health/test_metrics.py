"""Each figure of `metrics()`, against the same figure from hooks on the uncompiled model."""

import copy
import functools
import gc
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from small_gpt import GPT, batch, step
from support import compiled
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import guarded
from guarded.health import sampling, weights
from guarded.testing import held_back


def of(measure, metrics):
    prefix = f"{measure}/"
    return {key.removeprefix(prefix): v for key, v in metrics.items() if key.startswith(prefix)}


def seen_by_hooks(model, text, dtype=None):
    """The peak of each module's output, the largest logit of each attention, and the bound."""
    twin, peaks, logits, bounds = copy.deepcopy(model), {}, {}, {}

    def note(name, module, args, output):
        peaks[name] = output.abs().max().item()
        if name.endswith("attention"):
            q, k, _ = module.heads(*args)
            logits[name] = module.logits(q, k).max().item()
            longest = [t.float().norm(dim=-1).amax(-1) for t in (q, k)]
            bounds[name] = (longest[0] * longest[1]).max().item() * q.shape[-1] ** -0.5

    for name, module in list(twin.named_modules())[1:]:
        module.register_forward_hook(functools.partial(note, name))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        twin(text)
    return peaks, logits, bounds


@pytest.mark.parametrize(
    ("inner", "dtype"),
    [("aot_eager", None), ("aot_eager", torch.bfloat16), ("inductor", torch.float16)],
)
def test_activations_logits_and_headroom_are_those_of_the_model(inner, dtype):
    kinds = ("unmasked",) if inner == "inductor" else ("fused", "masked", "exp", "unmasked")
    model, text = GPT(*kinds), batch()
    peaks, logits, bounds = seen_by_hooks(model, text, dtype)
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()))
    step(compiled(model, inner), optimizer, text, dtype)
    metrics, close = (
        optimizer.metrics(),
        functools.partial(pytest.approx, rel=0.02 if dtype else 1e-5),
    )

    assert all(type(value) is float and math.isfinite(value) for value in metrics.values())
    assert of("activation", metrics) == close(peaks)
    assert all(bounds[name] > logits[name] for name in logits)
    fused = {name: bounds[name] for name in ["blocks.0.attention"] if "fused" in kinds}
    assert of("attention_logit", metrics) == close(logits | fused)
    exps = {"blocks.2.attention": logits["blocks.2.attention"]} if "exp" in kinds else {}
    assert of("exp_input", metrics) == close(exps)
    headroom = of("headroom", metrics)
    if dtype is torch.float16:
        linear = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]
        assert {n: headroom[n] for n in linear} == close({n: 65504 / peaks[n] for n in linear})
        assert min(headroom.values()) > 1000
    else:
        assert headroom == {}


def test_norms_and_updates_are_those_of_the_weights_with_no_graph_at_all():
    model = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 64), nn.Linear(64, 1))
    model[2].requires_grad_(False)
    before = copy.deepcopy(model)
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()), 0.01, model=model)
    assert optimizer.metrics() == {}
    guarded.probe_loss(loss := model(torch.randn(16, 8)).square().mean()).backward()
    flat = nn.utils.parameters_to_vector
    gradients = {str(i): flat(p.grad for p in model[i].parameters()).norm().item() for i in (0, 1)}
    optimizer.step()
    now, then = (
        {str(i): flat(m[i].parameters()).detach() for i in (0, 1)} for m in (model, before)
    )

    metrics = optimizer.metrics()
    assert of("grad_norm", metrics) == pytest.approx(gradients)
    assert of("weight_norm", metrics) == pytest.approx({k: w.norm().item() for k, w in now.items()})
    ratios = {k: ((w - then[k]).norm() / w.norm()).item() for k, w in now.items()}
    assert of("update_ratio", metrics)["0"] == pytest.approx(ratios["0"], rel=1e-4)
    assert of("update_ratio", metrics)["1"] == pytest.approx(ratios["1"], rel=0.01)  # estimated
    assert {key: value for key, value in metrics.items() if "/" not in key} == pytest.approx(
        {"step": 0, "skipped": 0, "loss": loss.item(), "grad_norm": math.hypot(*gradients.values())}
        | {"lr": optimizer.param_groups[0]["lr"], "rate_factor": 1}
    )


def save_products(context, op, *args, **kwargs):
    is_product = op is torch.ops.aten.addmm.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


CALLS = {
    "plain": lambda block, x: block(x),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "selective": lambda block, x: checkpoint(
        block, x, use_reentrant=False, context_fn=functools.partial(selective, save_products)
    ),
}


@pytest.mark.parametrize(
    ("call", "whole"), [*((call, False) for call in CALLS), ("checkpoint", True)]
)
def test_blocks_that_share_a_graph_or_are_checkpointed_keep_their_names(call, whole):
    model, text = GPT("fused", "fused"), batch()
    peaks, _, bounds = seen_by_hooks(model, text)
    twin = copy.deepcopy(model)
    model.call = CALLS[call]
    for part in [model] if whole else model.blocks:
        part.compile(backend=guarded.backend(inner="aot_eager"))
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.1))
    step(model, optimizer, text)
    expected = {name: peak for name, peak in peaks.items() if whole or name.startswith("blocks")}
    assert of("activation", optimizer.metrics()) == pytest.approx(expected, rel=1e-5)
    assert of("attention_logit", optimizer.metrics()) == pytest.approx(bounds, rel=1e-5)
    step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), text)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_model_names_the_blocks_that_a_plain_function_calls():
    model = GPT("fused", "fused")
    first, second = map(compiled, model.blocks)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    step(lambda text: second(first(model.letters(text))).sum(), optimizer)
    assert list(of("attention_logit", optimizer.metrics())) == [
        f"blocks.{i}.attention" for i in (0, 1)
    ]


def test_what_crosses_a_graph_break_is_no_output():
    class Broken(nn.Linear):
        def forward(self, x):
            large = 1000 * F.linear(x, self.weight)
            torch._dynamo.graph_break()
            return large.tanh() + self.bias

    model, x = nn.Sequential(Broken(4, 4)), torch.randn(3, 4)
    peak, forward = model(x).abs().max().item(), compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    step(lambda x: forward(x).sum(), optimizer, x)
    assert of("activation", optimizer.metrics()) == pytest.approx({"0": peak})


def test_weights_that_cannot_be_read_are_left_out():
    model = nn.ModuleList([nn.Linear(2, 2), nn.LazyLinear(2)])
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    step(lambda x: model[0](x).sum(), optimizer, torch.ones(2))
    assert list(of("weight_norm", optimizer.metrics())) == ["0"]


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.5), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 2))


def test_a_sample_changes_no_weight_buffer_or_random_stream():
    def train(every):
        torch.manual_seed(0)
        model = convolutional()
        forward = compiled(model, "inductor")
        optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1), health_every=every)
        for _ in range(3):
            x = torch.randn(8, 3, 6, 6)
            normalised = copy.deepcopy(model[:2])(x)
            step(lambda x: forward(x).square().mean(), optimizer, x)
        return model.state_dict(), torch.get_rng_state(), optimizer.metrics(), normalised

    *sampled, metrics, normalised = train(1)
    *plain, few, _ = train(None)
    torch.testing.assert_close(sampled, plain, rtol=0, atol=0)
    assert of("activation", metrics).keys() == {"0", "1", "5", "root"}
    assert metrics["activation/1"] == pytest.approx(normalised.abs().max().item(), rel=1e-4)
    assert {key.partition("/")[0] for key in few} == {
        "step",
        "skipped",
        "grad_norm",
        "lr",
        "rate_factor",
    }


def test_figures_come_late_and_nothing_waits():
    model = GPT("exp")
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()), 1.0, health_every=5)
    step(forward, optimizer)  # it makes the optimizer's state, which waits
    norms = []
    with held_back(2) as clock:
        for number in range(1, 13):
            step(forward, optimizer)
            norms.append(model.places.weight.norm().item())
            clock.tick()
            metrics = optimizer.metrics()
            assert (metrics["step"], optimizer.alerts) == (number - 1, [])
        assert clock.waits == 0
    assert metrics["weight_norm/places"] == pytest.approx(norms[9], rel=1e-6)  # of step 10


def test_a_skipped_step_leaves_the_last_finite_figures():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    forward = compiled(lambda x: model(x).square().mean())
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model, health_every=1)
    step(forward, optimizer, torch.randn(3, 4))
    before = optimizer.metrics()
    step(forward, optimizer, torch.full((3, 4), math.nan))
    after = optimizer.metrics()
    assert (after["step"], after["skipped"], math.isnan(after["loss"])) == (1, 1, True)
    for measure in ("activation", "update_ratio"):
        assert of(measure, after) == of(measure, before) != {}


def test_a_generator_has_no_figures_of_its_discriminator():
    generator, critic = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Tanh(), nn.Linear(4, 2))
    fake, judge = compiled(generator), compiled(critic)
    optimizer = guarded.protect(torch.optim.SGD(generator.parameters()))
    step(lambda x: judge(fake(x)).sum(), optimizer, torch.randn(3, 4))
    assert of("activation", optimizer.metrics()).keys() == {"0", "root"}


def test_grouped_queries_and_changing_lengths():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, scale=0.5, enable_gqa=True).sum()

    gain = nn.Parameter(torch.ones(()))
    forward = torch.compile(
        lambda q, k: attend(q * gain, k), backend=guarded.backend(inner="aot_eager"), dynamic=True
    )
    optimizer = guarded.protect(torch.optim.SGD([gain], lr=0.0), health_every=1)
    for length in (5, 7):
        q, k = torch.randn(3, 4, length, 8), torch.randn(3, 2, length, 8)
        step(lambda q, k=k: forward(q, k), optimizer, q)
        longest = q.norm(dim=-1).amax(-1) * k.norm(dim=-1).amax(-1).repeat_interleave(2, 1)
        assert optimizer.metrics()["attention_logit/root"] == pytest.approx(longest.max() / 2)


def test_fp8_headroom_sees_behind_the_clamp():
    class Rounded(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y + (y.clamp(-448, 448).to(torch.float8_e4m3fn).float() - y).detach()

    model, x = nn.Sequential(Rounded(4, 4)), 2000 * torch.randn(8, 4)
    peak = F.linear(x, *model.parameters()).abs().max().item()
    forward, optimizer = compiled(model), guarded.protect(torch.optim.SGD(model.parameters(), 0.0))
    step(lambda x: forward(x).sum(), optimizer, x)
    assert optimizer.metrics()["headroom/0"] == pytest.approx(448 / peak)
    assert peak > 448


def test_a_sample_that_fails_warns_once_and_training_goes_on(monkeypatch):
    def out_of_memory(value):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(sampling, "_range", out_of_memory)
    model = GPT()
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), health_every=1)
    with pytest.warns(RuntimeWarning, match="OutOfMemoryError: no room") as warned:
        losses = [step(forward, optimizer) for _ in range(3)]
    metrics = optimizer.metrics()
    assert (len(warned), metrics["loss"], of("activation", metrics)) == (1, losses[-1].item(), {})


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "10"])
def test_a_wrong_interval_is_refused(every):
    with pytest.raises(ValueError, match="health_every must be a whole number"):
        guarded.protect(torch.optim.SGD([nn.Parameter(torch.ones(1))]), health_every=every)


def metrics_after(model, loss_of):
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.0), model=model)
    loss_of().backward()
    optimizer.step()
    return optimizer.metrics()


def test_the_activation_of_a_shared_block_is_the_peak_of_all_its_calls():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, 10.0)
    block, x = compiled(model), torch.ones(2, 1, requires_grad=True)
    assert metrics_after(model, lambda: block(block(block(x))).sum())["activation/0"] == 1000


def test_attention_logits_with_a_bias_from_a_table():
    model = nn.ParameterDict({"scale": torch.tensor(2.0), "table": torch.tensor([0.0, 5.0])})

    def attend(x, index):
        return ((x * model.scale) @ x.mT + model.table[index]).softmax(-1).square().sum()

    x, index = torch.ones(2, 2, 3), torch.eye(2).long()
    metrics = metrics_after(model, lambda: compiled(attend)(x, index))
    assert list(of("attention_logit", metrics).values()) == [11]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="see Versions in docs/limits.md")
def test_the_loss_is_the_result_of_that_name():
    model = nn.Linear(1, 1)
    function = compiled(lambda: {"aux": model.bias.sum() * 0, "loss": model.bias.sum() * 0 + 7})
    assert metrics_after(model, lambda: function()["loss"])["loss"] == 7


def test_a_step_works_out_no_figure_until_metrics_are_asked_for(monkeypatch):
    model = nn.Linear(2, 1)
    forward = compiled(lambda x: model(x).sum())
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    for _ in range(4):  # past the early samples
        step(forward, optimizer, torch.ones(2))
    by_module = mock.Mock(wraps=weights.by_module)
    monkeypatch.setattr(weights, "by_module", by_module)
    loss = step(forward, optimizer, torch.ones(2))
    assert by_module.call_count == 0
    assert optimizer.metrics()["loss"] == loss.item()
    assert by_module.call_count == 1


def test_nothing_of_a_step_is_kept_for_metrics_after_the_next():
    model = nn.Linear(2, 1)
    forward = compiled(lambda x: model(x).sum())
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    inputs = []
    for _ in range(3):
        x = torch.ones(2, requires_grad=True)
        inputs.append(weakref.ref(x))
        step(forward, optimizer, x)
    gc.collect()
    assert [reference() for reference in inputs[:2]] == [None, None]


def test_an_optimizer_from_before_a_reset_still_gets_its_first_sample():
    model = nn.Sequential(nn.Linear(2, 2))
    forward, optimizer = compiled(model), guarded.protect(torch.optim.SGD(model.parameters()))
    guarded.reset()
    step(lambda x: forward(x).sum(), optimizer, torch.ones(2))
    assert "activation/0" in optimizer.metrics()


def test_a_graph_that_is_compiled_between_samples_has_its_exp_input_at_once(monkeypatch):
    monkeypatch.setattr(sampling, "sampler", sampling.Sampler())  # it has seen no such graph
    weight = nn.Parameter(torch.full((2,), 3.0))
    plain, gauged = compiled(lambda x: (x * weight).sum()), compiled(lambda x: (x * weight).exp())
    optimizer = guarded.protect(torch.optim.SGD([weight], lr=0.0))
    for _ in range(4):
        step(plain, optimizer, torch.ones(2))
    step(lambda x: gauged(x).sum(), optimizer, torch.ones(2))
    assert of("exp_input", optimizer.metrics()) == pytest.approx({"root": 3.0})
