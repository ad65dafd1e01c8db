"""Backends that we did not write, inside the guard."""

import copy
import dataclasses
import importlib.util
import math
import sys

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import guarded

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|inline_inbuilt|boxed)")


@pytest.fixture(params=["eager", "cudagraphs", "ts", "aot_ts", "openvino"])
def inner(request, monkeypatch):
    if request.param == "openvino":
        if importlib.util.find_spec("openvino") is None:
            pytest.skip("needs openvino")
        monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # so that it sends nothing
    return request.param


def guard(model, inner, dynamic=None, **options):
    # On a processor with bfloat16, OpenVINO would compute in that.
    exact = {"config": {"INFERENCE_PRECISION_HINT": "f32"}} if inner == "openvino" else None
    backend = guarded.backend(inner=inner, **options)
    return torch.compile(model, backend=backend, options=exact, dynamic=dynamic)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 64, bias=False), nn.BatchNorm1d(64)
        self.last = nn.Linear(64, 2)

    def forward(self, x, weight):
        hidden = self.last(self.norm(self.first(x)).tanh())
        return torch.sqrt(hidden.square().sum() * weight)


def step(model, weight=1.0, rows=8):
    loss = model(torch.randn(rows, 4), torch.tensor(weight))
    loss.backward()
    return loss.detach()


def test_training_matches_eager_and_faults_are_blamed_exactly(inner):
    plain = Net()
    model = copy.deepcopy(plain)
    function, results = guard(model, inner), []
    for module, call in ((plain, plain), (model, function)):
        torch.manual_seed(1)
        step(call)
        # Two forwards before a backward, which adds to gradients that are there.
        first, second = (call(torch.randn(8, 4), torch.tensor(1.0)) for _ in range(2))
        (first + second).backward()
        results.append([first, [p.grad for p in module.parameters()], list(module.buffers())])
    guarded.check()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    for weight, phase in ((-1.0, "forward"), (0.0, "backward")):
        fault = fault_of(lambda: step(function, weight))  # noqa: B023
        assert (fault.phase, fault.op, fault.exact) == (phase, "sqrt", True)
        assert "torch.sqrt" in source_of(fault)


def test_one_nan_anywhere_in_a_result_is_found_and_a_mask_is_not(inner):
    function = guard(lambda x, mask: (x.log() + mask).softmax(0) * 0.5 + x.sqrt(), inner)
    mask = torch.zeros(300).index_fill(0, torch.arange(100), -math.inf)
    function(torch.ones(300), mask)
    guarded.check()
    root = guard(lambda x: x.sqrt(), inner)
    for place in (0, 17, 299):
        x = torch.arange(300.0).index_fill(0, torch.tensor(place), -1)
        assert fault_of(lambda: root(x)).op == "sqrt"  # noqa: B023


def test_a_gradient_whose_square_overflows_is_no_fault(inner):
    weight = nn.Parameter(torch.full((64,), 1e-20))
    guard(lambda x: (weight * x).sum(), inner)(torch.full((64,), 1e25)).backward()
    guarded.check()
    assert weight.grad[0] == pytest.approx(1e25)


def test_a_protected_optimizer_skips_with_late_verdicts_and_never_waits(inner):
    model = Net()
    function = guard(model, inner)
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()), 1.0, model=model)

    def train(weight):
        optimizer.zero_grad()
        step(function, weight)
        optimizer.step()

    train(1.0)
    with guarded.testing.held_back(2) as clock:
        for weight in (1.0, -1.0, 1.0, 1.0, 1.0):
            train(weight)
            clock.tick()
    assert clock.waits == 0
    guarded.check()
    assert optimizer.stats.skipped == 1
    assert all(value.isfinite().all() for value in model.state_dict().values())


@pytest.mark.parametrize("inner", ["eager", "cudagraphs", "aot_eager_decomp_partition"])
def test_dynamic_shapes_need_one_graph(inner):
    counters.clear()
    model = Net()
    function = guard(model, inner, dynamic=True)
    for rows in (5, 6, 9):
        x, weight = torch.randn(rows, 4), torch.tensor(1.0)
        loss = function(x, weight)
        loss.backward()
        torch.testing.assert_close(loss, model(x, weight))
    assert fault_of(lambda: step(function, 0.0, rows=11)).exact
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("inner", ["eager", "cudagraphs", "aot_eager_default_partitioner"])
def test_dropout_and_checkpoints_give_what_eager_code_gives(inner):
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())

    def forward(x):
        return torch.utils.checkpoint.checkpoint(block, block(x), use_reentrant=False).sum()

    def train(function):
        torch.manual_seed(0)
        loss = function(torch.ones(8, 4))
        return loss, torch.autograd.grad(loss, list(block.parameters())), torch.get_rng_state()

    torch.testing.assert_close(train(compiled(forward, inner)), train(forward))


def test_a_backend_that_traces_gets_real_inputs():
    function = compiled(lambda x: (x * 0.5).sqrt(), torch.jit.trace)
    assert function(torch.full((4,), 8.0)).tolist() == pytest.approx([2.0] * 4)
    assert fault_of(lambda: function(-torch.ones(4))).op == "sqrt"


def test_a_callable_gets_each_half_once_with_the_mode_and_options():
    @dataclasses.dataclass
    class Recorder:  # it cannot be hashed
        calls: list
        resets: int = 0

        def __call__(self, gm, example_inputs, **arguments):
            self.calls.append(arguments)
            return gm.forward

        def reset(self):
            self.resets += 1

    for arguments in ({}, {"mode": "fast"}, {"options": {"threads": 2}}):
        recorder = Recorder([])
        function = torch.compile(Net(), backend=guarded.backend(inner=recorder), **arguments)
        for _ in range(3):
            step(function)
        assert recorder.calls == [arguments] * 2
        torch.compiler.reset()
        assert recorder.resets == 1


def test_a_backend_made_with_aot_autograd_keeps_its_compilers_and_decompositions():
    seen = {}

    def compiler(name):
        return lambda gm, _: seen.setdefault(name, gm)

    table = {aten.tanh.default: lambda x: 2 * torch.sigmoid(2 * x) - 1}
    inner = aot_autograd(
        fw_compiler=compiler("forward"), bw_compiler=compiler("backward"), decompositions=table
    )
    assert fault_of(lambda: step(compiled(Net(), inner), 0.0)).op == "sqrt"
    assert list(seen) == ["forward", "backward"]
    assert "aten.sigmoid" in seen["forward"].code


def test_a_fault_under_a_callable_is_saved_and_replayed(tmp_path):
    function = compiled(Net(), lambda gm, _: gm, fault_dir=tmp_path)
    fault_of(lambda: step(function, -1.0))
    (path,) = tmp_path.glob("*.guarded")
    assert guarded.load_fault(path).replay().op == "sqrt"


def changing_outputs(change):
    return lambda gm, _: lambda *inputs: change(list(gm(*inputs)))


def replacing(target, stand_in):
    def backend(gm, _):
        for node in gm.graph.find_nodes(op="call_function", target=target):
            node.target = stand_in
        gm.recompile()
        return gm

    return backend


def finite_sum(x, *more):
    return torch.nansum(x, *more)


def assumes_finite(gm, _):
    class Finite(torch.fx.Interpreter):
        def call_function(self, *arguments):
            found = super().call_function(*arguments)
            return found.nan_to_num() if isinstance(found, torch.Tensor) else found

    return lambda *inputs: Finite(gm).run(*inputs)


def folds_at_compile_time(gm, example_inputs):
    constant = gm(*example_inputs)[-1]
    return lambda *inputs: (*gm(*inputs)[:-1], constant)


LOSE_PROBES = {
    "drops the verdict": changing_outputs(lambda outputs: outputs[:-1]),
    "returns None for it": changing_outputs(lambda outputs: [*outputs[:-1], None]),
    "zeroes it": changing_outputs(lambda outputs: [*outputs[:-1], torch.zeros_like(outputs[-1])]),
    "clamps Inf": changing_outputs(lambda outputs: [t.clamp(-3e38, 3e38) for t in outputs]),
    "sums past a NaN": replacing(aten.sum, finite_sum),
    "assumes finite values": assumes_finite,
    "folds it": folds_at_compile_time,
}


@pytest.mark.parametrize("name", LOSE_PROBES)
def test_a_backend_that_loses_the_probes_is_refused_at_every_healthy_call(name):
    function = compiled(lambda x: x.exp().sum(), LOSE_PROBES[name])
    with torch._dynamo.config.patch(suppress_errors=True):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="drops or folds the probes"):
                function(torch.ones(4, requires_grad=True))


def test_so_is_one_that_turns_the_readings_of_its_first_run_into_constants():
    first = {}
    inner = changing_outputs(lambda outputs: [*outputs[:-1], first.setdefault(0, outputs[-1])])
    root = compiled(lambda x: x.sqrt(), inner)
    root(torch.ones(4))
    with pytest.raises(RuntimeError, match="holds finite numbers read nan"):
        root(-torch.ones(4))


def test_so_is_one_that_loses_them_in_the_backward_only():
    inner = aot_autograd(fw_compiler=lambda gm, _: gm, bw_compiler=LOSE_PROBES["zeroes it"])
    with pytest.raises(RuntimeError, match="drops or folds the probes"):
        step(compiled(Net(), inner))


@pytest.mark.parametrize("inner", ["openvino"], indirect=True)
def test_so_is_openvino_in_float64_where_it_turns_an_inf_into_a_number(inner):
    with pytest.raises(RuntimeError, match=r"holds -inf read 3\.4"):
        guard(torch.exp, inner)(torch.ones(4, dtype=torch.float64))


def test_a_maximum_that_loses_a_nan_is_no_obstacle():
    def careless(x, *more):
        return torch.amax(x.masked_fill(x.isnan(), 0), *more)

    root = compiled(lambda x: x.sqrt(), replacing(aten.amax, careless))
    assert fault_of(lambda: root(torch.arange(-1.0, 9))).op == "sqrt"


def test_an_error_of_the_backend_reaches_the_user():
    def broken(gm, example_inputs):
        raise NotImplementedError("no kernel for tanh")

    with pytest.raises((NotImplementedError, BackendCompilerFailed), match="no kernel for tanh"):
        step(compiled(Net(), broken))


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ("inductr", "such as .*'inductor'.*not 'inductr'"),
        (None, "a backend's name or a callable"),
        ("guarded", "not guarded itself"),
        (guarded.backend(), "not guarded itself"),
    ],
)
def test_what_is_no_backend_is_refused_at_once(inner, message):
    with pytest.raises(ValueError, match=message):
        guarded.backend(inner=inner)
