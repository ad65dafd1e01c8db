import collections
import copy
import dataclasses
import gc
import io
import math
import weakref

import pytest
import torch
from ranks import Ranks
from support import compiled, fault_of, logged_by, source_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.testing import held_back

IDS = torch.tensor([0, 2, 2])


class Tables(nn.Module):
    """Two tables that update inside backward."""

    def __init__(self, sparse=False, in_backward=True):
        super().__init__()
        self.user, self.item = (nn.Embedding(4, 2, sparse=sparse) for _ in range(2))
        for weight in self.parameters() if in_backward else ():
            weight.register_post_accumulate_grad_hook(update)

    def forward(self, ids):
        return {"user": self.user(ids), "item": self.item(ids)}


def update(weight):
    if weight.grad is not None:  # as for an output that the loss does not use
        with torch.no_grad():
            weight -= 0.1 * weight.grad
    weight.grad = None


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 1)

    def forward(self, user, item, scale):
        spread = torch.sqrt(item * item * scale)
        return (self.out(user) + spread).square().mean()


class Model(nn.Module):
    def __init__(self, head=None, **watching):
        super().__init__()
        self.tables = guarded.watch(Tables(), **watching)
        self.head = Head() if head is None else head

    def forward(self, scale=1.0):
        found = self.tables(IDS)
        return self.head(found["user"], found["item"], torch.tensor(scale))


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.weight = wrap, nn.Parameter(torch.ones(3, 2))

    def forward(self):
        return self.wrap(self.weight * 2)


def weights(module):
    return [weight.detach().clone() for weight in module.parameters()]


def same(first, second):
    return all(map(torch.equal, first, second))


def rows(fault, label):
    return [text for name, text in fault.details if name == label]


@pytest.mark.parametrize("sparse", [False, True])
def test_healthy_training_is_unchanged(sparse):
    results = []
    for wrap in (lambda module: module, guarded.watch):
        torch.manual_seed(0)
        tables = wrap(Tables(sparse))
        for _ in range(3):
            found = tables(IDS)
            (found["user"].relu_() * found["item"]).sum().backward()
        results.append(weights(tables))
    guarded.check()
    assert same(*results)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("bad", "kind"), [(math.nan, "nan"), (-math.inf, "inf")])
def test_one_bad_feature_is_named_and_stops_all(sparse, bad, kind):
    tables = guarded.watch(Tables(sparse))
    before = weights(tables)
    found = tables(IDS)
    fault = fault_of((found["user"] + found["item"] * bad).sum().backward)
    assert (fault.phase, fault.kind, fault.tensor) == ("outside", kind, "item")
    assert source_of(fault) == "found = tables(IDS)"
    assert "`item`" in rows(fault, "stopped")[0]
    assert "user" not in rows(fault, "stopped")[0]
    assert same(before, weights(tables))


def test_without_stop_the_gradient_passes():
    model = Model(stop=False)
    fault = fault_of(model(0.0).backward)
    assert not rows(fault, "stopped")
    assert "`item`" in rows(fault, "reached")[0]
    assert model.tables.item.weight.isnan().any()


def test_huge_finite_gradients_pass():
    tables = guarded.watch(Tables(in_backward=False))
    (tables(torch.arange(4))["user"] * 3e38).sum().backward()
    guarded.check()
    assert tables.user.weight.grad.min() == 3e38
    assert tables.item.weight.grad is None


@pytest.mark.parametrize("whole", [False, True])
def test_blame_goes_on_into_a_compiled_graph(whole):
    model = Model(Head() if whole else compiled(Head()))
    run = compiled(model) if whole else model
    run().backward()
    before = weights(model.tables)
    fault = fault_of(lambda: run(0.0).backward())
    assert (fault.phase, fault.op, fault.module, fault.exact) == ("backward", "sqrt", "head", True)
    assert fault.step == 1
    assert rows(fault, "stopped") == ["the gradient of `item` (NaN) of tables"]
    assert same(before, weights(model.tables))


@pytest.mark.parametrize("wrap", [lambda head: head, compiled])
@pytest.mark.parametrize(("bad", "kind"), [(math.nan, "nan"), (math.inf, "inf")])
def test_a_bad_row_is_blamed_on_its_table(wrap, bad, kind):
    model = Model(wrap(Head()))
    model.tables.user.weight.data[2, 0] = bad
    fault = fault_of(lambda: model().backward())
    assert (fault.phase, fault.kind, fault.tensor) == ("parameter", kind, "tables.user.weight")
    assert "`user`" in rows(fault, "outputs")[0]


def test_a_bad_output_with_a_finite_gradient_is_a_fault():
    module = guarded.watch(Returns(lambda x: (x - 3).log()))
    fault = fault_of(lambda: module().sum().backward())
    assert (fault.phase, fault.kind, fault.tensor) == ("forward", "nan", "output")


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_masked_output_is_not(value):
    mask = torch.tensor([True, False])
    module = guarded.watch(Returns(lambda x: x.masked_fill(mask, value)))
    module()[:, 1].sum().backward()
    guarded.check()
    assert module.weight.grad.tolist() == [[0, 2]] * 3


def test_a_bad_input_is_not_blamed_on_the_module():
    bag = guarded.watch(nn.EmbeddingBag(4, 2, mode="sum"))
    sample_weights = torch.tensor([[1.0, math.nan, 1.0]])
    fault = fault_of(lambda: bag(IDS[None], per_sample_weights=sample_weights).sum().backward())
    assert (fault.phase, fault.tensor) == ("input", "per_sample_weights")


def test_a_gradient_born_inside_the_module_is_found():
    model = nn.Sequential(collections.OrderedDict(inner=Returns(lambda x: (x - 2).sqrt())))
    guarded.register(model)
    fault = fault_of(lambda: guarded.watch(model.inner)().sum().backward())
    assert (fault.phase, fault.kind, fault.tensor) == ("backward", "inf", "inner.weight")


def test_without_gradients_only_nan_is_a_fault():
    tables = guarded.watch(Tables())
    with torch.no_grad():
        tables.item.weight[2] = -math.inf
        tables(IDS)
        guarded.check()
        tables.item.weight[2] = math.nan
        fault = fault_of(lambda: tables(IDS))
    assert rows(fault, "outputs") == ["`item` (NaN) of Tables"]


Pair = collections.namedtuple("Pair", "ids scores")


@dataclasses.dataclass(frozen=True)
class Scored:
    scores: torch.Tensor


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3]))


@pytest.mark.parametrize(
    ("wrap", "unwrap", "name"),
    [
        (lambda x: (None, [x]), lambda out: out[1][0], "output[1][0]"),
        (lambda x: {"a": {"b": x}, "n": 3}, lambda out: out["a"]["b"], "a.b"),
        (lambda x: Pair(IDS, x), lambda out: out.scores, "scores"),
        (Scored, lambda out: out.scores, "scores"),
        (lambda x: {"history": jagged(x)}, lambda out: out["history"].values(), "history"),
        (lambda x: x.to_sparse(), lambda out: out.values(), "output"),
        (lambda x: x, lambda out: torch.embedding(out, IDS, sparse=True), "output"),
    ],
    ids=["sequences", "dicts", "named tuple", "dataclass", "jagged", "sparse", "sparse gradient"],
)
def test_containers_and_layouts(wrap, unwrap, name):
    module = guarded.watch(Returns(wrap))
    unwrap(module()).sum().backward()
    assert module.weight.grad.to_dense().sum() == 12
    module.zero_grad()
    fault = fault_of(lambda: (unwrap(module()) * math.nan).sum().backward())
    assert fault.tensor == name
    assert not module.weight.grad.to_dense().any()


def test_late_verdicts_never_wait_and_the_first_fault_wins():
    faults = []
    model = Model(on_fault=faults.append)
    with held_back(3) as clock:
        for scale in (1.0, 0.0, -1.0):
            model(scale).backward()
            clock.tick()
        assert (faults, clock.waits) == ([], 0)
    guarded.check()
    assert [fault.step for fault in faults] == [1, 2]
    assert all(weight.isfinite().all() for weight in model.tables.parameters())


def test_no_value_is_read_on_the_host():
    with torch.device("meta"):  # where any read is an error
        linear = guarded.watch(nn.Linear(2, 2))
        linear(torch.ones(3, 2)).sum().backward()
    assert linear.weight.grad.is_meta


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    linear = guarded.watch(nn.Linear(2, 2))
    x = torch.ones(2, requires_grad=True)
    checkpoint(linear, x, use_reentrant=reentrant).sum().backward()
    before = linear.weight.grad.clone()
    fault_of((checkpoint(linear, x, use_reentrant=reentrant) * math.nan).sum().backward)
    assert torch.equal(before, linear.weight.grad)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_watched_too(duplicate):
    table = guarded.watch(nn.Embedding(4, 2))
    table(IDS).sum().backward()
    twin = duplicate(table)
    assert list(twin.state_dict()) == ["weight"]
    assert fault_of((twin(IDS) * math.nan).sum().backward).module_type == "Embedding"


def test_watching_again_only_changes_the_options():
    faults = []
    table = guarded.watch(guarded.watch(nn.Embedding(4, 2)), on_fault=faults.append)
    (table(IDS) * math.nan).sum().backward()
    assert len(rows(faults[0], "stopped")) == len(faults) == 1


def test_nothing_is_kept_alive():
    table = guarded.watch(nn.Embedding(4, 2))
    table(IDS).sum().backward()
    references = weakref.ref(table), weakref.ref(table.weight)
    del table
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_result_that_cannot_be_probed_is_said():
    with pytest.warns(RuntimeWarning, match="not guarded"):
        guarded.watch(Returns(lambda x: lambda: x))()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (torch.relu, {}, "needs a torch.nn.Module"),
        (nn.ModuleDict(), {}, "has no forward"),
        (nn.ReLU(), {"on_fault": "skip"}, "guarded.protect"),
        (nn.ReLU(), {"stop": "no"}, "stop"),
        (nn.ReLU(), {"process_group": [0, 1]}, "ProcessGroup"),
    ],
)
def test_bad_arguments(module, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        guarded.watch(module, **options)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("wrap", [lambda head: head, compiled])
def test_a_protected_optimizer_skips_though_its_own_gradients_are_finite(wrap, delay):
    results = []
    for scales in ((1.0, 2.0), (1.0, 0.0, 2.0)):
        torch.manual_seed(0)
        model = Model(wrap(Head()))
        optimizer = guarded.protect(torch.optim.Adam(model.head.parameters()))
        with held_back(delay):
            for scale in scales:
                optimizer.zero_grad()
                model(scale).backward()
                assert model.head.out.weight.grad.isfinite().all()
                optimizer.step()
        guarded.check()
        results.append(weights(model))
    assert (optimizer.stats.skipped, optimizer.last_fault.step) == (1, 1)
    assert rows(optimizer.last_fault, "stopped") == ["the gradient of `item` (NaN) of tables"]
    assert same(*results)


def test_the_optimizer_of_another_model_does_not_take_the_fault(caplog):
    other = nn.Linear(1, 1)
    other(torch.ones(1)).backward()
    optimizer = guarded.protect(torch.optim.SGD(other.parameters()))
    assert "NaN" in logged_by(lambda: Model()(0.0).backward(), caplog)
    optimizer.step()
    assert optimizer.stats.skipped == 0


def stop_together(rank):
    tables = guarded.watch(Tables(), process_group=torch.distributed.group.WORLD)
    before = weights(tables)
    fault = fault_of((tables(IDS)["item"] * (math.nan if rank == 1 else 1)).sum().backward)
    return fault.rank, fault.tensor, same(before, weights(tables))


def test_all_ranks_stop_and_name_the_one_at_fault():
    ranks = Ranks(2)
    try:
        assert ranks.run(stop_together) == [(1, None, True), (1, "item", True)]
    finally:
        ranks.close()


@pytest.mark.gpu
def test_a_healthy_step_on_a_gpu_never_waits_and_a_bad_one_is_stopped():
    linear = guarded.watch(nn.Linear(2, 2).cuda())
    x = torch.ones(3, 2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        linear(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fault_of((linear(x) * math.nan).sum().backward).tensor == "output"
    assert linear.bias.grad.tolist() == [3, 3]
