"""The rows of a report that describe values: their ranges, and why an operator failed on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guarded.passes.readings import real_elements

_MOST_INPUTS_SHOWN = 4

_LOG = "log is -inf at 0 and NaN below it; clamp its input, or use log_softmax or logsigmoid"
_EXP = "exp overflows above 88.7 (11.1 in float16); clamp its input, or work with logarithms"
_DIVISION = "a denominator is 0, or tiny beside its numerator; clamp it or add an epsilon"
_SOFTMAX = "a row holds nothing but -inf, or holds +inf; leave one position of each row unmasked"
_ARC = "the input is outside [-1, 1]; clamp it to just inside"

_FORWARD = {
    "log log2 log10": _LOG,
    "log1p": "log1p is -inf at -1 and NaN below it; clamp its input",
    "exp exp2 expm1 cosh sinh": _EXP,
    "div reciprocal": _DIVISION,
    "sqrt": "sqrt of a negative number is NaN; clamp its input: masking the result is not enough",
    "rsqrt": "rsqrt is infinite at 0 and NaN below it; add an epsilon inside the root",
    "pow": "a negative base has no fractional power, and 0 no negative one; or the power overflows",
    "acos asin atanh": _ARC,
    "softmax log_softmax logsumexp": _SOFTMAX,
    "nll_loss_forward nll_loss2d_forward": "every target is ignored, so the mean is 0 / 0, or a "
    "target's logit is masked; drop such batches, or divide a summed loss by a clamped count",
    "mean": "the mean of no elements is NaN; divide a sum by a clamped count",
    "var std var_mean": "the unbiased variance of one element is NaN; use correction=0",
}
_BACKWARD = {
    "sqrt": "the derivative of sqrt is infinite at 0; add an epsilon inside the root",
    "std": "the derivative of std is infinite at 0; take the root of var plus an epsilon",
    "log log2 log10 log1p": "the derivative of log is infinite at 0, even in a branch that `where` "
    "drops; make the input safe before the log",
    "pow": "a power below 1 has an infinite slope at 0; add an epsilon to the base",
    "acos asin atanh": "the slope is infinite at -1 and 1; clamp the input to just inside",
    "div reciprocal rsqrt": "the derivative divides by a power of a tiny or zero number, even in a "
    "branch that `where` drops; make the denominator safe first",
    "atan2 angle": "the derivative is 0 / 0 at the origin; move the input off it",
    "exp": _EXP,
    "linalg_cholesky_ex": "the matrix is not positive definite; add a multiple of the identity",
    "linalg_eigh linalg_svd": "the derivative is infinite where two eigenvalues or singular values "
    "are equal; perturb the matrix",
}
_WHY = {
    (phase, op): text
    for phase, table in (("forward", _FORWARD), ("backward", _BACKWARD))
    for ops, text in table.items()
    for op in ops.split()
}


def why(phase: str, op: str | None, kind: str, inputs: Sequence[tuple[str, Tensor]]) -> str | None:
    if phase == "input":
        return "the batch held it already; check the data and its preprocessing"
    if phase == "parameter":
        return "it was there before this step; check initialisation, loading and the last update"
    if (phase, op) in _WHY:
        return _WHY[phase, op]
    if kind == "inf" and any(value.dtype is torch.float16 for _, value in inputs):
        return "float16 ends at 65504; scale down earlier, or compute this in bfloat16 or float32"
    if any(real_elements(value).isinf().any() for _, value in inputs):
        return "Inf times 0 and Inf minus Inf are NaN; apply the mask with where or masked_fill"
    return None


def input_rows(inputs: Sequence[tuple[str, Tensor]]) -> list[tuple[str, str]]:
    return [("inputs", f"{name}: {summary(value)}") for name, value in inputs[:_MOST_INPUTS_SHOWN]]


def summary(value: Tensor) -> str:
    """Such as `float32[8, 256], min 0, max 3.1, 17 zeros`."""
    facts = [f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"]
    real = real_elements(value.float() if value.dtype is torch.bool else value)
    real = real if real.dtype is torch.float64 else real.float()
    finite = real[real.isfinite()]
    if finite.numel():
        facts += [f"min {finite.min().item():.3g}", f"max {finite.max().item():.3g}"]
    for count, one, many in (
        ((real == 0).sum(), "zero", "zeros"),
        (real.isnan().sum(), "NaN", "NaN"),
        (real.isposinf().sum(), "+Inf", "+Inf"),
        (real.isneginf().sum(), "-Inf", "-Inf"),
    ):
        if count:
            facts.append(f"{int(count)} {one if count == 1 else many}")
    return ", ".join(facts)
