"""Select between the old and the new values of tensors, bit for bit, by a flag on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guarded.passes.readings import stored

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HAVE_FOREACH = ("cpu", "cuda", "xpu")


def bits_of(tensor: Tensor) -> Tensor:
    """The same memory as integers, for which a product with 0 or 1 is a select: NaN is no special
    case. torch has no `where` for a list of tensors, and one launch for each would cost too much.
    """
    tensor = stored(tensor)
    if tensor.device.type not in _HAVE_FOREACH:
        return tensor
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def select_lazily(live: Sequence[Tensor], old: Sequence[Tensor], back: Tensor) -> None:
    """On a lazy device `where` and `copy_` force an evaluation. Adding -0 changes no bit."""
    zero = -0.0 if live[0].is_floating_point() else 0
    for tensor, value in zip(live, old, strict=True):
        tensor.masked_fill_(back, zero).add_(value.masked_fill_(back == 0, zero))
