import contextlib
import gc
import threading
import warnings
import weakref

import pytest
import torch
from roots import Model, Root
from support import compiled, fault_of, source_of
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import guarded

GOOD = torch.arange(1.0, 9.0).view(2, 4)


def batch(value):
    x = GOOD.clone()
    x[1, 2] = value
    return x


def global_state():
    return (
        _get_current_dispatch_mode_stack(),
        dict(nn.modules.module._global_forward_hooks),
        torch._dynamo.eval_frame._stance.stance,
        list(warnings.filters),
        torch.is_anomaly_enabled(),
    )


@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_the_fault_is_that_of_the_backend(value, phase):
    def fault(model, context):
        guarded.reset()
        with context:
            model(GOOD).backward()
            found = fault_of(lambda: model(batch(value)).backward()).to_dict()
        # Only the backend can replay a batch to find its rows.
        return {key: found[key] for key in found.keys() - {"details", "source_lines", "samples"}}

    expected = fault(compiled(Model()), contextlib.nullcontext())
    assert expected["phase"] == phase
    assert fault(Model(), guarded.detect_anomaly()) == expected
    assert fault(compiled(Model()), guarded.detect_anomaly()) == expected


@pytest.mark.filterwarnings("error:Using `torch.compile")
@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_model_is_compiled_and_guarded_afterwards(warm):
    model = torch.compile(Model(), backend=guarded.backend(inner="aot_eager"), fullgraph=True)
    if warm:
        model(GOOD).backward()
    with guarded.detect_anomaly():
        assert fault_of(lambda: model(batch(0)).backward()).exact
    with torch.compiler.set_stance("fail_on_recompile" if warm else "default"):
        assert fault_of(lambda: model(batch(0)).backward()).op == "sqrt"


def test_it_sees_into_code_that_the_backend_cannot():
    @torch.compiler.disable
    def eager(x):
        return x.log()

    weight = torch.ones(4, requires_grad=True)
    function = compiled(lambda x: eager(x * weight).sum())
    assert fault_of(lambda: function(batch(-1)).backward()).phase == "outside"
    with guarded.detect_anomaly():
        fault = fault_of(lambda: function(batch(-1)).backward())
    assert (fault.phase, source_of(fault)) == ("forward", "return x.log()")


def test_the_result_of_a_compiled_function_is_final_and_those_of_its_modules_are_not():
    root = Root()
    with guarded.detect_anomaly():
        compiled(lambda x: root(x).nan_to_num())(batch(-1))
        with pytest.raises(guarded.NonFiniteError, match="`sqrt`"):
            compiled(lambda x: root(x) + 1)(batch(-1))


def test_a_backward_of_a_graph_that_was_compiled_before():
    loss = compiled(Model())(batch(0))
    with guarded.detect_anomaly():
        fault = fault_of(loss.backward)
    assert (fault.op, fault.module, fault.exact) == ("sqrt", "root", True)


def test_a_backward_of_eager_code_that_ran_before_has_no_line_and_says_so():
    loss = Model()(batch(0))
    with guarded.detect_anomaly():
        fault = fault_of(loss.backward)
    assert (fault.op, fault.file, fault.exact) == ("sqrt", None, False)
    assert "the forward ran outside" in str(fault)


class WithFigure(nn.Module):
    """Returns a loss, and a figure that is infinite though its gradient is finite."""

    def __init__(self, detach):
        super().__init__()
        self.gain, self.detach = nn.Parameter(torch.ones(4)), detach

    def forward(self, x):
        loss = (x * self.gain).mean()
        figure = loss + (x[0, 0] * 0).log()
        return loss, figure.detach() if self.detach else figure


class TestWhatALossIs:
    @pytest.mark.parametrize("detach", [False, True])
    def test_a_figure_that_is_only_logged_is_none(self, detach):
        model = WithFigure(detach)

        @guarded.detect_anomaly()
        def step():
            loss, figure = model(GOOD)
            loss.backward()
            return figure * 0

        assert all(step().isnan() for _ in range(2))
        guarded.check()

    def test_a_number_that_a_backward_passes_through_is_one(self):
        with guarded.detect_anomaly():
            loss, figure = WithFigure(detach=False)(GOOD)
            fault = fault_of((loss + figure.clamp(min=0)).backward)
        assert (fault.op, dict(fault.details)["reached"]) == ("log", "the loss")

    def test_also_if_that_backward_comes_after_the_context(self):
        with guarded.detect_anomaly():
            loss = Model()(batch(-1))
        with pytest.raises(guarded.NonFiniteError, match="forward pass of `sqrt`"):
            loss.backward()


class TestSafePoints:
    def test_a_bad_loss_waits_for_the_end_of_its_backward(self):
        model = Model()
        with guarded.detect_anomaly():
            loss = model(batch(-1))
            with pytest.raises(guarded.NonFiniteError):
                loss.backward()
        assert all(parameter.grad is not None for parameter in model.parameters())

    def test_a_spoilt_buffer_waits_for_the_next_forward_a_check_or_the_exit(self):
        def spoil():
            nn.BatchNorm1d(4)(batch(torch.nan))

        for action in (lambda: Model()(GOOD), guarded.check):
            with guarded.detect_anomaly():
                spoil()
                with pytest.raises(guarded.NonFiniteError):
                    action()
        with pytest.raises(guarded.NonFiniteError), guarded.detect_anomaly():
            spoil()

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_without_gradients_only_a_nan_is_a_fault(self, mode):
        model = Model()
        with guarded.detect_anomaly(), mode():
            assert model(batch(torch.inf)).isinf()
            with pytest.raises(guarded.NonFiniteError, match="forward pass of `sqrt`"):
                model(batch(-1))

    def test_each_step_is_reported_once_and_training_goes_on(self):
        model = Model()
        with guarded.detect_anomaly(on_fault=(faults := []).append):
            for value in (1, -1, 1, 0, 1):
                model.zero_grad()
                model(batch(value)).backward()
        assert [(fault.step, fault.phase) for fault in faults] == [(1, "forward"), (3, "backward")]

    def test_steps_without_a_module(self):
        weight = torch.ones(4, requires_grad=True)
        with guarded.detect_anomaly(on_fault=(faults := []).append):
            for value in (1, -1, 1, 0):
                (weight * batch(value)).sqrt().sum().backward()
        assert [fault.step for fault in faults] == [1, 3]

    def test_another_error_keeps_its_place_and_carries_the_fault(self, caplog):
        with pytest.raises(KeyError) as caught, guarded.detect_anomaly():  # noqa: PT012
            Model()(batch(-1))
            raise KeyError
        assert "`sqrt`" in "".join(getattr(caught.value, "__notes__", [caplog.text]))
        guarded.check()


class TestScope:
    def test_all_state_is_restored_also_after_an_error(self):
        Model()(GOOD).backward()
        with guarded.detect_anomaly():
            Model()(GOOD).backward()  # imports add warning filters
        before, model = global_state(), Model()
        with pytest.raises(guarded.NonFiniteError), guarded.detect_anomaly():
            model(batch(0)).backward()
        assert global_state() == before
        loss = model(GOOD)
        model.gain.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError), guarded.detect_anomaly():
            loss.backward()
        assert global_state() == before
        assert not model.head.weight._backward_hooks
        Model()(batch(-1)).backward()
        guarded.check()

    def test_nothing_is_kept_alive(self):
        model, x = Model(), batch(0)
        with guarded.detect_anomaly(on_fault=lambda _: None):
            model(x).backward()
        references = weakref.ref(model), weakref.ref(x.untyped_storage())
        del model, x
        gc.collect()
        assert [reference() for reference in references] == [None, None]

    def test_activations_are_freed_at_once_inside_it(self):
        def dropped(x):
            return weakref.ref(Root()(x).exp().untyped_storage())

        gc.disable()
        try:
            with guarded.detect_anomaly():
                assert dropped(GOOD.clone().requires_grad_())() is None
        finally:
            gc.enable()

    def test_it_nests_and_the_inner_options_end_with_it(self):
        model, faults, outer = Model(), [], guarded.detect_anomaly()
        with outer:
            with outer:
                loss = model(batch(0))
            assert fault_of(loss.backward).op == "sqrt"
            with guarded.detect_anomaly(on_fault=faults.append):
                model(batch(-1)).backward()
            assert fault_of(lambda: model(batch(-1)).backward()).op == "sqrt"
        assert len(faults) == 1

    def test_other_threads_are_not_watched(self):
        results = []
        with guarded.detect_anomaly():
            thread = threading.Thread(target=lambda: results.append(Root()(batch(-1))))
            thread.start()
            thread.join()
        assert results[0].isnan().any()
        guarded.check()

    def test_results_gradients_and_random_numbers_are_unchanged(self):
        def run(context):
            torch.manual_seed(0)
            model = nn.TransformerEncoderLayer(8, 2, 16)
            mask = nn.Transformer.generate_square_subsequent_mask(5)
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            with context:
                for _ in range(2):
                    model(torch.randn(5, 3, 8), mask).square().mean().backward()
                    optimizer.step()
            return [*model.parameters(), torch.get_rng_state()]

        assert all(map(torch.equal, run(guarded.detect_anomaly()), run(contextlib.nullcontext())))

    def test_inside_a_compiled_call_it_is_refused(self):
        def step(x):
            with guarded.detect_anomaly():
                return x + 1

        with pytest.raises(RuntimeError, match="around a compiled call"):
            compiled(step)(GOOD)


class TestDecorator:
    def test_the_result_is_judged_and_the_arguments_are_named(self):
        @guarded.detect_anomaly()
        def scaled_log(values, scale=1):
            """Documented."""
            return scale * values.log()

        assert (scaled_log.__name__, scaled_log.__doc__) == ("scaled_log", "Documented.")
        assert scaled_log(batch(0), scale=2).isinf().any()
        assert fault_of(lambda: scaled_log(batch(-1))).op == "log"
        assert fault_of(lambda: scaled_log(batch(torch.nan))).tensor == "values"

    def test_a_training_step_that_returns_its_loss_is_reported_once(self):
        model, faults = Model(), []

        @guarded.detect_anomaly(on_fault=faults.append)
        def step(x):
            loss = model(x)
            loss.backward()
            return loss.detach()

        step(batch(-1))
        assert len(faults) == 1

    def test_a_generator_is_watched_only_while_it_runs(self):
        @guarded.detect_anomaly()
        def results():
            yield Root()(GOOD)
            yield Root()(batch(-1))

        generator = results()
        next(generator)
        assert not _get_current_dispatch_mode_stack()
        assert fault_of(lambda: next(generator)).op == "sqrt"


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
@pytest.mark.parametrize("order", [1, -1])
def test_beside_the_anomaly_mode_of_torch(order, caplog):
    @contextlib.contextmanager
    def both():
        first, second = [guarded.detect_anomaly, torch.autograd.detect_anomaly][::order]
        with first(), second():
            yield

    weight = torch.zeros(2, requires_grad=True)
    with both():
        Model()(GOOD).backward()
        assert fault_of(lambda: weight.sqrt().sum().backward()).kind == "inf"  # unseen by torch
    with pytest.raises(RuntimeError, match="returned nan values") as caught, both():
        Model()(batch(0)).backward()
    assert "backward pass of `sqrt`" in "".join(getattr(caught.value, "__notes__", [caplog.text]))
    assert not torch.is_anomaly_enabled()


class TestOptions:
    def test_ignore(self):
        with guarded.detect_anomaly(ignore="root"):
            Model()(batch(-1)).backward()
        with guarded.detect_anomaly(ignore="head"):
            assert fault_of(lambda: Model()(batch(-1)).backward()).module == "root"

    def test_with_a_warning_a_protected_optimizer_skips(self):
        model = Model()
        optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1))
        with guarded.detect_anomaly(on_fault="warn"):
            with pytest.warns(RuntimeWarning, match="backward pass of `sqrt`"):
                model(batch(0)).backward()
            optimizer.step()
        assert torch.equal(model.gain, torch.ones(4))

    def test_overflow_is_left_to_a_real_scaler(self, caplog):
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with guarded.detect_anomaly():
            for _ in range(3):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(GOOD).float().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 65536 / 8
        assert not caplog.text

    def test_float16_alone_is_no_sign_of_a_scaler(self):
        model, x = Model().half(), batch(0).half()
        with guarded.detect_anomaly():
            assert fault_of(lambda: model(x).backward()).op == "sqrt"
        with guarded.detect_anomaly():
            loss = torch.amp.GradScaler("cpu", enabled=False).scale(model(x))
            assert fault_of(loss.backward).op == "sqrt"

    @pytest.mark.parametrize("told", [False, True])
    def test_a_gradient_that_no_scaler_can_cure(self, told):
        model, x, faults = Model().half(), batch(0).half(), []
        scaler = torch.amp.GradScaler("cpu", 2.0, enabled=not told)
        for _ in range(31):
            assert not faults
            model.zero_grad()
            with guarded.detect_anomaly(on_fault=faults.append, loss_scaling=told or None):
                scaler.scale(model(x)).backward()
        assert faults[0].op == "sqrt"

    def test_uninitialised_memory(self):
        def leaky(x):
            scratch = torch.empty_like(x)
            scratch[0] = x[0]
            return scratch + x

        assert torch.equal(guarded.detect_anomaly(uninitialised="zero")(leaky)(GOOD)[1], GOOD[1])
        fault = fault_of(lambda: guarded.detect_anomaly(uninitialised="nan")(leaky)(GOOD))
        assert (fault.op, source_of(fault)) == ("empty", "scratch = torch.empty_like(x)")

    @pytest.mark.parametrize(
        ("call", "error", "message"),
        [
            (lambda: guarded.detect_anomaly(on_fault="skip"), ValueError, "on_fault must be"),
            (lambda: guarded.detect_anomaly(print), TypeError, r"@guarded.detect_anomaly\(\)"),
            (lambda: guarded.detect_anomaly()(Model), TypeError, "decorates functions"),
        ],
    )
    def test_bad_input(self, call, error, message):
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_on_a_gpu(value, phase):
    model = Model().cuda()
    with guarded.detect_anomaly():
        model(GOOD.cuda()).backward()
        fault = fault_of(lambda: model(batch(value).cuda()).backward())
    assert (fault.phase, fault.module, source_of(fault)) == (phase, "root", "return torch.sqrt(x)")
