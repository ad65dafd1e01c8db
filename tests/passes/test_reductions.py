"""The readings that are built for Inductor to fuse, against float64."""

import math

import pytest
import torch
from support import INNERS, compiled, fault_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import guarded
from guarded.passes import reductions
from guarded.passes.graphs import output_nodes
from guarded.passes.reductions import Request, build_readings

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
SHAPES = [(), (1,), (7,), (5000,), (3, 1), (3, 200), (2, 3, 5), (8192,), (256, 33), (70_001,)]


@pytest.fixture(autouse=True, params=["as on a CPU", "as on a GPU"])
def grouping(request, monkeypatch):
    if "GPU" in request.param:
        monkeypatch.setattr(reductions, "_LAUNCH_KERNELS", ("cpu",))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def reader(function, *examples, mode="fake", **request):
    """A function from the inputs to one reading for each output of `function`."""
    gm = make_fx(function, tracing_mode=mode)(*examples)
    requests = [Request(node, **request) for node in output_nodes(gm.graph)]
    vector, order = build_readings(gm.graph, requests)
    gm.graph.output_node().args = (vector,)
    gm.graph.set_codegen(torch.fx.graph.CodeGen())
    gm.graph.lint()
    gm.recompile()
    return lambda *args: [v for _, v in sorted(zip(order, gm(*args).tolist(), strict=True))]


def kinds(readings):
    return ["ok" if math.isfinite(r) else "nan" if math.isnan(r) else "inf" for r in readings]


def copies(*tensors):
    return [-tensor for tensor in tensors]


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_reading_speaks_for_its_own_tensor(dtype, norm):
    large = torch.finfo(dtype).max / 512
    tensors = [torch.full(shape, large, dtype=dtype) for shape in SHAPES * 2]
    read = reader(copies, *tensors, norm=norm)
    assert set(kinds(read(*tensors))) == {"ok"}
    for index, tensor in enumerate(tensors):
        for value, kind in ((math.inf, "inf"), (-math.inf, "inf"), (math.nan, "nan")):
            tensor.view(-1)[-1] = value
            expected = [kind if other == index else "ok" for other in range(len(tensors))]
            assert kinds(read(*tensors)) == expected
        tensor.fill_(large)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("large", [False, True])
def test_a_norm_is_right_also_where_squares_overflow(dtype, large):
    scale = torch.finfo(dtype).max / 1024 if large else 1.0
    tensors = [torch.randn(shape, dtype=dtype) * scale for shape in SHAPES]
    expected = [(t.to(torch.complex128) / scale).norm().item() * scale for t in tensors]
    assert reader(copies, *tensors, norm=True)(*tensors) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("norm", [False, True])
def test_dynamic_shapes(norm):
    read = reader(copies, torch.ones(3, 5), torch.ones(4, 6), mode="symbolic", norm=norm)
    x, y = torch.ones(9, 300), torch.ones(2, 2)
    assert kinds(read(x, y)) == ["ok", "ok"]
    x[8, 299] = math.nan
    assert kinds(read(x, y)) == ["nan", "ok"]


def test_a_tensor_whose_size_depends_on_data_may_be_empty():
    read = reader(lambda x: [x[x < 0].sqrt()], torch.ones(4), mode="symbolic")
    assert kinds(read(torch.ones(4))) == ["ok"]
    assert kinds(read(-torch.ones(4))) == ["nan"]


@pytest.mark.parametrize("shape", [(1024, 1024), (1023, 1028), (2**20,)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_stretch_of_a_large_gradient_is_read(shape, dtype):
    x = torch.randn(shape).to(dtype)
    read = reader(lambda x: [x, x.t()], x, norm=True)
    assert read(x) == pytest.approx([x.double().norm().item()] * 2, rel=1e-9)
    for place in range(0, x.numel(), x.numel() // 8):
        spoilt = x.clone()
        spoilt.view(-1)[place - 1] = math.nan
        assert kinds(read(spoilt)) == ["nan", "nan"]


def test_channels_last_is_read_in_the_order_of_memory():
    x = torch.randn(8, 130, 9, 9).to(memory_format=torch.channels_last)
    gm = make_fx(torch.neg, tracing_mode="fake")(x)
    build_readings(gm.graph, [Request(output_nodes(gm.graph)[0])])
    assert gm.graph.find_nodes(op="call_function", target=torch.ops.aten.amax.default)[0].args[
        1
    ] == [1]
    assert reader(copies, x, norm=True)(x) == pytest.approx([x.double().norm().item()])


def test_the_reading_of_one_number_is_that_number():
    tensors = torch.tensor(-2.5), torch.tensor([-3.0, 1.0])
    assert reader(copies, *tensors)(*tensors) == [2.5, 3.0]
    assert reader(copies, *tensors)(-tensors[0], tensors[1]) == [-2.5, 3.0]


@pytest.mark.parametrize("rows", [3, 256])
def test_one_column_shows_any_bad_element_of_the_left_operand(rows):
    x, weight = torch.ones(rows, 4), torch.zeros(4, 5)
    read = reader(lambda x, weight: [x @ weight], x, weight, column=True)
    assert kinds(read(x, weight)) == ["ok"]
    x[-1, 3] = math.inf
    assert kinds(read(x, weight)) == ["nan"]


@pytest.mark.parametrize("inner", INNERS)
def test_conjugated_views_and_constants(inner):
    if inner == "inductor" and torch.__version__ < "2.13":
        pytest.skip("this Inductor cannot differentiate a product with a complex constant")
    x = torch.ones(3, requires_grad=True)

    def turn(x):
        return torch.complex(x, x).conj().mul(1j).real.mean()

    compiled(turn, inner, level="ops")(x).backward()
    guarded.check()
    assert x.grad.tolist() == pytest.approx([1 / 3] * 3)


class Every(nn.Module):
    """A weight and a buffer of each dtype, and an empty one."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(8, dtype=dtype) for dtype in DTYPES)
        self.unused = nn.Parameter(torch.ones(0))
        self.register_buffer("total", torch.zeros((), dtype=torch.float16))

    def forward(self, x, extra):
        self.total.add_(extra)
        terms = [(w.real.float() * x[:, i, None]).sqrt().mean() for i, w in enumerate(self.weights)]
        return sum(terms) + self.unused.sum()


def test_in_inductor_with_dynamic_shapes():
    model = Every()
    backend = guarded.backend(loss_scaling=False, level="ends")
    step, nothing = torch.compile(model, backend=backend, dynamic=True), torch.zeros(())
    for rows in (3, 6):
        step(torch.ones(rows, 5), nothing).backward()
    guarded.check()
    for index in range(len(DTYPES)):
        model.zero_grad()
        x = torch.ones(4, 5)
        x[3, index] = 0
        fault = fault_of(lambda: step(x, nothing).backward())  # noqa: B023
        assert dict(fault.details)["reached"] == f"the gradient of weights.{index}"
    step(torch.ones(4, 5), nothing + 65000).backward()
    guarded.check()
    # The kernel holds this sum in float32, where it is finite.
    fault = fault_of(lambda: step(torch.ones(4, 5), nothing + 1000).backward())
    assert dict(fault.details)["reached"] == "the buffer total"


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_an_inference_graph(dtype):
    function, x = compiled(lambda x: x / x.flip(0), level="ops"), torch.ones(2, 3, dtype=dtype)
    assert function(x[:0]).numel() == 0
    assert torch.equal(function(x), x)
    x[:, 1] = 0
    assert fault_of(lambda: function(x)).op == "div"


@pytest.mark.parametrize(
    ("shape", "is_read_whole"), [((5, 7, 1), True), ((5, 7, 9), False), ((5, 6, 7, 1), False)]
)
def test_one_block_never_gets_a_tensor_that_may_grow_large(shape, is_read_whole, monkeypatch):
    monkeypatch.setattr(reductions, "_LAUNCH_KERNELS", ("cpu",))
    gm = make_fx(lambda x: x.sort().values, tracing_mode="symbolic")(torch.ones(shape))
    build_readings(gm.graph, [Request(output_nodes(gm.graph)[0])])
    passes = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.amax.default)
    assert [reductions.IN_ONE_BLOCK in node.meta for node in passes] == (
        [True] if is_read_whole else [False, True]
    )
