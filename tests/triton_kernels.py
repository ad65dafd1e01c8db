"""Hand the kernels of `lowering.py` to the real Triton, which needs no GPU for any of these:

python tests/triton_kernels.py compile MODEL    each kernel with a probe, for sm_90
python tests/triton_kernels.py run MODEL        all kernels, in Triton's interpreter
python tests/triton_kernels.py update NAME      the compiled step of an optimizer, for sm_90
"""

import importlib.util
import json
import math
import os
import re
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path
from unittest import mock

if sys.argv[1:2] == ["run"]:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import lowering
import torch
import triton.language as tl
from lowered_models import MODELS, SMALL_MODELS
from torch._inductor.runtime import triton_helpers
from torch.fx.node import map_aggregate

import guarded

_KERNEL = re.compile(r"^(\w+) = async_compile\.triton\('\1', '''(.*?)''', .*?\)$", re.M | re.S)
_ON_THE_CPU = {
    r"from torch._C import _cuda_getCurrentRawStream as get_raw_stream": "get_raw_stream = int",
    r"guards\._empty_strided_cuda": "guards._empty_strided_cpu",
    r"with torch\.cuda\._DeviceGuard\(0\)": "if True",
    r"torch\.cuda\.set_device\(0\)": "",
    r"device\(type='cuda', index=0\)": "device('cpu')",
}
# The interpreter cannot call into CUDA's library of functions.
_LIBDEVICE = types.SimpleNamespace(
    sqrt=lambda x: tl.sqrt(x),
    rsqrt=lambda x: tl.rsqrt(x),
    exp=lambda x: tl.exp(x),
    log=lambda x: tl.log(x),
    isnan=lambda x: x != x,
)
_folder = tempfile.TemporaryDirectory()


def _peak(values, dim):
    """As Inductor's `max2`, which the interpreter would run one element at a time."""
    has_nan = tl.sum((values != values).to(tl.int32), dim) > 0
    return tl.where(has_nan, math.nan, tl.max(values, dim))


def _load(name, source):
    """Triton reads a kernel's source from its file."""
    path = Path(tempfile.mkdtemp(dir=_folder.name), f"{name}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def _body(kernel):
    return re.sub(r"def \w+", "", kernel[kernel.index("@triton.jit") :])


def _compile(graphs, known=()):
    """Each kernel that the `known` graphs lack, in each form that its autotuner would try."""
    bodies = {_body(source) for graph in known for _, source in _KERNEL.findall(graph.source)}
    for name, source in (found for graph in graphs for found in _KERNEL.findall(graph.source)):
        if _body(source) not in bodies:
            bodies.add(_body(source))
            kernel, start = _load(name, source), time.perf_counter()
            results = [kernel._precompile_config(config) for config in kernel.configs]
            seconds = time.perf_counter() - start
            yield {"kernel": name, "binaries": len(results), "seconds": round(seconds, 1)}


def compile_probes(model):
    with (MODELS | SMALL_MODELS)[model]() as call:
        return _compile(lowering.lower(call, guarded.backend()), lowering.lower(call, None))


def compile_update(kind):
    return _compile(lowering.lower_update(kind))


def _interpreted(graph):
    source = _KERNEL.sub(
        lambda found: f"{found[1]} = load({found[1]!r}, {found[2]!r})", graph.source
    )
    for pattern, replacement in _ON_THE_CPU.items():
        source = re.sub(pattern, replacement, source)
    module = {"load": _load, "__name__": "lowered"}
    exec(source, module)
    return module["call"]


def _example(value, sizes):
    """Positive numbers, so that a logarithm or a root of a saved tensor is finite."""
    if isinstance(value, torch.SymInt):
        return int(value.node.expr.subs(sizes))
    if not isinstance(value, torch.Tensor):
        return value
    shape, stride = ([_example(n, sizes) for n in each] for each in (value.shape, value.stride()))
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    numbers = torch.rand(extent) + 0.25 if value.is_floating_point() else torch.zeros(extent)
    return numbers.to(value.dtype).as_strided(shape, stride)


def _readings(run, inputs):
    copies = [torch.clone(v) if isinstance(v, torch.Tensor) else v for v in inputs]
    return run(copies)[-1].tolist()


def run_probes(model):
    """The readings of the kernels beside those of the same graph in eager mode.

    Dynamic sizes differ from the traced ones. After the clean inputs, each in turn gets a NaN.
    """
    with SMALL_MODELS[model]() as call:
        graphs = lowering.lower(call, guarded.backend())
    for graph in graphs:
        values = [node.meta["val"] for node in graph.gm.graph.find_nodes(op="placeholder")]
        sizes = {v.node.expr: v.node.hint + 3 for v in values if isinstance(v, torch.SymInt)}
        for node in graph.gm.graph.nodes:
            node.args, node.kwargs = map_aggregate(
                (node.args, node.kwargs),
                lambda arg: torch.device("cpu") if isinstance(arg, torch.device) else arg,
            )
        runs = {"kernels": _interpreted(graph), "eager": torch.fx.Interpreter(graph.gm).boxed_run}
        inputs = [_example(value, sizes) for value in values]
        floats = [v for v in inputs if isinstance(v, torch.Tensor) and v.is_floating_point()]
        for spoilt in (None, floats[-1], floats[0]):
            if spoilt is not None:
                spoilt[(-1,) * spoilt.dim()] = math.nan
            yield {name: _readings(run, inputs) for name, run in runs.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job, subject = sys.argv[1:]
    work = {"compile": compile_probes, "run": run_probes, "update": compile_update}[job]
    stand_ins = {"libdevice": _LIBDEVICE, "max2": _peak} if job == "run" else {}
    with mock.patch.multiple(triton_helpers, set_driver_to_gpu=lambda: None, **stand_ins):
        for row in work(subject):
            print(json.dumps(row), flush=True)
