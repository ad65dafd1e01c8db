"""The rows of the batch behind a NaN or a spike, however the model is compiled."""

import contextlib
import math

import pytest
import torch
from support import compiled, fault_of
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.testing import held_back

ROWS, TOKENS, WIDTH = 8, 4, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, h):
        return h + self.drop(self.layer(h)) * 0.1 + 1e-3 * torch.log(h + 1e4)


class Net(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.first = layout, nn.Linear(WIDTH, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, 1)

    def forward(self, x, y=None):
        h = x + 0.01 * self.first(x)
        h = h.flatten(0, 1) if "flat" in self.layout else h
        h = h.transpose(0, 1).contiguous() if "time first" in self.layout else h
        for block in self.blocks:
            is_saved = "checkpoint" in self.layout
            h = checkpoint(block, h, use_reentrant=False) if is_saved else block(h)
        if "break" in self.layout:
            torch._dynamo.graph_break()
        out = self.head(h)
        out = out.transpose(0, 1).contiguous() if "time first" in self.layout else out
        out = out.reshape(-1) if "flat" in self.layout else out.squeeze(-1)
        return out if y is None else functional.mse_loss(out.reshape_as(y), y)


class Training:
    def __init__(self, layout, inner="aot_eager", accumulation=1, scaler=None, **options):
        self.model = self.forward = Net(layout)
        self.layout, self.accumulation, self.scaler = layout, accumulation, scaler
        backend = guarded.backend(inner=inner, **options)
        if "blocks" in layout:
            for block in self.model.blocks:
                block.compile(backend=backend)
        else:
            self.forward = torch.compile(self.model, backend=backend)
        bare = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.optimizer = guarded.protect(bare, 1.0, spikes=guarded.Spikes(window=32))
        self.clock = None

    def step(self, spoil=None, at=0):
        self.optimizer.zero_grad()
        for microbatch in range(self.accumulation):
            x, y = torch.randn(ROWS, TOKENS, WIDTH), 3 + torch.randn(ROWS, TOKENS)
            if spoil is not None and microbatch == at:
                with torch.no_grad():
                    spoil(x, y)
            if "outside" in self.layout:
                loss = functional.mse_loss(self.forward(x).view_as(y), y)
                loss = guarded.probe_loss(loss) if "probed" in self.layout else loss
            else:
                loss = self.forward(x, y)
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        self.scaler.step(self.optimizer) if self.scaler else self.optimizer.step()
        if self.scaler:
            self.scaler.update()
        if self.clock:
            self.clock.tick()

    def fault(self, spoil, at=0):
        """Of one bad step amid good ones."""
        for _ in range(3 if self.optimizer.state else 16):
            self.step()
        skipped, step = self.optimizer.device_stats.skipped, int(self.optimizer.device_stats.steps)
        self.step(spoil, at)
        for _ in range(3):
            self.step()
        guarded.check()
        assert self.optimizer.stats.skipped == skipped + 1
        assert self.optimizer.last_fault.step == step
        return self.optimizer.last_fault


@contextlib.contextmanager
def training(layout, late=True, **options):
    with held_back(2) if late else contextlib.nullcontext() as clock:
        run = Training(layout, **options)
        run.clock = clock
        yield run


def nan_in_the_input(x, y):
    x[2, 1, 0] = x[5, :2, 3] = math.nan


def log_of_a_negative(x, y):
    x[6, 3, 0] = x[1, 1:, 0] = -1e5


def nan_in_a_target(x, y):
    y[3, 1] = math.nan


def huge_targets(x, y):
    y[7] *= 300
    y[6] *= 1000


def huge_input(x, y):
    x[4] *= 100


def all_targets_huge(x, y):
    y *= 100


CASES = [
    (nan_in_the_input, "nan", (5, 2)),
    (log_of_a_negative, "nan", (1, 6)),
    (nan_in_a_target, "nan", (3,)),
    (huge_targets, "spike", (6, 7)),
    (huge_input, "spike", (4,)),
    (all_targets_huge, "spike", ()),
]
LAYOUTS = [
    *("whole", "flat", "time first", "break", "checkpoint"),
    *("outside", "flat outside", "outside probed"),
    *("blocks", "flat blocks", "time first blocks", "checkpoint blocks", "blocks outside"),
]


@pytest.mark.parametrize(
    ("layout", "late"), [*((layout, True) for layout in LAYOUTS), ("flat blocks outside", False)]
)
def test_the_rows_are_named_worst_first(layout, late):
    with training(layout, late) as run:
        faults = [run.fault(spoil) for spoil, _, _ in CASES]
    expected = [case[1:] for case in CASES]
    if "blocks outside" in layout:  # the targets are no arguments, and eager code may move rows
        expected[2:4] = ("nan", ()), ("spike", ())
    assert [(fault.kind, fault.samples) for fault in faults] == expected
    assert "  samples  rows 1, 6 of the batch, worst first\n" in str(faults[1])
    assert "  samples  row 4 of the batch\n" in str(faults[4])
    assert "samples" not in str(faults[5])


def test_a_bad_weight_in_another_registered_model_is_not_blamed():
    guarded.register(other := nn.Linear(2, 2))
    other.bias.data.fill_(math.nan)
    with training("outside", True) as run:
        fault = run.fault(nan_in_a_target)
    other.bias.data.zero_()
    assert (fault.phase, fault.samples) == ("outside", (3,))


def test_under_inductor_with_accumulation_and_loss_scaling():
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    with training("flat", inner="inductor", accumulation=3, scaler=scaler) as run:
        faults = [run.fault(spoil, at=2 - i % 2) for i, (spoil, _, _) in enumerate(CASES)]
    assert [(f.kind, f.samples) for f in faults] == [case[1:] for case in CASES]
    assert [fault.microbatch for fault in faults] == [2, 1] * 3


@pytest.mark.parametrize("layout", ["whole", "blocks"])
@pytest.mark.parametrize("factor", [math.nan, 1e3, -1e8])
def test_none_are_named_when_the_weights_are_at_fault(layout, factor):
    with training(layout, late=False) as run:
        for _ in range(16):
            run.step()
        run.step(lambda x, y: run.model.blocks[0].layer.weight.mul_(factor))
    fault = run.optimizer.last_fault
    assert (fault.kind, fault.samples) == ("spike" if factor == 1e3 else "nan", ())


def test_none_are_named_for_gradients_that_grew_after_the_backward():
    with training("whole", late=False) as run:
        factors = []
        run.model.head.weight.register_hook(lambda grad: grad * (factors.pop() if factors else 1))
        fault = run.fault(lambda x, y: factors.append(50))
    assert (fault.kind, fault.module, fault.samples) == ("spike", "head", ())


def test_a_report_says_when_the_inputs_were_not_kept():
    with training("whole", replay_bytes=16) as run:
        fault = run.fault(huge_input)
    assert fault.samples == ()
    assert "the samples are not known: raise replay_bytes" in str(fault)


def test_a_batch_that_was_overwritten_before_the_verdict_names_none():
    with training("whole") as run:
        given = []
        for _ in range(16):
            run.step()
        run.step(lambda x, y: (huge_input(x, y), given.append(x)))
        given[0].normal_()[1] *= 10
        guarded.check()
    assert (run.optimizer.last_fault.kind, run.optimizer.last_fault.samples) == ("spike", ())


def test_the_search_leaves_no_trace():
    results = []
    for limit in (None, 0):
        torch.manual_seed(0)
        with training("whole", replay_bytes=limit) as run:
            assert run.fault(huge_input).samples == ((4,) if limit is None else ())
        results.append([run.model.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def column(*values):
    return torch.tensor(values)[:, None].repeat(1, 3).requires_grad_()


@pytest.mark.parametrize(
    ("function", "x", "samples"),
    [
        (lambda x: x.sqrt().sum(), column(1.0, 2.0, 0.0, 3.0), (2,)),  # in the backward
        (lambda x: x.T.reshape(-1).log().sum(), column(1.0, -2.0, 1.0, 3.0), (1,)),
        (lambda x: x.exp().sum(), column(1.0, 2.0, 3.0, 100.0), (3,)),
        (lambda x: x.exp().sum(), column(80.0, 82.0, 85.0, 100.0), ()),  # all nearly overflow
        (lambda x: x.log().sum(), column(-1.0, -2.0, -3.0, 1.0), ()),  # most are bad
        (lambda x: x.sum(), column(1.0, 3e38, 1.0, 1.0), (1,)),  # a sum over the rows overflows
        (lambda x: (x * torch.arange(4.0).log()[:, None]).sum(), column(1.0, 2.0, 3.0, 4.0), ()),
        (lambda x: x.sum(), column(math.nan), (0,)),
        (lambda x: x.sum(), torch.tensor([1.0, math.nan], requires_grad=True), ()),  # no batch
    ],
)
def test_without_an_optimizer(function, x, samples, delivery):
    assert fault_of(lambda: compiled(function)(x).backward()).samples == samples


def test_a_model_whose_batch_is_not_first_names_none():
    model = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0)
    x = torch.ones(6, 2, 4)
    x[3, 1] = math.nan
    fault = fault_of(lambda: compiled(model)(x).sum().backward())
    assert (fault.phase, fault.samples) == ("input", ())


def test_a_fault_file_keeps_them(tmp_path):
    x = column(1.0, 2.0, -1.0, 3.0)
    fault = fault_of(lambda: compiled(lambda x: x.log().sum(), fault_dir=tmp_path)(x))
    saved = guarded.load_fault(next(tmp_path.iterdir()))
    assert fault.samples == saved.fault.samples == saved.replay().samples == (2,)
    assert fault.to_dict()["samples"] == [2]


def test_rows_that_show_in_no_input_are_found_by_halving():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 1)
            self.table.weight.data[7:] *= torch.tensor([[100.0], [300.0]])

        def forward(self, ids):
            return (self.head(self.table(ids)) - 5).square().mean()

    model = Lookup()
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), spikes=True)
    for step in range(33):
        ids = torch.randint(7, (21, 3))
        if step == 32:
            ids[3, 0], ids[4, 1] = 7, 8
        optimizer.zero_grad()
        forward(ids).backward()
        optimizer.step()
    assert optimizer.last_fault.samples == (4, 3)


def test_many_rows_behind_a_batch_norm():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    forward, rows = compiled(model), [0, 1, 2, 3, 17, 30, 31]
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), spikes=True)
    for step in range(33):
        x, y = torch.randn(32, 4), torch.full((32, 1), 3.0)
        y[rows] *= 500 if step == 32 else 1
        optimizer.zero_grad()
        functional.mse_loss(forward(x), y).backward()
        optimizer.step()
    assert sorted(optimizer.last_fault.samples) == rows


def test_no_row_is_named_for_a_nan_among_gradients_that_are_all_infinite():
    weight, gradient = nn.Parameter(torch.zeros(WIDTH)), torch.ones(ROWS, WIDTH)
    gradient[4] = 0
    result = compiled(lambda x: (x * weight).sqrt())(torch.ones(ROWS, WIDTH))
    assert fault_of(lambda: result.backward(gradient)).samples == ()


@pytest.mark.parametrize(("others", "samples"), [(1.0, (3,)), (50.0, ())])
def test_no_row_is_named_for_an_exponential_that_has_drifted(others, samples):
    weight, x = nn.Parameter(torch.ones(WIDTH)), torch.full((ROWS, WIDTH), others)
    x[3] = 90
    assert fault_of(lambda: compiled(lambda x: (x * weight).exp().sum())(x)).samples == samples


def test_an_index_within_a_sample_is_not_given_for_a_list_of_samples():
    images, layer = [torch.rand(3, 2, 2) + 1 for _ in range(4)], nn.Conv2d(3, 2, 1)
    images[2][1] = -1
    function = compiled(lambda images: layer(torch.stack(images).log()).square().sum())
    assert fault_of(lambda: function(images).backward()).samples == ()


def test_a_batch_that_is_a_list_of_its_fields_has_its_row_named():
    batch = [torch.ones(ROWS, TOKENS, WIDTH) for _ in range(3)]
    batch[1][5] = -1
    assert fault_of(lambda: compiled(lambda batch: sum(b.log() for b in batch))(batch)).samples == (
        5,
    )


class Recurrent(nn.Module):
    def __init__(self, time, has_a_break):
        super().__init__()
        self.time, self.has_a_break = time, has_a_break
        self.cell, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)

    def forward(self, x):
        logs, state = x.log(), torch.zeros(WIDTH)
        if self.has_a_break:
            torch._dynamo.graph_break()
        for frame in logs.unbind(self.time):
            state = torch.tanh(self.cell(state) + self.drop(frame))
        return state.square().mean()


@pytest.mark.parametrize("has_a_break", [False, True])
@pytest.mark.parametrize(("time", "samples"), [(0, ()), (1, (2,))])
def test_a_time_step_is_not_taken_for_a_sample(time, samples, has_a_break):
    model = compiled(Recurrent(time, has_a_break))
    for value in (-1.0, math.nan):
        x = torch.rand(TOKENS, TOKENS, WIDTH) + 1
        x[2, 1, 0] = value
        assert fault_of(lambda: model(x).backward()).samples == samples  # noqa: B023


class Head(nn.Linear):
    def forward(self, h):
        return super().forward(h.log())


class Reordering(nn.Module):
    """Moves each row to another place before its head sees it."""

    def __init__(self, how):
        super().__init__()
        self.how, self.head = how, Head(WIDTH, 1)

    def forward(self, x, lengths):
        if self.how == "packed":
            x = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False).data
        else:
            x = x.flip(0) if self.how == "flipped" else x[lengths.argsort()]
        if self.how == "sorted before a break":
            torch._dynamo.graph_break()
        return self.head(x)


def batch_with(value, row=2):
    x = torch.rand(ROWS, TOKENS, WIDTH) + 1
    x[row, 0, 0] = value
    return x, torch.tensor([3, 2, 1, 4, 2, 3, 4, 2])


@pytest.mark.parametrize("value", [-1.0, math.nan])
@pytest.mark.parametrize("how", ["sorted", "flipped"])
def test_rows_that_a_graph_reorders_keep_the_callers_numbers(how, value):
    model = Reordering(how)
    loss = compiled(lambda *batch: model(*batch).square().mean())
    assert fault_of(lambda: loss(*batch_with(value)).backward()).samples == (2,)


@pytest.mark.parametrize("value", [-1.0, -1e3, math.nan])
@pytest.mark.parametrize("how", ["sorted", "flipped", "packed", "sorted before a break"])
def test_rows_that_were_reordered_before_the_graph_never_get_its_numbers(how, value):
    model = Reordering(how)
    if "break" in how:
        model = compiled(model)
    else:
        model.head = compiled(model.head)
    assert fault_of(lambda: model(*batch_with(value)).sum().backward()).samples in ((), (2,))


def test_nor_do_those_that_a_plain_function_has_shuffled():
    gain, head = nn.Parameter(torch.ones(())), compiled(Head(WIDTH, 1))
    h = (batch_with(-1.0)[0] * gain).roll(1, 0) * 2
    assert fault_of(lambda: head(h).sum().backward()).samples == ()


@pytest.mark.parametrize("how", ["sorted", "flipped"])
def test_the_gradient_of_a_reordered_result_names_no_row(how):
    targets = torch.ones(ROWS, TOKENS, 1)
    targets[1] = math.nan
    result = compiled(Reordering(how))(*batch_with(1.0))
    assert fault_of(functional.mse_loss(result, targets).backward).samples == ()


@pytest.mark.parametrize("is_inside", [False, True])
def test_rows_that_fail_only_under_blown_up_weights_are_not_named(is_inside):
    def loss(logits):
        return -logits.sigmoid().log().mean()

    layer, x = nn.Linear(WIDTH, 1, bias=False), torch.rand(ROWS, WIDTH) + 1
    layer.weight.data.fill_(100.0)
    x[3] *= -1  # the one sample that is classified wrongly
    model = compiled(lambda x: loss(layer(x)) if is_inside else layer(x))
    fault = fault_of(lambda: (model(x) if is_inside else loss(model(x))).backward())
    assert fault.samples == ()


def test_time_steps_that_are_pooled_are_not_taken_for_samples():
    class Pooled(nn.Linear):
        def forward(self, x, y):
            return functional.mse_loss(super().forward(x).mean(0).sum(-1), y)

    x = torch.randn(12, 5, 4)
    x[9, 3, 0] = math.nan
    assert fault_of(lambda: compiled(Pooled(4, 4))(x, torch.zeros(5)).backward()).samples == ()
