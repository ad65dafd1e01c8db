"""Lower a model to the source that Inductor would run on an H100, on a machine with no GPU.

The model is traced on the CPU. Each graph that comes out of the partitioner is then given fake CUDA
tensors, probed if the backend is guarded, and lowered. Attention keeps its CPU operator, which is
one call, as it is on a GPU. Nothing runs, so there are counts and no times.

This changes torch for good, so it needs a process of its own:

    python tests/lowering.py [MODEL or OPTIMIZER ...]
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import re
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.node import map_aggregate
from torch.utils import _triton, cpp_extension

import guarded
from guarded.compiler.inner import copy_of
from guarded.optim.traced import kernels
from guarded.optim.updates import Updater

GPU = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=227 * 2**10,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)
_LAUNCH = re.compile(r"^ *(?:\w+\.run\(|(?:\w+ = )?(?:extern_kernels|torch\.ops|aten)\.)", re.M)
_DEVICE_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
using Idle = impl::NoOpDeviceGuardImpl<DeviceType::CUDA>;
static impl::DeviceGuardImplRegistrar registered(DeviceType::CUDA, new Idle());
"""


@dataclasses.dataclass
class Lowered:
    """One graph."""

    source: str
    bytes: int  # that its kernels read and write, by Inductor's estimate
    gm: torch.fx.GraphModule  # as it was before Inductor's passes

    @property
    def launches(self):
        """Triton kernels and calls of libraries."""
        return len(_LAUNCH.findall(self.source.rpartition("def call(")[2]))


class _Done(Exception):
    """Ends a call once its graphs are lowered, since they cannot run."""


@functools.cache
def _describe_the_gpu():
    if not torch.backends.cuda.is_built():  # even a fake tensor asks for its device's guard
        [libraries], headers = cpp_extension.library_paths(), cpp_extension.include_paths()
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "guard.cpp"), Path(folder, "guard.so")
            source.write_text(_DEVICE_GUARD)
            build = ["g++", "-std=c++20", "-fPIC", "-shared", source, "-o", library]
            subprocess.run([*build, f"-I{headers[0]}", f"-L{libraries}", "-lc10"], check=True)
            ctypes.CDLL(str(library))
    answers = [
        (torch.cuda, "current_device", 0),
        (torch.cuda, "get_device_capability", (H100.major, H100.minor)),
        (torch.cuda, "get_device_properties", H100),
        (CudaInterface, "get_compute_capability", 90),
        (CudaInterface, "get_device_properties", H100),
        (CudaInterface.Worker, "get_device_properties", H100),
        (scheduler, "has_triton", True),
        (_triton, "triton_hash_with_backend", "no driver"),
    ]
    for owner, name, answer in answers:
        setattr(owner, name, lambda *_, answer=answer: answer)


def _on_the_gpu(value):
    if isinstance(value, torch.device):
        return GPU
    if not isinstance(value, torch.Tensor):
        return value
    with value.fake_mode:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)


def _moved(gm):
    """Put a graph on the GPU, and return its inputs."""
    for node in gm.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _on_the_gpu)
        if "val" in node.meta:
            node.meta["val"] = map_aggregate(node.meta["val"], _on_the_gpu)
    gm.recompile()
    return [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]


def _lowered(gm, inputs, is_backward, is_inference):
    """What `compile_fx_inner` does, up to the point where it would need Triton."""
    fake_mode, given = torch._guards.detect_fake_mode(inputs), copy_of(gm)
    with V.set_fake_mode(fake_mode), DebugContext(), torch.no_grad():
        compile_fx.view_to_reshape(gm)
        compile_fx.fake_tensor_prop(gm, inputs)
        compile_fx.record_original_output_strides(gm)
        compile_fx._recursive_post_grad_passes(gm, is_inference=is_inference)
        phase = {"is_backward": is_backward, "is_inference": is_inference}
        graph = GraphLowering(gm, inputs, fake_mode.shape_env, **phase)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return Lowered(graph.codegen()[0].value, graph.count_bytes()[0], given)


@contextlib.contextmanager
def _lowering_only():
    """Inductor lowers each graph for the GPU, into the list that this gives, and builds nothing."""
    _describe_the_gpu()
    found, compile_whole = [], compile_fx.compile_fx

    def lower_part(gm, inputs, is_backward=False, is_inference=False, **_):
        found.append(_lowered(gm, inputs, is_backward, is_inference))
        return torch._dynamo.backends.debugging.boxed_nop(gm, inputs)

    @functools.wraps(compile_whole)
    def compile_moved(gm, inputs, inner_compile=lower_part, **settings):
        def move_and_compile(part, _, **kwargs):
            return inner_compile(part, _moved(part), **kwargs)

        return compile_whole(gm, inputs, inner_compile=move_and_compile, **settings)

    with (
        mock.patch.multiple(compile_fx, compile_fx=compile_moved, compile_fx_inner=lower_part),
        torch._functorch.config.patch(
            force_non_lazy_backward_lowering=True, enable_autograd_cache=False
        ),
    ):
        yield found


def lower(call, backend, dynamic=False):
    """The graphs of `call()`, which must be one graph to Dynamo: its forward, and any backward."""

    def lower_and_stop(gm, inputs):
        (backend or compile_fx.compile_fx)(gm, inputs)
        return mock.Mock(side_effect=_Done)

    torch.compiler.reset()
    with _lowering_only() as found, contextlib.suppress(_Done):
        torch.compile(call, backend=lower_and_stop, fullgraph=True, dynamic=dynamic)()
    return found


def lower_update(kind):
    """The compiled step of one of torch's optimizers, for as many weights as one call takes."""
    weight = torch.nn.Parameter(torch.ones(8))
    weight.grad = torch.ones(8)
    optimizer = getattr(torch.optim, kind)([weight], foreach=True)
    optimizer.step()
    with mock.patch.object(kernels, "kernel_for") as asked, contextlib.suppress(_Done):
        asked.side_effect = _Done
        Updater(optimizer)._tracer.rehearse(captured=False)
    with (
        _lowering_only() as found,
        mock.patch.object(_triton, "has_triton"),
        mock.patch.object(kernels, "_tried"),
    ):
        kernels.kernel_for(dataclasses.replace(asked.call_args.args[0], device=GPU))
    return found


def count(call, dynamic=False):
    """The launches and the bytes of plain Inductor, and what the default level adds to them."""
    plain, probed = (lower(call, backend, dynamic) for backend in (None, guarded.backend()))
    launches, all_launches = (sum(g.launches for g in graphs) for graphs in (plain, probed))
    moved, all_moved = (sum(g.bytes for g in graphs) for graphs in (plain, probed))
    return {
        "launches": launches,
        "added_launches": all_launches - launches,
        "added_bytes": all_moved / moved - 1,
    }


if __name__ == "__main__":
    from lowered_models import MODELS, SMALL_MODELS

    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or MODELS:
        if hasattr(torch.optim, name):
            [step] = lower_update(name)
            print(json.dumps({"optimizer": name, "launches": step.launches}), flush=True)
            continue
        with (MODELS | SMALL_MODELS)[name]() as call:
            print(json.dumps({"model": name, **count(call)}), flush=True)
