"""A graph as a list of nodes, with what blame reads from each. No code is generated for it."""

import operator
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from guarded.compiler.randomness import STAND_INS
from guarded.files.faults import operators, values
from guarded.files.faults.container import FaultFileError
from guarded.files.faults.tensors import TensorTable, dtype_name, hollow
from guarded.passes.operators import Form, draws, rule_of
from guarded.passes.values import tensors_of

_PLAIN_META = ("stack_trace", "seq_nr", "partitioner_tag")
_MODULE_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


class _Inert(GraphModule):
    """Only ever interpreted: GraphModule would write the graph out as Python and execute that."""

    def recompile(self) -> Any:
        pass


def nodes_to_record(gm: GraphModule) -> list[Node]:
    """The nodes whose results are stored, since a CPU elsewhere cannot compute them again."""
    calls = [node for node in gm.graph.nodes if node.op.startswith("call_")]
    found = {node for node in calls if not _is_portable(node)}
    drawing = set(filter(_draws, calls))
    if found & drawing:  # to skip one draw would shift the random stream of the rest
        found |= drawing
    return [node for node in calls if node in found]


def encode(gm: GraphModule, recorded: Mapping[Node, Any], tensors: TensorTable) -> list[Any]:
    entries = []
    for node in gm.graph.nodes:
        entry = {"name": node.name, "op": node.op, "meta": _encode_meta(node.meta)}
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(gm)
            entry.update(target=node.target, value=values.encode(constant, tensors))
        elif node.op != "placeholder":
            entry["args"] = values.encode(list(node.args), tensors)
            entry["kwargs"] = {k: values.encode(v, tensors) for k, v in node.kwargs.items()}
        if node.op.startswith("call_"):
            entry.update(op="call_function", target=operators.name_for(node.target))
        if node in recorded:
            entry["results"] = values.encode(recorded[node], tensors)
        entries.append(entry)
    return entries


def decode(entries: Sequence[Any], tensors: Sequence[Tensor]) -> GraphModule:
    gm = _Inert({}, graph := Graph())
    nodes: dict[str, Node] = {}
    for entry in entries:
        args = tuple(values.decode(entry.get("args", []), tensors, nodes))
        kwargs = values.decode({"dict": entry.get("kwargs", {})}, tensors, nodes)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        target = _target(entry, gm, tensors)
        node = nodes[entry["name"]] = graph.create_node(entry["op"], target, args, kwargs, "node")
        node.name = str(entry["name"])
        node.meta = _decode_meta(entry["meta"])
    return gm


def _target(entry: dict[str, Any], gm: GraphModule, tensors: Sequence[Tensor]) -> Any:
    if entry["op"] in ("placeholder", "output"):
        return str(entry["name"])
    if entry["op"] == "get_attr":
        # Any other name would let the graph read the attributes of a Python object.
        name = re.sub(r"\W", "_", entry["target"])
        while hasattr(gm, name):
            name += "_"
        vars(gm)[name] = values.decode(entry["value"], tensors, {})
        return name
    if entry["op"] == "call_function" and "results" in entry:
        return operators.Recorded(entry["target"], values.decode(entry["results"], tensors, {}))
    known = operators.find(entry["target"]) if entry["op"] == "call_function" else None
    if known is None:
        raise FaultFileError(
            f"asks for {entry['target']!r:.100}, which is not a known operator under torch "
            f"{torch.__version__}; nothing was run. If guarded wrote the file, use the version of "
            "torch that it was written with"
        )
    return known


def _is_portable(node: Node) -> bool:
    if node.op != "call_function" or not operators.runs_on_cpu(node.target):
        return False
    touched = tensors_of([node, *node.all_input_nodes])
    if all(tensor.device.type == "cpu" for tensor in touched):
        return True
    # Devices differ in their generators, and in which precisions one kernel may mix.
    precisions = {tensor.dtype for tensor in touched if tensor.is_floating_point()}
    return not _draws(node) and (rule_of(node).form is not Form.OTHER or len(precisions) < 2)


def _draws(node: Node) -> bool:
    return draws(node) or node.target in STAND_INS


def _encode_meta(meta: dict[str, Any]) -> dict[str, Any]:
    entry = {key: meta[key] for key in _PLAIN_META if meta.get(key) is not None}
    for key in _MODULE_STACKS:
        if meta.get(key):
            stack = meta[key].values()
            entry[key] = [[path, getattr(kind, "__name__", kind)] for path, kind in stack]
    if "val" in meta:
        entry["val"] = _encode_outline(meta["val"])
    if meta.get("original_aten") is not None:
        entry["original_aten"] = operators.name_for(meta["original_aten"])
    sources = meta.get("from_node")
    while sources:  # back to the first name, which Dynamo gave
        entry["from_node"], sources = sources[0].name, sources[0].from_node
    if meta.get("custom"):
        entry["custom"] = list(map(str, meta["custom"]))
    return entry


def _decode_meta(entry: dict[str, Any]) -> dict[str, Any]:
    meta = {key: entry[key] for key in _PLAIN_META if key in entry}
    for key in _MODULE_STACKS:
        if key in entry:
            meta[key] = {str(i): (path, kind) for i, (path, kind) in enumerate(entry[key])}
    if "val" in entry:
        meta["val"] = _decode_outline(entry["val"])
    if "original_aten" in entry:
        name = entry["original_aten"]
        meta["original_aten"] = operators.find(name) or operators.Recorded(name)
    if "from_node" in entry:
        name = re.sub(r"\W", "_", entry["from_node"])
        meta["from_node"] = [types.SimpleNamespace(name=name, from_node=[])]
    if "custom" in entry:
        meta["custom"] = dict.fromkeys(entry["custom"], True)
    return meta


def _encode_outline(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_encode_outline, value))
    if not isinstance(value, Tensor):
        return None
    shape = [size if isinstance(size, int) else int(size.node.hint or 2) for size in value.shape]
    return {"dtype": dtype_name(value.dtype), "shape": shape}


def _decode_outline(entry: Any) -> Any:
    if isinstance(entry, list):
        return tuple(map(_decode_outline, entry))
    return None if entry is None else hollow(entry["dtype"], entry["shape"])
