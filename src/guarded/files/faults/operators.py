"""The operators that a fault file may ask for: torch's own computations on tensors and sizes."""

import math
import operator
import re
from typing import Any

import torch

from guarded.compiler import private
from guarded.compiler.private import OpOverload
from guarded.compiler.randomness import STAND_INS
from guarded.passes.operators import name_of

_ARITHMETIC = """abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow
    rshift sub truediv xor"""
_ON_SIZES: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "pow", "sqrt", "trunc")},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("float", "int", "ite", "max", "min", "not", "sum")
    },
}
_ON_TENSORS = re.compile(r"(aten|prims)\.(\w+)\.(\w+)", re.ASCII)
# These reach outside the process, or take memory addresses and indices on trust.
_REFUSED = re.compile(
    r"from_file|print|^_backward$|reshape_alias|^set_?$|set_data|resize|sparse|nested"
    r"|pin_memory|record_stream|_with_sizes_and_strides|^_test_|^_foobar"
)


def find(name: str) -> Any:
    """The known operator of this name, or None."""
    if name in _ON_SIZES:
        return _ON_SIZES[name]
    match = _ON_TENSORS.fullmatch(name)
    if match is None or _REFUSED.search(match[2]):
        return None
    packet = getattr(getattr(torch.ops, match[1]), match[2], None)
    op = getattr(packet, match[3], None)
    # torch.ops also holds TorchScript's builtins, `save` among them. The dispatcher does not.
    if not isinstance(op, OpOverload) or not private.is_registered(op):
        return None
    return None if op in STAND_INS else op


def name_for(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    return next((name for name, known in _ON_SIZES.items() if known is target), name_of(target))


def runs_on_cpu(target: Any) -> bool:
    """Whether an operator is known, and any installation of torch can compute it."""
    if find(name_for(target)) is not target:
        return False
    return not isinstance(target, OpOverload) or private.runs_on_cpu(target)


class Recorded:
    """Stands for an operator that is not run: it has the name, and returns the stored results."""

    def __init__(self, name: str, results: Any = None) -> None:
        self.__name__ = name.split(".")[1] if name.count(".") == 2 else name
        self.name, self.results = name, results

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return torch.fx.node.map_aggregate(
            self.results, lambda value: value.clone() if isinstance(value, torch.Tensor) else value
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recorded) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)
