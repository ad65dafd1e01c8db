"""What the autograd nodes of a stretch of eager code prove about it.

A node keeps an operand or a result for the backward. That can show that its operator met a value
that it cannot take, though never on which line.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from guarded.blame import places
from guarded.compiler import dispatch, engine
from guarded.records.record import record_of

_LARGEST_KEPT = 2**16  # elements of a saved tensor
_MOST_OPERATIONS = 32  # nearest the loss

# For each operator that can fail on ordinary values: what its node saves, and where its result or
# its slope is not finite. A NaN in the saved value proves nothing, since it may be older.
_TABLE: dict[str, tuple[str, Callable[..., Any]]] = {
    "log log2 log10": ("self", lambda x: x <= 0),
    "log1p": ("self", lambda x: x <= -1),
    "div": ("other", lambda x: x == 0),
    "xlogy": ("other", lambda x: x <= 0),
    "acos asin atanh erfinv": ("self", lambda x: x.abs() >= 1),
    "acosh": ("self", lambda x: x <= 1),
    "logit": ("self", lambda x: (x <= 0) | (x >= 1)),
    "pow": (
        "self exponent",
        lambda x, p: ((x < 0) & (p % 1 != 0)) | ((x == 0) & (p < 1) & (p != 0)),
    ),
    "sqrt": ("result", lambda x: x == 0),
    "exp expm1 reciprocal rsqrt logsumexp": ("result", lambda x: x.isinf()),
    "nll_loss": ("total_weight", lambda x: x == 0),
    "ctc_loss": ("result0", lambda x: x.isinf()),
    "mean": ("self_sym_numel", lambda x: x == 0),
}
_RISKY = {op: row for ops, row in _TABLE.items() for op in ops.split()}
# With no saved value to tell, these may only have passed on what another operand gave them.
_NEED_A_VALUE = ("div", "xlogy", "pow", "nll_loss", "mean")


class Operation(NamedTuple):
    op: str
    saved: list[Any]  # the values that the table names; None for each that is gone

    def has_failed(self) -> bool:
        if any(value is None for value in self.saved):
            return False
        singular = _RISKY[self.op][1](*self.saved)
        return bool(singular.any() if isinstance(singular, Tensor) else singular)


class Stretch(NamedTuple):
    operations: list[Operation]  # those in the table, in the order in which they ran
    leaves: list[Tensor]
    length: int  # how many operators have left a node

    def failed(self) -> str | None:
        """The first operator whose node shows that it has failed."""
        return next((step.op for step in self.operations if step.has_failed()), None)

    def only_operator(self) -> str | None:
        """Its operator, if there is just one and that has no other operand to be at fault."""
        ops = [step.op for step in self.operations if step.op not in _NEED_A_VALUE]
        return ops[0] if ops and self.length == 1 else None


def of_nodes(nodes: Sequence[Any]) -> Stretch:
    """Reads no value, so a healthy step may call it."""
    risky, leaves, length = [], [], 0
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        elif record_of(node) is None:
            length += 1
            if places.operator_of_node(node) in _RISKY and not hasattr(node, "apply"):
                risky.append(node)
    risky = sorted(risky[:_MOST_OPERATIONS], key=dispatch.node_number)
    return Stretch(list(map(_operation, risky)), leaves, length)


def _operation(node: Any) -> Operation:
    op = places.operator_of_node(node)
    return Operation(op, [_small(engine.saved_by(node, name)) for name in _RISKY[op][0].split()])


def _small(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_plain = type(value) is Tensor and not value.is_complex()
    return value.detach() if is_plain and value.numel() <= _LARGEST_KEPT else None
