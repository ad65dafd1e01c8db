"""Follow tensors that a step has assigned, so that a select on the device can take them back.

A select writes to the new tensor. That is safe if the model alone holds it. If not, it may be the
user's batch or a view of other data, and the model gets a copy in its place. But a copy would miss
later writes to the original, so that is only for a slot that is assigned in step after step.
"""

import functools
from collections import defaultdict

import torch
from torch import Tensor

from guarded.compiler import accelerators, private
from guarded.state.slots import Slot, alias_of, can_be_copied
from guarded.state.snapshot import Snapshot


def follow(moved: list[Slot], snapshot: Snapshot[Slot], step: int) -> list[Slot]:
    """Returns those of the `moved` slots that only the host can take back."""
    left, shared = [], []
    for slot in moved:
        is_regular = slot.assigned_at >= step - 1
        slot.needs_its_own |= slot.holds_a_copy and not is_regular
        if not (slot in snapshot and slot.fits()) or (slot.is_parameter() and not slot.is_assigned):
            left.append(slot)
        elif slot.is_only_holder():
            _take(slot, None, snapshot, step)
        elif is_regular and not (slot.needs_its_own or slot.is_statistic()):
            shared.append(slot)
        else:
            left.append(slot)
    copies = _copies_of([slot.now() for slot in shared])
    for slot in shared:
        _take(slot, copies[id(slot.now())], snapshot, step)
    for slot in left:
        if slot in snapshot and slot.is_from_a_step and slot.address is not None:
            _leave_old_memory(slot, snapshot)
    return left


def take_from_graphs(slots: list[Slot]) -> bool:
    """Put a copy in place of each output of `reduce-overhead`, and return whether there was one.

    The next step's graphs write over such a tensor, or make each use of it an error.
    """
    outputs = functools.cache(accelerators.outputs_of_graph_trees)
    owned = [
        slot
        for slot in slots
        if type(now := slot.now()) is Tensor
        and now.is_cuda
        and not slot.is_left_out
        and outputs(now.get_device())
        and can_be_copied(now)
        and now.untyped_storage().data_ptr() in outputs(now.get_device())
    ]
    copies = _copies_of([slot.now() for slot in owned])
    for slot in owned:
        now = slot.now()
        with torch.enable_grad():  # another optimizer's backward may still go through it
            slot.table[slot.name] = now.clone() if now.requires_grad else copies[id(now)]
        if now is slot.value:
            slot.hold(slot.now())
    return bool(owned)


def _take(slot: Slot, copy: Tensor | None, snapshot: Snapshot[Slot], step: int) -> None:
    now = slot.now()
    slot.note_change(step)
    snapshot.replace(slot, alias_of(now if copy is None else copy))
    if copy is not None and (now is slot.value or now.requires_grad or slot.is_parameter()):
        now.data = copy
    elif copy is not None:
        slot.table[slot.name] = now = copy
    slot.hold(now)
    slot.holds_a_copy = copy is not None


def _leave_old_memory(slot: Slot, snapshot: Snapshot[Slot]) -> None:
    """It may be an output of a CUDA graph, which must not be touched after the next replay."""
    old = slot.memory()
    slot.alias = torch.empty(old.shape, dtype=old.dtype, device=old.device)
    snapshot.replace(slot, slot.alias, from_the_copy=True)
    if slot.now() is not slot.value and not slot.is_parameter():
        slot.value = slot.alias
    slot.is_from_a_step = False


def _copies_of(tensors: list[Tensor]) -> dict[int, Tensor]:
    """By id. They keep their strides, on which a compiled graph depends."""
    kinds, copies = defaultdict(list), dict[int, Tensor]()
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        is_plain = tensor.is_contiguous() and (
            tensor.itemsize > 1 or not tensor.is_floating_point()
        )
        kinds[tensor.device, tensor.dtype, is_plain].append(tensor)
    with torch.no_grad():
        for (*_, is_plain), some in kinds.items():
            if is_plain:
                made = private.foreach_mul(some, True)
            else:
                made = tuple(t.new_empty_strided(t.shape, t.stride()) for t in some)
                private.foreach_copy_(made, some)
            copies.update(zip(map(id, some), made, strict=True))
    return copies
