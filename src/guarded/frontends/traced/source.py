"""A traced graph without its probes, and all that is known of it before it runs."""

import copy
import dataclasses
import hashlib
import itertools
import weakref
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from guarded.compiler import private
from guarded.compiler.signature import Argument, Signature
from guarded.frontends.traced.copies import copy_of
from guarded.frontends.traced.derivatives import derivative_nodes
from guarded.options import Options
from guarded.passes import graphs
from guarded.passes.plan import Role, plan_probes
from guarded.records.program import Program

_by_key: "weakref.WeakValueDictionary[str, Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Source:
    """Its `inputs` are the placeholders and then the attributes, as `graphs.sources` has them."""

    def __init__(self, gm: GraphModule, options: Options) -> None:
        self.gm, self.options = gm, options
        self.inputs = graphs.sources(gm.graph)
        self.outputs = graphs.output_nodes(gm.graph)
        ends = graphs.traced_ends(gm.graph)
        updates = [(i, n) for i, n in ends.updates if not options.ignores(self.name(i))]
        ends = dataclasses.replace(ends, updates=updates)
        self.probes = [
            dataclasses.replace(probe, role=Role.EVIDENCE) if probe.role is Role.COLUMN else probe
            for probe in plan_probes(gm.graph, ends, options.level)
        ]
        # A graph from `torch.func.grad` holds a whole step.
        self.has_gradients = bool(ends.gradients)
        self.derivatives = derivative_nodes(gm.graph)
        differentiated = {seed.all_input_nodes[0] for seed in graphs.seeds(gm.graph)}
        self.losses = [index for index, node in ends.results if node in differentiated]
        changed = {graphs.base_of(w) for node in gm.graph.nodes for w in graphs.written_by(node)}
        changed.update(self.inputs[index] for index, _ in ends.updates)
        self.changed = [index for index, node in enumerate(self.inputs) if node in changed]
        signature = Signature(
            arguments={node: index for index, node in enumerate(self.inputs)},
            results=[(index, node) for index, node in ends.results if index < len(self.outputs)],
            updates=updates,
        )
        arguments = [
            Argument(f"L['{self.name(index)}']")
            if node.op == "placeholder"
            else Argument(f"L['self'].{node.target}", is_state=True)
            for index, node in enumerate(self.inputs)
        ]
        self.programs = {
            (trains, float16): Program(
                gm,
                signature,
                self.probes,
                options,
                trains=trains,
                arguments=arguments,
                uses_float16=float16,
            )
            for trains, float16 in itertools.product((False, True), repeat=2)
        }
        self.root: weakref.ref[torch.nn.Module] | None = None  # the model that called it last
        self.anchor: weakref.ref[Anchor] | None = None
        # Compile caches outlive a process and hold the key, so it includes a hash of the code.
        self.key = f"{hashlib.sha256(gm.code.encode()).hexdigest()[:12]}-{next(_numbers)}"
        _by_key[self.key] = self

    def name(self, index: int) -> str:
        return str(self.inputs[index].target).lstrip("*")


def source_of(key: str) -> Source:
    if key not in _by_key:
        raise RuntimeError(
            "this graph was traced from the result of guarded.instrument, which no longer exists; "
            "keep that module alive, or instrument the graph that you run"
        )
    return _by_key[key]


class Anchor(torch.nn.Module):
    """Keeps a source alive for as long as the instrumented module. Holds no state of its own."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.key = source, source.key
        source.anchor = weakref.ref(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Anchor":
        gm = copy_of(self.source.gm)
        for held in private.MODULE_TABLES:
            vars(gm)[held] = copy.deepcopy(vars(gm)[held], memo)
        return Anchor(Source(gm, self.source.options))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an instrumented module cannot be pickled; save its state_dict or the original graph"
        )
