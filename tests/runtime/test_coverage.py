"""What ran probed, what ran eagerly, and the warnings that come unasked."""

import copy
import functools
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from support import compiled
from torch import nn

import guarded

BACKEND = guarded.backend(inner="aot_eager")
X = torch.ones(2, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.skip = nn.Linear(4, 4), nn.Tanh(), nn.Identity()

    def forward(self, x):
        return self.skip(x) + self.act(self.linear(x))


class Opaque(nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        return x.sin()


class Net(nn.Module):
    def __init__(self, blocks=2, middle=nn.Identity):
        super().__init__()
        self.embed, self.middle = nn.Linear(4, 4), middle()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        x = self.middle(self.embed(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x).mean()

    def generate(self, x):
        return self(x)

    def sample(self, x):
        return self(x)


def said_by(action):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        action()
        guarded.check()
    return [str(warning.message) for warning in said if "guarded" in str(warning.message)]


def train(call, steps=3):
    return said_by(lambda: [call(X).backward() for _ in range(steps)])


def test_nothing_has_run():
    seen = guarded.coverage()
    assert (seen.probed, seen.eager, str(seen)) == ((), (), "no module has run in a guarded graph")


@pytest.mark.parametrize("how", ["wrapper", "in place", "forward", "function"])
def test_a_model_in_one_graph_is_all_probed(how):
    model = call = Net()
    if how == "wrapper":
        call = compiled(model)
    elif how == "in place":
        model.compile(backend=BACKEND)
    elif how == "forward":
        model.forward = compiled(model.forward)
    else:
        call = compiled(lambda x: model(x) * 2)
    assert train(call) == []
    seen = guarded.coverage()
    assert {"", "embed", "blocks.0", "blocks.1.act", "head"} <= set(seen.probed)
    assert "spare" not in seen.probed
    assert seen.eager == ()


@pytest.mark.parametrize("gradients", [True, False])
def test_blocks_compiled_one_by_one(gradients):
    model = Net()
    del model.spare
    for block in model.blocks:
        block.compile(backend=BACKEND)
    with torch.set_grad_enabled(gradients):
        assert (train(model) if gradients else said_by(lambda: model(X))) == []
    seen = guarded.coverage()
    assert seen.eager == ("embed", "middle", "head")
    assert seen.probed == tuple(
        f"blocks.{n}{part}" for n in "01" for part in ("", ".linear", ".act", ".skip")
    )
    assert "embed, middle, head: it is outside the compiled modules; compile it" in str(seen)


def test_a_disabled_module_is_eager_and_an_unused_one_is_neither():
    model = Net(middle=Opaque)
    assert train(compiled(model)) == []
    seen = guarded.coverage()
    assert seen.eager == ("middle",)
    assert {"embed", "blocks.1.linear", "head"} <= set(seen.probed)
    assert "middle: torch.compiler.disable" in str(seen)
    assert "test_coverage.py:" in str(seen)


def test_one_warning_when_most_of_a_model_is_eager():
    model = Net(blocks=4)
    model.blocks[0].compile(backend=BACKEND)
    [said] = train(model)
    assert "most of Net is not probed" in said
    assert "compile it too" in said


def test_a_model_of_torchs_modules_inside_ddp(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1), nn.Flatten(0))
        wrapped = compiled(nn.parallel.DistributedDataParallel(model))
        [said] = train(lambda x: wrapped(x).sum())
        assert "wrap the result in DDP" in said
        assert guarded.coverage().eager == ("", "0", "1", "2")
        guarded.reset()
        cured = nn.parallel.DistributedDataParallel(compiled(copy.deepcopy(model)))
        assert train(lambda x: cured(x).sum()) == []
        assert (guarded.coverage().probed, guarded.coverage().eager) == (("", "0", "1", "2"), ())
    finally:
        dist.destroy_process_group()


def test_generate_on_the_wrapper_warns_once_and_its_cure_works():
    model = Net()
    wrapper = compiled(model)
    [said] = said_by(lambda: [wrapper.generate(X), wrapper.generate(X)])
    assert "model.forward = torch.compile" in said
    assert "head" in guarded.coverage().eager
    assert torch.equal(pickle.loads(pickle.dumps(model)).generate(X), wrapper.generate(X))
    guarded.reset()
    model.forward = compiled(model.forward)
    assert said_by(lambda: compiled(model).generate(X)) == []
    assert "head" in guarded.coverage().probed


@pytest.mark.filterwarnings("error:guarded")
@torch.no_grad()
def test_an_encoder_that_runs_ahead_of_its_compiled_model_is_no_reason_to_warn():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(2, 2)
            self.decoder = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))

        def forward(self, encoded):
            return self.decoder(encoded)

    guarded.register(model := Translator())
    model.forward, model.encoder.forward = compiled(model.forward), compiled(model.encoder.forward)
    model(model.encoder(torch.ones(2)))
    guarded.check()
    assert not guarded.coverage().eager


def test_a_compiled_model_that_is_never_called():
    model = Net()
    compiled(model)
    [said] = train(model)
    assert "nothing was guarded" in said
    assert train(model) == []


def test_a_variable_that_turns_torch_compile_off(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    code = "import torch; torch.compile(torch.log, backend='guarded')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.count("guarded: TORCHDYNAMO_DISABLE=1 turns torch.compile off") == 1


def test_a_lazy_device():

    code = """
import torch, torch._lazy.ts_backend, guarded
torch._lazy.ts_backend.init()
torch.compile(lambda x: x.log(), backend="guarded")(torch.ones(2, device="lazy"))
"""
    assert (
        "guarded.instrument"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_another_method_that_runs_the_model_warns_also_after_training():
    wrapper = compiled(Net())
    assert train(wrapper) == []
    [said] = said_by(lambda: [wrapper.sample(X), wrapper.sample(X)])
    assert "model.sample = torch.compile(model.sample" in said


@pytest.mark.parametrize("name", ["generate", "sample"])
def test_such_a_method_can_be_compiled_through_the_wrapper(name):
    wrapper = compiled(Net())
    setattr(wrapper, name, compiled(getattr(wrapper, name)))
    assert said_by(lambda: [getattr(wrapper, name)(X) for _ in range(2)]) == []
    assert "head" in guarded.coverage().probed


@pytest.mark.skipif(torch.__version__ < "2.13", reason="see Versions in docs/limits.md")
def test_a_whole_step_that_runs_eagerly_and_returns_a_number():
    model = nn.Linear(4, 1)

    def step(batches):
        total = 0.0
        for x in batches:
            torch._dynamo.graph_break()
            total += model(x).sum().item()
        return total

    [said] = said_by(lambda: compiled(step)([X, X]))
    assert "ran eagerly" in said


def test_switches_that_keep_a_call_from_being_compiled():
    with torch._dynamo.config.patch(disable=True):
        [said] = train(compiled(Net()))
    assert "torch._dynamo.config.disable" in said
    torch.compiler.reset()
    wrapper = compiled(Net())
    wrapper(X)
    with torch.compiler.set_stance("eager_on_recompile"):
        [said] = said_by(lambda: wrapper(X[:1]))
    assert "eager_on_recompile" in said


def test_a_recurrent_layer_is_not_mistaken_for_a_model_in_ddp():
    [said] = said_by(lambda: compiled(nn.LSTM(4, 2))(X))
    assert "recurrent layers" in said


@pytest.mark.skipif(torch.__version__ < "2.13", reason="see Versions in docs/limits.md")
def test_a_compiled_function_with_nothing_to_compute_is_no_reason_to_warn():
    torch._dynamo.utils.counters.clear()
    assert said_by(lambda: compiled(lambda step: step / 10)(3)) == []
    assert said_by(lambda: compiled(lambda x, step: x.mul_(2) if step else None)(X, 0)) == []


def test_encode_warns_for_tensors_and_not_for_text():
    class Coder(Net):
        def encode(self, x):
            return list(x.encode()) if isinstance(x, str) else self.embed(x)

    for given, count in (("text", 0), (X, 1)):
        assert train(wrapper := compiled(Coder())) == []
        assert len(said_by(functools.partial(wrapper.encode, given))) == count
