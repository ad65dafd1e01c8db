"""Small mistakes, and healthy code that looks like them. A line that ends in `# !` is at fault."""

import pytest
import torch
from support import fault_of, source_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import guarded

INF, NAN = torch.inf, torch.nan
FAULTY, HEALTHY = [], []


def blames(phase, op, kind):
    return lambda function: FAULTY.append(
        pytest.param(function, phase, op, kind, id=function.__name__)
    )


class Body(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3, 4))
        self.body = Body(function)

    def forward(self, x):
        return self.body(x + self.shift).sum()


def data():
    """One zero, at [0, 0]; all else is positive."""
    return torch.arange(12.0).view(3, 4) / 12


@blames("forward", "log", "inf")
def in_place(x):
    y = x.clone()
    y.log_()  # !
    return y * 2


@blames("forward", "div", "nan")
def written_through_one_view_and_read_through_another(x):
    y = x.detach().clone()
    y[2] = (-y[2]).sqrt()
    y.t()[0, :2] = y[:2, 0] / y[:2, 0]  # !
    return y.flatten()[:8] * x[0, 1]


@blames("backward", "sqrt", "inf")
def in_place_on_a_view(x):
    y = x.clone()
    y[0].sqrt_()  # !
    return y.detach().neg().exp() * y


@blames("forward", "reciprocal", "inf")
def into_out(x):
    target = torch.full((3, 4), NAN)
    torch.reciprocal(x.detach(), out=target)  # !
    return target + x


@blames("forward", "log", "inf")
def beside_a_nan_that_is_dropped(x):
    harmless = (x.detach() - 0.5).sqrt()
    harmful = x.log()  # !
    return torch.cat([harmless, harmful])[3:]


@blames("forward", "mul", "nan")
def mask_times_zero(x):
    mask = torch.zeros(3, 4)
    mask[0] = -INF
    return mask * x  # !


@blames("forward", "softmax", "nan")
def mask_from_a_literal(x):
    mask = torch.tensor([[0.0], [-INF], [0.0]])
    return (x + mask).softmax(-1)  # !


@blames("forward", "to", "inf")
def cast_that_overflows(x):
    return (x * 1e6).half().float()  # !


@blames("forward", "var", "nan")
def variance_of_one(x):
    return x[:1].var(0)  # !


@blames("forward", "log", "inf")
def complex_logarithm(x):
    z = torch.complex(x, x).log()  # !
    return torch.view_as_real(z.conj().resolve_conj())


@blames("forward", "log", "inf")
def one_of_many_tensors(x):
    rows = torch._foreach_log(list(x.detach() + 1))
    torch._foreach_log_(rows)  # !
    return rows[0] + x


@blames("backward", "asin", "inf")
def derivative_by_a_formula(x):
    return torch.asin(1 - x) + x  # !


@blames("backward", "div", "inf")
def gradient_hook(x):
    def rescale(gradient):
        return gradient / 0  # !

    y = x * 2
    y.register_hook(rescale)
    return y


@blames("backward", "div", "inf")
def custom_function(x):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0].sqrt())  # !

    return Root.apply(x)


def hidden_nan(x):
    root = (x - 0.5).sqrt()  # !
    return torch.where(x > 0.5, root, 0)


def steep(x):
    return x.sqrt()  # !


@blames("forward", "sqrt", "nan")
def recomputed(x):
    return checkpoint(hidden_nan, x, use_reentrant=False)


@blames("forward", "sqrt", "nan")
def recomputed_reentrantly(x):
    return checkpoint(hidden_nan, x, use_reentrant=True)


@blames("backward", "sqrt", "inf")
def backward_in_a_checkpoint(x):
    return checkpoint(steep, x, use_reentrant=False)


@blames("backward", "sqrt", "inf")
def backward_in_a_reentrant_checkpoint(x):
    return checkpoint(steep, x, use_reentrant=True)


@blames("backward", "linalg_vector_norm", "inf")
def gradient_penalty(x):
    size = torch.linalg.vector_norm(x[1] * 1e-20)  # !
    (slope,) = torch.autograd.grad(size * 1e19, x, create_graph=True)
    return slope[1, 0] * 1e30


@HEALTHY.append
def nan_gradient_that_is_dropped_after_a_reentrant_checkpoint(x):
    return checkpoint(steep, x.masked_fill(x == 0, 0), use_reentrant=True)


@HEALTHY.append
def nan_gradient_that_a_hook_cleans(x):
    x.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return x.sqrt()


@HEALTHY.append
def running_minimum(x):
    least = torch.full((4,), INF)
    for row in x:
        least = torch.minimum(least, row)
    return least


@HEALTHY.append
def masked_attention(x):
    mask = torch.full((3, 3), -INF).triu(1)
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=mask)


@HEALTHY.append
def missing_labels(x):
    labels = torch.tensor([NAN, 1, 2, NAN]).expand(3, 4)
    known = ~labels.isnan()
    return F.mse_loss(x[known], labels[known])


@HEALTHY.append
def odd_tensors(x):
    torch.zeros(0, 3).log().t_().resize_(2)
    torch.ones(2, device="meta").log()
    torch.full((2,), NAN).to(torch.float8_e4m3fn).view(torch.uint8)
    (x.detach().log().to_sparse() * 2).to_dense().to_sparse_csr().values()
    for layout in (torch.jagged, torch.strided):
        torch.nested.nested_tensor([x.detach().log(), x.detach()[:2]], layout=layout) * 2
    return x


@HEALTHY.append
def branches_and_transforms(x):
    chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.detach(),))
    torch.autograd.functional.jacobian(torch.sin, x[0].detach(), vectorize=True)
    return chosen + torch.vmap(torch.func.grad(lambda row: row.exp().sum()))(x)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(("function", "phase", "op", "kind"), FAULTY)
def test_faulty(function, phase, op, kind):
    with guarded.detect_anomaly():
        fault = fault_of(lambda: Model(function)(data()).backward())
    assert (fault.phase, fault.op, fault.kind, fault.exact) == (phase, op, kind, True), fault
    assert source_of(fault).endswith("# !"), fault
    assert fault.module == "body"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("function", HEALTHY)
def test_healthy(function):
    model = Model(function)
    with guarded.detect_anomaly():
        model(data()).backward()
    assert model.shift.grad.isfinite().all()


@pytest.fixture
def detecting():
    with guarded.detect_anomaly():
        yield


@pytest.mark.usefixtures("detecting")
class TestAroundTheModel:
    def test_a_loss_outside_it_whose_gradients_are_finite(self):
        logits = nn.Linear(4, 4)(data())
        loss = F.cross_entropy(logits, torch.full((3,), -100))  # !
        fault = fault_of(loss.backward)
        assert (fault.op, fault.module, source_of(fault)[-3:]) == ("nll_loss", None, "# !")

    def test_preprocessing_is_blamed_for_what_it_computes(self):
        x = data().log()
        assert fault_of(lambda: Model(torch.sin)(x).backward()).op == "log"

    def test_a_batch_is_blamed_for_what_was_put_in_it(self):
        class Keyed(nn.Module):
            def forward(self, *, batch):
                return batch["pixels"][1:] + 1

        x = data()
        x[2, 2] = NAN
        fault = fault_of(lambda: Keyed()(batch={"pixels": x}))
        assert (fault.phase, fault.tensor) == ("input", "batch['pixels']")

    def test_a_weight_that_the_optimizer_spoilt(self):
        model = nn.Sequential(nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        model(torch.zeros(4)).backward()
        optimizer.step()  # !
        fault = fault_of(lambda: model(torch.ones(4)).backward())
        assert (fault.phase, fault.tensor, fault.module) == ("parameter", "0.weight", "0")
        assert "by `addcdiv`" in dict(fault.details)["written"]

    def test_a_buffer(self):
        model = nn.Sequential(Body(torch.log), nn.BatchNorm1d(4))
        fault = fault_of(lambda: model(data()))
        assert (fault.op, fault.module) == ("log", "0")
        assert dict(fault.details)["reached"] == "the buffer 1.running_mean"

    def test_a_cache_of_garbage_and_a_stored_mask_are_no_spoilt_buffers(self):
        model = Body(lambda x: model.cache[:3].copy_(x) + 1)
        model.register_buffer("cache", torch.full((5, 4), NAN))
        model.register_buffer("mask", torch.full((4,), -INF))
        assert model(data()).isfinite().all()
        guarded.check()

    def test_a_bare_leaf_and_a_python_number(self):
        weight = torch.zeros(2, requires_grad=True)
        with pytest.raises(guarded.NonFiniteError, match=r"a tensor of shape \[2\]"):
            weight.sqrt().sum().backward()
        with pytest.raises(guarded.NonFiniteError, match="a Python number that is NaN"):
            (weight * NAN).sum().backward()

    def test_a_plain_attribute(self):
        class Table(nn.Module):
            def forward(self, x):
                return x + self.table

        model = nn.Sequential(Table())
        model[0].table = torch.zeros(4)
        model[0].table.numpy()[1] = NAN
        fault = fault_of(lambda: model(data()))
        assert (fault.phase, fault.tensor) == ("parameter", "0.table")

    def test_a_sparse_gradient(self):
        table = nn.Embedding.from_pretrained(data(), freeze=False, sparse=True)
        fault = fault_of(lambda: table(torch.tensor([0, 2])).sqrt().sum().backward())
        assert (fault.op, dict(fault.details)["reached"]) == ("sqrt", "the gradient of weight")

    @pytest.mark.parametrize(
        "gradient",
        [
            lambda f, x: torch.autograd.grad(f(x.requires_grad_()), x),
            lambda f, x: torch.func.grad(f)(x),
        ],
    )
    def test_gradients_that_are_returned(self, gradient):
        fault = fault_of(lambda: gradient(lambda x: steep(x).sum(), data()))
        assert (fault.phase, source_of(fault)) == ("backward", "return x.sqrt()  # !")

    def test_a_value_that_no_operator_wrote_is_not_blamed_on_one(self):
        def through_numpy(x):
            y = x.detach() * 2
            y.numpy()[0] = NAN
            return y[:2].clone() + x[0]

        fault = fault_of(lambda: Model(through_numpy)(data()).backward())
        assert (fault.phase, fault.op, fault.exact) == ("outside", None, False)

    def test_modules_that_are_called_one_by_one_have_their_registered_names(self):
        model = nn.ModuleDict({"first": nn.Identity(), "second": nn.Sequential(Body(hidden_nan))})
        guarded.register(model)
        x = data().requires_grad_()
        assert fault_of(lambda: model["second"](x).sum().backward()).module == "second.0"

    def test_a_traced_graph_that_is_guarded_too(self):
        checked = guarded.instrument(torch.fx.symbolic_trace(lambda x: x.sqrt().sum()))
        assert fault_of(lambda: checked(data().requires_grad_()).backward()).op == "sqrt"
        assert fault_of(lambda: checked(-data())).op == "sqrt"
        guarded.check()
