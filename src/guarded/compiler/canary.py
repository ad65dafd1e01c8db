"""Prove that a compiler has kept the probes of a graph.

A compiler may assume that numbers are finite, or take a maximum that loses a NaN. The guard would
then be off without a sign. So the graph gains inputs, the canaries, which are probed like any other
tensor. In the first run they hold a NaN and an Inf, and their readings must show that. From then on
they are finite, and the second run must show that too, or the readings have become constants.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from guarded.passes.building import Builder, aten, prims
from guarded.passes.graphs import right_after
from guarded.passes.readings import widest_dtype
from guarded.passes.reductions import Request, build_readings

NAME = "guarded_canary"
_PLANTED = (math.nan, -math.inf)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LENGTH, _PLACE = 67, 30  # inside a vectorised loop, with larger numbers after it


class ProbesLost(RuntimeError):
    def __init__(self, backend: str, sign: str) -> None:
        super().__init__(
            f"the backend {backend!r} drops or folds the probes, so guarded cannot run inside it: "
            f"{sign}. Turn off its fast-math options if it has any, or use inner='inductor' or "
            "'aot_eager'. guarded.protect(optimizer) skips bad steps with any backend"
        )


@dataclasses.dataclass
class Canaries:
    backend: str
    spoilt: Sequence[Tensor]
    clean: Sequence[Tensor]
    planted: Sequence[float]  # the bad value behind each canary's reading; these end the verdict
    readings: int  # the length of the verdict, with the canaries
    runs: int = 0  # in which the canaries were read correctly

    @property
    def inputs(self) -> Sequence[Tensor]:
        """For the next run. They follow the graph's own."""
        return self.clean if self.runs else self.spoilt

    def verify(self, verdict: Any) -> None:
        """Waits for the device in the first two runs."""
        if self.runs > 1 or (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        ):
            return
        if not isinstance(verdict, Tensor) or verdict.shape != (self.readings,):
            raise ProbesLost(self.backend, "its last output is not their readings")
        found = verdict[-len(self.planted) :].tolist()
        for planted, reading in zip(self.planted, found, strict=True):
            if math.isfinite(reading) != bool(self.runs):
                holds = "finite numbers" if self.runs else planted
                raise ProbesLost(
                    self.backend, f"a probe on a tensor that holds {holds} read {reading}"
                )
        self.runs += 1

    def without_them(self, verdict: Tensor) -> Tensor:
        """A copy, since the backend may write the next verdict to the same memory."""
        return verdict[: -len(self.planted)].to(widest_dtype(verdict.device), copy=True)


def add_canaries(gm: GraphModule, own: set[str], backend: str) -> Canaries:
    """One for each dtype that is probed. `own` names the nodes that are no part of a probe."""
    graph, output = gm.graph, gm.graph.output_node()
    results: Any = output.args[0]
    verdict = results[-1].meta["val"]
    probed = {
        getattr(source.meta.get("val"), "dtype", None)
        for node in graph.nodes
        if node.name not in own and node is not output
        for source in node.all_input_nodes
        if source.name in own
    }
    builder = Builder(graph, verdict.fake_mode)
    spoilt, clean, requests, planted = [], [], [], []
    for dtype in [dtype for dtype in _DTYPES if dtype in probed] or [torch.float32]:
        for value in _PLANTED:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                numbers = torch.arange(_LENGTH, dtype=dtype, device="cpu")
                clean.append(numbers.to(verdict.device, copy=True))
                numbers[_PLACE] = value
                spoilt.append(numbers.to(verdict.device))
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                node = graph.placeholder(f"{NAME}_{len(clean)}")
            node.meta["val"] = verdict.fake_mode.from_tensor(clean[-1], static_shapes=True)
            requests += [Request(node), Request(node, norm=True)]
            planted += [value, value]
    vector, order = build_readings(graph, requests, narrow=True)
    with graph.inserting_before(output):
        whole = builder.cat([results[-1], builder.cast(vector, verdict.dtype)])
    output.args = ((*results[:-1], whole),)
    for node in list(graph.nodes):
        if node.name not in own:
            _make_portable(builder, node)
    gm.recompile()
    return Canaries(backend, spoilt, clean, [planted[i] for i in order], len(whole.meta["val"]))


def _make_portable(builder: Builder, node: Node) -> None:
    """Probes are written for Inductor. Other compilers know fewer operators, and less of NaN."""
    if node.target is prims.convert_element_type.default:
        node.target = aten._to_copy.default
        node.args, node.kwargs = node.args[:1], {"dtype": node.args[1]}
    elif node.target is aten.amax.default:  # a maximum may lose a NaN; a sum does not
        users = list(node.users)
        with right_after(node):
            total = builder.call(aten.sum.dim_IntList, *node.args)
            peak = builder.call(
                aten.where.self, builder.call(aten.isnan.default, total), total, node
            )
        for user in users:
            user.replace_input_with(node, peak)
