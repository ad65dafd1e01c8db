"""Which DDP or FSDP2 holds a parameter. A parameter does not point back at either.

FSDP2 keeps a table of its modules. DDP keeps none, so torch's registration hooks tell us of each.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.nn.parallel import DistributedDataParallel

from guarded.compiler.frames import never_traced

_WRAPPERS = (
    *("DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel", "ReplicateModule"),
    *("DeepSpeedEngine", "ShardedModule"),
)


@dataclasses.dataclass
class _Seen:
    """Facts about live modules, which `guarded.reset()` must not forget."""

    registrations: int = 0  # of a submodule, a parameter or a buffer, on any module
    # By DDP: the ids of the parameters that it copies. A weak reference to a parameter would make
    # `torch.utils.swap_tensors` refuse it.
    copied: "weakref.WeakKeyDictionary[nn.Module, set[int]]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


seen = _Seen()


@never_traced
def _on_registration(owner: nn.Module, name: str, value: object) -> None:
    # Dynamo traces this hook where a forward assigns a buffer, and must find nothing to do.
    if torch.compiler.is_dynamo_compiling() or value is None:
        return
    seen.registrations += 1
    if isinstance(value, nn.Module):
        note_ddps([value])  # as when one is given to torch.compile
        if isinstance(owner, DistributedDataParallel) and name == "module":
            _note_ddp(owner, value)


hooks.register_module_module_registration_hook(_on_registration)
hooks.register_module_parameter_registration_hook(_on_registration)
hooks.register_module_buffer_registration_hook(_on_registration)


def _note_ddp(ddp: nn.Module, model: nn.Module) -> None:
    ignored = getattr(ddp, "parameters_to_ignore", ())
    seen.copied[ddp] = {id(p) for name, p in model.named_parameters() if name not in ignored}


def note_ddps(modules: Iterable[nn.Module]) -> None:
    """No hook has seen a DDP that was copied, unpickled, or made before guarded was imported."""
    for module in modules:
        if isinstance(module, DistributedDataParallel) and hasattr(module, "module"):
            _note_ddp(module, module.module)


def ddps_of(parameters: Sequence[Tensor]) -> list[Any]:
    """For each parameter, the newest DDP that copies it, or None."""
    known = list(seen.copied.items())[::-1]
    return [next((ddp for ddp, ids in known if id(p) in ids), None) for p in parameters]


def is_joining(ddp: Any) -> bool:
    """torch leaves this set once a `Join` has been made, and DDP goes on acting on it."""
    return ddp is not None and ddp._join_config.enable


def fsdp_records(parameters: Iterable[Tensor]) -> list[Any]:
    """FSDP2's records of these sharded parameters."""
    sharded = {id(parameter) for parameter in parameters if hasattr(parameter, "device_mesh")}
    if not sharded:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    def is_ours(record: Any) -> bool:
        # Until its first forward, FSDP2 does not know of a parameter that a loader has put in.
        where = record._module_info
        held = getattr(where.module, where.param_name, None)
        return not sharded.isdisjoint([id(record.sharded_param), id(held)])

    states = {reference() for reference in list(_module_state_mapping.values())}
    groups = (group for state in states for group in _fsdp_groups(state) if group is not None)
    return [record for group in groups for record in group.fsdp_params if is_ours(record)]


def _fsdp_groups(state: Any) -> list[Any]:
    """Older versions of torch have one group for each module."""
    return getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]


def gathered(records: Iterable[Any]) -> list[Tensor]:
    """What FSDP2 puts in the place of sharded parameters while their module runs."""
    return [record._unsharded_param for record in records if hasattr(record, "_unsharded_param")]


def communicates(module: nn.Module) -> bool:
    """Whether a call of this module would start a collective, or count as a step of its wrapper."""
    is_sharded = any(hasattr(p, "device_mesh") for p in module.parameters(recurse=False))
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return is_sharded or not kinds.isdisjoint(_WRAPPERS)
