"""What each type of device can do. One that is not named here takes the plain path, which waits."""

import torch
from torch import Tensor

STREAM_DEVICES = ("cuda", "xpu")  # with streams, events and pinned memory
LAZY_DEVICES = ("lazy", "xla", "hpu")  # they compute a whole step when it ends


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to`, which waits only where a copy that did not could give a wrong result.

    The host could read its copy too early. And MPS reads the host's memory only when the copy's
    turn comes, by which time it may have been freed.
    """
    dtype = dtype or tensor.dtype
    if tensor.device == device:
        return tensor if tensor.dtype is dtype else tensor.to(dtype)
    if device.type in STREAM_DEVICES or device.type in LAZY_DEVICES:
        return tensor.to(device, dtype, non_blocking=True)
    # Converted on the host, since the other side may have no float64.
    dtype = widest_dtype(device) if dtype is torch.float64 else dtype
    return tensor.to(dtype).to(device) if tensor.is_cpu else tensor.to(device).to(dtype)
