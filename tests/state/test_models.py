"""What a skip does to the buffers and attributes of a model, and what it must leave alone."""

import contextlib
import copy
import io
import itertools
import logging
import math
import subprocess
import sys

import pytest
import torch
from support import compiled, fault_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from guarded.state.inventory import Inventory
from guarded.testing import held_back

LARGE = 2**20  # elements, which is more than the first step copies unseen


class Centred(nn.Linear):
    def __init__(self, write=lambda self, mean: self.centre.lerp_(mean, 0.5), size=4):
        super().__init__(4, 4)
        self.register_buffer("centre", torch.zeros(size))
        self.write = write

    def forward(self, x):
        h = super().forward(x)
        self.write(self, h.detach().mean(0))
        return (h - self.centre[:4]).square().mean()


def assign(self, mean):
    self.centre = self.centre.lerp(mean, 0.5)


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def protected(trained, **options):
    return guarded.protect(torch.optim.SGD(trained.parameters(), 0.01), **options)


def step(forward, optimizer, scale=1.0, rows=8, dtype=torch.float32):
    optimizer.zero_grad()
    forward(torch.randn(rows, 4, dtype=dtype) * scale).square().sum().backward()
    optimizer.step()


def assert_a_skip_leaves(model, forward, optimizer, **how):
    before, skipped = copy.deepcopy(model.state_dict()), int(optimizer.device_stats.skipped)
    step(forward, optimizer, math.nan, **how)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    guarded.check()
    assert optimizer.stats.skipped == skipped + 1


@pytest.mark.parametrize("how", ["before", "after", "in place", "a function", "a part"])
def test_a_compiled_model_is_found_without_model(how, delivery):
    model = nn.Sequential(nn.Linear(4, 4), Centred(assign))
    forward = compiled(model) if how == "before" else model
    optimizer = protected(model)
    if how in ("after", "a function"):
        forward = compiled(model if how == "after" else lambda x: model(x))
    elif how == "in place":
        model[1].compile(backend=guarded.backend(inner="aot_eager"))
    elif how == "a part":
        model[0] = compiled(model[0])
    for _ in range(2):
        assert_a_skip_leaves(model, forward, optimizer)
        step(forward, optimizer)


def test_a_list_holds_a_loss_and_names_come_from_the_trained_model(delivery):
    model, loss = nn.Sequential(nn.Linear(4, 4)), Centred().requires_grad_(False)
    optimizer = protected(model, model=[loss, model])
    step(nn.Sequential(model, loss), optimizer)
    assert_a_skip_leaves(loss, nn.Sequential(model, loss), optimizer)
    assert "first 0.weight" in str(optimizer.last_fault)
    with pytest.raises(TypeError, match="a list that holds str"):
        protected(model, model=[model, "loss"])


@pytest.mark.parametrize("change", ["load", "assign", "double", "distributed"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_load_or_a_conversion_is_what_a_skip_goes_back_to(change, steps, delivery, tmp_path):
    model, dtype = normed(), torch.float64 if change == "double" else torch.float32
    optimizer = protected(model, model=model)
    for _ in range(steps):
        step(model, optimizer)
    sevens = {name: torch.full_like(value, 7) for name, value in model[1].named_buffers()}
    if change == "double":
        model.double()
    elif change == "distributed":
        import torch.distributed.checkpoint as dcp

        dcp.save(sevens, checkpoint_id=tmp_path)
        dcp.load(dict(model[1].named_buffers()), checkpoint_id=tmp_path)
    else:
        model[1].load_state_dict(sevens, strict=False, assign=change == "assign")
    assert_a_skip_leaves(model, model, optimizer, dtype=dtype)
    assert model[1].num_batches_tracked == (steps if change == "double" else 7)


def test_loading_another_model_keeps_no_bad_batch():
    model, other = normed(), normed()
    optimizer = protected(model, model=[model, other])

    def forward(x):
        y = model(x)
        other.load_state_dict(other.state_dict())
        return y

    assert_a_skip_leaves(model, forward, optimizer)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_is_set_by_hand_outlasts_the_overflows_that_a_run_begins_with(is_compiled, delivery):
    model, scaler = Centred(lambda *_: None), torch.amp.GradScaler("cpu", 1e38)
    optimizer, forward = protected(model, model=model), compiled(model) if is_compiled else model
    model.centre.data.fill_(1000)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(forward(torch.randn(8, 4))).backward()
        scaler.step(optimizer)
        scaler.update()
    guarded.check()
    assert (optimizer.stats.skipped, model.centre.tolist()) == (2, [1000] * 4)


def test_a_tensor_of_the_users_is_never_written_to(delivery):
    model = Centred(lambda *_: None)
    optimizer, given = protected(model, model=model), torch.ones(3, 4)
    model.centre = first = given[0]
    step(model, optimizer)
    assert model.centre is first  # so the user can still change it through `given`
    for row, scale in ((1, 1.0), (2, math.nan)):
        model.centre = given[row].mul_(row + 1)
        step(model, optimizer, scale)
    assert (given[:, 0].tolist(), model.centre[0]) == ([1, 2, 3], 2)


class Lazy(nn.Linear):
    def __init__(self, start):
        super().__init__(4, 4)
        vars(self).update(start)

    def forward(self, x):
        bank = getattr(self, "bank", None)
        self.bank = torch.cat([bank, x]) if isinstance(bank, torch.Tensor) else x.clone()
        return super().forward(x) - self.bank.mean(0)


@pytest.mark.parametrize("start", [{}, {"bank": None}, {"bank": 0}, {"bank": torch.empty(0, 4)}])
def test_state_that_appears_and_grows(start, delivery):
    model = Lazy(start)
    optimizer = protected(model, model=model)
    for scale in (math.nan, 1.0, 1.0, math.nan, 1.0):
        step(model, optimizer, scale)
    guarded.check()
    assert (optimizer.stats.skipped, model.bank.shape) == (2, (24, 4))


class Late(nn.Sequential):
    """Many modules, and no state until `start` is set."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4), *(nn.Identity() for _ in range(40)))
        self.start = None

    def forward(self, x):
        if hasattr(self, "mean"):
            self.mean.lerp_(x.mean(0), 0.5)
        elif self.start is not None:
            self.start(self, "mean", x.mean(0))
        return self[0](x) - getattr(self, "mean", 0)


def after_many_steps(start):
    model = Late()
    optimizer = protected(model, model=model)
    for _ in range(20):
        step(model, optimizer)
    model.start = start
    return model, optimizer


def test_a_model_without_state_is_seldom_searched_for_it(monkeypatch):
    (model, optimizer), searches = after_many_steps(None), []
    search = Inventory.is_out_of_date
    monkeypatch.setattr(Inventory, "is_out_of_date", lambda s: searches.append(s) or search(s))
    for _ in range(48):
        step(model, optimizer)
    assert 1 <= len(searches) <= 4


@pytest.mark.parametrize(("start", "steps"), [(nn.Module.register_buffer, 1), (setattr, 12)])
def test_state_that_appears_late_in_a_model_without_any_is_kept(start, steps, delivery):
    model, optimizer = after_many_steps(start)
    for _ in range(steps):
        step(model, optimizer)
    before = model.mean.clone()
    step(model, optimizer, math.nan)
    assert torch.equal(model.mean, before)


@pytest.mark.parametrize("start", [nn.Module.register_buffer, setattr])
@pytest.mark.parametrize("delay", [0, 2])
def test_state_that_a_bad_batch_brings_late_is_taken_out(start, delay):
    with held_back(delay) if delay else contextlib.nullcontext() as clock:
        model, optimizer = after_many_steps(start)
        for scale in (math.nan, *[1.0] * 6):
            step(model, optimizer, scale)
            if delay:
                clock.tick()
        guarded.check()
    assert model.mean.isfinite().all()
    assert optimizer.stats.skipped <= (2 + delay if delay and start is setattr else 1)


def test_assigning_a_buffer_breaks_no_graph_and_new_modules_compile_nothing_more():
    model = Centred(assign)
    forward = torch.compile(model, backend=guarded.backend(inner="aot_eager"), fullgraph=True)
    optimizer = protected(model)
    step(forward, optimizer)
    with torch.compiler.set_stance("fail_on_recompile"):
        normed()
        step(forward, optimizer)
        assert_a_skip_leaves(model, forward, optimizer)


def test_a_cache_that_has_grown_and_a_new_buffer_stay(delivery):
    model = nn.Linear(4, 4)
    model.register_buffer("table", torch.ones(2))
    optimizer = protected(model, model=model)
    model.table = torch.ones(8)  # as a rotary cache, whose length is also kept as a number
    model.register_buffer("mask", torch.ones(1))
    step(model, optimizer, math.nan)
    assert [len(buffer) for buffer in model.buffers()] == [8, 1]


def test_a_lazy_norm_whose_first_batch_is_bad(delivery):
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyBatchNorm1d())
    step(model, protected(model, model=model), math.nan)
    assert model[1].running_var.tolist() == [1] * 4


def test_a_codebook_that_is_made_a_parameter_anew_in_each_step(delivery):
    def write(self, mean):
        self.centre = nn.Parameter(self.centre.detach().lerp(mean, 0.5))

    model = Centred(write)
    model.centre = nn.Parameter(torch.zeros(4))
    model.forward = lambda x: (write(model, x.mean(0)), x @ model.weight - model.centre.data)[1]
    optimizer = protected(model, model=model)
    for _ in range(3):
        assert_a_skip_leaves(model, model, optimizer)
        step(model, optimizer)


def test_a_layer_that_is_unfrozen_is_left_to_its_optimizer():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    optimizer, bare = protected(model[1], model=model), torch.optim.SGD(model[0].parameters(), 0.1)
    step(model, optimizer)
    model[0].requires_grad_()
    for _ in range(4):
        step(model, optimizer)
        step(model, bare, 0.1)
    assert_a_skip_leaves(model, model, optimizer)


@pytest.mark.parametrize(
    "write",
    [
        lambda self, mean: self.centre[:4].lerp_(mean, 0.5),
        lambda self, mean: self.centre.data[:4].lerp_(mean, 0.5),
        lambda self, mean: setattr(self, "centre", self.centre + mean[0] / 100),
    ],
    ids=["in place", "data", "assigned"],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_large_state_that_changes_is_kept(write, is_compiled, delivery):
    model = Centred(write, LARGE)
    optimizer, forward = protected(model, model=model), compiled(model) if is_compiled else model
    if is_compiled:  # its graph says what it will write
        assert_a_skip_leaves(model, forward, optimizer)
    step(forward, optimizer)
    assert_a_skip_leaves(model, forward, optimizer)


def test_large_state_that_begins_to_change_later_is_noticed():
    model = Centred(lambda *_: None, LARGE)
    optimizer = protected(model, model=model)
    with held_back(2) as clock:
        for number in range(68):
            if number == 30:
                model.write = lambda self, mean: self.centre.data[:4].lerp_(mean, 0.5)
            step(model, optimizer)
            clock.tick()
        assert clock.waits <= 2  # in the first step
        assert_a_skip_leaves(model, model, optimizer)


class Work(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = self.largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.operators += 1
            results = result if isinstance(result, list | tuple) else [result]
            sizes = (value.numel() for value in results if isinstance(value, torch.Tensor))
            self.largest = max([self.largest, *sizes])
        return result


def test_large_constants_are_never_copied():
    model, mask = normed(), torch.ones(LARGE)
    model.register_buffer("mask", torch.zeros(LARGE))
    model.frozen = nn.Parameter(torch.zeros(LARGE), requires_grad=False)
    with held_back(2), Work() as work:
        optimizer = guarded.protect(torch.optim.SGD(model[0].parameters()), model=model)
        model.mask = mask
        for scale in (1.0, math.nan, 1.0, 1.0):
            step(model, optimizer, scale)
        guarded.check()
    assert 0 < work.largest < LARGE


@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(4), lambda: Noting(4, 4)])
def test_a_step_has_as_many_operators_with_more_layers_and_never_waits(layer):
    def count(layers):
        model = nn.Sequential(*(layer() for _ in range(layers)))
        optimizer = protected(model, model=model, health_every=None)
        with held_back(2) as clock:
            for _ in range(6):
                waits = clock.waits
                optimizer.zero_grad()
                model(torch.randn(8, 4)).sum().backward()
                with Work() as work:
                    optimizer.step()
                clock.tick()
            assert clock.waits == waits
        return work.operators

    assert count(2) == count(12)


class Noting(nn.Linear):
    def forward(self, x):
        self.seen = x.detach()
        return super().forward(x)


def test_what_takes_its_shape_from_the_batch_soon_makes_no_wait():
    model = Noting(4, 4)
    optimizer, waits = protected(model, model=model), []
    with held_back(2) as clock:
        for rows in [8, 5, 7, 4] * 4:
            step(model, optimizer, rows=rows)
            waits.append(clock.waits)
            clock.tick()
    assert waits[4] == waits[-1]


def test_each_optimizer_keeps_what_the_other_has_trained(delivery):
    both = nn.ModuleList([Centred(), Centred(assign)])
    optimizers = [protected(model, model=both) for model in both]
    for turn in (0, 1, 0, 1):
        for _ in range(3):
            step(both[turn], optimizers[turn])
        assert_a_skip_leaves(both, both[1 - turn], optimizers[1 - turn])


def test_the_good_step_of_one_model_keeps_no_bad_batch_of_another(delivery):
    both = nn.ModuleList([Centred(), Centred()])
    optimizers = [protected(model, model=both) for model in both]
    (both[0](torch.randn(8, 4)) + both[1](torch.full((8, 4), math.nan))).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert both[0].centre.any()
    assert both[1].centre.tolist() == [0] * 4


def test_hooks_see_the_restored_state_and_what_they_write_stays(delivery):
    model, seen = normed(), []
    model.register_buffer("updates", torch.zeros(()))
    optimizer = protected(model, model=model)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model[1].running_var.sum().item()))
    optimizer.register_step_post_hook(lambda *_: model.updates.add_(1) and None)
    for scale in (1.0, 1.0, math.nan, math.nan, 1.0):
        step(model, optimizer, scale)
    assert math.isfinite(sum(seen))
    assert model.updates == 3


@pytest.mark.filterwarnings("ignore:guarded.protect")
@pytest.mark.parametrize("kind", ["RMSprop", "AdamW", "Adafactor"])
def test_ctrl_c_anywhere_in_a_bad_step_leaves_all_finite(kind, monkeypatch):
    # An interrupt inside `logging` would leave the lock of pytest's handler taken.
    monkeypatch.setattr(logging.getLogger("guarded"), "disabled", True)

    def is_interrupted(at):
        model = nn.Sequential(normed(), Centred(assign))
        optimizer = guarded.protect(getattr(torch.optim, kind)(model.parameters()), model=model)

        def interrupt(frame, event, _):
            if inside and next(inside[0]) == at:
                raise KeyboardInterrupt
            if frame.f_code.co_name == "_step":
                inside.append(itertools.count())

        inside = []
        with held_back(2), torch.inference_mode(False):  # which also mends the mode afterwards
            step(model, optimizer)
            model(torch.full((8, 4), math.nan)).backward()
            sys.settrace(interrupt)
            try:
                optimizer.step()
            except KeyboardInterrupt:
                state = [value for some in optimizer.state.values() for value in some.values()]
                assert all(t.isfinite().all() for t in (*model.state_dict().values(), *state)), at
                return True
            finally:
                sys.settrace(None)
        return False

    assert len(list(itertools.takewhile(is_interrupted, itertools.count(0, 11)))) > 10


def test_a_saved_model_holds_nothing_of_ours():
    model, file = normed(), io.BytesIO()
    optimizer = protected(model, model=model, spikes=True)
    step(model, optimizer)
    torch.save(model, file)
    assert b"guarded" not in file.getvalue()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model(delivery):
    model = torch.jit.script(normed())
    optimizer = protected(model, model=model)
    step(model, optimizer)
    assert_a_skip_leaves(model, model, optimizer)


def test_a_load_costs_in_step_with_the_layers():
    def added(layers):
        model, counts = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers))), []
        for _ in range(2):
            state, calls = model.state_dict(), itertools.count()
            sys.setprofile(lambda *_, calls=calls: next(calls))
            model.load_state_dict(state)
            sys.setprofile(None)
            counts.append((next(calls), protected(model, model=model)))
        return counts[1][0] - counts[0][0]

    assert 0 < added(100) <= 11 * added(10)


@pytest.mark.parametrize("scale", [math.nan, 1e25])
def test_a_batch_that_spoils_only_an_eager_buffer_is_a_fault(scale, delivery):
    model = normed()
    optimizer = protected(model, model=model)
    step(model, optimizer)
    before = copy.deepcopy(model.state_dict())
    model(torch.randn(8, 4) * scale)  # and the loop leaves this batch out
    step(model, optimizer)
    guarded.check()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "1.running_" in str(optimizer.last_fault)
    assert "the last good step" in str(optimizer.last_fault)


def test_a_buffer_that_a_rollout_has_spoilt_is_not_said_to_be_from_before(delivery):
    model = nn.Sequential(Centred())
    optimizer, forward = protected(model), compiled(model)
    step(forward, optimizer)
    with torch.no_grad():
        model(torch.full((8, 4), math.nan))
    step(forward, optimizer)
    step(forward, optimizer)
    guarded.check()
    assert optimizer.stats.skipped == 1
    assert "there before this step" not in str(optimizer.last_fault)


def test_blame_sees_a_value_that_was_set_by_hand_and_that_the_skip_took_back(delivery):
    model = Centred(lambda *_: None)
    optimizer = protected(model, model=model)
    forward = compiled(lambda x: model(x) * (model.centre + 1).sqrt().sum())
    step(forward, optimizer)
    model.centre.fill_(-2)
    step(forward, optimizer)
    guarded.check()
    assert (optimizer.last_fault.op, optimizer.last_fault.exact) == ("sqrt", True)
    assert not model.centre.any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("size", [4, LARGE])
def test_check_reads_the_buffers(value, size):
    model = Centred(lambda *_: None, size)
    model.centre += 1
    optimizer = protected(model, model=model)
    step(model, optimizer)
    model.centre[-1] = value
    fault = fault_of(guarded.check)
    assert (fault.phase, fault.tensor) == ("parameter", "centre")


def test_check_passes_masks_and_bounds_but_no_statistics_that_came_spoilt():
    model = normed()
    for name, value in (("mask", -math.inf), ("least", math.inf), ("unused", math.nan)):
        model.register_buffer(name, torch.tensor([1.0, value]))
    model.register_buffer("prior", torch.ones(3))
    model.register_buffer("bound", torch.ones(1))
    optimizer = protected(model, model=model)
    model.prior[0], model.bound[0] = -math.inf, math.inf
    step(model, optimizer)
    guarded.check()
    assert optimizer.stats.skipped == 0
    model[1].running_var.fill_(math.nan)
    del optimizer
    _another = protected(model, model=model)
    assert fault_of(guarded.check).tensor == "1.running_var"


def test_check_takes_back_what_a_batch_that_was_left_out_has_spoilt(delivery, caplog):
    model = normed()
    optimizer, forward = protected(model), compiled(model)
    step(forward, optimizer)
    before = copy.deepcopy(model.state_dict())
    forward(torch.full((8, 4), math.nan))
    guarded.check()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "was spoilt after the last step" in caplog.text


def test_an_ignored_buffer_may_turn_nan(delivery):
    model = Centred(lambda self, mean: self.ratio.copy_(mean * 0 / 0))
    model.register_buffer("ratio", torch.zeros(4))
    optimizer = protected(model)
    step(compiled(model, ignore="ratio"), optimizer)
    guarded.check()
    assert (optimizer.stats.skipped, model.ratio.isnan().all()) == (0, True)


def test_a_figure_in_a_buffer_that_keeps_turning_nan_soon_skips_nothing(caplog):
    model = Centred(lambda self, mean: self.ratio.fill_(next(ratios)))
    model.register_buffer("ratio", torch.zeros(()))
    optimizer, ratios = protected(model, model=model), itertools.cycle([1.0, math.nan])
    for _ in range(20):
        step(model, optimizer)
    guarded.check()
    assert optimizer.stats.skipped == 3
    assert "`ratio` keeps turning NaN" in caplog.text


@pytest.mark.parametrize("every", [1, 3])
def test_tensors_that_the_user_swaps_in_get_their_updates(every, delivery):
    def train(protect):
        torch.manual_seed(0)
        model, table = nn.Sequential(normed(), Centred()), torch.zeros(2, 4)
        means, optimizer = [torch.zeros(4) for _ in table], torch.optim.SGD(model.parameters())
        optimizer = guarded.protect(optimizer, model=model) if protect else optimizer
        for number in range(12):
            if number % every == 0:
                turn = number // every % 2
                model[0][1].running_mean, model[1].centre = means[turn], table[turn]
            step(model, optimizer)
        return means, table

    torch.testing.assert_close(train(protect=True), train(protect=False))


def test_a_view_that_is_carried_on_compiles_nothing_more():
    class Recurrent(nn.Linear):
        def forward(self, x):
            y = super().forward(x.view(2, 4, 4) + self.hidden[:, None])
            self.hidden = y[:, -1].detach()
            return y

    model, outputs = Recurrent(4, 4), []
    model.hidden = torch.zeros(2, 4, 4)[:, -1]
    optimizer, forward = protected(model), compiled(model)
    step(forward, optimizer)
    with torch.compiler.set_stance("fail_on_recompile"), held_back(2):
        for scale in (1.0, 1.0, math.nan, 1.0):
            step(lambda x: outputs.append(forward(x)) or outputs[-1], optimizer, scale)
    assert [bool(y.isfinite().all()) for y in outputs] == [True, True, False, True]


@pytest.mark.parametrize("kind", ["an attribute", "frozen between backwards"])
def test_a_skip_keeps_the_last_update_of_whatever_is_trained(kind, delivery):
    model = nn.Linear(4, 4).requires_grad_(False)
    model.scale = torch.ones(4, requires_grad=kind == "an attribute")
    weight = model.scale if kind == "an attribute" else model.bias
    optimizer = guarded.protect(torch.optim.SGD([weight], 1.0), model=model)
    before = weight.detach().clone()
    for value in (1.0, 1.0, 1.0, math.nan):
        weight.grad = torch.full((4,), value)
        optimizer.step()
    torch.testing.assert_close(weight.detach(), before - 3)


def test_a_module_whose_hash_changes(delivery):
    class Metric(Centred):
        def __hash__(self):
            return hash(id(self.centre))

    model = nn.Sequential(Metric(assign))
    optimizer = protected(model, model=model)
    for number in range(3):
        step(model, optimizer)
        setattr(model, f"note{number}", None)  # which has the modules listed again
        assert_a_skip_leaves(model, model, optimizer)


def test_a_tensor_that_has_escaped_from_a_transform_is_left_alone():
    model = Noting(4, 4)
    optimizer = protected(model, model=model)
    for _ in range(2):
        step(torch.func.vmap(model), optimizer)
    assert optimizer.stats.steps == 2


def test_state_whose_shape_has_settled_is_kept_again(delivery):
    model = Noting(4, 4)
    optimizer = protected(model, model=model)
    for rows in [8, 5, 7, 4, *[8] * 20]:
        step(model, optimizer, rows=rows)
    step(model, optimizer, math.nan)
    assert model.seen.isfinite().all()


def test_a_teacher_that_follows_in_a_step_hook_misses_the_skipped_step(delivery):
    model, teacher = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    teacher.bias.fill_(1.5)
    optimizer, moves = protected(model, model=[model, teacher]), torch.tensor([1, -1, 0, 0]) / 16
    optimizer.register_step_post_hook(lambda *_: teacher.bias.data.add_(moves).sum() and None)
    for scale in (1.0, math.nan, 1.0):
        step(model, optimizer, scale)
    assert teacher.bias.tolist() == [1.625, 1.375, 1.5, 1.5]


def test_a_cache_that_was_made_in_inference_mode(delivery):
    model = normed()
    with torch.inference_mode():
        model.register_buffer("cache", torch.ones(4))
    optimizer = protected(model, model=model)
    step(model, optimizer)
    assert_a_skip_leaves(model, model, optimizer)


LAZY = """
import torch, torch._lazy, torch._lazy.ts_backend, guarded
from torch._lazy import metrics
torch._lazy.ts_backend.init()

model = torch.nn.Linear(4, 1)
model.register_buffer("total", torch.zeros(4))
model.to("lazy")
optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model, health_every=None)
for value in (1.0, 1.0, float("nan"), 1.0, 1.0, 1.0):
    metrics.reset()
    x = torch.full((4,), value).to("lazy")
    model.total.add_(x)
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    torch._lazy.mark_step()
assert not [name for name in metrics.counter_names() if "aten::" in name], metrics.metrics_report()
guarded.check()
assert model.total.cpu().tolist() == [5] * 4, model.total
"""


def test_on_a_lazy_device():
    done = subprocess.run([sys.executable, "-c", LAZY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
