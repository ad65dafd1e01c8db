"""What goes back, for which optimizers, and what it takes."""

import copy
import math
import weakref

import pytest
import torch
from rewound import Run, assert_same
from torch import nn

import guarded
from guarded.state import host


class Counting(torch.optim.Optimizer):
    """It keeps numbers and a list in its state, a count in its group, and replaces its tensors."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["n"] = state.get("n", 0) + 1
                state["last"] = [*state.get("last", []), weight.grad.clone()][-1 - state["n"] % 3 :]
                weight -= group["lr"] * state["last"][-1]


def several(parameters):
    first, *others = parameters
    return [torch.optim.SGD([first], 0.05, momentum=0.9), torch.optim.AdamW(others, 0.02)]


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05),
    "fused": lambda weights: torch.optim.AdamW(weights, 0.02, fused=True),
    "tensor_lr": lambda weights: torch.optim.Adam(weights, torch.tensor(0.02)),
    "traced": lambda weights: torch.optim.RMSprop(weights, 0.005, momentum=0.5),
    "foreign": Counting,
}


@pytest.mark.filterwarnings("ignore:guarded.protect. the host waits")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_kind_of_optimizer_goes_back_whole(late, name):
    run = late(make=OPTIMIZERS[name]).steps(50).spoil().until_a_rewind()
    to = 40
    assert_same(run.state(), run.history[to])
    assert run.bare.param_groups[0].get("k", to) == to
    assert run.steps(30).level() < 0.3


def test_a_list_of_optimizers_goes_back_as_one(late):
    run = late(make=several)
    run.bare = run.optimizer
    run.steps(50).spoil().until_a_rewind()
    assert_same(run.state(), run.history[40])


def test_an_optimizer_with_a_closure_goes_back():
    weight = nn.Parameter(torch.ones(3))
    bare = torch.optim.LBFGS([weight], 0.01, max_iter=2, history_size=50)
    optimizer = guarded.protect(bare, rewind=guarded.Rewind(every=10))

    def closure():
        optimizer.zero_grad()
        loss = guarded.probe_loss((weight * torch.arange(3.0)).cosh().sum())
        loss.backward()
        return loss

    states = []
    for step in range(20):
        states.append(copy.deepcopy([weight, bare.state[weight]]))
        weight.data[1] *= math.nan if step == 19 else 1
        optimizer.step(closure)
    assert_same([weight, bare.state[weight]], states[10])


def test_state_that_is_newer_than_the_snapshot_goes_and_comes_back(late):
    run = late()
    run.model.body.requires_grad_(False)
    run.steps(60).shift = 5.0
    run.model.body.requires_grad_(True)
    run.until_a_rewind()
    assert run.model.body.weight not in run.bare.state
    run.steps(6)
    assert run.bare.state[run.model.body.weight]["step"] > 10


def test_a_group_that_is_added_later_goes_back_too(late):
    run = late(make=lambda weights: torch.optim.Adam(list(weights)[:-2], 0.02)).steps(52)
    before = run.weight().clone()
    run.optimizer.add_param_group({"params": run.model.head.parameters()})
    run.model.zero_grad()
    assert_same(run.steps(2).spoil().until_a_rewind().weight(), before)


def test_an_ema_goes_back_with_the_model(late):
    ema = torch.optim.swa_utils.AveragedModel(Run(rewind=False).model, use_buffers=True)
    run = late(rewind=guarded.Rewind(every=10, also=ema))
    run.steps(50, lambda: ema.update_parameters(run.model)).spoil()
    run.steps(20, lambda: ema.update_parameters(run.model))
    assert all(weight.isfinite().all() for weight in ema.parameters())
    assert ema.n_averaged < 60


def test_a_skip_after_a_rewind_keeps_the_buffers_that_came_back(late):
    run = late().steps(50).flip().until_a_rewind()
    good, run.scale = run.state(), math.nan
    assert_same(run.steps(1).state(), good)


def test_the_loss_scale_comes_back(clock):
    scaler, weight = torch.amp.GradScaler("cpu"), nn.Parameter(torch.ones(2))
    optimizer = guarded.protect(torch.optim.SGD([weight]), scaler=scaler, rewind=guarded.Rewind(5))
    for step in range(50):
        weight.data *= 1e30 if step == 20 else 1
        optimizer.zero_grad()
        scaler.scale(guarded.probe_loss(weight.square().sum())).backward()
        scaler.step(optimizer)
        scaler.update()
        clock.tick()
    assert (optimizer.stats.rewinds, scaler.get_scale()) == (1, 2**16)


def test_loading_a_checkpoint_drops_the_snapshots_of_the_run_before(late):
    run = late().steps(50)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    with pytest.raises(guarded.NonFiniteError):
        run.spoil().steps(20)


def test_snapshots_keep_no_tensor_alive(late):
    run = late(make=Counting)
    with pytest.warns(RuntimeWarning, match="the host waits"):
        run.steps(10)
    old = weakref.ref(run.bare.state[run.model.head.bias]["last"][-1])
    run.steps(5)
    assert old() is None


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    (tmp_path / "meminfo").write_text("MemTotal:  8388608 kB\nMemAvailable:  4194304 kB\n")
    return tmp_path


def test_too_little_memory_is_refused_at_once_with_the_size(machine, monkeypatch):
    def protect(gibibytes):
        weight = nn.Parameter(torch.empty(gibibytes * 2**28, device="meta"))
        guarded.protect(torch.optim.SGD([weight]), rewind=True)

    protect(1)
    with pytest.raises(MemoryError, match=r"at least 6\.00 GiB .* room for 4\.00 GiB"):
        protect(2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(MemoryError, match=r"room for 1\.00 GiB"):
        protect(1)


def test_the_state_counts_from_the_first_step_and_so_does_a_containers_limit(machine):
    (machine / "memory.max").write_text(f"{2**30 + 2000}\n")
    (machine / "memory.stat").write_text(f"anon {2**30}\nanon_thp 0\n")
    run = Run()
    with pytest.raises(MemoryError, match="rewind needs 0"):
        run.steps(1)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"every": 0}, ValueError, "every must be"),
        ({"every": 2.5}, ValueError, "every must be"),
        ({"attempts": -1}, ValueError, "attempts must be"),
        ({"also": [3]}, TypeError, "modules and tensors, not int"),
        ({"also": object()}, TypeError, "not object"),
        ({"path": "."}, ValueError, "is a folder"),
        ({"path": ""}, ValueError, "path of a file"),
        ({"path": __file__ + "/good.pt"}, ValueError, "cannot write"),
    ],
)
def test_bad_options_name_their_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        guarded.Rewind(**options)


def test_a_number_is_no_choice_of_rewind():
    with pytest.raises(TypeError, match=r"True, False or guarded\.Rewind"):
        Run(rewind=100)
