"""The places in a model where a tensor may stand, and what has been seen of each."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import accelerators, private
from guarded.devices import LAZY_DEVICES
from guarded.fault import Kind, kind_of
from guarded.passes.readings import stored
from guarded.state.selecting import bits_of
from guarded.state.snapshot import FLOATS

ABSENT = object()

_SMALL = 2**16  # bytes; a tensor up to this size is copied, whether it changes or not
_LARGEST_ACTIVATION = 2**20  # bytes, of a tensor with autograd history that counts as state
_SOON, _SETTLED = 8, 16  # steps
_ALONE = private.holders_of({"": torch.empty(1, device="cpu")}, "")


@dataclasses.dataclass(eq=False)
class Slot:
    """A buffer, a parameter or an attribute of one module."""

    module: nn.Module
    table: Any  # the module's dict that holds it
    name: str
    path: str = ""  # in the model

    value: Any = ABSENT  # as the last step left it
    type: Any = object  # of `value` at that time
    alias: Tensor | None = None  # the memory of `value`, if a skip may have to write to it
    address: int | None = None
    is_state: bool = False  # `value` is a tensor that a skip should put back

    is_trained: bool = False  # an optimizer may update it
    is_left_out: bool = False  # no batch can leave a trace in it
    changes: bool = False  # it has been seen to

    is_assigned: bool = False  # a step has put a new tensor of the same shape here
    assigned_at: float = -math.inf
    is_from_a_step: bool = False  # a step has assigned `value`, so a graph may own its memory
    holds_a_copy: bool = False  # we have put a copy in place of the tensor that was assigned
    needs_its_own: bool = False  # it is not assigned in every step, so a copy could go stale
    shrank_at: float = -math.inf
    last_shape: tuple[Any, int] | None = None  # and its first step, if left out for its shape

    is_met: bool = False  # a guarded graph has been given it
    is_probed: bool = False  # a guarded graph updates it, and probes the result
    is_ignored: bool = False  # it may hold a NaN
    spoilt_at: tuple[int, ...] = ()  # the last steps that were skipped for its sake alone

    first_high: Tensor | None = None  # its greatest value, when it was first seen
    version: int | None = None  # these two show if a tensor changes that is not copied
    checksum: Tensor | None = None

    def __post_init__(self) -> None:
        self.is_buffer = self.table is private.buffers_of(self.module)

    def now(self) -> Any:
        # The tables of a scripted module have no `get`.
        return self.table[self.name] if self.name in self.table else ABSENT  # noqa: SIM401

    def is_parameter(self) -> bool:
        return isinstance(self.value, nn.Parameter)

    def is_statistic(self) -> bool:
        """Of one of torch's normalisation layers."""
        return self.name.startswith("running_") and hasattr(self.module, "reset_running_stats")

    def is_only_holder(self) -> bool:
        """Whether nothing else would see a write to what is here now."""
        if self.address is None:
            return True  # a shard or a lazy tensor, of which that cannot be told
        *of_tensor, of_memory = private.holders_of(self.table, self.name)
        is_alone = self.now() is self.value or of_tensor == list(_ALONE[:2])
        # Memory that cannot be resized is borrowed, as from NumPy.
        return is_alone and of_memory == _ALONE[2] and self.now().untyped_storage().resizable()

    def hold(self, value: Any) -> None:
        """Take `value` for what the last step left."""
        is_parameter = isinstance(value, nn.Parameter)
        if isinstance(value, Tensor) and value.is_leaf:
            is_made_anew = is_parameter and self.is_assigned
            self.is_trained |= value.grad is not None or (value.requires_grad and not is_made_anew)
        is_state = can_be_copied(value) and not (self.is_trained or self.is_left_out)
        # An alias would keep a frozen weight on its device after the model has been moved.
        has_alias = is_state and (self.changes or not is_parameter)
        self.alias = alias_of(value) if has_alias else None
        self.address = address_of(value) if is_state else None
        is_needed = is_state or (is_parameter and not self.is_left_out)
        self.is_state, self.type = is_state, type(value)
        self.value = None if isinstance(value, Tensor) and not is_needed else value
        if self.is_buffer and is_state and self.first_high is None and _has_numbers(value):
            self.first_high = stored(value).max()

    def leave_out(self) -> None:
        self.is_left_out = True
        self.hold(self.value)

    def memory(self) -> Tensor:
        if self.alias is None:
            self.alias = alias_of(self.value)
        return self.alias

    def has_moved(self) -> bool:
        now = self.now()
        if now is not self.value:
            return True
        return self.address is not None and now.data_ptr() != self.address

    def is_small(self) -> bool:
        if self.is_parameter():
            return False  # a model may have thousands of frozen ones, and few of them change
        return self.value.device.type in LAZY_DEVICES or bytes_of(self.value) <= _SMALL

    def has_shape_of(self, now: Any) -> bool:
        if not (can_be_copied(now) and type(now) is type(self.value)):
            return False
        old = self.value if self.alias is None else self.alias
        return stored(old).shape == stored(now).shape

    def fits(self) -> bool:
        """Whether the copy of `value` could be written to what is here now."""
        now, old = self.now(), self.alias
        if old is None or not self.has_shape_of(now):
            return False
        return (old.dtype, old.device) == (now.dtype, now.device)

    def note_change(self, step: int) -> None:
        """A step that was taken has left something else here than `value`."""
        now, old = self.now(), self.value if self.alias is None else self.alias
        self.is_from_a_step, self.holds_a_copy = True, False
        if not isinstance(old, Tensor):
            return
        size = stored(now).numel() if can_be_copied(now) else 0
        if size and (old.dtype, old.device) != (now.dtype, now.device):
            return  # the model was converted or moved
        if self.has_shape_of(now):
            # A large buffer that is assigned once, as a mask is, stays a constant.
            self.changes |= self.is_assigned or self.is_small() or self.is_parameter()
            self.is_assigned, self.assigned_at = True, step
            self.is_trained = self.is_trained and now.grad is not None
        elif size < stored(old).numel():
            # What shrinks again and again takes its shape from the batch, and is not carried on.
            if step - self.shrank_at <= _SOON:
                self.is_left_out, self.last_shape = True, (None, step)
            self.shrank_at = step

    def has_settled(self, step: int) -> bool:
        """Whether one that was left out for its changing shape has now kept one for a while."""
        assert self.last_shape is not None
        if (shape := getattr(self.now(), "shape", None)) != self.last_shape[0] or shape is None:
            self.last_shape = shape, step
        if step - self.last_shape[1] >= _SETTLED:
            self.is_left_out, self.last_shape = False, None
        return self.last_shape is None

    def put_back(self) -> None:
        """Undo an assignment. The old tensor has its old values by now."""
        now, old = self.now(), self.value
        is_converted = self.has_shape_of(now) and type(now) is Tensor
        if old is ABSENT:
            del self.table[self.name]
        elif old is None and issubclass(self.type, Tensor):
            return  # the old tensor could not be kept, as that of a lazy module
        elif now is not old:
            if self.is_buffer and self.fits() and self.bad_kind():
                alias_of(now).copy_(self.memory())  # the user may assign this tensor again
            self.table[self.name] = old.to(now.device, now.dtype) if is_converted else old
        elif self.alias is not None:
            now.data = self.alias.to(now.device, now.dtype)

    def bad_kind(self) -> Kind | None:
        """Of a value that it should not hold. This waits.

        A buffer may hold a mask, one infinite bound, or the kind of value that it had from the
        start. The statistics of a normalisation layer may do none of that.
        """
        now = self.now()
        if not _has_numbers(now):
            return None
        low, high = float(stored(now).min()), float(stored(now).max())
        if math.isfinite(low) and math.isfinite(high):
            return None
        kind = kind_of(high)
        if self.is_statistic():
            return kind
        first_high = 0.0 if self.first_high is None else float(self.first_high)
        if math.isnan(first_high):
            return None
        is_meant = high < math.inf or first_high == math.inf or stored(now).numel() == 1
        return None if kind == "inf" and is_meant else kind


def can_be_copied(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter):
        is_shard = hasattr(value, "placements") and not isinstance(value, nn.Parameter)
        return is_shard and isinstance(value, Tensor) and can_be_copied(stored(value))
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return False
    if value.is_meta or value.is_conj() or value.is_neg():
        return False
    if value.grad_fn is not None and bytes_of(value) > _LARGEST_ACTIVATION:
        return False
    if value.device.type in LAZY_DEVICES:
        return type(value) is Tensor
    if not private.has_storage(value) or accelerators.is_taken_back(value):
        return False
    # Its elements must have memory of their own: not so if it is expanded, or freed by FSDP.
    steps = zip(value.shape, value.stride(), strict=True)
    is_expanded = any(size > 1 and stride == 0 for size, stride in steps)
    return not is_expanded and value.untyped_storage().nbytes() >= bytes_of(value)


def alias_of(tensor: Tensor) -> Tensor:
    """Its memory without its version counter, which a backward to come may check."""
    return stored(tensor) if tensor.device.type in LAZY_DEVICES else stored(tensor).data


def address_of(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.device.type not in LAZY_DEVICES
    return tensor.data_ptr() if is_plain else None


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def checksum_of(tensor: Tensor) -> Tensor:
    """A sum of its bits that wraps around, so that it is exact and takes no memory."""
    bits = bits_of(tensor)
    if 0 < bytes_of(tensor) <= _SMALL:  # weigh the elements, or +1 and -1 would cancel
        odd = torch.arange(1, 2 * bits.numel(), 2, device=bits.device).to(bits.dtype)
        bits = bits.flatten() * odd
    return bits.sum(dtype=bits.dtype)[None]


def _has_numbers(value: Any) -> bool:
    return can_be_copied(value) and value.dtype in FLOATS and stored(value).numel() > 0
