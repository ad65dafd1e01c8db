"""Operators that exist for their side effects, and that no compiler may drop or reorder."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType

_library = torch.library.Library("guarded", "FRAGMENT")


def define(
    schema: str,
    function: Callable[..., Any],
    *,
    fake: Callable[..., Any] = lambda *_: None,
    batched: Callable[..., Any],
) -> Any:
    """`function` gets the very tensors that the operator was called with, parameters included."""
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag))
    qualified = f"guarded::{name}"
    _library.impl(name, torch.compiler.disable(function), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _library._register_effectful_op(qualified, EffectType.ORDERED)
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_vmap(qualified, batched, lib=_library)
    return torch.fx.node.has_side_effect(getattr(torch.ops.guarded, name).default)
