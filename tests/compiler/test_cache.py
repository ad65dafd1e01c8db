"""A warm start is guarded, is not traced again, and never leaks to or from plain Inductor."""

import dataclasses

import pytest
import torch
from support import fault_of
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import guarded
from guarded.compiler import cache, pickling

SOURCE = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, x):
        return torch.sqrt(x * self.weight).sum()
"""


@pytest.fixture(scope="module", autouse=True)
def own_cache():
    with fresh_cache():
        yield


@pytest.fixture(autouse=True)
def no_entries():
    """Inductor's own entries stay, so that few kernels are compiled."""
    torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache.clear()


def start(backend="guarded", blank_lines=0, **arguments):
    """As a new process would. Also says whether AOTAutograd's cache served."""
    torch.compiler.reset()
    guarded.reset()
    counters.clear()
    scope = {"torch": torch, "__name__": __name__}
    exec(compile("\n" * blank_lines + SOURCE, "net.py", "exec"), scope)
    model = torch.compile(scope["Net"](), backend=backend, **arguments)
    loss = model(torch.full((3, 4), 4.0))
    loss.backward()
    assert loss.item() == pytest.approx(24)
    assert torch.equal(model.weight.grad, torch.full((4,), 3.0))
    return model, counters["aot_autograd"]["autograd_cache_hit"] == 1


def faults(model):
    return [fault_of(lambda: model(torch.full((3, 4), v)).backward()) for v in (-1.0, 0.0)]  # noqa: B023


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_warm_start_gives_the_reports_of_a_cold_one(dynamic):
    model, warm = start(dynamic=dynamic)
    cold = faults(model)
    assert not warm
    assert [(f.phase, f.line, f.exact) for f in cold] == [
        ("forward", 8, True),
        ("backward", 8, True),
    ]
    model, warm = start(dynamic=dynamic)
    assert warm
    assert faults(model) == cold


def test_plain_inductor_and_guarded_keep_apart_in_both_orders():
    assert not start("inductor")[1]
    model, warm = start()
    assert not warm
    assert len(faults(model)) == 2

    torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache.clear()
    start()
    for expected in (False, True):
        model, warm = start("inductor")
        assert warm == expected
        model(-torch.ones(3, 4)).backward()
        guarded.check()
    model, warm = start()
    assert warm
    assert len(faults(model)) == 2


def test_code_that_has_moved_is_blamed_at_its_new_line():
    start()
    model, warm = start(blank_lines=5)
    assert not warm
    assert [fault.line for fault in faults(model)] == [13, 13]


def test_the_options_that_choose_probes_are_in_the_key_and_the_others_still_apply():
    start()
    assert not start(options={"guarded.loss_scaling": False})[1]
    assert not start(options={"guarded.level": "ends"})[1]
    seen = []
    model, warm = start(options={"guarded.on_fault": seen.append, "guarded.replay_bytes": 0})
    model(-torch.ones(3, 4)).backward()
    assert warm
    assert [(fault.op, fault.exact) for fault in seen] == [("sqrt", False)]


def test_graphs_are_dumped_on_a_warm_start_too(tmp_path):
    for _ in range(2):
        start(options={"guarded.dump_dir": tmp_path})
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("broken", ["dumps", "loads"])
def test_an_entry_that_cannot_be_stored_or_read_means_a_cold_start(monkeypatch, broken):
    def fail(_):
        raise ValueError

    monkeypatch.setattr(pickling, broken, fail)
    monkeypatch.setattr(cache, "_own_source", lambda: broken)
    start()
    model, warm = start()
    assert not warm
    assert [dataclasses.astuple(f)[:3] for f in faults(model)] == [
        ("forward", "nan", "sqrt"),
        ("backward", "inf", "sqrt"),
    ]


def test_a_key_that_torch_ignores_is_an_error_not_an_unguarded_model(monkeypatch):
    with torch._functorch.config.patch(enable_remote_autograd_cache=False):
        start("inductor")
    monkeypatch.setattr(cache, "keyed", lambda *_: torch.enable_grad())
    with pytest.raises(RuntimeError, match="cannot guard this model"):
        start()


def test_a_warm_start_takes_both_halves_from_one_trace():
    def begin():
        torch.compiler.reset()
        counters.clear()
        return torch.compile(lambda x: torch.sqrt(x * 2).sum(), backend="guarded")

    for _ in range(12):  # each stores a forward, and ends before its backward is compiled
        begin()(torch.ones(4, requires_grad=True))
    for hits in (0, 1):
        fault = fault_of(lambda: begin()(torch.zeros(4, requires_grad=True)).backward())
        assert (fault.op, counters["aot_autograd"]["autograd_cache_hit"]) == ("sqrt", hits)
