"""What a step costs besides time: memory, host reads and kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import guarded
from benchmarks.workloads import Workload
from guarded.measuring import memory
from guarded.testing import held_back

_LATE_BY = 2  # steps
_WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize")
_NO_KERNEL = ("empty", "empty_like", "empty_strided", "detach", "item", "is_nonzero", "result_type")


def peak_bytes(step: Callable[[], Any], workload: Workload, device: str, late: bool = False) -> int:
    """`late` holds the verdicts of a CPU back. Those of a GPU are late by nature."""
    guarded.reset()  # what earlier steps left behind must not count as freed by these
    measure = functools.partial(
        memory.peak_bytes, model=workload.model, held=workload.inputs, device=device
    )
    if not late:
        return measure(step)
    with held_back(_LATE_BY) as clock:
        return measure(lambda: (step(), clock.tick()))


def release_memory(device: str) -> None:
    """Leave the GPU's memory to the other workers."""
    if device == "cuda":
        torch.cuda.empty_cache()


def reads_and_kernels(step: Callable[[], Any], device: str, generated: int) -> dict[str, int]:
    """For one step: the reads that would make the host wait for a GPU, and the kernels.

    On a CPU the profiler sees operators only, so the `generated` loop nests are added to them.
    """
    if device == "cuda":
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recorded:
            step()
            torch.cuda.synchronize()
        guarded.check()
        events = recorded.events()
        on_device = [e for e in events if e.device_type == DeviceType.CUDA]
        return {
            "reads": sum(e.name in _WAITS for e in events),
            "kernels": sum(not e.is_user_annotation for e in on_device),
            "graphs": sum(e.name.startswith("cudaGraphLaunch") for e in events),
        }
    with held_back(_LATE_BY) as clock, profile(activities=[ProfilerActivity.CPU]) as recorded:
        step()
    guarded.check()
    events = recorded.events()
    return {
        "reads": clock.waits + sum(e.name == "aten::_local_scalar_dense" for e in events),
        "kernels": generated + sum(map(_is_kernel, events)),
    }


def _is_kernel(event: Any) -> bool:
    """Whether it is an outermost ATen operator that computes something."""
    namespace, _, name = event.name.partition("::")
    if namespace != "aten" or name in _NO_KERNEL:
        return False
    parent = event.cpu_parent
    while parent is not None:
        if parent.name.startswith("aten::"):
            return False
        parent = parent.cpu_parent
    packet = getattr(torch.ops.aten, name, None)
    return packet is None or not any(getattr(packet, o).is_view for o in packet.overloads())
