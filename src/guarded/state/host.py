"""Whether the host has the memory for snapshots."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from guarded.devices import STREAM_DEVICES
from guarded.state.slots import bytes_of

_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")


def require_room(count: int, tensors: Sequence[Tensor], taken: int, is_whole: bool) -> None:
    """For `count` copies of these tensors, of which some bytes are `taken` already.

    More tensors may follow, unless the list `is_whole`.
    """
    size, ranks = count * sum(map(_bytes_on_the_host, tensors)), os.environ.get("LOCAL_WORLD_SIZE")
    total, free = _memory()
    # The other ranks may have taken their share by now, so that is not counted against `free`.
    if size > (room := min(free + taken, total / int(ranks or 1))):
        raise MemoryError(
            f"guarded.protect: rewind needs {'' if is_whole else 'at least '}{size / 2**30:,.2f} "
            f"GiB of host memory for {count} snapshots, but this process has room for "
            f"{room / 2**30:,.2f} GiB; shard the model, or leave rewind off"
        )


def _bytes_on_the_host(tensor: Tensor) -> int:
    """torch rounds each piece of pinned memory up to a power of two."""
    size = bytes_of(tensor)
    return 1 << (size - 1).bit_length() if size and tensor.device.type in STREAM_DEVICES else size


def _memory() -> tuple[float, float]:
    """The total and the free bytes, within a container's limit. Only Linux tells."""
    total = 1024 * _number(_PROC / "meminfo", "MemTotal:")
    free = 1024 * _number(_PROC / "meminfo", "MemAvailable:")
    if (limit := _number(_CGROUP / "memory.max", "")) < total:
        return limit, min(free, limit - _number(_CGROUP / "memory.stat", "anon"))
    return total, free


def _number(file: Path, label: str) -> float:
    found = file.exists() and re.search(rf"^{label}\s*(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else float("inf")
