"""Which process of a distributed job this is, for the names of the files that it writes."""

import os

import torch


def current_rank() -> int:
    """Also right under torchrun before the process group exists, and after it is destroyed."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
