"""No host read is in a probed graph, or in the healthy path around it."""

import contextlib

import pytest
import torch
from support import compiled
from torch import nn

import guarded
from guarded.backends import guard, running
from guarded.options import LEVELS
from guarded.testing import held_back

READS = ("item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__index__")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))

    def forward(self, tokens):
        scores = self.blocks(self.table(tokens))
        masked = scores.masked_fill(torch.eye(4, 8, dtype=torch.bool), -torch.inf)
        torch._dynamo.graph_break()
        return masked.softmax(1).amax(1).log().mean()


def train(model, steps):
    for _ in range(steps):
        model.zero_grad()
        model(torch.arange(4)).backward()
        guarded.backward_norms()
        with torch.no_grad():
            model(torch.arange(4))


def whole(**options):
    return compiled(Net(), **options)


def by_block(**options):
    model = Net()
    model.blocks = nn.Sequential(*(compiled(block, **options) for block in model.blocks))
    return model


@contextlib.contextmanager
def counting_reads():
    """A mode would be switched off around a compiled graph, so the methods themselves count."""
    reads = []

    def counting(name):
        method = getattr(torch.Tensor, name)
        return lambda self, *args: reads.append(name) or method(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        for name in READS:
            patch.setattr(torch.Tensor, name, counting(name))
        yield reads


def reads_and_waits(model):
    train(model, 2)
    with held_back(1000) as clock, counting_reads() as reads:
        train(model, 3)
    return reads, clock.waits


@pytest.mark.parametrize("build", [whole, by_block])
def test_the_healthy_path_reads_nothing_that_has_not_arrived(build):
    assert reads_and_waits(build()) == ([], 0)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda readings: bool(readings.vector.isnan().any()), "__bool__"),
        (lambda readings: readings.fired(), "tolist"),
    ],
)
def test_a_read_added_to_the_healthy_path_is_noticed(monkeypatch, read, expected):
    def run_and_read(record, *more, run=running._run):
        outputs = run(record, *more)
        read(record)
        return outputs

    monkeypatch.setattr(running, "_run", run_and_read)
    assert expected in reads_and_waits(whole())[0]


def test_check_is_the_call_that_waits():
    model = whole()
    with held_back(1000) as clock:
        train(model, 1)
        assert clock.waits == 0
        guarded.check()
        assert clock.waits > 0


def data_dependent(gm):
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    calls = [node for node in gm.graph.nodes if node.op.startswith("call_")]
    is_operator = {n: isinstance(n.target, torch._ops.OpOverload) for n in calls}
    return [
        node
        for node in calls
        if (tags & set(node.target.tags) if is_operator[node] else "getitem" not in node.name)
    ]


def probed_graphs(monkeypatch, level):
    graphs, probe = [], guard.Guard.probe

    def recording(self, gm, backward):
        result = probe(self, gm, backward)
        graphs.append(result[0])
        return result

    monkeypatch.setattr(guard.Guard, "probe", recording)
    train(whole(level=level), 1)
    assert len(graphs) == 6
    return graphs


@pytest.mark.parametrize("level", LEVELS)
def test_a_probed_graph_holds_no_operator_that_reads_data_on_the_host(monkeypatch, level):
    assert [node for gm in probed_graphs(monkeypatch, level) for node in data_dependent(gm)] == []


def test_a_read_added_to_a_graph_is_noticed(monkeypatch):
    gm = probed_graphs(monkeypatch, "ends")[-1]
    output = gm.graph.output_node()
    with gm.graph.inserting_before(output):
        read = gm.graph.call_function(
            torch.ops.aten._local_scalar_dense.default, output.args[0][-1:]
        )
    assert data_dependent(gm) == [read]
