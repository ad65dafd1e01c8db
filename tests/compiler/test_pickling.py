import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from guarded.compiler import pickling
from guarded.passes.values import static_numel


def function(x):
    shifted = x + torch.tensor([1.0, 2.0])
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (shifted,)).max(0)[0]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_a_graph_comes_back_with_its_names_values_and_results(mode):
    x = torch.randn(3, 2)
    gm = make_fx(function, tracing_mode=mode)(x)
    copy = pickling.loads(pickling.dumps(gm))

    def outline(module):
        return [
            (n.name, n.target, static_numel(n), getattr(n.meta.get("val"), "dtype", None))
            for n in module.graph.nodes
        ]

    assert outline(copy) == outline(gm)
    for value in (x, -x):
        assert torch.equal(copy(value), function(value))


def test_a_local_module_class_keeps_its_name():
    class Local(torch.nn.Module):
        pass

    assert pickling.loads(pickling.dumps(Local)).__name__ == "Local"
    assert pickling.loads(pickling.dumps(torch.nn.Linear)) is torch.nn.Linear


def test_a_graph_that_calls_a_local_function_is_refused():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(lambda: 1))
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickling.dumps(torch.fx.GraphModule({}, graph))
