"""The watch of eager code, with verdicts that arrive late."""

import copy
import gc
import io
import threading
import warnings

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.runtime import lookout
from guarded.testing import held_back

FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)


class Loop:
    """Trains on `loss_of(result, gate)`. The gate is all ones, but for one 0 in a bad step."""

    def __init__(self, loss_of, model=None, rows=4, probe=guarded.probe_loss, inner="aot_eager"):
        self.model = model or nn.Linear(4, 4)
        self.loss_of, self.rows, self.probe = loss_of, rows, probe
        self.call = compiled(self.model, inner)
        self.optimizer = guarded.protect(torch.optim.SGD(self.model.parameters(), 1e-4))
        self.takes_gate, self.faults = model is not None, {}

    def step(self, is_bad):
        x, gate = torch.randn(self.rows, 4), torch.ones(self.rows, 4)
        gate[1, 2] = float(not is_bad)
        self.optimizer.zero_grad()
        result = self.call(x, gate) if self.takes_gate else self.call(x)
        self.probe(self.loss_of(result, gate)).backward()
        self.optimizer.step()

    def run(self, steps=12, bad=(1, 8)):
        with held_back(2) as clock:
            for step in range(steps):
                self.step(step in bad)
                clock.tick()
                if fault := self.optimizer.last_fault:
                    self.faults[fault.step] = fault
        assert clock.waits == 0
        return list(self.faults.values())


def is_watching():
    return torch.overrides.has_torch_function((FUTURE,))


def without_gradients(out, gate):
    weight = (1 - gate) / gate  # here
    return (out.exp() * weight.exp()).mean()


def written_into_a_target(out, gate):
    target = torch.empty_like(out)
    for row in range(2):
        target[row::2] = gate[row::2].log()  # here
    return F.smooth_l1_loss(out, target)


def steep(out, gate):
    length = (out.square() * gate).sqrt()  # here
    return (length + 1).log().mean()


def dropped_by_where(out, gate):
    logged = (out.exp() * gate).log()  # here
    return torch.where(gate > 0, logged, 0).mean()


def after_a_mask(out, gate):
    future = FUTURE.repeat(len(out) // 4, 1)
    weights = out.masked_fill(future, -torch.inf).softmax(-1)
    return (weights / gate).mean()  # here


def mask_that_leaves_nothing(out, gate):
    scores = out.masked_fill(gate.amin(1, keepdim=True) == 0, -torch.inf)
    return scores.softmax(-1).square().mean()  # here


def after_a_logged_nan(out, gate):
    precision = out.detach().sum() * 0 / 0
    assert precision.dim() == 0
    return (out * (2 * gate - 1).sqrt()).mean()  # here


def beside_missing_labels(out, gate):
    labels = (-FUTURE.float()).sqrt()
    error = labels - out * (2 * gate.flip(1) - 1).log()  # here
    return error.t().masked_fill(FUTURE.t(), 0).sum()


def in_place(out, gate):
    out = out.abs() * gate
    out[:2].log_()  # here
    return out.sum()


def in_a_checkpoint(out, gate):
    return checkpoint(steep, out, gate, use_reentrant=False)


def curvature(out, gate):
    x = out.abs() * gate
    power = x**1.5  # here
    (slope,) = torch.autograd.grad(power.sum(), x, create_graph=True)
    return slope.sum()


class Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.gate = gate
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.gate, None  # here


def backward_by_hand(out, gate):
    return Inverse.apply(out, gate).sum()


ANY_SIZE = [
    (without_gradients, "div"),
    (steep, "sqrt"),
    (dropped_by_where, "log"),
    (after_a_mask, "div"),
    (mask_that_leaves_nothing, "softmax"),
    (after_a_logged_nan, "sqrt"),
    (in_place, "log"),
    (written_into_a_target, "log"),
]
SMALL = [
    (beside_missing_labels, "log"),
    (in_a_checkpoint, "sqrt"),
    (curvature, "pow"),
    (backward_by_hand, "div"),
]


def assert_true_then_exact(faults, op):
    first, second = faults
    assert (first.phase, first.line, first.exact) == ("outside", None, False), first
    assert first.op in (None, op), first
    assert "is now watched" in str(first)
    assert (second.phase, second.op, second.exact) == ("outside", op, True), second
    assert source_of(second).endswith("# here"), second


@pytest.mark.parametrize(("loss_of", "op"), ANY_SIZE + SMALL)
def test_the_second_report_has_the_operator_and_line(loss_of, op):
    assert_true_then_exact(Loop(loss_of).run(), op)


@pytest.mark.parametrize("rows", [2**12, 2**17])
@pytest.mark.parametrize(("loss_of", "op"), ANY_SIZE)
def test_so_it_has_for_tensors_too_large_to_copy(loss_of, op, rows):
    assert_true_then_exact(Loop(loss_of, rows=rows).run(), op)


def test_two_births_in_a_large_tensor_leave_the_report_inexact():
    def loss_of(out, gate):
        missing = FUTURE.repeat(len(out) // 4, 1)
        error = (-missing.float()).sqrt() - out * (2 * gate.flip(1) - 1).log()
        return error.masked_fill(missing, 0).sum()

    assert [fault.exact for fault in Loop(loss_of, rows=2**12).run()] == [False, False]


def test_the_fault_file_of_a_second_report_replays(tmp_path):
    call, zeros = compiled(nn.Linear(4, 4), fault_dir=tmp_path), torch.zeros(4, 4)
    for _ in range(2):
        fault_of(lambda: without_gradients(call(zeros), zeros).backward())
    assert guarded.load_fault(max(tmp_path.iterdir())).replay().op == "div"


@pytest.mark.parametrize(("loss_of", "op"), ANY_SIZE[:4])
def test_so_it_has_for_a_loss_that_is_not_probed(loss_of, op):
    assert_true_then_exact(Loop(loss_of, probe=lambda loss: loss).run(), op)


class Broken(nn.Module):
    def __init__(self, hazard):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.hazard = torch.compiler.disable(hazard)

    def forward(self, x, gate):
        return self.last(self.hazard(self.first(x), gate)).tanh()


def divided(h, gate):
    return (h / gate).t()[1:3].repeat(2, 1)[:, :]  # here


def rooted(h, gate):
    return (h.square() * gate).sqrt()  # here


@pytest.mark.parametrize(
    ("hazard", "op", "inner"),
    [(divided, "div", "aot_eager"), (rooted, "sqrt", "aot_eager"), (rooted, "sqrt", "inductor")],
)
def test_code_at_a_graph_break_is_watched_and_nothing_is_compiled_again(hazard, op, inner):
    other = torch.compile(lambda out: out.square().mean(), backend="eager")
    loop = Loop(lambda out, _: other(out), Broken(hazard), inner=inner)
    loop.step(is_bad=False)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_true_then_exact(loop.run(), op)


def test_an_evaluation_in_between_runs_as_ever():
    loop = Loop(lambda out, _: out.sum(), Broken(rooted))
    loop.run(steps=5, bad=[1])
    with torch.inference_mode():
        watched = loop.call(FUTURE.float(), FUTURE)
        guarded.reset()
    assert not is_watching()
    torch.testing.assert_close(watched, loop.model(FUTURE.float(), FUTURE), rtol=0, atol=0)


class Tagged(torch.Tensor):
    pass


def unusual_calls(h, gate):
    layer = copy.deepcopy(nn.Linear(4, 4))
    torch.save(layer.state_dict(), io.BytesIO())
    with torch.device("meta"):
        assert torch.ones(2).exp().is_meta
    with torch.inference_mode():
        assert gate.add(1).numpy().tolist() == (gate + 1).tolist()
    with torch.autocast("cpu"):
        low = layer(h).float()
    slopes = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(h.detach())
    spread = (
        torch.fft.fft(h).conj().abs() + gate.to_sparse() @ h + gate.as_subclass(Tagged).sum().item()
    )
    small = torch.ones(5000).to(torch.float8_e4m3fn).float().mean() + h[:0].sum()
    return rooted(h, gate) + low + slopes + spread + small


@pytest.mark.parametrize("is_inside", [False, True])
def test_unusual_calls_work_under_it(is_inside):
    outside = Loop(lambda out, gate: unusual_calls(out, gate).mean())
    loop = Loop(lambda out, _: out.mean(), Broken(unusual_calls)) if is_inside else outside
    assert_true_then_exact(loop.run(), "sqrt")


def test_a_thread_that_has_ended_keeps_no_other_from_being_watched():
    thread = threading.Thread(target=Loop(steep).run, args=(6, [1]))
    thread.start()
    thread.join()
    assert not is_watching()
    assert_true_then_exact(Loop(steep).run(), "sqrt")


def test_a_watched_step_reads_nothing_and_computes_the_same():
    def weights(is_watched):
        torch.manual_seed(0)
        loop = Loop(lambda out, gate: steep(out, gate) + after_a_mask(out, torch.ones(4, 4)))
        loop.run(steps=5, bad=[1])
        if not is_watched:
            guarded.reset()
        assert is_watching() == is_watched
        with held_back(100), torch.profiler.profile() as profile:
            loop.step(is_bad=False)
        reads = [e for e in profile.events() if e.name in ("aten::item", "aten::nonzero")]
        guarded.reset()
        return len(reads), loop.model.weight

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


def test_it_lasts_a_thousand_steps_and_holds_no_more_than_at_first():
    def tensors():
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    loop = Loop(steep)
    loop.run(steps=20, bad=[1])
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        loop.run(steps=970, bad=[])
        assert tensors() <= before + 10
    finally:
        gc.enable()
    assert_true_then_exact(loop.run(steps=12, bad=[8]), "sqrt")


def test_it_ends_soon_after_its_answer():
    loop = Loop(steep)
    loop.run(steps=11)
    assert is_watching()
    loop.run(steps=6, bad=[])
    assert not is_watching()
    assert torch._dynamo.eval_frame._maybe_set_eval_frame.__module__.startswith("torch.")


def test_it_ends_with_no_answer_too(monkeypatch):
    monkeypatch.setattr(lookout, "STEPS", 10)
    Loop(steep).run(steps=20, bad=[1])
    assert not is_watching()


def test_long_code_is_watched_for_a_few_steps_only():
    def long(out, gate):
        for _ in range(600):
            out = out + 0
        return steep(out, gate)

    loop = Loop(long)
    loop.run(steps=6, bad=[1])
    assert is_watching()
    loop.run(steps=lookout.FEW_STEPS, bad=[])
    assert not is_watching()


def test_a_fault_in_every_step_has_its_line_in_every_later_report():
    faults = Loop(steep).run(steps=12, bad=range(10))
    assert [(fault.op, fault.exact) for fault in faults[4:]] == [("sqrt", True)] * 6


def test_the_faults_of_graphs_and_of_data_keep_their_reports():
    class Logged(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x) * scale.log()

    call, ones = compiled(Logged(4, 4)), torch.ones(4, 4)

    def step(x=ones, scale=ones * 2, gate=ones):
        steep(call(x, scale), gate).backward()

    def reports():
        faults = fault_of(lambda: step(scale=ones - 2)), fault_of(lambda: step(ones * 0 / 0))
        return [(fault.phase, fault.op, fault.line, fault.details) for fault in faults]

    before = reports()
    fault_of(lambda: step(gate=ones * 0))
    step()
    assert is_watching()
    assert reports() == before


def test_data_that_only_the_loss_reads_is_blamed_on_no_operator():
    def loss_of(out, gate):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            target = torch.from_numpy(0 / gate.numpy())
        return (out - target).square().mean()

    _, second = Loop(loss_of).run()
    assert (second.op, second.line) == (None, None)
    assert "already in an operand of `sub`" in str(second)


def test_a_bad_weight_of_an_eager_teacher_is_named_the_second_time():
    teacher = nn.Linear(4, 4).requires_grad_(False)
    teacher.weight[0, 0] = torch.nan
    student, x = compiled(nn.Linear(4, 4)), torch.ones(2, 4)
    _, second = (fault_of(lambda: F.mse_loss(student(x), teacher(x)).backward()) for _ in range(2))
    assert (second.phase, second.tensor) == ("parameter", "weight")


@pytest.mark.parametrize("longest_page", [100, lookout._LONGEST_PAGE])
def test_a_long_evaluation_in_eager_code_does_not_end_it(longest_page, monkeypatch):
    monkeypatch.setattr(lookout, "_LONGEST_PAGE", longest_page)
    monkeypatch.setattr(lookout, "MOST_OPERATORS", 50)
    loop = Loop(steep)
    loop.run(steps=6, bad=[1])
    for _ in range(2000):
        FUTURE.float()
    assert_true_then_exact(loop.run(steps=16, bad=[12]), "sqrt")
