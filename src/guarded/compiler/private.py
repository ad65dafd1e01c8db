"""The private names of torch that the rest of guarded uses."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "pytree"]

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module")
COMPILED_MODULE_CALL = "_compiled_call_impl"  # where `Module.compile` puts its result
COLLECTIVE_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor")

version_of = operator.attrgetter("_version")  # of a tensor: counts the writes in place
children_of = operator.attrgetter("_modules")
buffers_of = operator.attrgetter("_buffers")
forward_hooks_of = operator.attrgetter("_forward_hooks")
load_hooks_of = operator.attrgetter("_load_state_dict_post_hooks")
uncompiled_call_of = operator.attrgetter("_call_impl")
sparse_values = operator.methodcaller("_values")  # works without coalescing
root_mesh = operator.methodcaller("_get_root_mesh")


def foreach(name: str) -> Any:
    """The operator that does `name` to a list of tensors in a few launches."""
    return getattr(torch, f"_foreach_{name}")


def foreach_scaling() -> OpOverload:
    return torch.ops.aten._foreach_mul.Scalar


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def codegen_of(graph: Graph) -> Any:
    return graph._codegen


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def is_registered(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def runs_on_cpu(op: OpOverload) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


def is_compiled_wrapper(module: nn.Module | None) -> bool:
    return hasattr(module, "_orig_mod")


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns unless its optimizer has stepped before it."""
    optimizer._opt_called = True
