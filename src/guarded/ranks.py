"""Which process of a distributed job this is."""

import os

import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_peers() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def current_rank() -> int:
    """Also right under torchrun before the process group exists, and after it is destroyed."""
    if is_distributed():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
