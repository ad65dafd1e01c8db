"""Guard one graph from AOTAutograd: probe it, compile it and wrap it for the runtime."""

import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule, Node

from guarded.backends.running import run_backward, run_forward
from guarded.blame.names import relative_name
from guarded.compiler import inner
from guarded.compiler.signature import Argument, Signature, has_backward, read_signature
from guarded.health import sampling
from guarded.options import Options
from guarded.passes.counts import is_figure_of_counts
from guarded.passes.hidden import hidden_by
from guarded.passes.plan import Ends, Probe, plan_probes
from guarded.passes.probes import insert_fused
from guarded.passes.values import dtype_of, static_numel
from guarded.records.program import Place, Program

_SMALL_TANGENT = 4096
_dumps = itertools.count()


class Probed(NamedTuple):
    """What the runtime needs of a graph. The compile cache stores it."""

    gm: GraphModule  # without the probes
    probes: Sequence[Probe]
    backward: bool
    trains: bool


@dataclasses.dataclass(frozen=True)
class Guard:
    """The hook for the graphs of one compiled function."""

    options: Options
    arguments: Sequence[Argument]
    graph_break: Sequence[Place] = ()
    resumed_at: Place | None = None
    modules: Sequence["weakref.ref[nn.Module]"] = ()
    autocast: tuple[str, torch.dtype] | None = None  # AOTAutograd hides it while the graph runs
    grad_enabled: bool = False  # this too

    def probe(self, gm: GraphModule, backward: bool) -> tuple[GraphModule, int, Probed]:
        # The compiler changes the graph that it is given, and so do we.
        clean, probed = inner.copy_of(gm), inner.copy_of(gm)
        signature = read_signature(clean, backward, self.arguments)
        trains = not backward and has_backward(clean)
        ends = self._ends(clean, signature, trains)
        probes = plan_probes(clean.graph, ends, self.options.level, fused=True)
        if probes:
            readings, probes = insert_fused(probed.graph, probes, self.options.inner_is_foreign)
            inner.add_output(probed, readings)
        if self.options.dump_dir is not None:
            kind = "backward" if backward else "forward" if trains else "inference"
            dump(probed, probes, self.options.dump_dir, kind)
        return probed, 1 if probes else 0, Probed(clean, probes, backward, trains)

    def wrap(self, prepared: Probed, compiled: inner.Boxed, recycles_outputs: bool) -> inner.Boxed:
        program = Program(
            prepared.gm,
            read_signature(prepared.gm, prepared.backward, self.arguments),
            prepared.probes,
            self.options,
            backward=prepared.backward,
            trains=prepared.trains,
            arguments=self.arguments,
            graph_break=self.graph_break,
            resumed_at=self.resumed_at,
            modules=self.modules,
            autocast=self.autocast,
            grad_enabled=self.grad_enabled,
            recycles_outputs=recycles_outputs,
        )
        sampling.sampler.add(program)
        run = run_backward if prepared.backward else run_forward
        return inner.boxed(functools.partial(run, program, compiled))

    def cache_key(self) -> str | None:
        options = self.options
        if options.dump_dir is not None:
            return None
        return repr((options.level, options.loss_scaling, sorted(options.ignore), self.arguments))

    def _ends(self, gm: GraphModule, signature: Signature, trains: bool) -> Ends:
        # With gradients, only a loss matters. But a scaler hides bad gradients, so in float16 the
        # results must speak for themselves.
        every_result = not trains or self.options.loss_scaling or _uses_float16(gm)
        small_tangents = [
            node for node in signature.tangents if (static_numel(node) or 1e9) <= _SMALL_TANGENT
        ]
        data = [
            node
            for node, index in signature.arguments.items()
            if trains and not self.arguments[index].is_state and not self.arguments[index].has_grad
        ]
        results = [(i, n) for i, n in signature.results if every_result or static_numel(n) == 1]
        if not trains:
            hidden = [(i, value) for i, n in signature.results for value in hidden_by(n)]
            # An accuracy may be 0 / 0, but the scores behind its argmax must be finite.
            hides = dict(hidden)
            results = [(i, n) for i, n in results if not (i in hides and is_figure_of_counts(n))]
            results += hidden
        gauges = sampling.gauges_of(gm.graph, signature, self.arguments) if trains else []
        return Ends(
            results=results,
            updates=[
                (index, node)
                for index, node in signature.updates
                if self.arguments[index].is_state and not self._ignores(index)
            ],
            gradients=signature.gradients,
            data=_on_the_device(gm, [*data, *small_tangents]),
            gauged=_on_the_device(gm, [gauge.node for gauge in gauges if gauge.can_overflow]),
        )

    def _ignores(self, index: int) -> bool:
        return self.options.ignores(relative_name(self.arguments[index].source))


def _on_the_device(gm: GraphModule, nodes: list[Node]) -> list[Node]:
    """A reading that had to be copied from the host would split a CUDA graph."""

    def is_elsewhere(node: Node) -> bool:
        value = node.meta.get("val")
        return isinstance(value, torch.Tensor) and value.device.type != "cpu"

    return list(filter(is_elsewhere, nodes)) if any(map(is_elsewhere, gm.graph.nodes)) else nodes


def _uses_float16(gm: GraphModule) -> bool:
    return any(dtype_of(node) is torch.float16 for node in gm.graph.nodes)


def dump(gm: GraphModule, probes: Sequence[Probe], folder: str, kind: str) -> None:
    """Write a probed graph as Python, after the meaning of each reading."""
    path = Path(folder) / f"{os.getpid()}_{next(_dumps)}_{kind}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    legend = [
        f"# verdict[{i}]: {probe.node} ({probe.role.value})" for i, probe in enumerate(probes)
    ]
    path.write_text("\n".join([*legend, gm.print_readable(print_output=False)]), encoding="utf-8")
