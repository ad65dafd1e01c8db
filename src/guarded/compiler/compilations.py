"""Count what torch.compile compiles, and take it back."""

import contextlib
from collections.abc import Iterator
from types import CodeType

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.utils import counters

_ROOM = 64  # graphs of one function


def graphs() -> int:
    return counters["stats"]["unique_graphs"]


def cache_hits() -> int:
    """Of Inductor's cache on disk."""
    return counters["inductor"]["fxgraph_cache_hit"]


@contextlib.contextmanager
def forgotten_afterwards() -> Iterator[None]:
    """Dynamo keeps only a few graphs of each function. Those made in here must not use them up."""
    in_use = {id(code) for code in _seen() if eval_frame._debug_get_cache_entry_list(code)}
    limit = max(_ROOM, torch._dynamo.config.recompile_limit)
    try:
        with torch._dynamo.config.patch(recompile_limit=limit):
            yield
    finally:
        for code in _seen():
            if id(code) not in in_use and eval_frame._debug_get_cache_entry_list(code):
                eval_frame.reset_code(code)


def _seen() -> list[CodeType]:
    return [code for reference in convert_frame.input_codes.seen if (code := reference())]
