"""Which process of a distributed job this is."""

import os

import torch.distributed as dist

_last_rank: int | None = None  # verdicts are still read after the process group is destroyed


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_peers() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def remember_rank() -> None:
    global _last_rank
    if is_distributed():
        _last_rank = dist.get_rank()


def forget_rank() -> None:
    global _last_rank
    _last_rank = None


def current_rank() -> int:
    """Also right under torchrun before the process group exists, and after it is destroyed."""
    remember_rank()
    if _last_rank is not None:
        return _last_rank
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
