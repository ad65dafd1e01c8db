"""What a fault says, wherever its value came from."""

import json
import logging
import math
import pickle

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.blame import faults, replay
from guarded.testing import held_back

TIERS = pytest.mark.parametrize("replay_bytes", [None, 0], ids=["replay", "probes"])
ROOT = "root = torch.sqrt(var)"


class Block(nn.Module):
    """Fails in the backward if its gain is 0, and in the forward if it is negative."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        var = (self.proj(x).square() + 1) * self.gain
        root = torch.sqrt(var)
        return x + root.tanh()


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.call = call
        self.embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.call(block, x)
        return x


def step(model, *batch):
    model.zero_grad()
    model(*(batch or [torch.randn(2, 4)])).square().mean().backward()


def spoil(tensor, value):
    tensor.data.view(-1)[0] = value


def rows(fault, label):
    return [text for name, text in fault.details if name == label]


def whole(model, **options):
    return compiled(model, **options)


def one_by_one(model, **options):
    for block in model.blocks:
        block.compile(backend=guarded.backend(inner="aot_eager", **options))
    return model


def wrapped_one_by_one(model, **options):
    model.blocks = nn.ModuleList(compiled(block, **options) for block in model.blocks)
    return model


def with_breaks(model, **options):
    def call(block, x):
        torch._dynamo.graph_break()
        return block(x)

    model.call = call
    return compiled(model, **options)


def checkpointed(model, **options):
    model.call = lambda block, x: checkpoint(block, x, use_reentrant=False)
    return compiled(model, **options)


def checkpointed_one_by_one(model, **options):
    model.call = lambda block, x: checkpoint(block, x, use_reentrant=False)
    return one_by_one(model, **options)


@TIERS
@pytest.mark.parametrize(
    "prepare",
    [whole, one_by_one, wrapped_one_by_one, with_breaks, checkpointed, checkpointed_one_by_one],
)
def test_the_right_block_is_named_with_the_loss_outside(prepare, replay_bytes):
    plain = Stack()
    gains = [block.gain for block in plain.blocks]
    model = prepare(plain, replay_bytes=replay_bytes)
    step(model)
    for index, gain in enumerate(gains):
        for value, phase, kind in ((0, "backward", "inf"), (-1, "forward", "nan")):
            spoil(gain, value)
            fault = fault_of(lambda: step(model))
            assert (fault.module, fault.module_type) == (f"blocks.{index}", "Block")
            assert (fault.phase, fault.op, source_of(fault)) == (phase, "sqrt", ROOT)
            assert fault.exact == (replay_bytes is None)
            assert len(fault.suspects) <= (1 if fault.exact else 3)
            assert fault.kind == kind or not fault.exact
        spoil(gain, 1)
        step(model)


def test_blocks_compiled_one_by_one_share_a_graph(tmp_path):
    step(one_by_one(Stack(), dump_dir=tmp_path))
    assert len(list(tmp_path.glob("*forward*"))) == 1


def test_register_names_blocks_that_a_function_calls():
    model = one_by_one(Stack())
    guarded.register(model)
    spoil(model.blocks[1].gain, -1)
    fault = fault_of(lambda: model.forward(torch.randn(2, 4)).sum().backward())
    assert fault.module == "blocks.1"
    with pytest.raises(TypeError, match="register needs a"):
        guarded.register(model.forward)


def test_the_message():
    model = Stack()
    spoil(model.blocks[1].gain, 0)
    fault = fault_of(lambda: step(compiled(model)))
    headline, module, source, *rest = str(fault).splitlines()
    assert headline == "Inf born in the backward pass of `sqrt`, step 0"
    assert module == "  module   blocks.1 (Block)"
    assert source.endswith(f"test_faults.py:{fault.line}   {ROOT}")
    assert rest == [
        "  inputs   var: float32[2, 4], min 0, max 0, 8 zeros",
        "  reached  the gradients of 8 parameters, first blocks.1.gain",
        "  why      the derivative of sqrt is infinite at 0; add an epsilon inside the root",
    ]
    assert json.loads(json.dumps(fault.to_dict()))["suspects"] == [[__file__, fault.line]]
    assert pickle.loads(pickle.dumps(guarded.NonFiniteError(fault))).fault == fault


def test_operands_are_named_as_in_the_source():
    def scores(query, weight):
        key = query * 2
        with torch.autocast("cpu", torch.float16):
            product = F.linear(key, weight)
        return product - product

    fault = fault_of(lambda: compiled(scores)(*torch.full((2, 2, 2), 200.0).clone().unbind()))
    assert [row.partition(":")[0] for row in rows(fault, "inputs")] == ["key", "weight"]
    assert "65504" in rows(fault, "why")[0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.register_buffer("scale", torch.ones(4))

    def forward(self, features, extra):
        return self.head(self.norm(features) * self.scale + extra["bias"]).mean()


@TIERS
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("phase", "name"),
    [
        ("input", "features"),
        ("input", "extra['bias']"),
        ("parameter", "head.0.weight"),
        ("parameter", "scale"),
        ("parameter", "norm.running_mean"),
    ],
)
def test_a_bad_input_parameter_or_buffer_is_named(phase, name, value, replay_bytes):
    if (name, value, replay_bytes) == ("norm.running_mean", math.inf, 0):
        pytest.skip("without a replay, this cannot be told from an update that overflows")
    model, features, bias = Tagger(), torch.randn(3, 4), torch.zeros(4)
    tensors = {"features": features, "extra['bias']": bias, **model.state_dict()}
    spoil(tensors[name], value)
    guarded_model = compiled(model, replay_bytes=replay_bytes)
    fault = fault_of(lambda: step(guarded_model, features, {"bias": bias}))
    assert (fault.phase, fault.tensor) == (phase, name)
    assert fault.exact == (replay_bytes is None)
    assert f"`{name}`" in str(fault)


@TIERS
def test_an_operator_that_breaks_the_graph_is_named_by_its_line(replay_bytes):
    def loss(logits, targets, lengths):
        log_probs = logits.log_softmax(-1)
        losses = F.ctc_loss(log_probs, targets, lengths, torch.tensor([3]), reduction="none")
        return losses.mean() * 2

    logits = torch.randn(4, 1, 5, requires_grad=True)
    function = compiled(loss, replay_bytes=replay_bytes)
    function(logits, torch.tensor([[1, 2, 3]]), torch.tensor([4])).backward()
    fault = fault_of(
        lambda: function(logits, torch.tensor([[1, 1, 1]]), torch.tensor([4])).backward()
    )
    assert (fault.phase, fault.kind, fault.exact) == ("outside", "inf", replay_bytes is None)
    assert "F.ctc_loss" in source_of(fault)
    assert fault.op == "ctc_loss"


@torch.compiler.disable
def eager_root(x):
    return x.sqrt()


@TIERS
def test_a_gradient_born_in_a_graph_break_is_named_by_its_line(replay_bytes):
    def loss(x):
        hidden = x * 2
        root = eager_root(hidden)
        return root.sin().sum()

    x = torch.zeros(2, requires_grad=True)
    fault = fault_of(lambda: compiled(loss, replay_bytes=replay_bytes)(x).backward())
    source = "return x.sqrt()" if replay_bytes is None else "root = eager_root(hidden)"
    assert (fault.phase, fault.op, source_of(fault)) == ("outside", "sqrt", source)


@TIERS
def test_a_gradient_born_in_an_eager_loss_is_not_blamed_on_the_model(replay_bytes):
    model = compiled(Stack(), replay_bytes=replay_bytes)
    first, second = (
        fault_of(lambda: (model(torch.randn(2, 4)) * 0).sqrt().sum().backward()) for _ in range(2)
    )
    assert (first.phase, first.exact, first.line) == ("outside", False, None)
    assert (second.op, rows(second, "why")[0][:22]) == ("sqrt", "the derivative of sqrt")


@TIERS
def test_a_value_from_eager_code_before_the_model_names_its_operator(replay_bytes):
    x = torch.zeros(2, 4, requires_grad=True)
    fault = fault_of(lambda: step(compiled(Stack(), replay_bytes=replay_bytes), x.log()))
    assert (fault.phase, fault.op) == ("outside", "log")


def test_a_value_is_followed_through_eager_code_between_graphs():
    def loss(x):
        logged = x.log()
        moved = eagerly_flipped(logged)
        return (moved * 2).sum()

    eagerly_flipped = torch.compiler.disable(lambda x: x.flip(0))
    fault = fault_of(lambda: compiled(loss)(torch.arange(3.0, requires_grad=True)).backward())
    assert source_of(fault) == "logged = x.log()"


@pytest.mark.parametrize(
    "gather",
    [
        lambda x: x.sum(1),
        lambda x: x.softmax(1),
        lambda x: x @ torch.ones(2, 2),
        lambda x: x.flip(1),
        lambda x: F.layer_norm(x, (2,)),
    ],
)
def test_a_nan_that_is_dropped_is_not_taken_for_the_one_that_is_not(gather):
    def program(x):
        dropped = x[0].log()
        kept = x[1].sqrt()
        return gather(torch.stack([dropped, kept]))[1:] * 2

    fault = fault_of(lambda: compiled(program)(-torch.ones(2, 2)))
    assert (fault.op, fault.exact) == ("sqrt", True)


def test_the_log_of_a_binary_mask_is_a_mask():
    def policy(logits, legal):
        return (logits + legal.log()).softmax(-1)

    fault = fault_of(lambda: compiled(policy)(torch.ones(2, 2), torch.tensor([[1.0, 0], [0, 0]])))
    assert fault.op == "softmax"
    assert "deliberate" in rows(fault, "mask")[0]


def test_the_pieces_of_a_decomposition_count_as_one_operator():
    def loss(logits, padding):
        scores = logits.masked_fill(padding, -math.inf)
        return scores.logsumexp(-1) * 2

    logits = torch.ones(2, requires_grad=True)
    fault = fault_of(lambda: compiled(loss, "inductor")(logits, torch.ones(2).bool()))
    assert (fault.op, rows(fault, "inputs")) == ("logsumexp", ["scores: float32[2], 2 -Inf"])
    assert rows(fault, "mask")


def test_a_nan_that_a_decomposition_writes_anew_is_followed_back():
    function = compiled(lambda x: torch.xlogy(x, x.sqrt()), "inductor")
    assert fault_of(lambda: function(-torch.ones(2))).op == "sqrt"


def test_an_inf_from_eager_code_is_not_surely_a_mask():
    x = torch.zeros(2, requires_grad=True)
    fault = fault_of(lambda: compiled(lambda x: x.softmax(0)[0] * 2)(x.log()).backward())
    assert (fault.op, fault.exact) == ("softmax", False)


@TIERS
def test_the_mean_of_an_empty_selection(replay_bytes):
    def loss(x):
        positive = x[x > 0]
        mean = positive.mean()
        return (mean * x).square().sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        function = compiled(loss, replay_bytes=replay_bytes)
        fault = fault_of(lambda: function(-torch.ones(3)))
    assert source_of(fault) == "mean = positive.mean()"


def test_an_input_that_the_graph_overwrote_is_not_blamed():
    def program(x):
        x.log_()
        return x * 2

    fault = fault_of(lambda: compiled(program)(-torch.ones(3)))
    assert (fault.phase, source_of(fault), fault.exact) == ("forward", "x.log_()", False)


def test_a_label_that_is_masked_too_late():
    def loss(x, labels):
        return torch.where(labels.isnan(), 0, (x - labels) ** 2).sum()

    x, labels = torch.ones(2, requires_grad=True), torch.tensor([1, math.nan])
    fault = fault_of(lambda: compiled(loss)(x, labels).backward())
    assert (fault.phase, fault.tensor) == ("input", "labels")
    assert "before the first operator" in rows(fault, "why")[0]


def test_a_higher_order_operator_is_blamed_as_a_whole():
    def program(x):
        chosen = torch.cond(x.sum() < 0, lambda x: x.log(), lambda x: x.sin(), (x,))
        return chosen * 2

    fault = fault_of(lambda: compiled(program)(-torch.ones(3)))
    assert (fault.op, source_of(fault)[:6]) == ("cond", "chosen")
    assert rows(fault, "within")


def test_any_key_can_be_part_of_a_module_name():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({"en-de": Block()})

        def forward(self, x):
            return self.heads["en-de"](x)

    model = Heads()
    spoil(model.heads["en-de"].gain, -1)
    assert fault_of(lambda: step(compiled(model))).module == "heads.en-de"


def test_a_parameter_outside_any_module_is_named_by_its_variable():
    weight = nn.Parameter(torch.tensor([math.nan]))
    fault = fault_of(lambda: compiled(lambda x: (weight * x).sum())(torch.ones(1)).backward())
    assert (fault.phase, fault.tensor) == ("parameter", "weight")


@pytest.mark.parametrize("eager", [False, True])
def test_an_inf_is_followed_through_a_complex_element_that_also_holds_a_nan(eager):
    def turn(x):
        logged = x.log()
        return torch.complex(torch.ones_like(x), logged).mul(1j).real.mean()

    checked = guarded.detect_anomaly()(turn) if eager else compiled(turn)
    fault = fault_of(lambda: checked(torch.zeros(2, requires_grad=True)).backward())
    assert (fault.kind, fault.op, fault.exact) == ("inf", "log", True)


class Dropper(nn.Module):
    """Fails only where dropout has taken a whole row."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        kept = F.dropout(self.norm(self.proj(x)).abs() + 1, 0.5)
        logged = kept.sum(-1).log()
        return logged.mean()


@pytest.mark.parametrize(
    ("inner", "device"),
    [
        ("aot_eager", "cpu"),
        ("inductor", "cpu"),
        pytest.param("inductor", "cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replay_draws_the_same_dropout_mask(inner, device, dtype):
    def loss_and_count(x):
        total = F.dropout(x.abs() + 1, 0.5).sum(-1)
        return total.log().mean(), (total == 0).sum()

    found = []
    model = compiled(loss_and_count, inner, on_fault=found.append)
    for _ in range(3):
        x = torch.randn(8192, 3, device=device, dtype=dtype, requires_grad=True)
        loss, empty_rows = model(x)
        loss.backward()
        guarded.check()
        assert (found[-1].op, found[-1].exact) == ("log", True)
        assert rows(found[-1], "inputs")[0].endswith(f", {int(empty_rows)} zeros")
    assert len(found) == 3


def test_replay_leaves_no_trace():
    def after_a_step(**options):
        torch.manual_seed(0)
        model, found, x = Dropper(), [], torch.randn(64, 3)
        step(compiled(model, on_fault=found.append, **options), x)
        guarded.check()
        gradients = [p.grad for p in model.parameters()]
        versions = [t._version for t in model.state_dict().values()]
        return found[0].exact, (model.state_dict(), gradients, versions, x, torch.get_rng_state())

    (replayed, state), (not_replayed, expected) = after_a_step(), after_a_step(replay_bytes=0)
    assert (replayed, not_replayed) == (True, False)
    torch.testing.assert_close(state, expected, rtol=0, atol=0, equal_nan=True)


def test_a_batch_that_was_overwritten_is_not_replayed_as_exact():
    function, x = compiled(lambda x: x.log().sin()), -torch.ones(3)

    def run_and_refill():
        with held_back(5):
            function(x)
            x.fill_(1)

    fault = fault_of(run_and_refill)
    assert (fault.op, fault.exact) == ("log", False)
    assert "other probes" in rows(fault, "note")[0]


@pytest.mark.parametrize("gain", [0, -1])
def test_weights_spoiled_by_an_update_before_the_verdict_are_not_blamed(gain):
    plain = Stack()
    model, optimizer = compiled(plain), torch.optim.SGD(plain.parameters(), 0.1)
    spoil(plain.blocks[1].gain, gain)

    def train():
        with held_back(2) as clock:
            for _ in range(4):
                step(model)
                optimizer.step()
                clock.tick()

    fault = fault_of(train)
    assert (fault.module, source_of(fault), fault.step) == ("blocks.1", ROOT, 0)
    assert not fault.exact
    assert "guarded.protect" in rows(fault, "note")[0]


def fail(*_, **__):
    raise MemoryError("no room")


def test_a_failure_inside_replay_leaves_the_suspects(monkeypatch):
    model = Stack()
    spoil(model.blocks[2].gain, -1)
    monkeypatch.setattr(replay.Replay, "_compute", fail)
    fault = fault_of(lambda: step(compiled(model)))
    assert (fault.module, source_of(fault), fault.exact) == ("blocks.2", ROOT, False)
    assert "no room" in rows(fault, "note")[0]


@pytest.mark.parametrize("part", ["find_origin", "finding_of"])
def test_a_failure_of_blame_itself_leaves_the_fault(part, monkeypatch, caplog):
    monkeypatch.setattr(faults, part, fail)
    with caplog.at_level(logging.ERROR, "guarded"):
        fault = fault_of(lambda: compiled(torch.log)(-torch.ones(2)))
    assert (fault.phase, fault.kind, fault.exact) == ("forward", "nan", False)
    assert "no room" in str(fault)
    assert "failed to find its origin" in caplog.text
