"""For a fault that a tracer found, with no graph around it: its operator and the operands."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from guarded.blame import draws, marks
from guarded.blame.finding import Culprit
from guarded.blame.replay import plain_eager
from guarded.compiler.private import pytree
from guarded.files.faults import operators, values
from guarded.files.faults.tensors import TensorTable, Unsavable


def encode(culprit: Culprit, tensors: TensorTable) -> dict[str, Any]:
    if not operators.runs_on_cpu(culprit.op):
        raise Unsavable(f"`{operators.name_for(culprit.op)}` is not one of torch's CPU operators")
    op, args, kwargs, inputs = culprit
    parts = {"op": op, "args": list(args), "kwargs": kwargs, "inputs": list(inputs)}
    return {name: values.encode(part, tensors) for name, part in parts.items()}


def decode(entry: dict[str, Any], tensors: Sequence[Tensor]) -> Culprit:
    culprit = Culprit(*(values.decode(entry[name], tensors, {}) for name in Culprit._fields))
    if not operators.runs_on_cpu(culprit.op):
        raise ValueError(f"{entry['op']!r} is not an operator that may be run")
    return culprit._replace(inputs=[(str(name), value.detach()) for name, value in culprit.inputs])


def recurs(culprit: Culprit) -> bool:
    """Whether the operator gives a non-finite value, as its result or in an operand."""
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (culprit.args, culprit.kwargs))
    with plain_eager(), draws.rewound({}):
        result = culprit.op(*args, **kwargs)
    found = pytree.tree_leaves(args if result is None else result)
    return any(marks.codes_of(value) is not None for value in found)
