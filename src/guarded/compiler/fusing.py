"""Keep a probe from leading Inductor into a fusion that gives wrong results.

To fuse two loops on a CPU, Inductor may work out anew what one of them reads. Before torch 2.14 it
then forgets which of those buffers have been written in place, and may run the reader inside the
loop of a scatter that is not finished. A probe is one more loop to fuse, so it can set that off.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.scheduler import SchedulerNode

from guarded.patching import replaced


@contextlib.contextmanager
def mindful_of_writes() -> Iterator[None]:
    recompute = SchedulerNode.recompute_size_and_body

    @functools.wraps(recompute)
    def recompute_and_remember(node: Any, *args: Any, **kwargs: Any) -> None:
        waits = [read for read in node.read_writes.reads if isinstance(read, StarDep | WeakDep)]
        recompute(node, *args, **kwargs)
        found = functools.reduce(type(node.read_writes).with_read, waits, node.read_writes)
        node.set_read_writes(found.rename(node.mutation_renames))

    method = recompute_and_remember if torch.__version__ < "2.14" else recompute
    with replaced(SchedulerNode, "recompute_size_and_body", method):
        yield
