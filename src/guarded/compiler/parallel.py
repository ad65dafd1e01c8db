"""What DDP, FSDP2 and optimizers know about parameters, which do not point back at them."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

_WRAPPERS = (
    *("DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel", "ReplicateModule"),
    *("DeepSpeedEngine", "ShardedModule"),
)

_replica_groups = WeakIdKeyDictionary()  # by parameter: the process group of its DDP, or None
_replicas = WeakIdKeyDictionary()  # and that DDP
_optimized = WeakIdKeyDictionary()


def replica_groups(parameters: Sequence[Tensor], model: nn.Module | None = None) -> list[Any]:
    """For each parameter, the process group over which DDP copies it, or None."""
    if any(parameter not in _replica_groups for parameter in parameters):
        given = () if model is None else model.modules()
        for wrapper in (*_among(given, DistributedDataParallel), *live(DistributedDataParallel)):
            ignored = getattr(wrapper, "parameters_to_ignore", ())
            for name, parameter in wrapper.module.named_parameters():
                if name not in ignored:
                    _replica_groups[parameter] = wrapper.process_group
                    _replicas[parameter] = weakref.ref(wrapper)
    return [_replica_groups.setdefault(parameter, None) for parameter in parameters]


def replicas(parameters: Sequence[Tensor]) -> list["weakref.ref[nn.Module]"]:
    """The DDP modules that `replica_groups` has found around these parameters."""
    return list(
        {id(found): found for found in filter(None, map(_replicas.get, parameters))}.values()
    )


def is_joining(replica: "weakref.ref[Any]") -> bool:
    """torch leaves this set once a `Join` has been made, and DDP goes on acting on it."""
    wrapper = replica()
    return wrapper is not None and wrapper._join_config.enable


def fsdp_records(parameters: Iterable[Tensor]) -> list[Any]:
    """FSDP2's records of these sharded parameters."""
    sharded = {id(parameter) for parameter in parameters if hasattr(parameter, "device_mesh")}
    if not sharded:
        return []
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    def is_ours(record: Any) -> bool:
        # Until its first forward, FSDP2 does not know of a parameter that a loader has put in.
        where = record._module_info
        held = getattr(where.module, where.param_name, None)
        return not sharded.isdisjoint([id(record.sharded_param), id(held)])

    return [r for r in live(FSDPParam) if hasattr(r, "sharded_param") and is_ours(r)]


def gathered(records: Iterable[Any]) -> list[Tensor]:
    """What FSDP2 puts in the place of sharded parameters while their module runs."""
    return [record._unsharded_param for record in records if hasattr(record, "_unsharded_param")]


def is_optimized(weight: Tensor) -> bool:
    """Whether an optimizer held it when this was first asked."""
    if weight not in _optimized:
        groups = (
            group for found in live(Optimizer) for group in vars(found).get("param_groups", ())
        )
        _optimized[weight] = any(held is weight for group in groups for held in group["params"])
    return _optimized[weight]  # type: ignore[no-any-return]


def live(kind: type) -> list[Any]:
    return _among(gc.get_objects(), kind)


def _among(objects: Iterable[Any], kind: type) -> list[Any]:
    # Not isinstance, which asks proxies and deprecated objects for their class.
    return [candidate for candidate in objects if kind in type(candidate).__mro__]


def communicates(module: nn.Module) -> bool:
    """Whether a call of this module would start on the books or the collectives of its ranks."""
    is_sharded = any(hasattr(p, "device_mesh") for p in module.parameters(recurse=False))
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return is_sharded or not kinds.isdisjoint(_WRAPPERS)
