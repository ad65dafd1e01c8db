"""From a node back to what the user wrote: the operator, its source line and its inputs."""

import functools
import linecache
import operator
import os
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from guarded.blame import links, names
from guarded.blame.links import Site
from guarded.compiler import engine
from guarded.compiler.frames import Callers
from guarded.passes.operators import Form, name_of, public_name, rule_of
from guarded.records.program import Place
from guarded.records.record import Record

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_NOT_THE_USER = (
    *(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))),
    threading.__file__,  # a second run has a thread of its own
)
_TRACER = os.path.dirname(torch.fx.__file__) + os.sep
_OPERATOR_SPACES = (torch.Tensor, torch, torch.nn.functional, operator)


def innermost(stack: Sequence[Place]) -> Place | None:
    """The innermost frame outside torch, or the innermost if the model is all torch's."""
    stack = [place for place in stack if not place[0].startswith(_TRACER)]
    outside = [place for place in stack if is_user_file(place[0])]
    return (outside or stack)[-1] if stack else None


def is_user_file(file: str) -> bool:
    return not file.startswith(_NOT_THE_USER)


def user_place(callers: Callers) -> Place | None:
    """The innermost line of the user's among the callers of an operator."""
    return next((place for place in callers.places() if is_user_file(place[0])), None)


def parse_stack(text: str) -> list[Place]:
    return [(file, int(line)) for file, line in _FRAME.findall(text)]


def place_of(site: Site) -> Place | None:
    return innermost(parse_stack(described(site.node).stack_trace or ""))


def described(node: Node) -> Node:
    """The node, or the nearest one after it that has a source line if a pass has lost its own."""
    queue = [node]
    for current in queue:
        if current.stack_trace and current.op != "placeholder":
            return current
        queue += [user for user in current.users if user not in queue][: 16 - len(queue)]
    return node


def is_part(node: Node) -> bool:
    """Whether a node only picks one result of an operator that has several."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    return isinstance(node.args[0].meta.get("val"), list | tuple)


def is_backward(site: Site) -> bool:
    """False for a forward node that the backward computes again."""
    tag = site.node.meta.get("partitioner_tag")
    if not site.run.program.backward:
        return tag == "is_backward"
    return tag not in ("is_forward", "must_be_in_forward") and links.in_forward(*site) is None


def forward_operator(site: Site) -> tuple[Record, list[Node]]:
    """The pieces of the forward operator that a node is one of, or is the derivative of."""
    run, node = site
    key = node.meta.get("seq_nr"), node.stack_trace
    if node.meta.get("original_aten") is None or None in key:
        return run, [node]
    derivative = is_backward(site)
    home = run.forward if run.forward and (derivative or links.in_forward(run, node)) else run
    pieces = [
        other
        for other in home.program.gm.graph.nodes
        if (other.meta.get("seq_nr"), other.stack_trace) == key and other.op == "call_function"
    ]
    if derivative and not pieces:  # the partitioner has left the operator to the backward alone
        home, nodes = run, run.program.gm.graph.nodes
        same = (n for n in nodes if (n.meta.get("seq_nr"), n.stack_trace) == key)
        pieces = [n for n in same if n.meta.get("partitioner_tag") == "is_forward"]
    if not derivative:  # without gradients, all operators have one number
        pieces = [other for other in pieces if _call_name(other) == _call_name(node)]
    if not pieces:
        return run, [node]
    # An operator without a derivative shares the number of the last one with a derivative.
    whole = _whole(pieces[0] if derivative else node)
    return home, [other for other in pieces if _whole(other) == whole] or pieces


def _whole(node: Node) -> str:
    """As text, because tracing copies the operator and the copies do not compare equal."""
    return str(node.meta.get("original_aten"))


def operator_name(site: Site) -> str:
    node = forward_operator(site)[1][0]
    if node.op == "call_module":
        return type(site.run.program.gm.get_submodule(str(node.target))).__name__
    return public_name(name_of(node.meta.get("original_aten") or node.target))


def operator_of_node(node: Any) -> str:
    """Of an autograd node: `log_softmax` for `LogSoftmaxBackward0`."""
    return _operator_behind(engine.name_of(node))


@functools.lru_cache(maxsize=4096)  # a healthy step asks about the nodes of an eager loss
def _operator_behind(node_name: str) -> str:
    name = re.sub(r"Backward\d*$", "", node_name.rpartition("::")[2])
    return public_name(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())


def inputs_of(pieces: list[Node]) -> list[Node]:
    found = (operand for piece in pieces for operand in piece.all_input_nodes)
    return [
        operand
        for operand in dict.fromkeys(found)
        if operand not in pieces
        and (operand.op != "call_function" or rule_of(operand).form is not Form.CONSTANT)
    ]


def value_name(site: Site, reader: Node) -> str:
    """The user's name for an operand of `reader`, where Dynamo kept it; else what made it."""
    run, node = site
    call = _call_name(reader)
    # `matmul` and `linear` cast, transpose and reshape their operands before the product.
    while _only_rearranges(node) and _call_name(node) in (call, None):
        node = node.all_input_nodes[0]
    if node in run.program.signature.tangents:
        return "gradient"
    if node.op in ("placeholder", "get_attr"):
        given = names.tensor_name(run, node)
        return "a result of eager code" if given.startswith("___stack") else given
    made_by = operator_name(Site(run, node.all_input_nodes[0] if is_part(node) else node))
    name = _call_name(node)
    if name is None or name == call:
        return f"result of {made_by}"
    # Dynamo names a value after its variable, or else after its operator, and numbers repeats.
    plain = re.sub(r"_\d+$", "", name)
    line = linecache.getline(*(place_of(Site(run, reader)) or ("", 0)))
    for variable in (name, plain):
        if re.search(rf"(?<![\w.]){variable}(?![\w(])", line):
            return variable
    if plain in ("getitem", "getattr"):
        return f"result of {made_by}"
    is_operator = any(hasattr(space, plain) for space in _OPERATOR_SPACES)
    return f"result of {plain}" if is_operator else plain


def _call_name(node: Node) -> str | None:
    """The name that Dynamo gave the call that a node is a piece of."""
    sources = node.meta.get("from_node")
    while sources and sources[0].from_node:
        sources = sources[0].from_node
    return str(sources[0].name) if sources else None


def _only_rearranges(node: Node) -> bool:
    is_view = rule_of(node).form is Form.VIEW or name_of(node.target) == "expand"
    return bool(node.all_input_nodes) and (is_view or public_name(name_of(node.target)) == "to")


def distinct(sites: Iterable[Site]) -> list[Site]:
    """The first site of each source line."""
    found: dict[object, Site] = {}
    for site in sites:
        found.setdefault(place_of(site) or site, site)
    return list(found.values())
