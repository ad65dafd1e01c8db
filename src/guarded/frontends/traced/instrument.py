"""`guarded.instrument`: the guard for a graph that the user has traced."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from guarded.backends.guard import dump
from guarded.frontends.traced import aot, calls
from guarded.frontends.traced.copies import copy_of, gather_attributes
from guarded.frontends.traced.source import Anchor, Source
from guarded.options import Options
from guarded.passes import graphs
from guarded.passes.probes import insert_portable
from guarded.passes.uninitialised import fill_uninitialised

_ANCHOR = "_guarded"


def instrument(
    gm: GraphModule | torch.export.ExportedProgram,
    example_inputs: Sequence[Any] | None = None,
    **options: Any,
) -> Any:
    """A guarded copy of a graph from `symbolic_trace`, `make_fx` or `torch.export`.

    The copy has the same signature and outputs, shares the weights of `gm`, and can be compiled.
    The options are those of `guarded.backend`, but for `inner`.

    It is also a compiler for `aot_function` and `aot_module`, which pass `example_inputs`.

    >>> checked = guarded.instrument(torch.fx.symbolic_trace(lambda x: x.sqrt() + 1))
    >>> checked(torch.ones(2))
    tensor([2., 2.])
    >>> try:
    ...     checked(-torch.ones(2))
    ... except guarded.NonFiniteError as error:
    ...     print(error.fault.kind, error.fault.op)
    nan sqrt
    """
    if isinstance(gm, torch.export.ExportedProgram):
        gm = gm.module()
    graphs.require_graph_module(gm, "instrument")
    assert isinstance(gm, GraphModule)
    if isinstance(example_inputs, str):
        raise TypeError(f"instrument takes options by keyword, as in level={example_inputs!r}")
    if "inner" in options:
        raise ValueError("instrument compiles nothing, so it has no `inner`; compile its result")
    settings = Options(inner="aot_eager").updated(options)
    if aot.is_compiling(gm):
        return aot.guard(gm, settings, boxed=example_inputs is not None)
    anchor = getattr(gm, _ANCHOR, None)
    return _probed(_clean(gm) if anchor is None else _before_probes(gm, anchor), settings)


def _clean(gm: GraphModule) -> GraphModule:
    clean = copy_of(gm)
    gather_attributes(clean)
    clean.recompile()
    return clean


def _before_probes(gm: GraphModule, anchor: Anchor) -> GraphModule:
    """Instrumenting twice replaces the probes."""
    clean = copy_of(gm)
    clean.graph = copy_of(anchor.source.gm).graph
    delattr(clean, _ANCHOR)
    return clean


def _probed(clean: GraphModule, options: Options) -> GraphModule:
    source, gm = Source(clean, options), copy_of(clean)
    gm.add_module(_ANCHOR, Anchor(source))
    graph, output = gm.graph, gm.graph.output_node()
    inputs, results = graphs.sources(graph), graphs.output_nodes(graph)
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    with graph.inserting_before(first):
        anchor = graph.get_attr(_ANCHOR)
        ticket = graphs.call(graph, calls.begin, anchor, inputs)
    verdict = insert_portable(graph, source.probes)
    with graph.inserting_before(output):
        passed = graphs.call(graph, calls.finish, anchor, ticket, verdict, results)
        picked = iter(
            [graph.call_function(operator.getitem, (passed, i)) for i in range(len(results))]
        )
    output.args = map_arg(output.args, lambda _: next(picked))
    if options.uninitialised is not None:
        fill_uninitialised(gm, options.uninitialised)
    graph.lint()
    gm.recompile()
    if options.dump_dir is not None:
        dump(gm, source.probes, options.dump_dir, "traced")
    return gm
