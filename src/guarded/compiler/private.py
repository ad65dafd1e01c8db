"""The private names of torch that the rest of guarded uses."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "pytree"]

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module")
COMPILED_MODULE_CALL = "_compiled_call_impl"  # where `Module.compile` puts its result
COLLECTIVE_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor")

HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
# As an optimizer's attribute. torch's check goes by `capturable`, which our routes do not need.
NO_CAPTURE_CHECK = {"_accelerator_graph_capture_health_check": lambda: None}

version_of = operator.attrgetter("_version")  # of a tensor: counts the writes in place
children_of = operator.attrgetter("_modules")
buffers_of = operator.attrgetter("_buffers")
parameters_of = operator.attrgetter("_parameters")
tables_of = operator.attrgetter("__dict__", *MODULE_TABLES)
forward_hooks_of = operator.attrgetter("_forward_hooks")
forward_pre_hooks_of = operator.attrgetter("_forward_pre_hooks")
load_hooks_of = operator.attrgetter("_load_state_dict_post_hooks")
uncompiled_call_of = operator.attrgetter("_call_impl")
sparse_values = operator.methodcaller("_values")  # works without coalescing
root_mesh = operator.methodcaller("_get_root_mesh")
set_grad_enabled = torch._C._set_grad_enabled  # what `torch.no_grad` calls


# Each does its work on a list of tensors in a few launches.
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_norm = torch._foreach_norm
# Tensors laid end to end in one vector, and views of such a vector that have their shapes.
flatten, unflatten = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def codegen_of(graph: Graph) -> Any:
    return graph._codegen


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def has_storage(tensor: Tensor) -> bool:
    """Not so for one that has escaped from a transform of `torch.func`."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )


def holders_of(table: Any, name: str) -> tuple[int, int, int]:
    """For a tensor in a dict: the references to it in Python and in C++, and those to its memory.

    They include some of this function's own, so compare them with those of another tensor.
    """
    tensor = table[name]
    storage = tensor.untyped_storage()
    return sys.getrefcount(tensor), tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)


def without_memory(shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    """An extension that asks for its address gets an error, not a null pointer."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_registered(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def runs_on_cpu(op: OpOverload) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


def is_compiled_wrapper(module: nn.Module | None) -> bool:
    return hasattr(module, "_orig_mod")


def is_compiled_function(function: Any) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not is_disabled


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns unless its optimizer has stepped before it."""
    optimizer._opt_called = True


def has_step_hooks(optimizer: Any) -> bool:
    own = vars(optimizer)  # a wrapper that has not called Optimizer.__init__ has no tables
    return bool(own.get("_optimizer_step_pre_hooks") or own.get("_optimizer_step_post_hooks"))


def add_innermost_step_hooks(optimizer: Any, before: Any, after: Any) -> tuple[Any, Any]:
    """No other hook runs between these and the step. Returns their handles."""
    handles = optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)
    optimizer._optimizer_step_post_hooks.move_to_end(handles[1].id, last=False)
    return handles


def loss_scale_of(scaler: Any) -> Tensor | None:
    return getattr(scaler, "_scale", None)


def is_hook_table(name: str) -> bool:
    """Of an optimizer's attributes."""
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def has_global_step_hooks() -> bool:
    """Beside the one of guarded's own, which counts steps."""
    return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 1


def has_patched_step(optimizer: Any) -> bool:
    """Whether anyone but a scheduler has put another `step` on this one object."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched")


def step_without_hooks(optimizer: Any) -> None:
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def is_step_observed(optimizer: Any) -> bool:
    """Whether anything but the update itself happens in a call of its `step`."""
    return (
        has_step_hooks(optimizer)
        or has_global_step_hooks()
        or has_patched_step(optimizer)
        or getattr(type(optimizer).step, "__code__", None) is not HOOKED_STEP
        or torch.autograd._profiler_enabled()
    )


def twin_of(optimizer: Any, groups: list[dict[str, Any]], attributes: dict[str, Any]) -> Any:
    """One of torch's optimizers with other groups, but with its own state."""
    for group in groups:
        if isinstance(rate := group["lr"], Tensor) and rate.is_cpu:
            group["lr"] = float(rate)  # capturable=True would refuse it
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, **attributes, **NO_CAPTURE_CHECK)
    return twin


def checkpoint_loader() -> tuple[Any, str]:
    """The module and the name of the function that each load of a distributed checkpoint calls."""
    from torch.distributed.checkpoint import state_dict_loader

    return state_dict_loader, "_load_state_dict"
