"""Common mistakes, and healthy code that looks like them. The labels are model-labelled.

A case takes `h`, a 4 x 8 projection of the batch with no bias, and the batch `x` itself.
GUARDED_INNER=inductor runs them on Inductor.
"""

import inspect
import math
import os

import pytest
import torch
from support import compiled, fault_of
from torch import nn
from torch.nn import functional as F

import guarded
from guarded.blame import faults
from guarded.blame.replay import NotReplayable

INNER = os.environ.get("GUARDED_INNER", "aot_eager")
FAULTY, HEALTHY = [], []


def zero_row(x):
    x[1] = 0


def outlier(x):
    x[1] *= 1e4


def huge(x):
    x[1] *= 1e20


def duplicate(x):
    x[1] = x[0]


def faulty(phase, op, spoil=zero_row, dtype=torch.float32):
    def add(case):
        FAULTY.append(pytest.param(case, phase, op, spoil, dtype, id=case.__name__))

    return add


def healthy(spoil=zero_row, dtype=torch.float32):
    return lambda case: HEALTHY.append(pytest.param(case, spoil, dtype, id=case.__name__))


def padding(x):
    return (x == 0).all(-1, keepdim=True)


def future(size):
    return torch.full((size, size), -math.inf).triu(1)


@faulty("forward", "pow", outlier)
def gamma_of_negative_pixel(h, x):
    pixel = h + 10
    return pixel**2.2  # culprit


@faulty("backward", "pow")
def generalised_mean_of_dead_channel(h, x):
    power = h.abs().pow(3).mean(-1)
    return power.pow(1 / 3)  # culprit


@faulty("forward", "pow")
def inverse_root_of_isolated_node(h, x):
    degree = x.abs().sum(-1, keepdim=True)
    scale = degree.pow(-0.5)  # culprit
    return h * scale


@faulty("backward", "pow", outlier)
def focal_weight_of_certain_sample(h, x):
    p = h.sigmoid()
    weight = (1 - p) ** 0.5  # culprit
    return weight * F.softplus(-h)


@faulty("backward", "atan2", lambda x: x[1].mul_(1e-20))
def phase_of_faint_signal(h, x):
    real, imaginary = h.chunk(2, -1)
    return torch.atan2(imaginary, real)  # culprit


@faulty("forward", "div")
def normalised_by_hand(h, x):
    length = h.norm(dim=-1, keepdim=True)
    return h / length  # culprit


# Inductor keeps the epsilon in float32, so only the gradient overflows.
@faulty("backward" if INNER == "inductor" else "forward", "div", dtype=torch.float16)
def normalize_epsilon_underflows(h, x):
    return F.normalize(h, dim=-1)  # culprit


@faulty("forward", "linalg_vector_norm", huge)
def norm_overflows(h, x):
    length = torch.linalg.vector_norm(h, dim=-1)  # culprit
    return length - 1


@faulty("forward", "div")
def standardised_constant_row(h, x):
    centred = h - h.mean(-1, keepdim=True)
    spread = h.std(-1, keepdim=True)
    return centred / spread  # culprit


@faulty("backward", "sqrt")
def statistics_pooling(h, x):
    var = h.var(-1)
    std = torch.sqrt(var)  # culprit
    return torch.cat([h.mean(-1), std])


@faulty("backward", "sqrt")
def layer_norm_epsilon_outside_root(h, x):
    centred = h - h.mean(-1, keepdim=True)
    std = centred.square().mean(-1, keepdim=True).sqrt()  # culprit
    return centred / (std + 1e-5)


@faulty("forward", "layer_norm")
def layer_norm_without_epsilon(h, x):
    return F.layer_norm(h, (8,), eps=0.0)  # culprit


@faulty("forward", "rsqrt", dtype=torch.float16)
def rms_norm_epsilon_underflows(h, x):
    energy = (h * h).mean(-1, keepdim=True) + 1e-50
    scale = energy.rsqrt()  # culprit
    return h * scale


@faulty("forward", "sqrt", lambda x: x[1].fill_(3))
def variance_by_difference_of_means(h, x):
    var = x.square().mean(-1) - 1.01 * x.mean(-1).square()
    return h.sum(-1) / var.sqrt()  # culprit


@faulty("forward", "logsumexp")
def logsumexp_of_nothing(h, x):
    scores = h.masked_fill(padding(x), -math.inf)
    total = scores.logsumexp(-1)  # culprit
    return total * 0.5


@faulty("backward", "logsumexp")
def logsumexp_of_nothing_dropped_later(h, x):
    scores = h + torch.where(padding(x), -math.inf, 0.0)
    total = scores.logsumexp(-1, keepdim=True)  # culprit
    return total.masked_fill(padding(x), 0)


@faulty("forward", "exp", outlier)
def softmax_by_hand(h, x):
    grown = h.exp()  # culprit
    return grown / grown.sum(-1, keepdim=True)


@faulty("forward", "exp", outlier)
def sigmoid_by_hand(h, x):
    grown = torch.exp(-h)  # culprit
    return 1 / (1 + grown)


@faulty("forward", "log", outlier)
def kl_of_log_of_softmax(h, x):
    log_p = h.softmax(-1).log()  # culprit
    return F.kl_div(log_p, torch.full_like(h, 1 / 8), reduction="batchmean")


@faulty("forward", "xlogy", outlier)
def kl_with_logits_for_target(h, x):
    log_p = h.log_softmax(-1)
    return F.kl_div(log_p, x + 10, reduction="batchmean")  # culprit


@faulty("forward", "mul")
def entropy_of_masked_policy(h, x):
    illegal = padding(x) & (torch.arange(8) > 3)
    log_p = h.masked_fill(illegal, -math.inf).log_softmax(-1)
    p = log_p.exp()
    terms = p * log_p  # culprit
    return -terms.sum(-1)


@faulty("backward", "xlogy", outlier)
def entropy_by_xlogy(h, x):
    p = h.softmax(-1)
    return -torch.xlogy(p, p).sum(-1)  # culprit


@faulty("forward", "nll_loss")
def target_is_masked(h, x):
    logits = h.masked_fill(padding(x) & (torch.arange(8) == 2), -math.inf)
    return F.cross_entropy(logits, torch.full((4,), 2))  # culprit


@faulty("forward", "sum")
def label_smoothing_over_masked_logits(h, x):
    logits = h.masked_fill(padding(x) & (torch.arange(8) == 5), -math.inf)
    return F.cross_entropy(logits, torch.full((4,), 2), label_smoothing=0.1)  # culprit


@faulty("forward", "log", outlier)
def bce_by_hand(h, x):
    p = h.sigmoid().clamp(min=1e-7)
    positive = p.log()
    negative = (1 - p).log()  # culprit
    return -(0.3 * positive + 0.7 * negative)


@faulty("forward", "div")
def bce_weight_of_absent_class(h, x):
    count = x.count_nonzero(-1)[:, None]
    weight = (8 - count) / count  # culprit
    return F.binary_cross_entropy_with_logits(h, (x > 0).float(), pos_weight=weight)


@faulty("forward", "logit", outlier)
def logit_of_saturated_sigmoid(h, x):
    p = h.sigmoid()
    return torch.logit(p)  # culprit


@faulty("forward", "atanh", outlier)
def action_unsquashed(h, x):
    action = x.tanh()
    raw = torch.atanh(action)  # culprit
    return (raw - h).square()


@faulty("forward", "erfinv", outlier)
def gaussian_quantile(h, x):
    p = h.tanh()
    return p.erfinv()  # culprit


@faulty("forward", "lgamma")
def dirichlet_with_zero_concentration(h, x):
    concentration = h.abs()
    return concentration.lgamma().sum(-1)  # culprit


@faulty("backward", "acosh", duplicate)
def hyperbolic_distance_to_itself(h, x):
    gap = (h[0] - h[1:]).square().sum(-1)
    return torch.acosh(1 + gap)  # culprit


@faulty("forward", "reciprocal", duplicate)
def inverse_distance_weights(h, x):
    distance = torch.cdist(h[:1], h[1:])
    weight = distance.reciprocal()  # culprit
    return weight / weight.sum()


@faulty("forward", "remainder")
def zero_period(h, x):
    period = x.abs().amax(-1, keepdim=True)
    return h % period  # culprit


@faulty("forward", "linalg_slogdet")
def log_determinant_of_singular_matrix(h, x):
    gram = h @ h.t()
    return torch.linalg.slogdet(gram).logabsdet  # culprit


@faulty("forward", "linalg_inv_ex")
def inverse_of_singular_matrix(h, x):
    gram = h @ h.t()
    inverse = torch.linalg.inv_ex(gram).inverse  # culprit
    return inverse @ h


@faulty("backward", "linalg_eigh", lambda x: x.zero_())
def equal_eigenvalues(h, x):
    covariance = h @ h.t() + torch.eye(4)
    vectors = torch.linalg.eigh(covariance).eigenvectors  # culprit
    return vectors.abs()[:, 0]


@faulty("backward", "linalg_svd", lambda x: x.zero_())
def equal_singular_values(h, x):
    left, _, right = torch.linalg.svd(h, full_matrices=False)  # culprit
    return (left @ right)[0]


@faulty("forward", "mul")
def mask_by_multiplying_with_inf(h, x):
    bias = padding(x).float() * -math.inf  # culprit
    return (h + bias.where(padding(x).any(), 0)).softmax(0)


@faulty("forward", "softmax")
def left_padding_under_causal_mask(h, x):
    scores = h @ h.t() + future(4)
    scores = scores.masked_fill(padding(x).roll(-1, 0).t(), -math.inf)
    weights = scores.softmax(-1)  # culprit
    return weights @ h


@faulty("forward", "log")
def attention_bias_from_negative_count(h, x):
    q = h[None, None]
    bias = (x.abs().sum(-1) - 0.01).log()  # culprit
    return F.scaled_dot_product_attention(q, q, q, bias.expand(4, 4))


@faulty("forward", "scaled_dot_product_attention", huge)
def attention_scores_overflow(h, x):
    q = h[None, None]
    return F.scaled_dot_product_attention(q, q, q, is_causal=True)  # culprit


@faulty("forward", "to", lambda x: x[1].mul_(1e6))
def cast_to_float16(h, x):
    small = h.half()  # culprit
    return (small @ torch.ones(8, 2, dtype=torch.float16) / 4).float()


@faulty("forward", "mm", lambda x: x[1].mul_(1e3))
def gram_matrix_under_autocast(h, x):
    with torch.autocast("cpu", torch.float16):
        gram = h @ h.t()  # culprit
    return gram.float() / 32


@faulty("forward", "log1p", outlier, torch.bfloat16)
def bfloat16_sigmoid_is_one(h, x):
    p = h.sigmoid()
    return torch.log1p(-p)  # culprit


@faulty("forward", "log")
def log_spectrum_of_silence(h, x):
    power = torch.fft.rfft(h).abs().square()
    return power.log()  # culprit


@faulty("forward", "div")
def unit_phasor_of_silence(h, x):
    spectrum = torch.fft.fft(h)
    phasor = spectrum / spectrum.abs()  # culprit
    return torch.view_as_real(phasor)


@faulty("backward", "sqrt")
def complex_root_at_zero(h, x):
    z = torch.view_as_complex(h.view(4, 4, 2))
    root = z.sqrt()  # culprit
    return root.real


@faulty("forward", "cumprod", lambda x: x[1].mul_(1e6))
def long_product(h, x):
    growth = (1 + h.abs()).cumprod(-1)  # culprit
    return growth.log()


@faulty("backward", "div")
def division_guarded_after_the_fact(h, x):
    total = x.abs().sum(-1, keepdim=True)
    share = h / total  # culprit
    return torch.where(total > 0, share, 0)


@faulty("forward", "div")
def real_fault_beside_missing_labels(h, x):
    labels = torch.where(x > 1, math.nan, x)
    error = (h - labels).masked_fill(labels.isnan(), 0)
    return error / x.abs().amax(-1, keepdim=True)  # culprit


@faulty("forward", "log")
def written_through_a_view(h, x):
    out = h.abs()
    out[:2, 4:].log_()  # culprit
    return out * 2


@faulty("forward", "div")
def mean_of_empty_segment(h, x):
    segment = torch.arange(4).masked_fill(padding(x)[:, 0], 0)
    total = torch.zeros_like(h).index_add(0, segment, h)
    count = torch.zeros(4).index_add(0, segment, torch.ones(4))
    return total / count[:, None]  # culprit


@faulty("forward", "log")
def gaussian_with_zero_scale(h, x):
    scale = h.abs()
    normal = torch.distributions.Normal(h, scale, validate_args=False)
    return normal.entropy()  # culprit


@healthy()
def norms_at_zero(h, x):
    return h.norm(dim=-1) + F.normalize(h).sum(-1) + F.cosine_similarity(h, x) + h.std(-1)


@healthy(duplicate)
def distances_at_zero(h, x):
    return torch.cdist(h, h).sum() + F.pairwise_distance(h[:2], h[1:3]).sum()


@healthy()
def normalisation_layers_on_constant_row(h, x):
    return F.layer_norm(h, (8,)) + F.rms_norm(h, (8,)) + F.group_norm(h, 2)


@healthy(outlier)
def saturated_losses(h, x):
    target = (x > 0).float()
    return F.binary_cross_entropy(h.sigmoid(), target) + F.kl_div(
        h.log_softmax(-1), target, reduction="sum"
    )


@healthy()
def attention_with_fully_masked_row(h, x):
    q = h[None, None]
    return F.scaled_dot_product_attention(q, q, q, ~padding(x).expand(4, 4))


@healthy()
def masked_logits_in_cross_entropy(h, x):
    return F.cross_entropy(h.masked_fill(torch.arange(8) > 5, -math.inf), torch.arange(4))


@healthy()
def max_pooling_over_padding(h, x):
    return h.masked_fill(padding(x), -math.inf).amax(0) + h.masked_fill(padding(x), math.inf).min()


@healthy()
def top_k_routing(h, x):
    values, experts = h.topk(2)
    return torch.full_like(h, -math.inf).scatter(1, experts, values).softmax(-1) * x


@healthy()
def double_where(h, x):
    return torch.where(h > 0, torch.where(h > 0, h, 1).log(), 0)


@healthy()
def inverse_degree_cleaned(h, x):
    scale = x.abs().sum(-1, keepdim=True).pow(-0.5)
    return h * scale.masked_fill(scale.isinf(), 0)


@healthy()
def nan_in_a_metric_only(h, x):
    return h + 0 * (h.detach() / x).isnan().float()


@healthy(lambda x: x.mul_(200), torch.float16)
def float16_values_whose_sum_overflows(h, x):
    return (h.abs() * 100).clamp(max=60000).float() / 60000


class Case(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, h, x):
        return self.case(h, x)


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.encoder = nn.Linear(8, 8, bias=False)
        self.case = Case(case)

    def forward(self, x):
        return self.case(self.encoder(x), x).float().mean()


def prepare(case, spoil, dtype):
    model = compiled(Model(case).to(dtype), INNER, loss_scaling=False)
    good = torch.randn(4, 8)
    bad = good.clone()
    spoil(bad)

    def step(x):
        model.zero_grad()
        model(x.to(dtype)).backward()
        guarded.check()

    step(good)
    return model, lambda: step(bad)


def no_replay(*_):
    raise NotReplayable("replay is off")


@pytest.mark.parametrize(("case", "phase", "op", "spoil", "dtype"), FAULTY)
def test_mistake_is_blamed(case, phase, op, spoil, dtype, monkeypatch):
    lines, first = inspect.getsourcelines(case)
    (line,) = [number for number, text in enumerate(lines, first) if "# culprit" in text]
    _, bad_step = prepare(case, spoil, dtype)
    fault = fault_of(bad_step)
    assert (fault.exact, fault.phase, fault.module) == (True, phase, "case"), str(fault)
    assert (fault.file, fault.line, fault.op) == (__file__, line, op), str(fault)

    monkeypatch.setattr(faults, "exact_origin", no_replay)  # spares a second compilation
    fault = fault_of(bad_step)
    assert not fault.exact
    assert (__file__, line) in fault.suspects[:3], str(fault)


@pytest.mark.parametrize(("case", "spoil", "dtype"), HEALTHY)
def test_healthy_code_stays_quiet(case, spoil, dtype):
    model, odd_step = prepare(case, spoil, dtype)
    odd_step()
    assert model.encoder.weight.grad.isfinite().all()
