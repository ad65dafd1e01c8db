"""Keep AOTAutograd's cache, and stay guarded on a hit.

A hit calls no compiler: it loads Inductor's graphs by the keys that it stored. So a guarded graph
is stored under a key of its own, as an object that wraps itself for the runtime when it is loaded.
The entry of AOTAutograd that points to it has a key that plain Inductor never computes.
"""

import contextlib
import contextvars
import functools
import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch._inductor.codecache import FxGraphCache
from torch._inductor.output_code import CompiledFxGraph
from torch.fx import GraphModule

from guarded.compiler import pickling

log = logging.getLogger("guarded")

# Called with what was stored beside a graph, the loaded graph and the compiler's arguments.
OnHit = Callable[[Any, CompiledFxGraph, dict[str, Any]], None]

_loading: contextvars.ContextVar[tuple[str, OnHit]] = contextvars.ContextVar("guarded_loading")


def key_of(gm: GraphModule, settings: str) -> str:
    """Covers all that the probes and the blame depend on and that AOTAutograd's key leaves out."""
    parts = [_own_source(), settings]
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            stack = list(node.meta.get("nn_module_stack", {}).values())
            parts.append(f"{node.name} {node.stack_trace} {stack}")
    return _digest("\n".join(parts).encode(errors="replace"))


@contextlib.contextmanager
def keyed(gm: GraphModule, key: str, on_hit: OnHit) -> Iterator[None]:
    gm.guarded_key = key  # type: ignore[assignment]  # a module's attributes are part of its key
    token = _loading.set((key, on_hit))
    try:
        yield
    finally:
        _loading.reset(token)


def store(graph: CompiledFxGraph, key: str | None, record: Any) -> None:
    """Point AOTAutograd to an entry with `record` in it, never to the bare graph.

    The cache loads the first file under a key, and two traces of one model number their nodes
    differently. So the record is part of the key, or a forward could meet another's backward.
    If the entry is not written, the next start misses it and traces again.
    """
    bare = graph._fx_graph_cache_key
    if bare is None:
        return
    graph._fx_graph_cache_key = "g" + bare[1:]
    if key is None:
        return
    try:
        data = pickling.dumps(record)
        name = graph._fx_graph_cache_key = "g" + _digest(f"{bare} {key}".encode() + data)[:51]
        for path in Path(FxGraphCache._get_tmp_dir_for_key(bare)).glob("[!.]*"):
            entry = _Entry(path.read_bytes(), key, data)
            FxGraphCache._write_to_local_cache(name, pickle.dumps(entry))
    except Exception:
        log.debug("a guarded graph could not be cached", exc_info=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class _Entry:
    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self.parts


def _load(content: bytes, key: str, data: bytes) -> CompiledFxGraph:
    graph: CompiledFxGraph = pickle.loads(content)
    graph.__class__ = _StoredGraph
    vars(graph).update(guarded_key=key, guarded_record=data)
    return graph


class _StoredGraph(CompiledFxGraph):
    guarded_key: str
    guarded_record: bytes

    def post_compile(self, example_inputs: Any, constants: Any, graph_kwargs: Any) -> None:
        """On an error, AOTAutograd compiles afresh."""
        key, on_hit = _loading.get()
        if key != self.guarded_key:
            raise RuntimeError("this graph was guarded with other options")
        record = pickling.loads(vars(self).pop("guarded_record"))
        super().post_compile(example_inputs, constants, graph_kwargs)
        on_hit(record, self, graph_kwargs)


@functools.cache
def _own_source() -> str:
    """A hash of the package, since an entry depends on the code that chose and stored it."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return _digest(b"".join(path.read_bytes() for path in files))
