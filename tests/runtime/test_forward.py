"""Which values of a forward matter, where its faults are raised, and how steps are counted."""

import dataclasses
import math
import sys
import threading

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn

import guarded
from guarded.testing import held_back

GOOD, BAD = torch.ones(3), -torch.ones(3)

sees_results = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch does not show what a compiled call returns"
)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return torch.sqrt(x * self.weight).sum()


def test_a_non_finite_loss_is_a_fault_even_without_a_backward(delivery):
    model = compiled(Root())
    fault = fault_of(lambda: model(BAD))
    assert (fault.phase, fault.kind, fault.op, fault.exact) == ("forward", "nan", "sqrt", True)


def test_an_infinite_loss_with_finite_gradients_is_a_fault(delivery):
    weight = torch.ones(3, requires_grad=True)
    loss = compiled(lambda x: weight.sum() + x.log().sum())
    fault = fault_of(lambda: loss(torch.zeros(3)).backward())
    assert (fault.kind, fault.op) == ("inf", "log")
    assert weight.grad.isfinite().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_a_nan_result_is_a_fault_and_an_inf_is_not(delivery, mode):
    log = compiled(lambda x: x.log())
    with mode():
        assert log(torch.zeros(3)).isinf().all()
        guarded.check()
        fault = fault_of(lambda: log(-torch.ones(3)))
    assert (fault.op, fault.exact) == ("log", True)


@dataclasses.dataclass
class Result:
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "pack", [lambda y: (1, [y]), lambda y: {"a": {"b": y}, "c": None}, Result, Plain]
)
def test_a_result_is_found_inside_what_is_returned(delivery, pack):
    function = compiled(lambda x: pack(x.log()))
    function(GOOD)
    assert fault_of(lambda: function(BAD)).op == "log"


def test_an_argument_that_holds_itself_is_accepted():
    loop = []
    loop.append(loop)
    assert torch.equal(compiled(lambda x, _: x * 2)(GOOD, loop), GOOD * 2)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_what_only_crosses_a_graph_break_is_no_fault(delivery, requires_grad):
    def function(x, labels):
        logs = labels.log()
        torch._dynamo.graph_break()
        return (x * logs.nan_to_num()).sum()

    loss = compiled(function)(torch.ones(3, requires_grad=requires_grad), BAD)
    if requires_grad:
        loss.backward()
    guarded.check()
    assert loss == 0


def test_a_result_from_before_the_last_graph_break_is_a_fault(delivery):
    def function(x):
        logs = x.log()
        torch._dynamo.graph_break()
        return logs, x + 1

    assert fault_of(lambda: compiled(function)(BAD)).op == "log"


def test_a_result_that_a_later_graph_also_reads_is_a_fault(delivery):
    def function(x):
        logs = x.log()
        torch._dynamo.graph_break()
        return logs, logs.isnan()

    assert fault_of(lambda: compiled(function)(BAD)).op == "log"


@sees_results
def test_a_result_that_eager_code_made_is_a_fault(delivery):
    eager_log = torch.compiler.disable(lambda x: x.log())
    function = compiled(lambda x: eager_log(x * 2))
    function(GOOD)
    assert fault_of(lambda: function(BAD)).phase == "outside"


@sees_results
def test_a_value_that_is_stored_but_not_returned_is_no_fault(delivery):
    class Stores(nn.Module):
        def forward(self, x):
            self.logs = x.log()
            return x + 1

    model = Stores()
    compiled(model)(BAD)
    guarded.check()
    assert model.logs.isnan().all()


def test_a_non_finite_output_with_gradients_is_no_fault_until_it_matters(delivery):
    weight = torch.ones(3, requires_grad=True)
    logits = compiled(lambda x: (x * weight).masked_fill(x < 0, -math.inf))
    logits(torch.tensor([1.0, -1.0, 2.0])).log_softmax(0)[0].backward()
    guarded.check()
    assert weight.grad.isfinite().all()


def test_an_updated_buffer_is_a_fault_unless_it_is_ignored(delivery):
    class Tracks(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.log()
            return x * 2

    compiled(Tracks(), ignore="total")(BAD)
    guarded.check()
    fault = fault_of(lambda: compiled(Tracks())(BAD))
    assert (fault.op, dict(fault.details)["reached"]) == ("log", "the buffer total")


def test_an_ignored_module_raises_nothing_and_its_neighbour_does(delivery):
    model = nn.ModuleDict({"quiet": Root(), "loud": Root()})

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = model

        def forward(self, x, y):
            return self.parts["quiet"](x) + self.parts["loud"](y)

    both = compiled(Both(), ignore="parts.quiet")
    both(BAD, GOOD).backward()
    guarded.check()
    assert fault_of(lambda: both(GOOD, BAD).backward()).module == "parts.loud"


def test_a_loss_is_returned_and_its_fault_raised_at_the_end_of_the_backward():
    model = Root()
    loss = compiled(model)(BAD)
    with pytest.raises(guarded.NonFiniteError):
        loss.backward()
    assert model.weight.grad is not None


def test_a_gradient_free_call_raises_at_its_end():
    with pytest.raises(guarded.NonFiniteError):
        compiled(lambda x: x.log())(BAD)


def test_a_late_fault_is_raised_at_the_first_forward_after_it_arrives():
    model = compiled(Root())
    with held_back(3) as clock:
        for x in (GOOD, BAD, GOOD, GOOD):
            model(x).backward()
            clock.tick()
        with pytest.raises(guarded.NonFiniteError) as caught:
            model(GOOD)
        assert clock.waits == 0
    assert (caught.value.fault.step, caught.value.fault.exact) == (1, True)


def test_each_faulty_step_is_reported_once_and_in_order(delivery):
    faults = []
    model = compiled(Root(), on_fault=faults.append)
    for x in (GOOD, BAD, GOOD, BAD * 0, BAD):
        model(x).backward()
    guarded.check()
    assert [(f.step, f.phase) for f in faults] == [(1, "forward"), (3, "backward"), (4, "forward")]


def test_warn_does_not_stop_training(delivery):
    model = compiled(Root(), on_fault="warn")
    with pytest.warns(RuntimeWarning, match="NaN born in the forward pass of `sqrt`"):  # noqa: PT031
        model(BAD).backward()
        guarded.check()


def test_blocks_compiled_one_by_one_are_one_step_with_no_safe_point_between():
    model = nn.Sequential(*map(compiled, [*(nn.Linear(3, 3) for _ in range(3)), Root()]))
    nn.init.constant_(model[2].bias, 100.0)
    for _ in range(2):
        model(GOOD).backward()
    nn.init.constant_(model[2].bias, -100.0)
    fault = fault_of(lambda: model(GOOD).backward())
    assert (fault.module, fault.step) == ("3", 2)


def test_forwards_that_are_dropped_without_a_backward_end_their_steps():
    weight = torch.ones(3, requires_grad=True)
    function = compiled(lambda x: torch.sqrt(x * weight))
    for _ in range(3):
        function(GOOD)
    assert fault_of(lambda: function(BAD).sum().backward()).step == 3


def test_reset_forgets_what_is_pending_and_counts_from_zero(delivery):
    model = compiled(Root())
    model(GOOD).backward()
    model(BAD)
    guarded.reset()
    guarded.check()
    assert fault_of(lambda: model(BAD)).step == 0


def test_training_goes_on_after_a_caught_fault(delivery):
    model = Root()
    function, optimizer = compiled(model), torch.optim.SGD(model.parameters(), lr=0.1)
    fault_of(lambda: function(BAD).backward())
    for _ in range(3):
        optimizer.zero_grad()
        function(GOOD).backward()
        optimizer.step()
    guarded.check()
    assert (model.weight < 1).all()
    assert fault_of(lambda: function(BAD).backward()).step == 3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_between_two_graphs_leaves_the_guard_on(delivery, error):
    @torch.compiler.disable
    def maybe_fail(fails):
        if fails:
            raise error

    def function(x, fails):
        y = x.log()
        maybe_fail(fails)
        return y * 2

    function = compiled(function)
    with pytest.raises(error):
        function(BAD, True)
    guarded.check()
    assert fault_of(lambda: function(BAD, False)).op == "log"


def test_a_call_whose_end_was_interrupted_does_not_swallow_later_ones():
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_end_compiled_call":
            raise KeyboardInterrupt  # which also takes this profiler off

    log = compiled(lambda x: x.log())
    log(GOOD)
    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        log(GOOD)
    assert fault_of(lambda: log(BAD)).op == "log"


def test_a_call_inside_an_except_block_is_guarded():
    log = compiled(lambda x: x.log())
    try:
        raise ValueError
    except ValueError:
        assert fault_of(lambda: log(BAD)).op == "log"


def test_a_fault_is_raised_in_the_thread_that_made_it():
    model, caught = compiled(Root()), {}
    model(GOOD).backward()
    together = threading.Barrier(2)

    def train(name, x):
        together.wait()
        for _ in range(20):
            try:
                model(x).backward()
            except guarded.NonFiniteError as error:
                caught.setdefault(name, []).append(source_of(error.fault))

    threads = [threading.Thread(target=train, args=a) for a in (("good", GOOD), ("bad", BAD))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert caught == {"bad": ["return torch.sqrt(x * self.weight).sum()"] * 20}


@pytest.mark.parametrize("cause", ["vmap", "recompile limit"])
def test_a_function_that_has_stopped_being_compiled_is_warned_of(cause):
    function = compiled(lambda x: x.sqrt() * 2)
    function(GOOD)
    call = torch.func.vmap(function) if cause == "vmap" else function
    limit = torch._dynamo.config.patch(recompile_limit=1 if cause != "vmap" else 8)
    with limit, pytest.warns(RuntimeWarning, match="this call was not guarded"):
        call(torch.ones(2, 3))


@sees_results
@pytest.mark.filterwarnings("error:guarded")
def test_a_call_that_computes_nothing_or_is_told_to_run_eagerly_is_not_warned_of():
    function = compiled(lambda x, active: x.sqrt() if active else x)
    function(GOOD, True)
    assert function(GOOD, False) is GOOD
    with torch.compiler.set_stance("force_eager"):
        function(GOOD, True)
    other = torch.compile(lambda x: x.sqrt(), backend="eager")
    with guarded.detect_anomaly():
        other(GOOD)
    other(GOOD)
