"""Every row of the operator table, checked on real calls.

The calls are those that torch's own OpInfo samples make, forward and backward. Operators that no
sample reaches have calls written out below.
"""

import collections
import itertools
import math
import operator
import warnings

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import Tensor
from torch._inductor import inductor_prims
from torch.fx import Graph
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from guarded.passes.operators import (
    RULES,
    UNKNOWN,
    Form,
    Passes,
    Risk,
    name_of,
    operands,
    public_name,
    rule_for,
    rule_of,
)
from guarded.passes.plan import left_operand

aten, prims = torch.ops.aten, torch.ops.prims

PLANTS = (math.nan, math.inf, -math.inf)
SAMPLES, CALLS = 40, 24  # at most, for each OpInfo and for each overload

# OpInfos that reach an operator of another name.
INDIRECT = """adaptive_avg_pool2d batch_norm conv2d cross_entropy dropout fft fft2 group_norm irfft
    layer_norm logsigmoid max_pool2d max_pool3d rfft rms_norm scaled_dot_product_attention to
    vector_norm"""

# These have no CPU kernel. Their rows only say that ordinary values give finite results.
CUDA_ONLY = [name for name in RULES if "cudnn" in name or "efficient" in name] + [
    "scaled_dot_product_flash_attention",
    "scaled_dot_product_flash_attention_backward",
    "fused_rms_norm_backward",
]


def written_calls():
    x, y, z = torch.randn(3, 4, 4).unbind()
    image, index, mask = torch.randn(2, 4, 6, 6), torch.tensor([2, 0, 0, 1]), x > 0
    statistics = (x[0], y[0], z[0], z[1].abs() + 1)
    seed, window = torch.tensor(1), ([2, 2], [2, 2], [0, 0], [1, 1])
    calls = [
        (aten.alias.default, x),
        (aten.lift_fresh_copy.default, x),
        (aten.copy.default, x, y),
        (aten.copy.default, x, y[0]),
        (aten._unsafe_view.default, x, [16]),
        (aten._unsafe_index.Tensor, x, [index]),
        (aten._unsafe_index_put.default, x, [index], y, True),
        (aten.native_dropout.default, x, 0.5, True),
        (aten.native_dropout_backward.default, x, mask, 2.0),
        (aten._fused_rms_norm.default, x, [4], y[0], 1e-5),
        (aten._native_batch_norm_legit_functional.default, image, *statistics, True, 0.1, 1e-5),
        (aten._native_batch_norm_legit_no_training.default, image, *statistics, 0.1, 1e-5),
        (aten.zero.default, x),
        (aten.rand_like.default, x),
        (aten.mean.default, x[:0]),
        (aten.var.correction, x[:1], [0]),
        (aten.var_mean.correction, x[:2], [0], {"correction": 2}),
        (aten._to_copy.default, torch.complex(x, y), {"dtype": torch.float32}),
        (aten.addmm.default, x, y, z, {"beta": 0}),
        (aten.add.Tensor, x, y, {"alpha": 0}),
        (aten._to_copy.default, x, {"dtype": torch.int64}),
        (prims.convert_element_type.default, x, torch.bfloat16),
        (prims.convert_element_type.default, x, torch.bool),
        (prims.rev.default, x, [0]),
        (prims.iota.default, 4, {"start": 0, "step": 1, "dtype": torch.int64} | ON_CPU),
        (inductor_prims.fma, x, y, z),
        (inductor_prims.random, [4], seed, "rand"),
        (inductor_prims.prepare_softmax_online, x, 1),
        (inductor_prims._low_memory_max_pool_with_offsets, image, *window, False),
        (torch.rand, 4),
        (torch.ops._c10d_functional.wait_tensor.default, x),
        (operator.getitem, x, index),
    ]  # fmt: skip
    for op, *args in calls:
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        yield op, tuple(args), kwargs


ON_CPU = {"device": torch.device("cpu"), "requires_grad": False}


def tensors(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def floats(value):
    return [t for t in tensors(value) if (t.is_floating_point() or t.is_complex()) and t.numel()]


def copied(value):
    return pytree.tree_map_only(Tensor, lambda t: t.detach().clone(), value)


def is_finite(value):
    return all(t.isfinite().all() for t in floats(value))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)  # by operator, then by all but the values

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.note(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))

    def note(self, op, args, kwargs):
        if rule_for(op) is UNKNOWN or len(self.calls[op]) >= CALLS:
            return
        given = tensors((args, kwargs))
        key = repr(pytree.tree_map_only(Tensor, lambda t: t.shape, (args, kwargs)))
        dense = all(t.layout is torch.strided for t in given)
        if key not in self.calls[op] and dense and is_finite(given):
            self.calls[op][key] = copied((args, kwargs))


def record_samples(device, wanted):
    pytest.importorskip("expecttest")
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():  # the import freezes flags
        from torch.testing._internal.common_methods_invocations import op_db
    recorder = Recorder()
    for info in op_db:
        name = name_of(info.name.rpartition(".")[2])
        if name not in wanted or info.name.startswith(("masked.", "sparse.", "special.")):
            continue
        if info.variant_test_name == "partial_views":  # their copies lack the storage around them
            continue
        dtype = torch.float32 if info.supports_dtype(torch.float32, device) else torch.complex64
        if not info.supports_dtype(dtype, device):
            continue
        samples = info.sample_inputs(device, dtype, requires_grad=info.supports_autograd)
        for sample in itertools.islice(samples, SAMPLES):
            args = (sample.input, *sample.args)
            if name in ("chunk", "contiguous", "flatten", "narrow", "reshape", "square"):
                recorder.note(name, args, sample.kwargs)  # gone before the dispatcher
            with recorder:
                results = [t for t in floats(info(*args, **sample.kwargs)) if t.requires_grad]
            seeds = [torch.randn_like(result) for result in results]
            with recorder:
                torch.autograd.backward(results, seeds)
    by_name = collections.defaultdict(list)
    for op, found in recorder.calls.items():
        by_name[name_of(op)] += [Call(op, *call) for call in found.values()]
    return by_name


@pytest.fixture(scope="module")
def calls():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        by_name = record_samples("cpu", {*RULES, *INDIRECT.split()})
        for call in written_calls():
            by_name[name_of(call[0])].append(Call(*call))
        yield by_name


class Call:
    """One call of an operator, and the node that the table would be asked about."""

    def __init__(self, op, args, kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs
        graph, self.values = Graph(), {}

        def placeholder(tensor):
            node = graph.placeholder("x")
            node.meta["val"] = self.values[node] = tensor
            return node

        kind = "call_method" if isinstance(op, str) else "call_function"
        self.node = graph.create_node(
            kind, op, *pytree.tree_map_only(Tensor, placeholder, (args, kwargs))
        )
        self.result = self.node.meta["val"] = self.run()
        self.rule = rule_of(self.node)
        self.floats = [node for node, value in self.values.items() if floats(value)]

    def __repr__(self):
        return (
            f"{self.op}{pytree.tree_map_only(Tensor, lambda t: t.shape, (self.args, self.kwargs))}"
        )

    def run(self, changed=None):
        values = copied({**self.values, **(changed or {})})
        args, kwargs = torch.fx.map_arg((self.node.args, self.node.kwargs), values.get)
        return (getattr(Tensor, self.op) if isinstance(self.op, str) else self.op)(*args, **kwargs)

    def planted(self, node):
        """(plant, where it is, result) for each plant, at the first, middle and last element."""
        value = self.values[node]
        for plant in PLANTS if value.numel() else ():
            for index in {0, value.numel() // 2, value.numel() - 1}:
                where = (torch.arange(value.numel(), device=value.device) == index).view(
                    value.shape
                )
                yield plant, where, self.run({node: value.masked_fill(where, plant)})


def refuses_plants(call):
    return name_of(call.op) == "bernoulli"  # it raises an error on what is no probability


def check_passes(call):
    for node, passes in operands(call.node):
        if passes is Passes.NOTHING or node not in call.floats:
            continue
        for plant, _, result in call.planted(node):
            # Blame relies on every result of a reduction, and on the first of other operators.
            for part in tensors(result)[: None if call.rule.form is Form.REDUCTION else 1]:
                if part.numel() and math.isnan(plant):
                    assert part.isnan().any(), f"hides a NaN in {node}"
                elif part.numel() and passes is Passes.BOTH:
                    assert not part.isfinite().all(), f"hides {plant} in {node}"


def check_risk(call):
    risk, form = call.rule.risk, call.rule.form
    if risk is Risk.DOMAIN or form is Form.UNINITIALISED or refuses_plants(call):
        return
    if any(isinstance(x, float) and not math.isfinite(x) for x in pytree.tree_leaves(call.args)):
        return
    assert is_finite(call.result), "makes a non-finite value from the sample"
    numbers = (0.0, 1.0, 3e38, -3e38) if risk is Risk.NONE else (0.0, 1.0)
    # nll_loss_backward divides by a weight that is only 0 where the forward has failed already.
    for number in numbers[1:] if call.op is aten.nll_loss_backward.default else numbers:
        same = {node: torch.full_like(call.values[node], number) for node in call.floats}
        assert is_finite(call.run(same)), f"makes a non-finite value from {number}"
    for node in call.floats if risk is Risk.NONE else ():
        for plant, _, result in call.planted(node):
            if math.isinf(plant):
                assert not any(t.isnan().any() for t in floats(result)), f"turns {plant} into NaN"


def check_form(call):
    form, results = call.rule.form, floats(call.result)
    if not results or results[0].is_complex() or refuses_plants(call):
        return
    if form is Form.VIEW:
        given = call.values[call.node.args[0]]
        assert torch.equal(given.flatten().sort().values, results[0].flatten().sort().values)
    elif form is Form.MOVE and call.rule.risk is Risk.NONE:
        numbers = [
            x for x in pytree.tree_leaves((call.args, call.kwargs)) if type(x) in (int, float)
        ]
        known = [t.flatten() for t in call.values.values()] + [torch.tensor([0, *numbers])]
        known = torch.cat([t.to(results[0].dtype) for t in known])
        assert all(torch.isin(result, known).all() for result in results), "makes new values"
    elif form is Form.PRODUCT and (left_operand(call.node), Passes.BOTH) in operands(call.node):
        for plant, _, result in call.planted(left_operand(call.node)):
            assert not is_finite(result[..., 0]), f"its first column hides {plant}"
    for node in call.floats if form in (Form.ELEMENTWISE, Form.CONSTANT) else ():
        for plant, where, result in call.planted(node):
            spread = ~floats(result)[0].isfinite() & results[0].isfinite()
            spread = spread & ~where if form is Form.ELEMENTWISE else spread
            assert not spread.any(), f"spreads {plant} from {node}"


def complaints(calls):
    found = {}
    for call, check in itertools.product(calls, (check_passes, check_risk, check_form)):
        try:
            check(call)
        except AssertionError as error:
            found.setdefault(str(error).partition("\n")[0], call)
    return found


@pytest.mark.parametrize("name", sorted(RULES.keys() - CUDA_ONLY))
def test_row_is_true(name, calls):
    assert calls[name], "no call reaches this operator"
    assert not complaints(calls[name])


def test_rows_without_a_cpu_kernel_promise_to_pass_nothing_on():
    for name in CUDA_ONLY:
        assert RULES[name].passes == (Passes.NOTHING,)
        assert RULES[name].form is Form.OTHER
        assert hasattr(aten, name) or hasattr(aten, f"_{name}")


@pytest.mark.parametrize(
    ("name", "row"),
    [("tanh", "neg"), ("fmax", "maximum"), ("log", "sin"), ("sin", "abs"), ("sum", "view"),
     ("cumsum", "add"), ("neg", "flip")],
)  # fmt: skip
def test_a_false_row_is_caught(name, row, calls, monkeypatch):
    monkeypatch.setitem(RULES, name, RULES[row])
    rule_for.cache_clear()
    try:
        assert complaints([Call(call.op, call.args, call.kwargs) for call in calls[name]])
    finally:
        rule_for.cache_clear()


@torch.library.custom_op("table_test::tanh", mutates_args=())
def false_friend(x: Tensor) -> Tensor:
    return x.log()


false_friend.register_fake(torch.empty_like)


def test_an_unknown_operator_may_hide_and_create_anything():
    def relu(x):
        return x

    assert UNKNOWN.risk is Risk.DOMAIN
    assert UNKNOWN.passes == (Passes.NOTHING,)
    for op in (aten.special_zeta.default, torch.ops.table_test.tanh.default, relu):
        assert rule_for(op) is UNKNOWN


@pytest.mark.parametrize("replay_bytes", [None, 0])
def test_a_custom_operator_is_probed_and_blamed(replay_bytes):
    def program(x):
        y = false_friend(x + 1)
        return y * 2

    fault = fault_of(lambda: compiled(program, replay_bytes=replay_bytes)(-2 * torch.ones(3)))
    assert source_of(fault) == "y = false_friend(x + 1)"


def test_public_names():
    assert public_name("native_batch_norm_legit_functional") == "batch_norm"
    assert public_name("scaled_dot_product_efficient_attention") == "scaled_dot_product_attention"
    assert public_name("linalg_vector_norm") == "linalg_vector_norm"
