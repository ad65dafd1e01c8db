"""What a probe of a node costs in Inductor's code: where it can run, and whether that is free."""

import math
import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from guarded.passes.operators import Form, Risk, name_of, rule_of
from guarded.passes.values import likely_size

SHORT = 2**16  # elements that one block of a GPU reads in about the time of a few launches
_THIN = 16  # numbers for each sample or token
_PARTS = ("split", "split_with_sizes", "unbind", "getitem", "select", "slice")  # they share memory


def is_short(node: Node) -> bool:
    """Whether the kernel that finishes the readings can read all of a tensor itself.

    Under dynamic shapes that is one with few numbers for each sample or token, such as a mean.
    """
    sizes = node.meta["val"].shape
    fixed = [size for size in map(_fixed, sizes) if size is not None]
    varying = len(sizes) - len(fixed)
    is_by_token = varying == 1 or (varying == 2 and _fixed(sizes[-1]) is not None)
    is_bounded = not varying or (is_by_token and math.prod(fixed) <= _THIN)
    return is_bounded and 0 < math.prod(map(likely_size, sizes)) <= SHORT


def is_made_in_a_loop(node: Node) -> bool:
    """Whether Inductor writes the code that computes it, so that a probe can fuse with that."""
    rule = rule_of(node)
    copies = rule.form is Form.MOVE and rule.risk is Risk.NONE
    return node.target is not operator.getitem and (copies or rule.form is Form.ELEMENTWISE)


def as_read_in_a_loop(node: Node) -> Node | None:
    """The node, or the view of it, of which such code reads each element once.

    A probe fuses with that code only if it reads the same shape.
    """
    for view in _views(node):
        for user in view.users:
            form, is_broadcast = rule_of(user).form, _likely_numel(user) != _likely_numel(node)
            if form is Form.REDUCTION or (form is Form.ELEMENTWISE and not is_broadcast):
                return view
    return None


def is_free(node: Node) -> bool:
    """Whether a probe of the whole tensor needs no kernel of its own."""
    return is_short(node) or is_made_in_a_loop(node) or as_read_in_a_loop(node) is not None


def is_worth_reading(data: Node) -> bool:
    """The batch is, even where that takes a kernel. A large mask or table of positions is not."""
    forms = {rule_of(user).form for view in _views(data) for user in view.users}
    return is_free(data) or not forms.isdisjoint((Form.PRODUCT, Form.CONVOLUTION))


def is_worth_gauging(node: Node) -> bool:
    """In every step. Those that the graph hands on can share one kernel at its end."""
    return is_free(node) or _is_handed_on(node)


def _is_handed_on(node: Node) -> bool:
    return any(
        user.op == "output"
        or (
            (rule_of(user).form is Form.VIEW or name_of(user.target) in _PARTS)
            and _is_handed_on(user)
        )
        for user in node.users
    )


def _views(node: Node) -> Iterator[Node]:
    yield node
    for user in node.users:
        if rule_of(user).form is Form.VIEW and user.args[0] is node:
            yield from _views(user)


def _fixed(size: int | torch.SymInt) -> int | None:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def _likely_numel(node: Node) -> int:
    value = node.meta.get("val")
    return math.prod(map(likely_size, value.shape)) if isinstance(value, torch.Tensor) else 0
