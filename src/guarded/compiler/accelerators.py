"""What torch tells of accelerators only in private: raw streams, generators and graph pools."""

import sys
from collections.abc import Callable

import torch


def raw_stream_getter(kind: str) -> Callable[[int], int]:
    """From a device's index to the handle of its current stream, with no Python object built."""
    return getattr(torch._C, f"_{kind}_getCurrentRawStream")  # type: ignore[no-any-return]


def generator_of(device: torch.device) -> torch.Generator | None:
    """The default one. None if the device has none that torch can reach."""
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator() if torch.mps.is_available() else None
    module = getattr(torch, device.type, None)
    if module is None or not (generators := getattr(module, "default_generators", ())):
        return None
    index = module.current_device() if device.index is None else device.index
    return generators[index]  # type: ignore[no-any-return]


def outputs_of_graph_trees(index: int) -> set[int]:
    """The addresses of the storages on one GPU that the next step's CUDA graphs will take back."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    manager = trees and trees.get_manager(index, create_if_none_exists=False)
    if manager is None or manager.current_node is None:
        return set()
    return {storage.data_ptr() for storage in manager.current_node.path_live_weakrefs()}


def is_taken_back(tensor: torch.Tensor) -> bool:
    """Whether its memory was an output of CUDA graph trees, which have since freed it."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False
