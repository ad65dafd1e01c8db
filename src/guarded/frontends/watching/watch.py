"""Put probes around a module that does not compile."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from guarded.fault import Fault
from guarded.frontends.watching.probing import attach
from guarded.options import Options, require_one_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def watch(
    module: ModuleT,
    *,
    on_fault: str | Callable[[Fault], object] | None = None,
    stop: bool = True,
    process_group: Any = None,
) -> ModuleT:
    """Probe the outputs of a module and the gradients that enter it, and return the module.

    Nothing waits for the device. Outputs may be tensors, dicts, sequences, dataclasses, or jagged
    and keyed tensors; the report names the feature that was bad.

    Args:
        on_fault: "raise", "warn", or a callable that takes the `Fault`. By default a fault is
            raised, or only logged while a protected optimizer lives. That handles the faults of
            its own steps itself.
        stop: if one entering gradient is non-finite, replace all of them by zeros, which keeps
            tables that update inside backward clean.
        process_group: the ranks that must stop together. Found by itself for TorchRec.

    >>> table = guarded.watch(torch.nn.Embedding(4, 2, sparse=True))
    >>> try:
    ...     (table(torch.tensor([1])) * torch.inf).sum().backward()
    ... except guarded.NonFiniteError as error:
    ...     print(error.fault.kind, table.weight.grad.to_dense().abs().max())
    inf tensor(0.)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"watch needs a torch.nn.Module, not {type(module).__name__}")
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise TypeError(
            f"watch needs a module that is called, and {type(module).__name__} has no forward; "
            "watch the module that holds it, or each module in it"
        )
    require_one_of("stop", stop, (True, False))
    if process_group is not None and not hasattr(process_group, "allreduce"):
        raise TypeError(f"process_group must be a ProcessGroup, not {type(process_group).__name__}")
    attach(module, Options(on_fault=on_fault), stop, process_group)
    return module
