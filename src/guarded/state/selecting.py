"""Put the old values of many tensors back, bit for bit, if a flag on the device is set."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from guarded.compiler import private
from guarded.passes.readings import stored

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGE = 2**18  # elements; from here on, passes over memory cost more than launches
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


class Copy:
    """Of tensors from `bits_of`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups = defaultdict(list)
        for tensor in tensors:
            groups[tensor.device, tensor.dtype, tensor.numel() >= _LARGE].append(tensor)
        self._live = list(groups.values())
        self._old = [
            private.foreach_mul(live, 1) if _has_foreach(live) else [t.clone() for t in live]
            for live in self._live
        ]

    def put_back_if(self, flag: Tensor) -> None:
        """`flag` is 0-dim and exactly 0 or 1. This uses the copy up, but may be called again."""
        for live, old in zip(self._live, self._old, strict=True):
            if _has_foreach(live) and live[0].numel() >= _LARGE:
                back = flag.to(live[0].device, torch.bool)
                for tensor, value in zip(live, old, strict=True):
                    torch.where(back, value, tensor, out=tensor)
            elif _has_foreach(live):
                back = flag.to(live[0].device, live[0].dtype)
                private.foreach_mul_(old, back)
                private.foreach_add_(old, private.foreach_mul(live, 1 - back))
                private.foreach_copy_(live, old)  # a copy, since tied weights come twice
            else:
                select_lazily(live, old, flag.to(live[0].device) != 0)


def select_lazily(live: Sequence[Tensor], old: Sequence[Tensor], back: Tensor) -> None:
    """On a lazy device `where` and `copy_` force an evaluation. Adding -0 changes no bit."""
    zero = -0.0 if live[0].is_floating_point() else 0
    for tensor, value in zip(live, old, strict=True):
        tensor.masked_fill_(back, zero).add_(value.masked_fill_(back == 0, zero))


def _has_foreach(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].device.type in _HAVE_FOREACH
