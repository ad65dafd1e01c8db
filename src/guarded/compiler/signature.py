"""What the inputs and outputs of a graph from AOTAutograd stand for."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import descriptors
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from guarded.compiler.interfaces import unsupported


@dataclasses.dataclass(frozen=True)
class Argument:
    """One argument of the function that was compiled."""

    source: str  # how Dynamo reaches it, such as "L['self']._modules['head']._parameters['bias']"
    is_tensor: bool = True
    is_state: bool = False  # a parameter or buffer
    has_grad: bool = False


@dataclasses.dataclass(frozen=True)
class Signature:
    """Arguments and results are numbered as in the function that was compiled.

    One of them can be several nodes here, if it is a tensor subclass.
    """

    arguments: dict[Node, int] = dataclasses.field(default_factory=dict)
    tangents: dict[Node, int] = dataclasses.field(default_factory=dict)  # the result it is for
    results: Sequence[tuple[int, Node]] = ()
    updates: Sequence[tuple[int, Node]] = ()
    gradients: Sequence[tuple[int, Node]] = ()
    saved: Sequence[Node] = ()  # forward outputs, or backward inputs, that autograd carries over


def is_from_aot_autograd(gm: GraphModule) -> bool:
    return "desc" in gm.graph.output_node().meta


def read_signature(
    gm: GraphModule, backward: bool, described: Sequence[Argument] = ()
) -> Signature:
    if not is_from_aot_autograd(gm):
        raise unsupported("what the outputs of a graph stand for")
    held = {argument.source: index for index, argument in enumerate(described)}
    inputs = gm.graph.find_nodes(op="placeholder")
    output = gm.graph.output_node()
    outputs = [
        (desc, node)
        for desc, node in zip(output.meta["desc"], output.args[0], strict=False)  # type: ignore[arg-type]
        if isinstance(node, Node) and desc is not None
    ]

    def outputs_of(kind: type) -> list[tuple[int, Node]]:
        found = [
            (_index(desc, held), node) for desc, node in outputs if isinstance(_outer(desc), kind)
        ]
        # Sizes, and the device mesh of a DTensor, are outputs too.
        return [(i, node) for i, node in found if i is not None and _is_tensor(node)]

    if backward:
        tangents = [node for node in inputs if node.name.startswith("tangents")]
        return Signature(
            tangents={node: _result_index(node.meta.get("desc")) for node in tangents},
            gradients=outputs_of(descriptors.GradAOTOutput),
            saved=[node for node in inputs if node not in tangents and not is_generator(node)],
        )
    indices = {node: _index(node.meta.get("desc"), held) for node in inputs}
    arguments = {node: index for node, index in indices.items() if index is not None}
    copied = [
        (arguments[node.args[0]], node.args[1])
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        if node.args[0] in arguments
    ]
    return Signature(
        arguments=arguments,
        results=outputs_of(descriptors.PlainAOTOutput),
        updates=[*outputs_of(descriptors.InputMutationAOTOutput), *copied],
        saved=[node for desc, node in outputs if type(desc).__name__.startswith("SavedFor")],
    )


def is_generator(node: Node) -> bool:
    """On CUDA, each half draws a checkpointed dropout from a generator that it is handed."""
    return isinstance(node.meta.get("val"), torch.Generator)


def has_backward(gm: GraphModule) -> bool:
    """Of a forward graph: whether it was cut out of a joint graph."""
    return any(node.name.startswith("primals") for node in gm.graph.find_nodes(op="placeholder"))


def read_arguments(gm: GraphModule, example_inputs: Sequence[Any]) -> list[Argument]:
    """Describe the arguments of a graph from Dynamo."""
    arguments = []
    for node, value in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        source = _source_of(node)
        is_buffer = re.search(r"\._buffers\[[^]]+]$", source) is not None
        is_tensor = isinstance(value, torch.Tensor)
        is_state = isinstance(value, torch.nn.Parameter) or (is_buffer and not value.requires_grad)
        arguments.append(Argument(source, is_tensor, is_state, is_tensor and value.requires_grad))
    return arguments


def read_held(gm: GraphModule) -> tuple[list[Argument], list[torch.Tensor]]:
    """The parameters and buffers that a graph holds itself, as one from `symbolic_trace` does."""
    named = [
        *gm.named_parameters(remove_duplicate=False),
        *gm.named_buffers(remove_duplicate=False),
    ]
    arguments = [Argument(name, True, True, tensor.requires_grad) for name, tensor in named]
    return arguments, [tensor for _, tensor in named]


def graph_break_of(gm: GraphModule) -> list[tuple[str, int]]:
    """The stack, outermost frame first, of the graph break that ends a graph from Dynamo."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return []
    return [(frame.filename, frame.lineno) for frame in reason.user_stack if frame.lineno]


def _is_tensor(node: Node) -> bool:
    return "val" not in node.meta or isinstance(node.meta["val"], torch.Tensor)


def _source_of(node: Node) -> str:
    source = getattr(node, "_dynamo_source", None)
    if source is None and TracingContext.try_get() is not None:
        source = _source_before_splitting(node.name)
    if source is None:
        return str(node.name)
    return str(source.name() if callable(source.name) else source.name)


def _source_before_splitting(name: str) -> Any:
    """DDP splits Dynamo's graph, and the parts keep only the names of its placeholders."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    if translator is not None:
        for node in translator.output.graph.find_nodes(op="placeholder"):
            if node.name == name:
                return getattr(node, "_dynamo_source", None)
    return None


def _outer(desc: Any) -> Any:
    """The description of the tensor that a subclass's inner tensor belongs to."""
    while type(desc).__name__.startswith("SubclassGetAttr"):
        desc = desc.base
    return desc


def _index(desc: Any, held: Mapping[str, int]) -> int | None:
    desc = _outer(desc)
    if isinstance(desc, descriptors.PlainAOTInput | descriptors.PlainAOTOutput):
        return desc.idx
    if isinstance(desc, descriptors.ParamAOTInput | descriptors.BufferAOTInput):
        return held.get(desc.target)
    for field in ("grad_of", "mutated_input", "base_of"):
        if hasattr(desc, field):
            return _index(getattr(desc, field), held)
    return _index(desc.bases[0], held) if hasattr(desc, "bases") else None


def _result_index(tangent: Any) -> int:
    output = _outer(getattr(_outer(tangent), "output", None))
    index = None if isinstance(output, descriptors.InputMutationAOTOutput) else _index(output, {})
    return -1 if index is None else index
