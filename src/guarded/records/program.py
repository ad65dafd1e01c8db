"""Some probes and their graph: everything about it that is known before it runs."""

import dataclasses
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from guarded.compiler.private import pytree
from guarded.compiler.signature import Argument, Signature, is_from_aot_autograd, is_generator
from guarded.options import Options
from guarded.passes import graphs
from guarded.passes.counts import is_a_loss, is_figure_of_counts
from guarded.passes.operators import draws
from guarded.passes.plan import Probe, Role
from guarded.passes.values import dtype_of, is_floating, likely_size, static_numel, tensors_of

Place = tuple[str, int]

_LARGE = 16 * 1024  # bytes
_keys = itertools.count()


@dataclasses.dataclass(eq=False)
class Program:
    gm: GraphModule  # without the probes
    signature: Signature
    probes: Sequence[Probe]  # in the order of the readings
    options: Options
    backward: bool = False
    trains: bool = False  # a forward that has a backward
    arguments: Sequence[Argument] = ()
    graph_break: Sequence[Place] = ()  # the stack of the break that ends the graph
    resumed_at: Place | None = None  # the break that it continues from
    modules: Sequence["weakref.ref[nn.Module]"] = ()  # that it was traced with, outermost first
    recycles_outputs: bool = False  # CUDA graphs overwrite them on the next step
    uses_float16: bool = False
    alarms: bool = False  # its gradients end in no `.grad`, so no optimizer can judge them
    harmless: frozenset[int] = frozenset()  # as a fault file has them; else see `history`
    autocast: tuple[str, torch.dtype] | None = None  # that it was called under
    grad_enabled: bool = False  # then it is part of a micro-batch, even if it is frozen
    # Once it has run: the type of its autograd nodes, and a result whose `grad_fn` is that node.
    node_type: type | None = None
    result_with_node: int | None = None

    def __post_init__(self) -> None:
        nodes = list(self.gm.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.updates_state = any(probe.role is Role.UPDATE for probe in self.probes)
        updated = {
            i: self.arguments[i] for i, _ in self.signature.updates if i < len(self.arguments)
        }
        self.updated_buffers = [i for i, a in updated.items() if a.is_state and not a.has_grad]
        self.probed_results = {p.subject for p in self.probes if p.role is Role.RESULT}
        # The results of integers that are probed for the NaN that they would hide.
        self.hiding = [
            i
            for i, node in self.signature.results
            if i in self.probed_results and not is_floating(node)
        ]
        names = {probe.node for probe in self.probes if probe.role is Role.RESULT}
        self.ratios = {
            i for i, n in self.signature.results if n.name in names and is_figure_of_counts(n)
        }
        self.loss_results = [i for i, node in self.signature.results if is_a_loss(node)]
        outputs = pytree.tree_leaves(self.gm.graph.output_node().args)
        position = {node: index for index, node in reversed(list(enumerate(outputs)))}
        self.result_positions = {i: position[node] for i, node in self.signature.results}
        self.gradient_positions = [(i, position[node]) for i, node in self.signature.gradients]
        # The arguments whose gradients end in a `.grad`, if they are leaves.
        gradients = [probe.subject for probe in self.probes if probe.role is Role.GRADIENT]
        self.leaves = gradients if self.backward and not self.alarms else []
        # One leaf whose `.grad` speaks for all: a parameter, since an input is new on each step.
        leaves = [i for i, _ in self.gradient_positions if i < len(self.arguments)]
        self.sample_leaf = max(leaves, key=lambda i: self.arguments[i].is_state, default=None)
        self.state = [i for i, a in enumerate(self.arguments) if a.is_state]
        self.state_among = _picker(self.state)
        self.is_part = bool(self.graph_break or self.resumed_at)  # of a function
        self.key = next(_keys)
        self.uses_float16 |= any(dtype_of(node) is torch.float16 for node in nodes)
        self.random_devices = _random_devices(self.gm)
        devices = dict.fromkeys([torch.device("cpu"), *(v.device for v in tensors_of(self.inputs))])
        self.devices = list(devices)
        self.footprint = _bytes([*self.inputs, *self.gm.graph.output_node().all_input_nodes])
        self.activations = [
            i for i, a in enumerate(self.arguments) if a.is_tensor and not a.is_state
        ]
        self.varying = [i for i, node in enumerate(self.inputs) if self._varies(node)]
        values = [self.inputs[i].meta.get("val") for i in self.varying]
        is_static = all(
            isinstance(v, torch.Tensor) and static_numel(self.inputs[i])
            for i, v in zip(self.varying, values, strict=True)
        )
        # The bytes of these, if they are always the same tensors' worth.
        self.varying_bytes = (
            _bytes(self.inputs[i] for i in self.varying)
            if is_static and is_from_aot_autograd(self.gm)
            else None
        )
        # The large ones that are saved for the backward, each with its place among the outputs.
        saved = () if self.backward or self.recycles_outputs else set(self.signature.saved)
        # Autograd holds these as they are, so holding them too makes no new cycle.
        self.detached = [i for i in self.varying if self.inputs[i] not in saved]
        self.saved_inputs = [
            (i, position[node])
            for i in self.varying
            if (node := self.inputs[i]) in saved and _bytes([node]) >= _LARGE and _has_layouts(node)
        ]

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.gm.graph.nodes}

    @functools.cached_property
    def order(self) -> dict[str, int]:
        names = self.nodes or [probe.node for probe in self.probes]
        return {name: position for position, name in enumerate(names)}

    @classmethod
    def of_readings(cls, roles: Sequence[Role], options: Options, **fields: Any) -> "Program":
        """For probes in eager code, which have no graph."""
        probes = [Probe(f"reading_{index}", role, index) for index, role in enumerate(roles)]
        program = cls(_no_graph(), Signature(), probes, options, **fields)
        program.nodes = {}
        return program

    def argument_of(self, node: Node) -> Argument | None:
        index = self.signature.arguments.get(node)
        return self.arguments[index] if index is not None and index < len(self.arguments) else None

    def _varies(self, node: Node) -> bool:
        """Whether an input is one that only a replay would keep alive."""
        if self.backward:
            return node in self.signature.tangents or is_generator(node)
        argument = self.argument_of(node)
        return argument is None or not argument.is_state


@functools.cache
def _no_graph() -> GraphModule:
    return graphs.identity([])[0]


def _picker(indices: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _random_devices(gm: GraphModule) -> list[torch.device]:
    devices: set[torch.device] = set()
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if draws(node):
                devices.update(value.device for value in tensors_of([node]))
    return list(devices)


def _has_layouts(node: Node) -> bool:
    value = node.meta["val"]
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dim() > 1


def _bytes(nodes: Iterable[Node]) -> int:
    """An estimate, at the sizes that the graph was compiled for."""
    values = tensors_of(dict.fromkeys(nodes))
    return sum(math.prod(map(likely_size, value.shape)) * value.element_size() for value in values)
