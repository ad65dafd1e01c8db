"""A stretch of eager code that cannot be run again, such as a loss in the user's loop.

All that is left of it is its autograd nodes. What those have saved, and the user's variables that
still hold their results, tell which operator met a value that it cannot take.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from guarded.blame import places
from guarded.compiler import dispatch, engine, frames
from guarded.records.entry import Entry
from guarded.records.record import eager_nodes, record_of

_LARGEST_KEPT = 2**16  # elements of a saved tensor
_MOST_OPERATIONS = 32  # nearest the loss
_MOST_CALLERS = 3

# For each operator that can fail on ordinary values: what its node saves, and where its result or
# its slope is not finite. A NaN in that value was born earlier, unless `result` has it.
_TABLE: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "log log2 log10": ("self", lambda x: x <= 0),
    "log1p": ("self", lambda x: x <= -1),
    "div": ("other", lambda x: x == 0),
    "xlogy": ("other", lambda x: x <= 0),
    "acos asin atanh erfinv": ("self", lambda x: x.abs() >= 1),
    "acosh": ("self", lambda x: x <= 1),
    "logit": ("self", lambda x: (x <= 0) | (x >= 1)),
    "pow": ("self", lambda x: x <= 0),
    "sqrt": ("result", lambda x: ~(x > 0)),
    "exp expm1 reciprocal rsqrt logsumexp": ("result", lambda x: ~x.isfinite()),
    "softmax log_softmax std": ("result", lambda x: x.isnan()),
    "nll_loss": ("total_weight", lambda x: x == 0),
    "ctc_loss": ("result0", lambda x: x.isinf()),
    "mean": ("self_sym_numel", lambda x: x == 0),
}
_RISKY = {op: row for ops, row in _TABLE.items() for op in ops.split()}
_NEED_A_MASK = ("softmax", "log_softmax", "logsumexp")  # to fail on finite logits
_MASKS = ("masked_fill", "where", "index_put")
_NOTHING_TELLS = "", bool
_ALSO_RISKY = ("atan2", "var", "lgamma", "digamma", "cdist", "linalg_")  # by how they begin
_operators: dict[type, str | None] = {}  # by the type of a node: its operator, if that is risky
_masks: dict[type, bool] = {}


class Operation(NamedTuple):
    op: str
    saved: Any  # the value that the table names; None if it is gone
    result: Tensor | None

    def failed(self) -> bool | None:
        """None if nothing tells, or if it only may have passed a NaN on."""
        name, is_singular = _RISKY.get(self.op, _NOTHING_TELLS)
        if self.saved is None:
            return True if self.result is not None and self.result.isinf().any() else None
        if not isinstance(self.saved, Tensor):
            return bool(is_singular(self.saved))
        if name == "result" and self.saved.isnan().any():
            return None
        return bool(is_singular(self.saved).any())


class Stretch(NamedTuple):
    operations: list[Operation]  # in the order in which they ran
    leaves: list[Tensor]
    kinds: set[type]  # of all its nodes

    def suspects(self) -> list[int]:
        """The first operation that is known to have failed, or else all that may have."""
        verdicts = [operation.failed() for operation in self.operations]
        if True in verdicts:
            return [verdicts.index(True)]
        # A NaN in a result was born there or earlier.
        results = (o.result for o in self.operations)
        last = next((i for i, r in enumerate(results) if r is not None and r.isnan().any()), None)
        found = [
            i
            for i, failed in enumerate(verdicts[: None if last is None else last + 1])
            if failed is None
        ]
        if any(_masks[kind] for kind in self.kinds):
            return found
        return [i for i in found if self.operations[i].op not in _NEED_A_MASK] or found


def of_nodes(nodes: Sequence[Any], held: Mapping[Any, Tensor] | None = None) -> Stretch:
    """`held` has the results of some nodes. Reads no value."""
    held, risky, leaves = held or {}, [], []
    for node in nodes:
        if (kind := type(node)) not in _operators:
            op = places.operator_of_node(node)
            _masks[kind] = op in _MASKS
            is_risky = op in _RISKY or (op.startswith(_ALSO_RISKY) and "norm" not in op)
            _operators[kind] = op if is_risky and not hasattr(kind, "apply") else None
        if _operators[kind] is not None:
            risky.append(node)
        elif (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
    risky = sorted(risky[:_MOST_OPERATIONS], key=dispatch.node_number)
    operations = list(filter(None, (_operation(node, held) for node in risky)))
    return Stretch(operations, leaves, set(map(type, nodes)))


def from_variables(entry: Entry) -> Stretch | None:
    """The eager code after the entry's graphs, if a variable on the stack holds its last result."""
    held = held_results()
    forwards = {run.forward for run in entry.records if run.forward is not None}
    for node in sorted(held, key=dispatch.node_number, reverse=True):
        if held[node].numel() == 1 and not forwards.isdisjoint(
            map(record_of, nodes := eager_nodes(node))
        ):
            return of_nodes(nodes, held)
    return None


def held_results() -> dict[Any, Tensor]:
    """The tensors with a history in the variables on the stack, by their autograd nodes."""
    variables = (value for frame in stack() for value in frames.variables_of(frame).values())
    return {v.grad_fn: v for v in variables if type(v) is Tensor and v.grad_fn is not None}


def modules() -> list[nn.Module]:
    """Those that the variables of the user's code on the stack hold."""
    users = (frame for frame in stack() if places.is_user_file(frame.f_code.co_filename))
    scopes = (s for frame in users for s in (frames.variables_of(frame), dict(frame.f_globals)))
    found = {id(v): v for scope in scopes for v in scope.values() if nn.Module in type(v).__mro__}
    return list(found.values())


def may_be_a_loss(value: Any) -> bool:
    return type(value) is Tensor and value.grad_fn is not None and value.numel() == 1


def callers() -> list[FrameType]:
    """The innermost frames of the user's code, whose source may show where a value was made."""
    return [f for f in stack() if places.is_user_file(f.f_code.co_filename)][:_MOST_CALLERS]


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("guarded."):
            yield frame
        frame = frame.f_back


def _operation(node: Any, held: Mapping[Any, Tensor]) -> Operation | None:
    op = _operators[type(node)]
    assert op is not None
    name = _RISKY.get(op, _NOTHING_TELLS)[0]
    power = engine.saved_by(node, "exponent") if op == "pow" else None
    if isinstance(power, int | float) and power >= 0 and power == int(power):
        return None
    saved = engine.saved_by(node, name)
    if saved is None:
        edges = dict(
            zip(("self", "other"), (edge for edge, _ in node.next_functions), strict=False)
        )
        saved = held.get({**edges, "result": node}.get(name))
    result = saved if name == "result" else held.get(node)
    return Operation(op, _small(saved), _small(result))


def _small(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_plain = type(value) is Tensor and not value.is_complex()
    return value.detach() if is_plain and value.numel() <= _LARGEST_KEPT else None


def variable_of(value: Tensor) -> str | None:
    """The name of a variable on the stack that holds this tensor."""
    scopes = (scope for frame in stack() for scope in (frames.variables_of(frame), frame.f_globals))
    return next((n for scope in scopes for n, held in list(scope.items()) if held is value), None)
