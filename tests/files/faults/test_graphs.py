"""Graphs for a GPU are traced on fake tensors, which need none."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from guarded.files.faults import graphs
from guarded.files.faults.tensors import TensorTable
from guarded.passes.operators import name_of

aten = torch.ops.aten


def traced(function, device):
    with FakeTensorMode():
        return make_fx(function)(torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device))


def recorded(gm):
    return [name_of(node.target) for node in graphs.nodes_to_record(gm)]


def test_what_a_cpu_cannot_repeat_of_a_gpu_is_stored():
    def function(x):
        attended = aten._scaled_dot_product_efficient_attention(x, x, x, None, False)[0]
        widened = aten._softmax(attended, -1, True)
        return aten.log(aten.native_dropout(widened, 0.5, True)[0])

    assert recorded(traced(function, "cuda")) == [
        "scaled_dot_product_efficient_attention",
        "softmax",
        "native_dropout",
    ]


def test_a_cpu_draws_again_from_the_saved_state():
    assert recorded(traced(lambda x: aten.native_dropout(x, 0.5, True)[0], "cpu")) == []


def test_a_graph_for_a_gpu_runs_on_the_cpu():
    gm = traced(lambda x: aten.add(x, aten.full([8], 2.0, device=x.device)), "cuda")
    loaded = graphs.decode(graphs.encode(gm, {}, TensorTable()), [])
    assert torch.equal(torch.fx.Interpreter(loaded).run(torch.ones(8)), torch.full([8], 3.0))
