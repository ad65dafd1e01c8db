"""Follow the calls of all that is compiled with guarded, whether or not Dynamo finds a graph."""

from typing import Any

from guarded.backends import Backend
from guarded.compiler import frames, targets
from guarded.runtime import bindings, calls, unguarded


def _follow(context: Any, compiled: Any) -> None:
    frames.add_hook(context, calls.END_OF_CALL)
    unguarded.expectations().expect_graphs(compiled)
    if (module := targets.module_behind(compiled)) is not None:
        bindings.add_compiled(frames.uncompiled(module))


targets.on_compile(Backend, _follow)
unguarded.warn_if_switched_off()
