"""Compile a function that updates tensors in place, with Inductor alone.

Dynamo is left out: the caller knows what the function depends on, and the user's count of graphs
and limit of recompilations stay their own.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from guarded.compiler import interfaces

# A shape, strides and a dtype. A shape of None is that of a vector of any length.
Described = tuple[tuple[int, ...] | None, tuple[int, ...], torch.dtype]

# Before, Inductor keeps a half-precision intermediate in float32, whatever it is told.
ROUNDS_INTERMEDIATES = torch.__version__ >= "2.13"

_USUAL_LENGTH = 2**20  # that Inductor tunes for
_SETTINGS = {
    # Round where the eager step does. A compensated sum depends on it.
    "emulate_precision_casts": True,
    # Tuning would wait for the device, and copy all that the kernel writes.
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    # Store no intermediate result. It would take a launch of its own for each weight.
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    # Inductor counts the buffers that it then removes, and would split a launch too early.
    "combo_kernel_max_num_args": 600,
    "size_asserts": False,  # the caller has chosen this code by the sizes
    # The number of threads may change. Code that is written for one would let each add to a count.
    "cpp.dynamic_threads": True,
    "cpp.threads": max(2, os.cpu_count() or 1),
}
# Before 2.13, Inductor may fuse the write of a tensor with a loop that reads it in another order.
_FOR_ANY_LAYOUT = {"max_fusion_size": 1} if torch.__version__ < "2.13" else {}


def computed_now(tensors: list[Tensor]) -> list[Tensor]:
    """The same values. Inductor computes them here and not where they are used, on a GPU in one
    launch. It can fold a lazy value into a kernel that has overwritten its operands by then.
    """
    from torch._inductor.test_operators import realize

    if tensors[0].is_cpu:
        return list(map(realize, tensors))
    products = torch._foreach_mul(tensors, 1)
    return [product.to(tensor.dtype) for product, tensor in zip(products, tensors, strict=True)]


def compiled(
    function: Callable[..., None],
    fixed: Sequence[Described],
    groups: Sequence[Sequence[Described]],
    device: torch.device,
) -> Callable[..., object]:
    """It takes the tensors of `fixed`, then those of each group, whose vectors have one length."""
    interfaces.require(interfaces.UPDATING)
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._triton import has_triton

    if device.type != "cpu" and not has_triton():
        raise RuntimeError("Triton is not installed, or does not support this device")
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    lengths: list[Any] = []
    measured: list[int] = []  # for each length, the place of a tensor that has it
    tensors: list[Tensor] = []

    def with_lengths(*inputs: Any) -> tuple[()]:
        function(*inputs[len(lengths) :])
        return ()

    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        tracing(TracingContext(mode)),
        # It cannot make a key for this graph. Inductor's own cache still holds the code.
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        for group in (fixed, *groups):
            if any(shape is None for shape, *_ in group):
                source = ConstantSource(f"length{len(lengths)}")
                symbol = shapes.create_symbol(_USUAL_LENGTH, source, DimDynamic.DYNAMIC)
                lengths.append(shapes.create_symintnode(symbol, hint=_USUAL_LENGTH))
                measured.append(len(tensors) + [shape for shape, *_ in group].index(None))
            for shape, stride, dtype in group:
                with mode:
                    size = lengths[-1:] if shape is None else shape
                    tensors.append(torch.empty_strided(size, stride, dtype=dtype, device=device))
        graph = make_fx(with_lengths, tracing_mode="symbolic")(*lengths, *tensors)
        settings = _SETTINGS if lengths else {**_SETTINGS, **_FOR_ANY_LAYOUT}
        run: Any = compile_fx(graph, [*lengths, *tensors], config_patches=settings)
    return lambda *given: run(*[given[place].shape[0] for place in measured], *given)
