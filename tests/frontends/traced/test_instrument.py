import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from roots import Model, Root
from support import fault_of, source_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.testing import held_back


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 4)

    def forward(self, x, hidden):
        logits = self.score(x).masked_fill(hidden, -torch.inf)
        return logits, logits.softmax(-1)


def symbolic(model, *_):
    tracer = torch.fx.Tracer()
    tracer.record_stack_traces = True
    return torch.fx.GraphModule(model, tracer.trace(model))


def exported(model, *args):
    return torch.export.export(model, args).module()


def made(model, *args):
    return make_fx(model)(*args)


TRACERS = pytest.mark.parametrize("trace", [symbolic, exported, made])
WITH_LINES = pytest.mark.parametrize("trace", [symbolic, exported])
GOOD = torch.arange(1.0, 9.0).view(2, 4)


def batch(value):
    x = GOOD.clone()
    x[1, 2] = value
    return x


@TRACERS
def test_the_copy_behaves_as_the_original_which_is_left_alone(trace):
    gm = trace(Model(), GOOD)
    code, nodes, children = gm.code, list(gm.graph.nodes), dict(gm.named_modules())
    checked = guarded.instrument(gm)
    assert (gm.code, list(gm.graph.nodes), dict(gm.named_modules())) == (code, nodes, children)
    assert isinstance(checked, torch.fx.GraphModule)
    assert inspect.signature(checked.forward) == inspect.signature(gm.forward)
    assert list(checked.state_dict()) == list(gm.state_dict())
    results = checked(GOOD), gm(GOOD)
    assert torch.equal(*results)
    gradients = [torch.autograd.grad(result, list(gm.parameters())) for result in results]
    assert all(map(torch.equal, *gradients))
    assert gm(batch(-1)).isnan()
    guarded.check()


@WITH_LINES
@pytest.mark.parametrize("level", ["ends", "standard", "ops"])
@pytest.mark.parametrize(("value", "found"), [(-1, ("forward", "nan")), (0, ("backward", "inf"))])
def test_blame_is_exact(trace, level, value, found):
    checked = guarded.instrument(trace(Model(), GOOD), level=level)
    checked(GOOD).backward()
    fault = fault_of(lambda: checked(batch(value)).backward())
    assert (fault.phase, fault.kind) == found
    assert (fault.op, fault.module, fault.step, fault.exact) == ("sqrt", "root", 1, True)
    assert source_of(fault) == "return torch.sqrt(x)"
    checked.zero_grad()
    checked(GOOD).backward()
    guarded.check()


def test_without_source_lines_the_node_is_named():
    checked = guarded.instrument(torch.fx.symbolic_trace(Model()))
    with torch.no_grad():
        fault = fault_of(lambda: checked(batch(-1)))
    assert (fault.op, fault.module, fault.file) == ("sqrt", "root", None)
    assert "sqrt (traced without source lines)" in str(fault)


@WITH_LINES
def test_a_bad_input_and_a_bad_weight_are_named(trace):
    model = Model()
    checked = guarded.instrument(trace(model, GOOD))
    fault = fault_of(lambda: checked(batch(torch.nan)).backward())
    assert (fault.phase, fault.tensor) == ("input", "x")
    checked.head.weight.data[0, 0] = torch.nan
    fault = fault_of(lambda: checked(GOOD).backward())
    assert (fault.phase, fault.tensor, fault.module) == ("parameter", "head.weight", "head")


@TRACERS
def test_a_mask_is_no_fault_until_it_leaves_nothing(trace):
    hidden = torch.eye(2, 4, dtype=torch.bool)
    checked = guarded.instrument(trace(Masked(), GOOD, hidden), level="ops")
    checked(GOOD, hidden)[1][0, 1].backward()
    with torch.no_grad():
        assert checked(GOOD, hidden)[0].isinf().any()
        guarded.check()
        assert fault_of(lambda: checked(GOOD, torch.ones_like(hidden))).op == "softmax"


def test_results_of_every_kind_come_through_and_are_judged():
    class Named(nn.Module):
        def forward(self, x):
            return {"root": x.sqrt()}

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.named = Named()

        def forward(self, x, *rest):
            return self.named(x), x.shape, None

    class Opaque(torch.fx.Tracer):
        def is_leaf_module(self, *_):
            return True

    model = Outer()
    checked = guarded.instrument(torch.fx.GraphModule(model, Opaque().trace(model)))
    result, shape, nothing = checked(batch(0).requires_grad_(), "unused")
    assert (type(shape), nothing) == (torch.Size, None)
    assert fault_of(result["root"].sum().backward).phase == "backward"
    assert fault_of(lambda: checked(batch(-1))).module == "named"


def test_a_loss_outside_the_graph_leads_back_into_it():
    model = nn.Sequential(nn.Linear(4, 4), Root())
    checked = guarded.instrument(symbolic(model))
    fault = fault_of(lambda: checked(-9 * GOOD).square().mean().backward())
    assert (fault.phase, fault.module, fault.exact) == ("forward", "1", True)


def test_a_gradient_from_eager_code_is_said_to_come_from_outside():
    checked = guarded.instrument(symbolic(nn.Sequential(nn.Linear(4, 4))))
    fault = fault_of(lambda: (checked(GOOD) * 0).sqrt().sum().backward())
    assert (fault.phase, fault.exact) == ("outside", False)


@pytest.mark.parametrize("wrap", ["plain", "reentrant", "non-reentrant"])
def test_the_right_one_of_several_instrumented_blocks_is_named(wrap):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4))
            self.blocks = nn.ModuleList(guarded.instrument(symbolic(Root())) for _ in range(3))

        def forward(self, x):
            x = x * self.gain
            for shift, block in zip((0, 1, -1), self.blocks, strict=True):
                if wrap == "plain":
                    x = block(x - shift)
                else:
                    x = checkpoint(block, x - shift, use_reentrant=wrap == "reentrant")
            return x

    model = Stack()
    model(GOOD + 1).sum().backward()
    guarded.check()
    model.zero_grad()
    fault = fault_of(lambda: model(GOOD).sum().backward())
    assert (fault.phase, fault.op, fault.module) == ("backward", "sqrt", "blocks.1")


def test_autograd_grad_is_guarded_and_leaves_no_hook():
    checked = guarded.instrument(symbolic(Model()))
    fault = fault_of(lambda: torch.autograd.grad(checked(batch(0)), checked.gain))
    assert fault.phase == "backward"
    assert not checked.gain._backward_hooks
    assert checked.gain.grad is None


class TestGradientGraphs:
    @staticmethod
    def graph(loss, transform=torch.func.grad):
        return make_fx(transform(loss))(torch.ones(4), GOOD)

    @pytest.mark.parametrize(
        ("op", "value"), [("sqrt", 0.0), ("acos", 1.0), ("log", 1e-45), ("rsqrt", 1e-38)]
    )
    def test_an_infinite_gradient_is_a_backward_fault_of_the_forward_operator(self, op, value):
        gm = self.graph(lambda w, x: getattr(torch, op)(w + x).sum())
        checked, w = guarded.instrument(gm), torch.zeros(4)
        assert torch.equal(checked(w, GOOD / 9), gm(w, GOOD / 9))
        fault = fault_of(lambda: checked(w, torch.full((2, 4), value)))
        assert (fault.phase, fault.kind, fault.op, fault.exact) == ("backward", "inf", op, True)

    @pytest.mark.parametrize("transform", [torch.func.grad, torch.func.grad_and_value])
    def test_a_bad_loss_is_a_fault_though_its_gradient_is_finite(self, transform):
        checked = guarded.instrument(self.graph(lambda w, x: (w + x.log()).sum(), transform))
        fault = fault_of(lambda: checked(torch.ones(4), batch(0)))
        assert (fault.phase, fault.kind, fault.op) == ("forward", "inf", "log")

    def test_weights_that_require_grad_do_not_delay_the_fault(self):
        checked = guarded.instrument(self.graph(lambda w, x: (w + x).sqrt().sum()))
        with pytest.raises(guarded.NonFiniteError):
            checked(torch.zeros(4, requires_grad=True), batch(0))

    def test_huge_gradients_are_no_fault(self):
        checked = guarded.instrument(self.graph(lambda w, x: (w * x).sum()))
        assert checked(torch.ones(4), GOOD * 1e25).isfinite().all()
        guarded.check()

    def test_a_weight_in_a_dictionary_of_a_per_sample_gradient(self):
        per_sample = torch.vmap(torch.func.grad(lambda p, x: (p["w"] + x).sqrt().sum()), (None, 0))
        weights = {"w": torch.zeros(4)}
        checked = guarded.instrument(make_fx(per_sample)(weights, GOOD))
        assert torch.equal(checked(weights, GOOD)["w"], per_sample(weights, GOOD)["w"])
        assert fault_of(lambda: checked(weights, batch(0))).phase == "backward"


class TestState:
    @WITH_LINES
    def test_spoilt_running_statistics_are_a_fault_and_replay_does_not_update_them(self, trace):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        checked = guarded.instrument(trace(model, GOOD))
        checked(GOOD)
        guarded.check()
        fault = fault_of(lambda: checked(batch(torch.inf)))
        assert (fault.phase, fault.tensor, fault.exact) == ("input", "input", True)
        assert dict(fault.details)["reached"].startswith("the buffer 1.running_")
        assert checked.get_buffer("1.num_batches_tracked") == 2

    def test_a_partial_update_is_judged_by_what_it_writes(self):
        class Cache(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("rows", torch.full((3, 4), torch.nan))

            def forward(self, x):
                self.rows[:2] = x.log()
                return x + 1

        checked = guarded.instrument(exported(Cache(), GOOD))
        checked(GOOD)
        guarded.check()
        assert fault_of(lambda: checked(batch(0))).op == "log"

    def test_replay_draws_the_same_dropout_mask_and_leaves_the_generator_alone(self):
        gm = torch.fx.symbolic_trace(lambda x: x / torch.dropout(x, 0.5, True) * 0)
        checked = guarded.instrument(gm, on_fault=(faults := []).append)
        torch.manual_seed(1)
        dropped, state = int(gm(torch.ones(999)).isnan().sum()), torch.get_rng_state()
        torch.manual_seed(1)
        checked(torch.ones(999))
        assert torch.equal(torch.get_rng_state(), state)
        assert f"max 2, {dropped} zeros" in str(faults[0])

    def test_an_input_that_is_changed_in_place_is_replayed_as_it_was(self):
        checked = guarded.instrument(torch.fx.symbolic_trace(lambda x: x.sub_(2).log_() + 1))
        x = GOOD.clone()
        fault = fault_of(lambda: checked(x))
        assert (fault.op, fault.exact) == ("log", True)
        assert x[1, 3].item() == pytest.approx(torch.tensor(6.0).log().item())

    def test_a_result_may_be_changed_in_place(self):
        checked = guarded.instrument(symbolic(nn.Sequential(nn.Linear(4, 1))))
        checked(GOOD).mul_(2).sum().backward()
        assert checked.get_parameter("0.bias").grad == 4

    def test_a_deep_copy_has_its_own_weights_and_is_guarded(self):
        checked = guarded.instrument(symbolic(Model()))
        twin = copy.deepcopy(checked).double()
        twin.head.bias.data.fill_(torch.nan)
        checked(GOOD).backward()
        assert fault_of(lambda: twin(GOOD.double()).backward()).tensor == "head.bias"

    def test_nothing_outlives_a_step_or_the_module(self):
        checked, x = guarded.instrument(symbolic(Model())), GOOD.clone()
        storage, weight = weakref.ref(x.untyped_storage()), weakref.ref(checked.head)
        checked(x).backward()
        del x
        assert storage() is None
        del checked
        gc.collect()
        assert weight() is None


class TestCompiled:
    @pytest.mark.parametrize(
        ("trace", "backend"),
        [
            (symbolic, "inductor"),
            (exported, "aot_eager"),
            (symbolic, "eager"),
            (symbolic, "guarded"),
        ],
    )
    def test_training_stays_guarded(self, trace, backend):
        gm = trace(Model(), GOOD)
        backend = guarded.backend(inner="aot_eager") if backend == "guarded" else backend
        compiled = torch.compile(guarded.instrument(gm), backend=backend, fullgraph=True)
        loss = compiled(GOOD)
        torch.testing.assert_close(loss, gm(GOOD))
        loss.backward()
        guarded.check()
        for value, phase in ((-1, "forward"), (0, "backward")):
            gm.zero_grad()
            fault = fault_of(lambda: compiled(batch(value)).backward())  # noqa: B023
            assert (fault.phase, fault.op, fault.module) == (phase, "sqrt", "root")
            assert fault.exact or not isinstance(backend, str)
            guarded.check()

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_a_gradient_graph_stays_guarded(self, backend):
        gm = make_fx(torch.func.grad(lambda w: w.sqrt().sum()))(GOOD)
        compiled = torch.compile(guarded.instrument(gm), backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(GOOD), gm(GOOD))
        with pytest.raises(guarded.NonFiniteError, match="backward pass of `sqrt`"):
            compiled(batch(0))

    def test_numbers_and_dynamic_shapes(self):
        def shifted(x, shift, scale, unused=None):
            return {"y": (x * scale - shift).log()}

        checked = guarded.instrument(torch.fx.symbolic_trace(shifted))
        compiled = torch.compile(checked, backend="aot_eager", fullgraph=True, dynamic=True)
        for rows in (3, 5):
            assert compiled(torch.ones(rows, 2), 1, 2.0)["y"].shape == (rows, 2)
        fault = fault_of(lambda: compiled(torch.ones(7, 2), 3, 2.0))
        assert (fault.op, fault.exact) == ("log", True)

    def test_tracing_again_keeps_the_guard(self):
        checked = guarded.instrument(torch.fx.symbolic_trace(lambda x: x.log()))
        for again in (torch.fx.symbolic_trace(checked), make_fx(checked)(GOOD)):
            assert fault_of(lambda: again(-GOOD)).op == "log"  # noqa: B023


def test_function_transforms_stay_guarded():
    checked = guarded.instrument(torch.fx.symbolic_trace(lambda x: x.sqrt().sum()))
    torch.testing.assert_close(torch.vmap(checked)(GOOD), GOOD.sqrt().sum(1))
    torch.testing.assert_close(torch.func.grad(checked)(GOOD), 0.5 * GOOD.rsqrt())
    assert fault_of(lambda: torch.vmap(checked)(batch(-1))).op == "sqrt"
    assert fault_of(lambda: torch.func.grad(checked)(batch(0))).phase == "backward"


def test_autocast_is_replayed_and_its_overflow_is_left_to_a_scaler():
    checked = guarded.instrument(symbolic(nn.Sequential(nn.Linear(4, 1))))
    with torch.autocast("cpu", torch.float16):
        loss = checked(GOOD).float().mean()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss).backward()
    assert checked.get_parameter("0.weight").grad.isinf().any()
    guarded.check()
    with torch.autocast("cpu", torch.float16):
        fault = fault_of(lambda: checked(GOOD[:1] * 1e5))
    assert (fault.op, fault.module, fault.exact) == ("to", "0", True)
    assert "proxy.py" not in str(fault)


def test_a_healthy_step_reads_nothing_and_a_late_verdict_is_not_lost():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    checked = guarded.instrument(symbolic(Model()))
    with held_back(2) as clock:
        with Reads() as reads:
            checked(GOOD).backward()
            checked(batch(0)).backward()
        assert (reads.count, clock.waits) == (0, 0)
        clock.tick()
        clock.tick()
        with pytest.raises(guarded.NonFiniteError) as caught:
            checked(GOOD)
    assert (caught.value.fault.step, caught.value.fault.exact) == (1, True)


def test_a_protected_optimizer_skips_the_step_and_has_the_blame():
    checked = guarded.instrument(symbolic(Model()))
    optimizer = guarded.protect(torch.optim.SGD(checked.parameters(), 0.1))
    for value, phase in ((0, "backward"), (-1, "forward")):
        optimizer.zero_grad()
        checked(batch(value)).backward()
        optimizer.step()
        guarded.check()
        assert (optimizer.last_fault.phase, optimizer.last_fault.op) == (phase, "sqrt")
    assert torch.equal(checked.gain, torch.ones(4))


class TestOptions:
    def test_without_replay_the_line_is_among_the_suspects(self):
        checked = guarded.instrument(symbolic(Model()), replay_bytes=0)
        fault = fault_of(lambda: checked(batch(-1)).backward())
        assert (fault.exact, source_of(fault)) == (False, "return torch.sqrt(x)")
        fault = fault_of(lambda: checked(batch(0)).backward())
        assert (fault.exact, fault.phase) == (False, "backward")
        assert "replay is off" in str(fault)

    @pytest.mark.parametrize(("limit", "exact"), [(32, False), (36, True)])
    def test_replay_bytes_counts_the_input_and_the_gradient_of_the_result(self, limit, exact):
        checked = guarded.instrument(symbolic(Model()), replay_bytes=limit)
        assert fault_of(lambda: checked(batch(0)).backward()).exact == exact

    def test_ignore(self):
        guarded.instrument(symbolic(Model()), ignore="root")(batch(-1)).backward()
        guarded.check()
        checked = guarded.instrument(symbolic(Model()), ignore="head")
        assert fault_of(lambda: checked(batch(-1)).backward()).module == "root"

    def test_folders(self, tmp_path):
        dumps, saved = tmp_path / "dumps", tmp_path / "faults"
        checked = guarded.instrument(symbolic(Model()), dump_dir=dumps, fault_dir=saved)
        assert "sqrt (evidence)" in next(dumps.iterdir()).read_text()
        for value in (-1, 0):
            assert fault_of(lambda: checked(batch(value)).backward()).op == "sqrt"  # noqa: B023
        assert len(list(saved.iterdir())) == 2

    def test_instrumenting_twice_replaces_the_probes(self):
        once = guarded.instrument(symbolic(Model()))
        twice = guarded.instrument(once, on_fault=(faults := []).append)
        assert len(twice.graph.nodes) == len(once.graph.nodes)
        twice(batch(-1)).backward()
        assert len(faults) == 1

    def test_an_exported_program_and_its_functional_graph(self):
        program = torch.export.export(Model(), (GOOD,))
        assert fault_of(lambda: guarded.instrument(program)(batch(-1))).module == "root"
        inputs = [*program.parameters(), batch(-1)]
        assert fault_of(lambda: guarded.instrument(program.graph_module)(*inputs)).op == "sqrt"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda gm: guarded.instrument(Model()), TypeError, "trace it first"),
        (lambda gm: guarded.instrument(gm.graph), TypeError, "wrap it in"),
        (lambda gm: guarded.instrument(gm, "ops"), TypeError, "level='ops'"),
        (lambda gm: guarded.instrument(gm, level="all"), ValueError, "level must be one of"),
        (lambda gm: guarded.instrument(gm, levle="ops"), ValueError, "unknown guarded option"),
        (lambda gm: guarded.instrument(gm, inner="inductor"), ValueError, "compile its result"),
        (lambda gm: pickle.dumps(guarded.instrument(gm)), TypeError, "save its state_dict"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.fx.symbolic_trace(Model()))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_on_a_gpu(mode):
    checked = guarded.instrument(symbolic(Model().cuda()))
    run = checked if mode == "eager" else torch.compile(checked, mode=mode, fullgraph=True)
    for _ in range(3):
        checked.zero_grad()
        run(GOOD.cuda()).backward()
    guarded.check()
    for value, phase in ((-1, "forward"), (0, "backward")):
        checked.zero_grad()
        fault = fault_of(lambda: run(batch(value).cuda()).backward())  # noqa: B023
        assert (fault.phase, fault.op, fault.exact) == (phase, "sqrt", True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_that_would_drop_the_checks_is_warned_of(strict):
    checked = guarded.instrument(symbolic(Model()))
    with pytest.warns(RuntimeWarning, match="torch.export drops the checks"):
        torch.export.export(checked, (GOOD,), strict=strict)


@pytest.mark.parametrize(("value", "op"), [(0.0, "sqrt"), (-1.0, "sqrt"), (torch.nan, None)])
def test_an_exact_fault_can_be_replayed_from_its_file(value, op, tmp_path):
    checked = guarded.instrument(
        torch.fx.symbolic_trace(lambda x: x.sqrt().sum()), fault_dir=tmp_path
    )
    fault = fault_of(lambda: checked(torch.full((2,), value, requires_grad=True)).backward())
    saved = guarded.load_fault(next(tmp_path.iterdir()))
    assert (saved.replay().op, saved.replay().phase) == (op, fault.phase)
    [given] = saved.inputs().values()
    assert torch.allclose(given, torch.full((2,), value), equal_nan=True)
