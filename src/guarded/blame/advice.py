"""The rows of a report that describe values: their ranges, their way, and why they went bad."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from guarded.passes.operators import public_name
from guarded.passes.readings import real_elements

MOST_STOPS_SHOWN = 6
_MOST_INPUTS_SHOWN = 4

Stop = TypeVar("Stop")

_LOG = "log is -inf at 0 and NaN below it; clamp its input, or use log_softmax or logsigmoid"
_EXP = "exp overflows above 88.7 (11.1 in float16); clamp its input, or work with logarithms"
_DIVISION = "a denominator is 0, or tiny beside its numerator; clamp it or add an epsilon"
_SOFTMAX = "a row holds nothing but -inf, or holds +inf; leave one position of each row unmasked"
_NOT_DEFINITE = "the matrix is not positive definite; add a multiple of the identity"
_FLOAT16 = "float16 ends at 65504; scale down earlier, or compute this in bfloat16 or float32"
_INF_TIMES_0 = "Inf times 0 and Inf minus Inf are NaN; apply the mask with where or masked_fill"
UNINITIALISED = "uninitialised memory is read before it is written; use zeros, or fill it"
ONLY_WHEN_COMPILED = (
    "the compiled code makes it again on the same inputs, and eager operators do not: suspect the "
    "compiler, and try inner='aot_eager'"
)
TRANSIENT = (
    "it is transient: it does not come back on the same inputs; suspect the hardware, a race, or "
    "an input that was overwritten"
)
COMPILED_OR_TRANSIENT = (
    "eager operators do not make it: suspect the compiler, and try inner='aot_eager'. If it does "
    "not come back on the same inputs, it was transient"
)
UNUSED_OUTPUT = (
    "if this output is only logged, detach it: a compiled backward also runs through an unused "
    "output, and 0 times NaN spoils the gradients"
)
SOME_GRADIENT = "a gradient"
RECEIVED = "this rank received it from another"
LOOK_INSIDE = "guarded.detect_anomaly() looks inside such code"
MASKED_TOO_LATE = (
    "the loss drops it, but the backward multiplies it by 0; replace it before the first operator"
)

_FORWARD = {
    "log log2 log10": _LOG,
    "log1p": "log1p is -inf at -1 and NaN below it; clamp its input",
    "exp exp2 expm1 cosh sinh": _EXP,
    "div reciprocal": _DIVISION,
    "sqrt": "sqrt of a negative number is NaN; clamp its input: masking the result is not enough",
    "rsqrt": "rsqrt is infinite at 0 and NaN below it; add an epsilon inside the root",
    "pow": "a negative base has no fractional power, and 0 no negative one; or the power overflows",
    "acos asin": "the input is outside [-1, 1]; clamp it to just inside",
    "atanh erfinv": "the result is infinite at -1 and 1, and NaN beyond; clamp to just inside",
    "acosh": "the input is below 1; clamp it to just above",
    "logit": "logit is infinite at 0 and 1; pass eps, or keep the value from before the sigmoid",
    "lgamma digamma": "there is a pole at 0 and at each negative integer; keep the input positive",
    "xlogy": "the logarithm's argument is 0 or negative; kl_div takes probabilities as its target",
    "fmod remainder floor_divide": _DIVISION,
    "softmax log_softmax logsumexp": _SOFTMAX,
    "scaled_dot_product_attention": "the scores overflow, or the mask holds +inf; scale or "
    "normalise the queries and keys",
    "layer_norm group_norm batch_norm rms_norm": "the variance overflows, or it is 0 and so is eps",
    "weight_norm": "a row of the direction `v` is all zeros, so it is divided by a norm of 0",
    "linalg_vector_norm": "the squares overflow; divide by the largest magnitude first",
    "linalg_cholesky_ex": _NOT_DEFINITE,
    "linalg_inv_ex linalg_solve_ex linalg_solve_triangular linalg_slogdet": "the matrix is "
    "singular; add a multiple of the identity",
    "prod cumprod": "the product overflows; sum logarithms instead",
    "ctc_loss": "a target is too long for its input; drop such samples, or pass zero_infinity=True",
    "nll_loss": "every target is ignored, so the mean is 0 / 0; drop such batches, or divide a "
    "summed loss by a clamped count",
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
    "acosh": "the slope is infinite at 1; clamp the input to just above",
    "xlogy": "the derivative is 0 / 0 where both inputs are 0; clamp the second",
    "logsumexp": "a row holds nothing but -inf, and its derivative is NaN even if the result is "
    "dropped; mask with a large finite number",
    "linalg_cholesky_ex": _NOT_DEFINITE,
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
        return "it was there when the model was called; check the data, and the code that made it"
    if phase == "parameter":
        return "it was there before this step; check initialisation, loading and the last update"
    op = public_name(op or "")
    masked = any(real_elements(value).isinf().any() for _, value in inputs)
    if masked and op not in ("softmax", "log_softmax", "logsumexp"):
        if kind == "inf":
            return "it counts a position that is masked; leave such positions out, as targets too"
        return _INF_TIMES_0
    if (phase, op) in _WHY and not (op in ("mean", "var", "std", "var_mean") and kind == "inf"):
        return _WHY[phase, op]
    if kind == "inf" and (op == "to" or any(v.dtype is torch.float16 for _, v in inputs)):
        return _FLOAT16
    return _INF_TIMES_0 if masked or (op == "mul" and kind == "nan" and inputs) else None


def gradients_reached(first: str, count: int) -> str:
    if count == 1:
        return f"the gradient of {first}"
    return f"the gradients of {count} parameters, first {first}"


def path_rows(
    stops: Sequence[Stop], module_of: Callable[[Stop], str | None]
) -> list[tuple[str, str]]:
    """The modules that a value went through. Of a long way, the first few and the last."""
    if len(stops) <= MOST_STOPS_SHOWN:
        modules = list(map(module_of, stops))
    else:
        modules = [*map(module_of, stops[: MOST_STOPS_SHOWN - 2]), "...", module_of(stops[-1])]
    shown = list(dict.fromkeys(filter(None, modules)))
    if shown[-1:] == ["..."]:
        shown.pop()
    return [("path", " > ".join(shown))] if len(shown) > 1 else []


def input_rows(inputs: Sequence[tuple[str, Tensor]]) -> list[tuple[str, str]]:
    return [("inputs", f"{name}: {summary(value)}") for name, value in inputs[:_MOST_INPUTS_SHOWN]]


def as_replayed(rows: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """For operands that were computed again from weights or buffers that may have changed."""
    return [
        ("replayed", f"with later weights or buffers, {text}")
        if label == "inputs"
        else (label, text)
        for label, text in rows
    ]


def summary(value: Tensor) -> str:
    """Such as `float32[8, 256], min 0, max 3.1, 17 zeros`."""
    facts = [f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"]
    real = real_elements(value.float() if value.dtype is torch.bool else value)
    real = real if real.dtype is torch.float64 else real.float()
    finite = real[real.isfinite()]
    if finite.numel():
        facts += [f"min {finite.min().item() + 0.0:.3g}", f"max {finite.max().item() + 0.0:.3g}"]
    for count, one, many in (
        ((real == 0).sum(), "zero", "zeros"),
        (real.isnan().sum(), "NaN", "NaN"),
        (real.isposinf().sum(), "+Inf", "+Inf"),
        (real.isneginf().sum(), "-Inf", "-Inf"),
    ):
        if count:
            facts.append(f"{int(count)} {one if count == 1 else many}")
    return ", ".join(facts)
