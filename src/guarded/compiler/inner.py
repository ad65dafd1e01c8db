"""Run an inner backend, with a hook on each graph that comes out of the partitioner."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._dynamo.backends.registry import lookup_backend
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _make_graph_module

from guarded.compiler import interfaces
from guarded.compiler.partitioning import keeping_descriptions
from guarded.options import Compiler
from guarded.passes.graphs import copy_graph

# What `foreign.py` needs of torch, in the form of `interfaces.py`.
FOREIGN = {
    "torch._dynamo.backends.common": ["AotAutograd"],
    "torch._dynamo.backends.cudagraphs": ["CudagraphsBackend", "aot_autograd"],
    "torch._functorch._aot_autograd.utils": ["call_func_at_runtime_with_args steal_args"],
    "torch._functorch.compile_utils": ["strip_overloads"],
}

Boxed = Callable[[list[Any]], Any]


class Hook(Protocol):
    def probe(self, gm: GraphModule, backward: bool) -> tuple[GraphModule, int, Any]:
        """The graph to compile, how many outputs it has gained, and what `wrap` needs."""

    def wrap(self, prepared: Any, compiled: Boxed, recycles_outputs: bool) -> Boxed: ...

    def cache_key(self) -> str | None:
        """All that `probe` depends on beside the graph, or None if it must see every graph."""


@contextlib.contextmanager
def wrapping_graphs(hook: Hook, what: str) -> Iterator[Callable[[Any, Boxed, bool], Boxed]]:
    """Gives `hook.wrap`. If a compilation ends without calling it, the model would be unguarded."""
    has_wrapped = False

    def wrap(prepared: Any, compiled: Boxed, recycles_outputs: bool) -> Boxed:
        nonlocal has_wrapped
        has_wrapped = True
        return hook.wrap(prepared, compiled, recycles_outputs)

    yield wrap
    if not has_wrapped:
        raise interfaces.unsupported(what)


def find(backend: str | Compiler) -> Compiler:
    """The function behind a name, as torch.compile would look it up."""
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(()):
        usual = sorted({*torch.compiler.list_backends(), "aot_eager", "eager"} - {"guarded"})
        raise ValueError(
            f"inner must be one of torch.compile's backends, such as "
            f"{', '.join(map(repr, usual))}, or a callable, not {backend!r}. "
            "A vendor's backend may need its package imported first"
        )
    return lookup_backend(backend)


def inductor_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve and validate `mode` and `options` exactly as torch.compile does for Inductor."""
    try:
        return dict(torch._TorchCompileInductorWrapper(mode, dict(options), None).config)
    except RuntimeError as error:
        unknown, listed, _ = str(error).partition(", known options are")
        if not listed:
            raise
        raise ValueError(
            f"{unknown}: Inductor's options are in torch._inductor.list_options(), and those of "
            "guarded begin with 'guarded.'"
        ) from None


def compile_with_inductor(
    gm: GraphModule, example_inputs: Sequence[Any], hook: Hook, settings: dict[str, Any]
) -> Callable[..., Any]:
    interfaces.require(interfaces.INDUCTOR)
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.output_code import CompiledFxGraph

    from guarded.compiler import cache

    described = hook.cache_key()
    freezes = settings.get("freezing", config.freezing)
    caches = described is not None and not freezes and not functorch_config.bundled_autograd_cache
    key = cache.key_of(gm, described or "")

    def wrap_lowered(prepared: Any, compiled: Any, kwargs: dict[str, Any]) -> Any:
        recycles_outputs = bool(kwargs.get("cudagraphs"))  # off by now if the graph is unfit
        if not isinstance(compiled, CompiledFxGraph):
            return wrap(prepared, compiled, recycles_outputs)
        # Inductor goes on to ask this object how the graph was partitioned for CUDA graphs.
        assert compiled.current_callable is not None
        compiled.current_callable = wrap(prepared, compiled.current_callable, recycles_outputs)
        return compiled

    def inner_compile(part: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        interfaces.require(interfaces.SCHEDULING)
        from guarded.compiler import fusing, gathering, scheduling

        with scheduling.sorted_before_probing(part, kwargs.get("is_inference", False)):
            probed, added, prepared = hook.probe(part, kwargs.get("is_backward", False))
            with (
                scheduling.ordered_as_without(added),
                gathering.in_few_launches(added),
                fusing.mindful_of_writes(),
            ):
                compiled = _lower(probed, added, inputs, kwargs)
        if isinstance(compiled, CompiledFxGraph):
            cache.store(compiled, key if caches else None, prepared)
        return wrap_lowered(prepared, compiled, kwargs)

    with (
        wrapping_graphs(hook, "the graphs that Inductor compiles") as wrap,
        cache.keyed(gm, key, wrap_lowered),
        _autograd_cache(caches),
        keeping_descriptions(),
    ):
        return compile_fx(gm, example_inputs, inner_compile=inner_compile, config_patches=settings)  # type: ignore[return-value]


def compile_with_aot_eager(
    gm: GraphModule, example_inputs: Sequence[Any], hook: Hook
) -> Callable[..., Any]:
    def compile_part(backward: bool, part: GraphModule, inputs: Sequence[Any]) -> Boxed:
        probed, _, prepared = hook.probe(part, backward)
        return wrap(prepared, run_as_is(probed), False)

    with wrapping_graphs(hook, "the graphs that AOTAutograd makes") as wrap, tracing_every_time():
        return aot_eager(
            gm,
            list(example_inputs),
            fw_compiler=functools.partial(compile_part, False),
            bw_compiler=functools.partial(compile_part, True),
        )


@contextlib.contextmanager
def tracing_every_time() -> Iterator[None]:
    """A hit in AOTAutograd's cache would call no compiler, and so add no probes."""
    with (
        _autograd_cache(False),
        functorch_config.patch(force_autograd_cache=False),
        keeping_descriptions(),
    ):
        yield


def compile_unguarded(
    gm: GraphModule, example_inputs: Sequence[Any], settings: dict[str, Any]
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, example_inputs, config_patches=settings)


def run_as_is(gm: GraphModule) -> Boxed:
    return boxed_nop(gm, [])


def boxed(function: Boxed) -> Boxed:
    """Mark a function as one that takes a list of arguments and may empty it."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def copy_of(gm: GraphModule) -> GraphModule:
    """A copy with the same node names that shares tensors, but no graph, with the original."""
    duplicate: GraphModule = _make_graph_module(gm, copy_graph(gm.graph))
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


def _autograd_cache(local: bool) -> Any:
    """The entries that `cache` writes are on this machine only."""
    enabled = local and functorch_config.enable_autograd_cache
    return functorch_config.patch(enable_autograd_cache=enabled, enable_remote_autograd_cache=False)


def _lower(gm: GraphModule, added: int, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
