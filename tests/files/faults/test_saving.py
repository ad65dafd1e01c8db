import contextlib
import dataclasses
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from support import compiled, fault_of, source_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.files.faults.saving import save_fault
from guarded.testing import held_back


class Pool(nn.Module):
    def forward(self, x):
        spread = x.var(dim=1, correction=0)
        return torch.sqrt(spread)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.pool = Pool()

    def forward(self, x):
        return self.pool(self.proj(x)).sum()


class Block(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        return (self.fc(x).abs() + self.shift).log()


@torch.library.custom_op("fault_file_tests::tenfold", mutates_args=())
def tenfold(x: torch.Tensor) -> torch.Tensor:
    return x * 10


tenfold.register_fake(torch.empty_like)


def only_file(folder):
    [path] = folder.iterdir()
    return path


def without_saved_row(fault):
    return dataclasses.replace(fault, details=tuple(r for r in fault.details if r[0] != "saved"))


def saved_and_replayed(folder, action):
    """Checks that the replay gives the whole report again, word for word."""
    fault = fault_of(action)
    saved = guarded.load_fault(only_file(folder))
    assert dict(fault.details)["saved"] == str(only_file(folder))
    assert saved.fault == without_saved_row(fault)
    assert saved.replay() == saved.fault
    return saved


def test_a_backward_fault_replays_with_its_names_and_inputs(tmp_path):
    model = compiled(Net(), fault_dir=tmp_path)
    model(torch.randn(2, 3, 4)).backward()
    saved = saved_and_replayed(tmp_path, lambda: model(torch.ones(2, 1, 4)).backward())
    fault = saved.replay()
    assert (fault.phase, fault.op, fault.module, fault.step) == ("backward", "sqrt", "pool", 1)
    assert source_of(fault) == "return torch.sqrt(spread)"
    assert torch.equal(saved.inputs()["spread"], torch.zeros(2, 4))
    assert only_file(tmp_path).name == "fault-step1-rank0.guarded"


def test_blocks_that_share_a_graph_keep_their_own_weights_and_names(tmp_path):
    model = nn.Sequential(Block(1.0), nn.Tanh(), Block(-50.0), Block(1.0))
    for block in (model[0], model[2], model[3]):
        block.compile(backend=guarded.backend(inner="aot_eager", fault_dir=tmp_path))
    x = torch.randn(3, 4, requires_grad=True)
    saved = saved_and_replayed(tmp_path, lambda: model(x).square().sum().backward())
    assert (saved.fault.module, saved.fault.op) == ("2", "log")


def with_a_break(x):
    y = x.log()
    torch._dynamo.graph_break()
    return (y * 2).sum()


def recomputed(x):
    return checkpoint(lambda y: (y * 0).sqrt(), x, use_reentrant=False).sum()


def with_a_branch(x):
    return torch.cond(x.sum() < 0, lambda y: y * 2, lambda y: y + 1, (x,)).log().sum()


def with_a_custom_operator(x):
    return (tenfold(x.detach()).log() * x).sum()


def with_a_mask(x):
    return (x + torch.full((4,), -torch.inf)).softmax(0).sum()


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (with_a_break, "log"),
        (recomputed, "sqrt"),
        (with_a_branch, "log"),
        (with_a_custom_operator, "log"),
        (with_a_mask, "softmax"),
    ],
)
def test_graphs_of_each_kind_replay(tmp_path, function, op):
    x = torch.full((4,), -1.0, requires_grad=True)
    run = compiled(function, fault_dir=tmp_path)
    assert saved_and_replayed(tmp_path, lambda: run(x).backward()).fault.op == op


def test_a_culprit_that_cannot_be_run_again_is_said_to_be_stored(tmp_path):
    x = torch.tensor([-3e38])
    fault = fault_of(lambda: compiled(lambda x: tenfold(x).sin(), fault_dir=tmp_path)(x))
    saved = guarded.load_fault(only_file(tmp_path))
    assert saved.replay().op == fault.op == "tenfold"
    assert "not computed again" in str(saved.replay())
    assert torch.equal(saved.inputs()["x"], x)


def test_dynamic_shapes_replay(tmp_path):
    backend = guarded.backend(inner="aot_eager", fault_dir=tmp_path)
    run = torch.compile(
        lambda x: (x.view(x.shape[0] // 2, 2) * x.shape[0] ** 0.5).log().sum(),
        backend=backend,
        dynamic=True,
    )
    run(torch.ones(4, requires_grad=True)).backward()
    saved = saved_and_replayed(tmp_path, lambda: run(-torch.ones(16, requires_grad=True)))
    assert torch.equal(*saved.inputs().values(), torch.full((8, 2), -4.0))


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_the_replay_draws_the_same_dropout_mask(tmp_path, inner):
    def dropped_log(x):
        dropped = F.dropout(x, 0.5)
        return dropped.log().sum(), dropped.detach()

    run, results = compiled(dropped_log, inner, fault_dir=tmp_path), []

    def step():
        results.extend(run(torch.ones(64, requires_grad=True)))
        results[0].backward()

    saved = saved_and_replayed(tmp_path, step)
    torch.manual_seed(1)
    state = torch.get_rng_state()
    again = guarded.load_fault(only_file(tmp_path))
    assert torch.equal(again.inputs()["dropped"], results[1])
    assert torch.equal(torch.get_rng_state(), state)
    assert saved.fault.op == "log"


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.bfloat16(),
        lambda x: x.double().permute(2, 0, 1),
        lambda x: x[:, ::2, :3],
        lambda x: x[:1].expand(5, 3, 4),
        lambda x: x[0, 0, 0],
        lambda x: torch.complex(x, x).conj().resolve_conj(),
    ],
    ids=["bfloat16", "permuted", "strided", "expanded", "scalar", "complex"],
)
def test_inputs_come_back_exactly(tmp_path, make):
    x = make(torch.arange(24.0).view(2, 3, 4))
    run = compiled(lambda x: x / x, fault_dir=tmp_path)
    back = saved_and_replayed(tmp_path, lambda: run(x)).inputs()["x"]
    assert back.dtype is x.dtype
    assert torch.equal(back, x)


def test_a_batch_is_saved_without_the_data_set_that_it_is_a_view_of(tmp_path):
    data = -torch.ones(1000, 1000)
    saved_and_replayed(tmp_path, lambda: compiled(torch.log, fault_dir=tmp_path)(data[:, :2]))
    assert only_file(tmp_path).stat().st_size < 20_000


def test_a_skipped_step_is_saved_when_its_verdict_comes_late(tmp_path):
    model = compiled(Net(), fault_dir=tmp_path)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.01))
    with held_back(2) as clock:
        for step in range(5):
            model(torch.randn(2, 3, 4) * (step != 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            clock.tick()
    guarded.check()
    fault = guarded.load_fault(only_file(tmp_path)).replay()
    assert (fault.op, fault.step) == ("sqrt", 1)
    assert fault == without_saved_row(optimizer.last_fault)


def log_fault(folder, size=2, **options):
    return fault_of(lambda: compiled(torch.log, fault_dir=folder, **options)(-torch.ones(size)))


def assert_report_only(folder, fault, reason):
    assert reason in dict(fault.details)["saved"]
    saved = guarded.load_fault(only_file(folder))
    assert saved.fault == without_saved_row(fault)
    with pytest.raises(RuntimeError, match=f"only the report: .*{reason}"):
        saved.replay()


def test_without_kept_inputs_the_report_is_saved(tmp_path):
    assert_report_only(tmp_path, log_fault(tmp_path, replay_bytes=0), "replay is off")


def test_the_size_of_a_file_is_bounded(tmp_path):
    fault = log_fault(tmp_path, size=10_000, max_fault_bytes=20_000)
    assert_report_only(tmp_path, fault, "raise max_fault_bytes")
    assert only_file(tmp_path).stat().st_size < 20_000


def test_files_are_bounded_in_number_per_rank_and_never_overwritten(tmp_path):
    rows = []
    for _ in range(3):
        guarded.reset()  # as a restart does, which fails at step 0 again
        rows.append(dict(log_fault(tmp_path, max_fault_files=2).details)["saved"])
    save_fault(tmp_path, None, None, guarded.Fault(phase="forward", kind="nan", rank=1))
    assert "raise max_fault_files" in rows[2]
    assert sorted(os.listdir(tmp_path)) == [
        "fault-step0-rank0.guarded",
        "fault-step0-rank1.guarded",
        "fault-step0.1-rank0.guarded",
    ]


@contextlib.contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_disk_that_fills_up_leaves_no_partial_file(tmp_path):
    run = compiled(torch.log, fault_dir=tmp_path)
    run(torch.ones(10_000))
    with files_limited_to(100):
        nothing_fits = fault_of(lambda: run(-torch.ones(10_000)))
    assert nothing_fits.op == "log"
    assert "File too large" in dict(nothing_fits.details)["saved"]
    assert not os.listdir(tmp_path)
    with files_limited_to(20_000):
        the_report_fits = fault_of(lambda: run(-torch.ones(10_000)))
    assert_report_only(tmp_path, the_report_fits, "File too large")


def test_only_long_abandoned_partial_files_are_removed(tmp_path):
    old, fresh = (tmp_path / f".fault-step{n}-rank0.guarded.7.part" for n in (1, 2))
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    log_fault(tmp_path)
    assert (old.exists(), fresh.exists()) == (False, True)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.25, batch_first=True)

    def forward(self, x):
        dropped = F.dropout(self.layer(x).abs() + 1, 0.5)
        return dropped.sqrt().float().sum(), dropped


@pytest.mark.gpu
@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_from_cuda_replays_on_the_cpu(tmp_path, inner, dtype):
    model = compiled(Attending().to("cuda", dtype), inner, fault_dir=tmp_path, replay_bytes=2**28)
    loss, dropped = model(torch.randn(2, 16, 64, device="cuda", dtype=dtype))
    fault = fault_of(loss.backward)
    saved = guarded.load_fault(only_file(tmp_path))
    again = saved.replay()
    assert (again.phase, again.op, again.line, again.exact) == (
        "backward",
        "sqrt",
        fault.line,
        True,
    )
    [given] = saved.inputs().values()
    assert given.is_cpu
    assert torch.equal(given == 0, dropped.cpu() == 0)


def test_repeats_of_one_fault_leave_room_for_another(tmp_path):
    function = compiled(lambda x: x.log(), fault_dir=tmp_path, on_fault=lambda fault: None)
    for value in [torch.nan] * 10 + [-1.0]:
        function(torch.full((2,), value))
    phases = [guarded.load_fault(path).fault.phase for path in tmp_path.iterdir()]
    assert sorted(phases) == ["forward", *["input"] * 4]
