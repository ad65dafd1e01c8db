"""Run an inner backend, with a hook on each graph that comes out of the partitioner."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _make_graph_module

Boxed = Callable[[list[Any]], Any]


class Compile(Protocol):
    """Compiles a graph that has `added` outputs more than AOTAutograd knows of."""

    def __call__(self, gm: GraphModule, added: int) -> Boxed: ...


class Hook(Protocol):
    def __call__(
        self, gm: GraphModule, compile: Compile, *, backward: bool, recycles_outputs: bool
    ) -> Boxed: ...


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve and validate `mode` and `options` exactly as torch.compile does for Inductor."""
    return dict(torch._TorchCompileInductorWrapper(mode, dict(options), None).config)


def compile_with_inductor(
    gm: GraphModule, example_inputs: Sequence[Any], hook: Hook, settings: dict[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    def inner_compile(part: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        return hook(
            part,
            functools.partial(_lower, inputs=inputs, kwargs=kwargs),
            backward=kwargs.get("is_backward", False),
            recycles_outputs=bool(kwargs.get("cudagraphs")),
        )

    with _without_autograd_cache():
        compiled: Any = compile_fx(
            gm, example_inputs, inner_compile=inner_compile, config_patches=settings
        )
    return compiled  # type: ignore[no-any-return]


def compile_with_aot_eager(
    gm: GraphModule, example_inputs: Sequence[Any], hook: Hook
) -> Callable[..., Any]:
    def compiler(backward: bool) -> Callable[..., Any]:
        return lambda part, _: hook(part, run_as_is, backward=backward, recycles_outputs=False)

    with _without_autograd_cache():
        return aot_eager(
            gm, list(example_inputs), fw_compiler=compiler(False), bw_compiler=compiler(True)
        )


def run_as_is(gm: GraphModule, added: int) -> Boxed:
    return boxed_nop(gm, [])


def boxed(function: Boxed) -> Boxed:
    """Mark a function as one that takes a list of arguments and may empty it."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def copy_of(gm: GraphModule) -> GraphModule:
    """A copy with the same node names that shares tensors, but no graph, with the original."""
    graph = Graph()
    nodes: dict[Node, Node] = {}
    for node in gm.graph.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
        nodes[node].name = node.name
    duplicate: GraphModule = _make_graph_module(gm, graph)
    duplicate.meta = copy.copy(gm.meta)
    for name, child in gm.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_of(child))
    return duplicate


def add_output(gm: GraphModule, node: Node) -> None:
    output = gm.graph.output_node()
    output.args = ((*output.args[0], node),)  # type: ignore[misc]
    output.meta["desc"] = [*output.meta["desc"], None]
    for key in ("output_stack_traces", "original_output_strides"):
        if key in output.meta:
            output.meta[key] = [*output.meta[key], None]
    gm.graph.lint()
    gm.recompile()


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def _without_autograd_cache() -> Any:
    """A hit would skip the hook and hand back unguarded code. Inductor's own cache still serves:
    its key is the graph with the probes in it."""
    return functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def _lower(gm: GraphModule, added: int, *, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Boxed:
    from torch._inductor.compile_fx import compile_fx_inner

    try:
        compiled = compile_fx_inner(gm, inputs, **kwargs)
    except Exception as error:
        if "InvalidCxxCompiler" not in f"{type(error).__name__} {error}":
            raise
        raise RuntimeError(
            "Inductor found no working C++ compiler. Install one (g++ or clang++) or set CXX to "
            "it, or run without Inductor: options={'guarded.inner': 'aot_eager'}"
        ) from None
    context = TracingContext.try_get()
    if added and context is not None and context.output_strides:
        del context.output_strides[-added:]  # AOTAutograd counts saved tensors from the end
    return compiled
