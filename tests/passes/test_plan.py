"""Each rule of the plan, on the smallest graph where it fires and on one where it must not."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from guarded.passes.graphs import output_nodes
from guarded.passes.plan import Ends, Role, plan_probes

X = torch.ones(4, 4)


def trace(function, *args):
    graph = make_fx(function, tracing_mode="fake")(*(args or [X])).graph
    return graph, {node.name: node for node in graph.nodes}


def planned(function, *args, level="standard"):
    """The probes inside a graph whose ends are not probed."""
    return {p.node: p.role for p in plan_probes(trace(function, *args)[0], Ends(), level)}


@pytest.mark.parametrize("level", ["ends", "standard", "ops"])
def test_the_ends_are_probed_at_every_level_and_the_graph_is_not_changed(level):
    graph, nodes = trace(lambda x: (x.abs(), x.neg(), x.floor(), x.long(), x[:0]))
    before, (result, update, gradient, *others) = str(graph), output_nodes(graph)
    ends = Ends([(7, result), *enumerate(others)], [(8, update)], [(9, gradient)])
    assert [(p.node, p.role, p.subject) for p in plan_probes(graph, ends, level)] == [
        ("abs_1", Role.RESULT, 7),
        ("neg", Role.UPDATE, 8),
        ("floor", Role.GRADIENT, 9),
    ]
    assert str(graph) == before
    data = plan_probes(graph, Ends(data=[nodes["x_1"]]), level)
    assert [probe.node for probe in data] == ([] if level == "ends" else ["x_1"])


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.log(), "log"),
        (lambda x: x.sqrt(), "sqrt"),
        (lambda x: x.exp(), "exp"),
        (lambda x: x / x.t(), "div"),
        (lambda x: x / 0, "div"),
        (lambda x: x**0.5, "pow_1"),
        (lambda x: x**-1, "pow_1"),
        (lambda x: torch.special.i0(x), "i0"),  # not in the table
    ],
)
def test_an_operator_that_can_fail_on_ordinary_values_is_probed(function, name):
    assert planned(function) == {name: Role.EVIDENCE}
    assert planned(function, level="ends") == {}


@pytest.mark.parametrize("function", [lambda x: x / 2, lambda x: x**2, lambda x: x * x])
def test_an_operator_that_can_only_overflow_is_probed_at_ops_alone(function):
    assert planned(function) == {}
    assert len(planned(function, level="ops")) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t().relu().tanh(),
        lambda x: torch.where(x > 0, x, 0),
        lambda x: torch.full_like(x, -torch.inf),
        lambda x: torch.empty_like(x),
        lambda x: x.long() // 3,
        lambda x: x[:0].log(),
    ],
)
def test_what_gives_birth_to_nothing_is_never_probed(function):
    assert planned(function, level="ops") == {}


def test_a_product_and_a_convolution_are_probed_by_one_column():
    assert planned(lambda x: x @ x) == {"mm": Role.COLUMN}
    assert planned(lambda x: x @ x, level="ops") == {"mm": Role.EVIDENCE}
    images, kernels = torch.ones(2, 3, 4, 4), torch.ones(5, 3, 1, 1)
    assert planned(lambda x, k: F.conv2d(x, k), images, kernels) == {"convolution": Role.COLUMN}


def test_a_reduction_that_is_computed_anyway_stands_in():
    assert planned(lambda x: (x @ x + 1).sum(1)) == {"sum_1": Role.EVIDENCE}


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.log().tanh().sum(1), X),  # hides an Inf
        (lambda x: x.log()[:2].sum(1), X),  # drops elements
        (lambda x: x.log().amax(1), X),  # hides a -Inf
        (lambda x: x.log().sum(1), X.half()),  # overflows where its terms do not
    ],
)
def test_a_reduction_that_may_mislead_does_not(function, x):
    assert planned(function, x) == {"log": Role.EVIDENCE}


def test_a_value_is_not_probed_again_through_a_view():
    graph, _ = trace(lambda x: x.log().t())
    probes = plan_probes(graph, Ends(results=list(enumerate(output_nodes(graph)))), "ops")
    assert [probe.role for probe in probes] == [Role.RESULT]


def test_the_probe_of_a_gradient_speaks_for_its_factors():
    graph, nodes = trace(lambda x: (x @ x).t() @ x)
    assert len(plan_probes(graph, Ends(), "standard")) == 2
    probes = plan_probes(graph, Ends(gradients=[(0, nodes["mm_1"])]), "standard")
    assert [probe.role for probe in probes] == [Role.GRADIENT]


def test_a_partial_update_is_probed_by_what_it_writes():
    graph, nodes = trace(lambda x: x.select_scatter(x[0].sin(), 0, 1))
    probes = plan_probes(graph, Ends(updates=[(0, nodes["select_scatter"])]), "ends")
    assert [probe.node for probe in probes] == ["sin"]


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("level", ["standard", "ops"])
def test_a_collective_is_probed_before_it_and_after_its_wait_never_between(level):
    collectives = torch.ops._c10d_functional
    graph = torch.fx.Graph()
    sent = graph.placeholder("sent")
    pending = graph.call_function(collectives.all_reduce.default, (sent, "sum", "0"))
    graph.output(graph.call_function(collectives.wait_tensor.default, (pending,)))
    probes = plan_probes(graph, Ends(results=[(0, pending)]), level)
    assert [probe.node for probe in probes] == ["sent", "wait_tensor_default"]


@pytest.mark.parametrize(
    ("size", "lines", "probed"),
    [(256, "aaa", {"log"}), (256, "abb", {"exp", "log"}), (4, "aaa", {"exp", "log1p", "log"})],
)
def test_a_large_value_is_left_to_a_later_probe_on_its_line(size, lines, probed):
    graph, nodes = trace(lambda x: x.exp().log1p().log(), torch.ones(size, size))
    for column, (name, line) in enumerate(zip(("exp", "log1p", "log"), lines, strict=True)):
        nodes[name].stack_trace = f'File "m.py", line {ord(line)}, in f\n{" " * column}^^^'
    assert {probe.node for probe in plan_probes(graph, Ends(), "standard")} == probed


def test_a_large_value_that_its_line_may_hide_keeps_its_probe():
    graph, nodes = trace(lambda x: x.exp().reciprocal(), torch.ones(256, 256))
    for node in nodes.values():
        node.stack_trace = 'File "m.py", line 1, in f'
    assert len(plan_probes(graph, Ends(), "standard")) == 2


@pytest.mark.parametrize("rows", [8, 1024])
def test_fused_probes_keep_the_evidence_that_needs_no_kernel(rows):
    def function(batch, table, weight):
        product = batch @ weight
        return (product[None].expand(2, -1, -1) * table).sqrt() @ weight, product.lgamma()

    graph, nodes = trace(function, *(torch.ones(n, 256) for n in (rows, rows, 256)))
    ends = Ends(data=[nodes["batch_1"], nodes["table_1"]])
    everything = {probe.node for probe in plan_probes(graph, ends, "standard")}
    assert everything == {"batch_1", "table_1", "mm", "sqrt", "mm_1", "lgamma"}
    free = everything if rows == 8 else {"batch_1", "sqrt", "lgamma"}
    assert {probe.node for probe in plan_probes(graph, ends, "standard", fused=True)} == free
