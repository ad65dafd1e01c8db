"""The backend as torch.compile meets it, and what it says to bad input."""

import os
import subprocess
import sys

import pytest
import torch
from support import INNERS, compiled, fault_of, source_of
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import guarded
from guarded.options import LEVELS

EAGER = {"guarded.inner": "aot_eager"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(4, 4), nn.Dropout(0.25)

    def forward(self, x, weight):
        return torch.sqrt(self.drop(self.layer(x)).square().sum() * weight)


def step(model, weight=1.0, rows=8):
    loss = model(torch.randn(rows, 4), torch.tensor(weight))
    loss.backward()
    return loss.detach()


def assert_guarded(model):
    step(model)
    for weight, phase in ((-1.0, "forward"), (0.0, "backward")):
        fault = fault_of(lambda: step(model, weight))  # noqa: B023
        assert (fault.phase, fault.op, fault.exact) == (phase, "sqrt", True)
        assert "torch.sqrt" in source_of(fault)


def test_the_name_is_found_with_no_import_and_a_missing_compiler_is_explained(tmp_path):
    script = """
import sys, torch
assert "guarded" not in sys.modules
x = -torch.ones(2)
for options in ({"guarded.inner": "aot_eager"}, None):
    try:
        torch.compile(lambda x: x.log(), backend="guarded", options=options)(x)
    except RuntimeError as error:
        print(type(error).__name__, error)
"""
    environment = {
        **os.environ,
        "CXX": "no-such-compiler",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
    }
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    fault, _, failure = done.stdout.partition("BackendCompilerFailed")
    assert fault.startswith("NonFiniteError NaN born in the forward pass of `log`")
    assert "no working C++ compiler" in failure
    assert "'guarded.inner': 'aot_eager'" in failure
    assert len(failure) < 600


@pytest.mark.parametrize(
    "arguments",
    [
        {"fullgraph": True, "options": EAGER},
        {"dynamic": True, "options": EAGER},
        *({"options": {**EAGER, "guarded.level": level}} for level in LEVELS),
        {"mode": "reduce-overhead"},
    ],
    ids=str,
)
def test_the_arguments_of_torch_compile_are_taken(arguments):
    assert_guarded(torch.compile(Net(), backend="guarded", **arguments))


def test_a_module_compiles_itself():
    model = Net()
    model.compile(backend="guarded", options=EAGER)
    assert_guarded(model)


def test_dynamic_shapes_need_one_graph():
    counters.clear()
    model = torch.compile(Net(), backend="guarded", dynamic=True, options=EAGER)
    for rows in (5, 6, 9):
        step(model, rows=rows)
    assert fault_of(lambda: step(model, 0.0, rows=11)).exact
    assert counters["stats"]["unique_graphs"] == 1


def test_other_options_reach_inductor_in_both_directions():
    graphs = []
    options = {"post_grad_custom_post_pass": graphs.append, "guarded.level": "standard"}
    assert_guarded(torch.compile(Net(), backend="guarded", options=options))
    assert len(graphs) == 2


def test_options_override_those_of_the_backend():
    faults = []
    backend = guarded.backend(inner="aot_eager", on_fault="raise")
    step(torch.compile(Net(), backend=backend, options={"guarded.on_fault": faults.append}), -1.0)
    assert [fault.op for fault in faults] == ["sqrt"]


def test_blocks_with_equal_backends_share_a_graph():
    counters.clear()
    for _ in range(3):
        step(compiled(Net(), level="ops"))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("inner", INNERS)
def test_results_gradients_and_random_streams_are_those_of_the_inner_backend(inner):
    def train(backend):
        torch.manual_seed(0)
        model, saved = Net(), []

        def pack(tensor):
            saved.append((tensor.shape, tensor.dtype))
            return tensor

        function = torch.compile(model, backend=backend)
        losses = [step(function) for _ in range(2)]
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            losses.append(step(function))
        return (losses, [p.grad for p in model.parameters()], torch.get_rng_state()), saved

    ours, theirs = train(guarded.backend(inner=inner)), train(inner)
    torch.testing.assert_close(ours[0], theirs[0])
    assert ours[1] == theirs[1] != []


def test_a_graph_that_holds_its_own_parameters_is_guarded():
    gm, inputs = torch.fx.symbolic_trace(Net()), [torch.randn(8, 4), torch.tensor(0.0)]
    output = gm.graph.output_node()
    output.args = ((output.args[0],),)
    gm.recompile()
    function = guarded.backend(inner="aot_eager")(gm, inputs)
    fault = fault_of(lambda: function(*inputs)[0].backward())
    assert fault.phase == "backward"
    assert "layer." in dict(fault.details)["reached"]


def test_probed_graphs_are_written_to_the_dump_folder(tmp_path):
    step(compiled(Net(), dump_dir=tmp_path / "graphs"))
    texts = {path.stem.rpartition("_")[2]: path.read_text() for path in tmp_path.rglob("*.py")}
    assert set(texts) == {"forward", "backward"}
    assert "(result)" in texts["forward"]
    assert texts["backward"].count("(gradient)") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levle": "ops"}, "unknown guarded option 'levle'; choose from level"),
        ({"level": "all"}, "level must be one of 'ends', 'standard', 'ops'"),
        ({"inner": "eagre"}, "inner must be one of"),
        ({"on_fault": "skip"}, "guarded.protect"),
        ({"replay_bytes": -1}, "replay_bytes must be"),
        ({"ignore": [1]}, "ignore must hold"),
        ({"dump_dir": __file__}, "is a file"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        guarded.backend(**options)
    prefixed = {f"guarded.{name}": value for name, value in options.items()}
    with pytest.raises(BackendCompilerFailed, match=message):
        step(torch.compile(Net(), backend="guarded", options=prefixed))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"level": "ops"}}, "write 'guarded.level'"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"mode": "fastest"}, "fastest"),
        ({"options": {**EAGER, "max_autotune": True}}, "for Inductor, not for aot_eager"),
    ],
)
def test_a_bad_argument_of_torch_compile_is_named(arguments, message):
    with pytest.raises(BackendCompilerFailed, match=message) as caught:
        step(torch.compile(Net(), backend="guarded", **arguments))
    assert len(str(caught.value)) < 600


def test_a_graph_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match=r"needs a torch\.fx\.GraphModule, not Net"):
        guarded.backend()(Net(), [])


def test_the_factory_in_place_of_a_backend_is_explained():
    with pytest.raises(BackendCompilerFailed, match=r"backend=guarded\.backend\(\)"):
        step(torch.compile(Net(), backend=guarded.backend))
