"""Work out which ranks hold a model, and how many copies of each gradient they have."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from guarded.compiler import parallel, private
from guarded.ranks import has_peers

_ASK = "pass process_group=, with all the ranks that hold a part of the model"


@dataclasses.dataclass(frozen=True)
class Layout:
    group: Any
    members: Sequence[int]  # the global rank at each place in the group
    holders: Sequence[int]  # by parameter: how many ranks of the group hold a shard or a copy
    ddps: Sequence["weakref.ref[nn.Module]"] = ()  # around the parameters
    is_plain_ddp: bool = False
    has_copies_only: bool = False  # each rank holds the whole model

    def joins(self) -> bool:
        """Whether DDP's `Join` lets ranks stop early. Those would never come to our all-reduce."""
        if not any(parallel.is_joining(ddp()) for ddp in self.ddps):
            return False
        if not self.is_plain_ddp:
            raise RuntimeError(
                "guarded.protect cannot be used with Join here: beside DDP, the ranks hold shards "
                "or stages, so each step needs all of them. Give all ranks equally many steps"
            )
        return True

    def copies(self, index: int, gradient: Tensor) -> int:
        """How many times the group holds each element of a parameter's gradient."""
        placements = enumerate(getattr(gradient, "placements", ()))
        mesh: Any = getattr(gradient, "device_mesh", None)
        shards = math.prod(mesh.size(dim) for dim, kind in placements if not kind.is_replicate())
        return max(1, self.holders[index] // shards)


def require_group(group: Any) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"process_group must be a group that this rank is in, not {group!r}")


def is_sharded(parameters: Sequence[Tensor]) -> bool:
    return any(hasattr(parameter, "device_mesh") for parameter in parameters)


def find_layout(
    parameters: Sequence[Tensor],
    group: Any,
    model: nn.Module | None = None,
    replicated: bool = False,
) -> Layout | None:
    """None if this rank is on its own. Runs no collective."""
    require_group(group)
    if not has_peers():
        return None
    plain = [parameter for parameter in parameters if not hasattr(parameter, "device_mesh")]
    meshes = {p.device_mesh: None for p in parameters if hasattr(p, "device_mesh")}
    parallel.note_ddps(() if model is None else model.modules())
    ddps = set(parallel.ddps_of(plain))
    groups = {ddp.process_group for ddp in ddps if ddp is not None}
    ranks = {mesh: frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes}
    ranks |= {one: frozenset(dist.get_process_group_ranks(one)) for one in groups}
    if group is None:
        group = _default_group(ranks, bool(meshes), replicated)
    in_order = dist.get_process_group_ranks(group)
    members = frozenset(in_order)
    if any(not ranks[mesh] <= members for mesh in meshes):
        raise ValueError(f"a parameter's mesh has ranks outside the process group; {_ASK}")
    if len(members) == 1:
        return None
    stage = len(members) if replicated else _span([held & members for held in ranks.values()])
    # The other slices of a mesh hold copies, and so do the ranks beside a plain tensor.
    holders = [
        p.device_mesh.size() if hasattr(p, "device_mesh") and _is_root(p.device_mesh) else stage
        for p in parameters
    ]
    is_plain_ddp = not meshes and None not in ddps and set(ranks.values()) == {members}
    is_copied = replicated and not meshes
    wrappers = [weakref.ref(ddp) for ddp in ddps if ddp is not None]
    return Layout(group, in_order, holders, wrappers, is_plain_ddp, is_plain_ddp or is_copied)


def reduce_partial(parameters: Sequence[Tensor]) -> None:
    """A `Partial` gradient has no norm until its ranks have summed it, so sum it now."""
    for parameter in parameters:
        gradient: Any = parameter.grad
        if any(kind.is_partial() for kind in getattr(gradient, "placements", ())):
            parameter.grad = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]


def _default_group(ranks: dict[Any, frozenset[int]], has_meshes: bool, replicated: bool) -> Any:
    world, sets = dist.get_world_size(), list(ranks.values())
    if replicated or _span(sets) == world or len(frozenset().union(*sets)) == world:
        return dist.group.WORLD
    if not sets:
        raise ValueError(
            f"there are {world} ranks, and neither DDP nor a DTensor says how they share these "
            "parameters. For a DDP that was copied, or made before guarded was imported, pass it "
            f"as model=. For pipeline stages, {_ASK}. If you all-reduce the gradients yourself, "
            "pass replicated=True. For a model of this rank alone, pass a group of one"
        )
    raise ValueError(
        f"the parameters' {'meshes span' if has_meshes else 'DDP spans'} {_span(sets)} of {world} "
        f"ranks, and the others may hold later stages, copies or another model; {_ASK}"
    )


def _span(sets: Sequence[frozenset[int]]) -> int:
    """The size of the grid that has this rank's meshes and groups as its slices."""
    mine = {held for held in sets if dist.get_rank() in held}
    widest = [held for held in mine if not any(held < other for other in mine)]
    if any(len(a & b) > 1 for a in widest for b in widest if a is not b):
        raise ValueError("the parameters' meshes overlap in part; slice them from one DeviceMesh")
    return math.prod(map(len, widest))


def _is_root(mesh: Any) -> bool:
    return private.root_mesh(mesh) is mesh
