"""The functions of torch that a traced step may call. Any other makes the optimizer wait."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.devices import LAZY_DEVICES


class Untraceable(Exception):
    """Its message says why, as the end of a sentence about the optimizer."""


def reason_for(error: Exception) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"tracing or compiling it raised {type(error).__name__}: {first_line}"


class Effect(enum.Enum):
    ELEMENTWISE = enum.auto()  # its numbers become inputs, so that a schedule compiles nothing
    COMPARISON = enum.auto()  # elementwise too, in the dtype of its operands
    CAST = enum.auto()
    VIEW = enum.auto()
    OTHER = enum.auto()  # the numbers of these two are fixed in the compiled code


TAKE_NUMBERS = (Effect.ELEMENTWISE, Effect.COMPARISON)


class Meaning(NamedTuple):
    name: str
    effect: Effect
    function: Callable[..., Tensor]  # writes to nothing
    in_place: bool = False
    over_lists: bool = False


def _times(tensor: Any, factor: Any) -> Any:
    return tensor if factor is None else tensor * factor


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else input.clamp_min(min)
    return input if max is None else input.clamp_max(max)


def _fill(input: Tensor, value: Any) -> Tensor:
    return torch.where(torch.ones_like(input, dtype=torch.bool), value, input)


def _lerp(input: Tensor, end: Tensor, weight: Any) -> Any:
    if input.device.type in LAZY_DEVICES:  # there torch's would force an evaluation
        return input * (1 - weight) + end * weight
    return input.lerp(end, weight)


def _named(names: str) -> dict[str, Any]:
    return {name: getattr(Tensor, name) for name in names.split()}


# torch's own forms take `alpha` and `value` only as Python numbers.
_ELEMENTWISE: dict[str, Any] = {
    "add": lambda input, other, *, alpha=None: input + _times(other, alpha),
    "sub": lambda input, other, *, alpha=None: input - _times(other, alpha),
    "mul": lambda input, other: input * other,
    "div": lambda input, other: input / other,
    "pow": lambda input, exponent: input**exponent,
    "rsub": lambda input, other: other - input,
    "rdiv": lambda input, other: other / input,
    "rpow": lambda input, other: other**input,
    "addcmul": lambda input, tensor1, tensor2, *, value=None: (
        input + _times(tensor1, value) * tensor2
    ),
    "addcdiv": lambda input, tensor1, tensor2, *, value=None: (
        input + _times(tensor1, value) / tensor2
    ),
    "lerp": _lerp,
    "clamp": _clamp,
    "clip": _clamp,
    "maximum": lambda input, other: _clamp(input, min=other),
    "minimum": lambda input, other: _clamp(input, max=other),
    "where": lambda condition, input, other: torch.where(condition, input, other),
    "masked_fill": lambda input, mask, value: torch.where(mask, value, input),
    "copy": _fill,
    "fill": _fill,
    "zero": lambda input: torch.zeros_like(input),
    "zeros_like": lambda input, *, memory_format=None: torch.zeros_like(input),
    "ones_like": lambda input, *, memory_format=None: torch.ones_like(input),
    "clone": lambda input, *, memory_format=None: input.clone(),
    **_named("abs atan2 clamp_max clamp_min cos exp expm1 log log1p neg reciprocal relu"),
    **_named("rsqrt sgn sigmoid sign sin sqrt square tanh"),
}
_FUNCTIONS = {
    Effect.ELEMENTWISE: _ELEMENTWISE,
    Effect.COMPARISON: _named("eq ge gt le lt ne logical_and logical_not logical_or"),
    Effect.CAST: _named("bfloat16 double float half to type_as"),
    Effect.VIEW: _named("expand_as flatten reshape squeeze t transpose unsqueeze view view_as"),
    Effect.OTHER: {
        **_named("addmm amax amin baddbmm bmm matmul mean mm norm std sum var"),
        "vector_norm": torch.linalg.vector_norm,
    },
}
# Of Python's operators, those that do not have the name of their function.
_OPERATORS = {"radd": "add", "rmul": "mul", "truediv": "div", "rtruediv": "rdiv"}


def _spellings() -> Iterator[tuple[Any, Meaning]]:
    for effect, functions in _FUNCTIONS.items():
        for name, function in functions.items():
            operators = [name, *(other for other, same in _OPERATORS.items() if same == name)]
            ways = [(False, "", ""), (True, "_", "i")]
            for in_place, end, start in ways if effect in TAKE_NUMBERS else ways[:1]:
                meaning = Meaning(name, effect, function, in_place)
                yield getattr(Tensor, name + end, None), meaning
                yield getattr(torch, name + end, None), meaning
                yield (
                    getattr(torch, f"_foreach_{name}{end}", None),
                    meaning._replace(over_lists=True),
                )
                for operator in operators if effect is not Effect.CAST else ():
                    yield getattr(Tensor, f"__{start}{operator}__", None), meaning
    yield torch.linalg.vector_norm, Meaning("vector_norm", Effect.OTHER, torch.linalg.vector_norm)
    # This one has its operands in another order than the function.
    yield Tensor.where, Meaning("where", Effect.ELEMENTWISE, lambda x, c, y: torch.where(c, x, y))
    for name in ("T", "mT"):
        yield (getter := getter_of(name)), Meaning(name, Effect.VIEW, getter)


def getter_of(name: str) -> Any:
    return getattr(Tensor, name).__get__


MEANINGS = {function: meaning for function, meaning in _spellings() if callable(function)}
CAST, COPY = MEANINGS[Tensor.to], MEANINGS[Tensor.copy_]
# Given two tensors, these are the elementwise functions.
OF_A_PAIR = {torch.max: MEANINGS[torch.maximum], torch.min: MEANINGS[torch.minimum]}

# They ask for nothing that a tensor's value decides.
QUESTIONS = {
    *map(getter_of, ("dtype", "is_sparse", "layout", "ndim", "requires_grad", "shape")),
    *_named("__len__ dim element_size is_complex is_contiguous is_floating_point").values(),
    *_named("ndimension nelement numel size stride").values(),
    *(torch.device, torch.is_complex, torch.is_floating_point, torch.numel, torch.promote_types),
}
OF_THE_DEVICE = set(map(getter_of, ("device", "is_cpu", "is_cuda", "is_meta")))
SAME_MEMORY = {getter_of("data"), Tensor.detach, torch.detach}
READS = set(_named("__bool__ __float__ __index__ __int__ item numpy tolist").values())
