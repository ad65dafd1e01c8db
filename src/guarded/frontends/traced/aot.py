"""Guard the graphs that `aot_function` and `aot_module` hand to a compiler."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from guarded.backends.guard import Guard
from guarded.blame.names import register
from guarded.compiler import functorch, inner
from guarded.options import Options
from guarded.passes.uninitialised import fill_uninitialised


def is_compiling(gm: GraphModule) -> bool:
    return functorch.stage_of(gm) is not None


def guard(gm: GraphModule, options: Options, boxed: bool) -> Callable[..., Any]:
    """A boxed function takes one list of arguments, as AOTAutograd prefers."""
    backward = functorch.stage_of(gm) == "backward"
    arguments, module = ([], None) if backward else functorch.read_call(gm)
    if module is not None:
        register(module)
    gm = inner.copy_of(gm)
    for node in gm.graph.nodes:  # blame pairs a derivative with its operator by line and number
        node.stack_trace = node.stack_trace or ""
    if options.uninitialised is not None:
        fill_uninitialised(gm, options.uninitialised)
    hook = Guard(options, arguments)
    probed, _, prepared = hook.probe(gm, backward)
    run = hook.wrap(prepared, inner.run_as_is(probed), recycles_outputs=False)
    return run if boxed else lambda *inputs: run(list(inputs))
