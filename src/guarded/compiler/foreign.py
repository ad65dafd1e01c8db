"""Run any other torch.compile backend inside the guard.

Probes go into the two halves that AOTAutograd cuts a graph into. A backend that is itself made
with `aot_autograd` keeps its decompositions and its partitioner, and its compilers get the probed
halves. Any other backend gets each half as if it were a whole graph without gradients.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends import cudagraphs
from torch._dynamo.backends.common import AotAutograd
from torch._functorch._aot_autograd.utils import call_func_at_runtime_with_args, normalize_as_list
from torch._functorch.compile_utils import strip_overloads
from torch._guards import tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import _disable_current_modes

from guarded.compiler import inner
from guarded.compiler.canary import NAME, ProbesLost, add_canaries
from guarded.compiler.inner import Boxed, Hook
from guarded.options import Compiler
from guarded.patching import replaced

# AOTAutograd's way to call what a compiler returns: with a list, or with single arguments.
call = functools.partial(call_func_at_runtime_with_args, steal_args=True)


def compile_with(
    function: Compiler,
    name: str,
    gm: GraphModule,
    example_inputs: Sequence[Any],
    hook: Hook,
    arguments: dict[str, Any],
) -> Callable[..., Any]:
    """`arguments` are the `mode` and `options` of torch.compile, if the user gave any."""
    # "cudagraphs" runs the kernels of eager mode, so it needs no canaries. It also counts its
    # inputs, so it could not take any.
    only_records = isinstance(function, cudagraphs.CudagraphsBackend)

    def compile_half(compiler: Compiler, backward: bool, half: GraphModule, inputs: Any) -> Boxed:
        probed, added, prepared = hook.probe(half, backward)
        probed = GraphModule(probed, probed.graph)  # TorchScript cannot read torch's lazy subclass
        if added and not only_records:
            own = {node.name for node in half.graph.nodes}
            return wrap(prepared, _checked(compiler, name, probed, own, inputs), False)
        compiled = compiler(probed, inputs)
        return wrap(prepared, functools.partial(call, compiled), only_records)

    def guarded_aot_autograd(fw_compiler: Compiler, **more: Any) -> AotAutograd:
        for key in ("bw_compiler", "inference_compiler"):
            compiler = more.get(key) or fw_compiler
            more[key] = functools.partial(compile_half, compiler, key == "bw_compiler")
        return AotAutograd(fw_compiler=functools.partial(compile_half, fw_compiler, False), **more)

    with (
        inner.wrapping_graphs(hook, f"the graphs that {name} compiles") as wrap,
        inner.tracing_every_time(),
    ):
        if only_records:
            with replaced(cudagraphs, "aot_autograd", guarded_aot_autograd):
                return function(gm, list(example_inputs), **arguments)
        if isinstance(function, AotAutograd):
            return guarded_aot_autograd(**function.kwargs)(gm, example_inputs, **arguments)
        whole = functools.partial(_as_a_whole_graph, function, name, arguments)
        return guarded_aot_autograd(whole)(gm, example_inputs)


def _checked(
    compiler: Compiler, name: str, probed: GraphModule, own: set[str], inputs: Sequence[Any]
) -> Boxed:
    """Compile a probed half, and refuse the backend if it misreads the canaries."""
    canaries = add_canaries(probed, own, name)
    added = probed.graph.find_nodes(op="placeholder")[len(inputs) :]
    with tracing(None):  # what AOTAutograd has noted there describes the half without the probes
        compiled = compiler(probed, [*inputs, *(node.meta["val"] for node in added)])

    def run(values: list[Any]) -> list[Any]:
        values += canaries.inputs
        outputs = call(compiled, values)
        canaries.verify(outputs[-1] if outputs else None)
        outputs[-1] = canaries.without_them(outputs[-1])
        return outputs

    return run


def _as_a_whole_graph(
    backend: Compiler, name: str, arguments: dict[str, Any], half: GraphModule, fakes: Sequence[Any]
) -> Boxed:
    """Give a backend what Dynamo would: real inputs, and only outputs that the graph computes."""
    output = half.graph.output_node()
    wanted: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    given = half.graph.find_nodes(op="placeholder")
    made = list(dict.fromkeys(n for n in wanted if isinstance(n, Node) and n.op != "placeholder"))
    places = {node: place for place, node in enumerate([*given, *made])}
    output.args = (tuple(made),)
    for node in half.graph.nodes:
        if "val" in node.meta:
            node.meta["example_value"] = node.meta["val"]
    strip_overloads(half)  # TorchScript cannot read them, and a graph from Dynamo has none

    def compile(inputs: Sequence[Any]) -> Callable[..., Any]:
        with unset_fake_temporarily(), tracing(None), torch.no_grad():
            return backend(half, list(inputs), **arguments)

    # Real inputs would fix sizes that are meant to vary.
    compiled = compile(fakes) if has_free_symbols(list(fakes)) else None
    runs = itertools.count()

    def run(inputs: list[Any]) -> list[Any]:
        nonlocal compiled
        # AOTAutograd watches a first run with a dispatch mode, which tracers would stumble over.
        with _disable_current_modes() if next(runs) == 0 else contextlib.nullcontext():
            if compiled is None:
                with torch._dynamo.utils.preserve_rng_state():  # it may try the graph out
                    compiled = compile(list(map(_as_an_example, given, inputs)))
            results = normalize_as_list(compiled(*inputs))
        if len(results) != len(made):
            raise ProbesLost(name, f"it returned {len(results)} of {len(made)} outputs")
        values = [*inputs, *map(_in_own_memory, results)]
        return [values[places[node]] if isinstance(node, Node) else node for node in wanted]

    return inner.boxed(run)


def _as_an_example(node: Node, value: Any) -> Any:
    """A backend that folds its examples into constants must not see what the canaries hold."""
    return torch.ones_like(value) if node.name.startswith(NAME) else value


def _in_own_memory(value: Any) -> Any:
    """A runtime may lend its output buffers until its next run. Autograd keeps them for longer."""
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return value.clone() if is_dense and not value.untyped_storage().resizable() else value
