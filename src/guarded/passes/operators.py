"""What operators do with non-finite values: the one table behind probes and blame.

Operators are listed by name, so that one row serves an ATen operator, its in-place variant, the
`torch` function and the tensor method.
"""

import dataclasses
import enum
import functools
import math
import re
from typing import Any

import torch
from torch.fx import Node

from guarded.compiler import private


class Passes(enum.IntEnum):
    """What is certain to show in the result when it is anywhere in an operand."""

    NOTHING = 0
    NAN = 1  # a NaN stays one; an Inf may vanish
    BOTH = 2  # a NaN stays one; an Inf stays non-finite


class Risk(enum.IntEnum):
    """How an operator can give birth to a non-finite value, least likely first."""

    NONE = 0
    OVERFLOW = 1  # only from huge values, or from an Inf
    MASK = 2  # also from a mask that leaves nothing
    DOMAIN = 3  # from ordinary finite values


class Form(enum.Enum):
    """How the elements of the result depend on those of the operands."""

    VIEW = enum.auto()  # the same elements, rearranged
    MOVE = enum.auto()  # copies of some elements
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    CONSTANT = enum.auto()  # reads no element
    UNINITIALISED = enum.auto()
    COLLECTIVE = enum.auto()  # must not be read before its wait
    WAIT = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    form: Form
    risk: Risk
    passes: tuple[Passes, ...]  # by argument position; the last entry serves the rest


NO, NAN, BOTH = Passes

# An operator that is not listed may hide anything and create anything.
UNKNOWN = Rule(Form.OTHER, Risk.DOMAIN, (NO,))

_ROWS: list[tuple[Form, Risk, tuple[Passes, ...], str]] = [
    (Form.VIEW, Risk.NONE, (BOTH, NO), """alias clone contiguous detach flatten lift_fresh_copy
        permute reshape squeeze t transpose unsafe_view unsqueeze view"""),
    (Form.MOVE, Risk.NONE, (BOTH, NO), "cat expand flip repeat rev roll stack"),
    (Form.MOVE, Risk.NONE, (NO, BOTH, NO), "copy"),
    (Form.MOVE, Risk.NONE, (NO,), """as_strided as_strided_scatter chunk constant_pad_nd diagonal
        diagonal_copy diagonal_scatter embedding gather getitem index index_copy index_select
        masked_fill narrow select select_backward select_scatter slice slice_backward slice_scatter
        split split_with_sizes tril triu unbind unfold unsafe_index unsafe_masked_index where"""),
    (Form.MOVE, Risk.OVERFLOW, (NO,), "index_put scatter unsafe_index_put"),
    (Form.ELEMENTWISE, Risk.NONE, (BOTH, NO), "abs ceil floor neg trunc"),
    (Form.ELEMENTWISE, Risk.NONE, (NAN, NO), """atan clamp clamp_max clamp_min erf erfc hardtanh
        relu sigmoid tanh"""),
    (Form.ELEMENTWISE, Risk.NONE, (NAN,), "maximum minimum"),
    (Form.ELEMENTWISE, Risk.NONE, (NO,), """fmax fmin hardtanh_backward nan_to_num sgn sign
        threshold threshold_backward"""),
    (Form.ELEMENTWISE, Risk.OVERFLOW, (BOTH,), "add addcmul fma mul rsub sub"),
    (Form.ELEMENTWISE, Risk.OVERFLOW, (BOTH, NO), """convert_element_type cos leaky_relu round
        sin square to_copy"""),
    (Form.ELEMENTWISE, Risk.OVERFLOW, (NAN, NO), "elu gelu hardswish mish silu softplus"),
    (Form.ELEMENTWISE, Risk.OVERFLOW, (NO,), """elu_backward gelu_backward leaky_relu_backward
        lerp log_sigmoid_backward log_sigmoid_forward logaddexp native_dropout
        native_dropout_backward sigmoid_backward silu_backward softplus_backward tanh_backward"""),
    (Form.ELEMENTWISE, Risk.DOMAIN, (BOTH, NAN), "div"),
    (Form.ELEMENTWISE, Risk.DOMAIN, (BOTH,), """acos acosh asin atanh cosh log log10 log1p log2
        sinh sqrt tan"""),
    (Form.ELEMENTWISE, Risk.DOMAIN, (NAN,), "exp exp2 expm1 reciprocal rsqrt"),
    (Form.ELEMENTWISE, Risk.DOMAIN, (NO,), """addcdiv digamma erfinv fmod lgamma logit pow
        remainder xlogy"""),
    (Form.REDUCTION, Risk.OVERFLOW, (BOTH, NO), "mean prod sum var var_mean"),
    (Form.REDUCTION, Risk.NONE, (NAN, NO), "amax amin"),
    (Form.REDUCTION, Risk.NONE, (NO,), "max min"),
    (Form.REDUCTION, Risk.OVERFLOW, (NO,), "linalg_vector_norm nansum"),
    (Form.PRODUCT, Risk.OVERFLOW, (BOTH,), "addmm baddbmm bmm mm"),
    (Form.CONVOLUTION, Risk.OVERFLOW, (NO,), "convolution"),
    (Form.OTHER, Risk.NONE, (NO,), """low_memory_max_pool_with_offsets max_pool2d_with_indices
        max_pool3d_with_indices sort topk view_as_complex view_as_real"""),
    (Form.OTHER, Risk.OVERFLOW, (BOTH, NO), """cumprod cumsum native_group_norm
        native_layer_norm"""),
    (Form.OTHER, Risk.OVERFLOW, (NO,), """adaptive_avg_pool2d adaptive_avg_pool2d_backward
        avg_pool2d avg_pool2d_backward binary_cross_entropy_with_logits convolution_backward
        cudnn_batch_norm cudnn_batch_norm_backward embedding_bag embedding_dense_backward fft_c2c
        fft_c2r fft_r2c fused_rms_norm fused_rms_norm_backward index_add log_softmax_backward_data
        max_pool2d_with_indices_backward mse_loss mse_loss_backward native_batch_norm
        native_batch_norm_backward native_batch_norm_legit native_batch_norm_legit_functional
        native_batch_norm_legit_no_training native_group_norm_backward native_layer_norm_backward
        nll_loss_backward scatter_add softmax_backward_data
        unsafe_masked_index_put_accumulate"""),
    (Form.OTHER, Risk.MASK, (NAN, NO), "log_softmax logsumexp softmax"),
    (Form.OTHER, Risk.MASK, (NO,), """prepare_softmax_online safe_softmax
        scaled_dot_product_cudnn_attention scaled_dot_product_cudnn_attention_backward
        scaled_dot_product_efficient_attention scaled_dot_product_efficient_attention_backward
        scaled_dot_product_flash_attention scaled_dot_product_flash_attention_backward
        scaled_dot_product_flash_attention_for_cpu
        scaled_dot_product_flash_attention_for_cpu_backward"""),
    (Form.CONSTANT, Risk.NONE, (NO,), """arange bernoulli eye fill full full_like inductor_random
        iota new_full new_ones new_zeros ones ones_like rand rand_like randn randn_like
        scalar_tensor zero zeros zeros_like"""),
    (Form.UNINITIALISED, Risk.MASK, (NO,), """empty empty_like empty_permuted empty_strided
        new_empty new_empty_strided"""),
    (Form.WAIT, Risk.NONE, (NO,), "wait_tensor"),
]  # fmt: skip

RULES = {name: Rule(*row[:3]) for row in _ROWS for name in row[3].split()}

# They make integers of their first operand, in which its NaN no longer shows.
HIDE_A_NAN = frozenset({
    "to", "to_copy", "argmax", "argmin", "max", "min", "topk", "sort", "argsort", "multinomial",
    "searchsorted", "bucketize",
})  # fmt: skip

_COLLECTIVE = Rule(Form.COLLECTIVE, Risk.NONE, (NO,))
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"}
_PUBLIC_NAMES = {
    r"convert_element_type|to_copy": "to",
    r"(scaled_dot_product)_\w+": r"\1_attention",
    r"(?:native_|cudnn_|fused_)(batch_norm|\w+_norm|dropout)\w*": r"\1",
    r"(nll_loss|log_sigmoid|cdist)(?:2d)?_forward": r"\1",
    r"safe_(softmax)": r"\1",
    r"(weight_norm)_interface": r"\1",
}


def name_of(target: Any) -> str:
    """The plain name of an operator: `softmax` for `aten._softmax.default`."""
    packet = getattr(target, "overloadpacket", target)
    name = packet if isinstance(packet, str) else getattr(packet, "__name__", type(packet).__name__)
    name = name.strip("_")
    return _SYNONYMS.get(name, name)


def public_name(name: str) -> str:
    """What users call an operator: `layer_norm` for `native_layer_norm`."""
    for pattern, public in _PUBLIC_NAMES.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(public)
    return name


@functools.lru_cache(maxsize=4096)
def rule_for(target: Any) -> Rule:
    """The row of an operator. A user's operator that shares a name with one of torch's has none."""
    namespace = getattr(target, "namespace", None)
    if namespace == "aten" and name_of(target).startswith(("assert", "sym_", "local_scalar")):
        return RULES["full"]  # these make no tensor
    if namespace in private.COLLECTIVE_NAMESPACES:
        return RULES.get(name_of(target), _COLLECTIVE)
    package = (getattr(target, "__module__", None) or "").partition(".")[0]
    ours = namespace in ("aten", "prims") if namespace else package in ("torch", "_operator")
    return RULES.get(name_of(target), UNKNOWN) if ours or isinstance(target, str) else UNKNOWN


def rule_of(node: Node) -> Rule:
    """The row of a node's operator, refined by the arguments that are known before it runs."""
    if node.op not in ("call_function", "call_method"):
        return UNKNOWN if node.op == "call_module" else RULES["full"]
    rule, name = rule_for(node.target), name_of(node.target)
    other = node.args[1] if len(node.args) > 1 else None
    if rule is UNKNOWN:
        return rule
    if isinstance(other, int | float):
        if name == "div" and other != 0:
            return RULES["mul"]
        if name == "pow" and other >= 1 and other == int(other):
            return RULES["square"]
    if name == "view" and isinstance(other, torch.dtype):
        return UNKNOWN
    if 0 in (node.kwargs.get("beta"), node.kwargs.get("alpha")) or _loses_in_cast(node, name):
        return dataclasses.replace(rule, passes=(NO,))
    if _lacks_epsilon(node, name) or _may_have_too_few(node, name):
        return dataclasses.replace(rule, risk=Risk.DOMAIN)
    return rule


def _loses_in_cast(node: Node, name: str) -> bool:
    """A cast to integers, or from complex to real."""
    if name not in ("convert_element_type", "to_copy"):
        return False
    before, after = (n.meta.get("val") for n in (node.all_input_nodes[0], node))
    if not isinstance(before, torch.Tensor) or not isinstance(after, torch.Tensor):
        return False
    return not after.is_complex() and (before.is_complex() or not after.is_floating_point())


def _lacks_epsilon(node: Node, name: str) -> bool:
    epsilon = node.args[-1] if name in ("native_layer_norm", "native_group_norm") else None
    return isinstance(epsilon, int | float) and epsilon <= 0


def _may_have_too_few(node: Node, name: str) -> bool:
    """The mean of no elements and the unbiased variance of one are NaN."""
    if name not in ("mean", "var", "var_mean") or not node.all_input_nodes:
        return False
    before, after = (n.meta.get("val") for n in (node.all_input_nodes[0], node))
    after = after[0] if isinstance(after, list | tuple) else after
    if not isinstance(before, torch.Tensor) or not isinstance(after, torch.Tensor):
        return False
    # A dynamic size is at least 2, unless it depends on data: then it has no hint.
    terms, results = (
        math.prod(n if isinstance(n, int) else n.node.hint or 0 for n in value.shape)
        for value in (before, after)
    )
    correction: Any = 0 if name == "mean" else node.kwargs.get("correction")
    return bool(results and terms <= results * (1 if correction is None else correction))


def risk_of(node: Node) -> Risk:
    """The risk of the user's operator. The `div` inside a softmax is as safe as the softmax."""
    own, original = rule_of(node).risk, node.meta.get("original_aten")
    if original is None or own is Risk.NONE or name_of(original) == name_of(node.target):
        return own
    whole = rule_for(original)
    return own if whole is UNKNOWN or whole.risk is Risk.DOMAIN else whole.risk


def counts_its_ties(target: Any) -> bool:
    """The derivative of a maximum divides by how many elements equal it, and none equals a NaN."""
    rule = rule_for(target)
    return rule.form is Form.REDUCTION and rule.risk is Risk.NONE


def draws(node: Node) -> bool:
    """Whether a node takes numbers from a generator. A wrapper has the operator as an argument."""
    candidates = (node.target, *node.args[:2])
    return any(torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in candidates)


def operands(node: Node) -> list[tuple[Node, Passes]]:
    """The nodes whose elements `node` reads, each with what it passes on."""
    rule = rule_of(node)
    if rule.form in (Form.CONSTANT, Form.UNINITIALISED):
        return []
    passes = dict.fromkeys(node.all_input_nodes, NO)
    for position, argument in enumerate(node.args):
        for operand in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(operand, Node):
                here = rule.passes[min(position, len(rule.passes) - 1)]
                passes[operand] = max(passes[operand], here)
    return list(passes.items())
