"""Added time per layer and per parameter, and pass time per node, at one and at ten times the size.

The batch is small, so that the cost of the guard stands clear of the noise.
"""

import time

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import counting, workloads
from benchmarks.job import Job, Line
from benchmarks.variants import compiled_step, verify
from guarded.measuring import timing
from guarded.passes.plan import Ends, plan_probes
from guarded.passes.probes import insert_fused

VARIANTS = ("1x", "10x")

# Layers, width and batch, for each of the two variants.
_SIZES = {
    "layers": {
        "tiny": ((1, 8, 4), (10, 8, 4)),
        "cpu": ((3, 256, 32), (30, 256, 32)),
        "cuda": ((3, 2048, 4096), (30, 2048, 4096)),
    },
    "parameters": {
        "tiny": ((1, 8, 4), (1, 26, 4)),
        "cpu": ((3, 656, 32), (3, 2080, 32)),
        "cuda": ((3, 1984, 4096), (3, 6272, 4096)),
    },
}
_TRACED_LAYERS = {"tiny": 1, "cpu": 3, "cuda": 3}


def run(job: Job, line: Line) -> None:
    if job.workload == "nodes":
        _time_the_passes(job, line)
        return
    entered = {}
    for name, size in zip(VARIANTS, _SIZES[job.workload][job.size], strict=True):
        workload = workloads.mlp(*size).on(job.device)
        pair = [
            timing.Contender("plain", compiled_step(workload, job)),
            timing.Contender(name, compiled_step(workload, job, "standard")),
        ]
        for contender in pair:
            line.require_time_to_compile()
            timing.warm_up(contender, job.device)
        workload.model.zero_grad()
        counting.release_memory(job.device)
        entered[name] = workload, pair
    seconds = line.await_turn() / len(entered)
    for name, (workload, pair) in entered.items():
        if measures := timing.race(pair, seconds, job.device, line.fail).get(name):
            verify("standard", pair[1].step, workload)
            if job.workload == "layers":
                unit, count = "layer", len(workload.blocks())
            else:
                unit, count = (
                    "1M parameters",
                    sum(map(torch.numel, workload.model.parameters())) / 1e6,
                )
            per_unit = [value / count for value in measures["added_us"]]
            line.report(name, unit=unit, count=count, per_unit_us=per_unit, **measures)


def _time_the_passes(job: Job, line: Line) -> None:
    layers = _TRACED_LAYERS[job.size]
    graphs = {"1x": _joint_graph(layers), "10x": _joint_graph(10 * layers)}
    line.await_turn()
    for name, gm in graphs.items():
        seconds = [_pass_seconds(gm) for _ in range(timing.LEAST_ROUNDS)]
        count = len(gm.graph.nodes)
        per_unit = timing.median_with_interval([1e6 * value / count for value in seconds])
        line.report(name, unit="node, in the passes", count=count, per_unit_us=per_unit)


def _joint_graph(layers: int) -> torch.fx.GraphModule:
    workload = workloads.gpt(layers, 64, 2, 16, 32)

    def loss_and_gradients(parameters: dict[str, torch.Tensor], batch: tuple) -> tuple:
        loss = torch.func.functional_call(workload.model, parameters, batch)
        return loss, *torch.autograd.grad(loss, list(parameters.values()))

    trace = make_fx(loss_and_gradients, tracing_mode="fake")
    return trace(dict(workload.model.named_parameters()), workload.inputs)


def _pass_seconds(gm: torch.fx.GraphModule) -> float:
    graph = torch.fx.Graph()
    loss, *gradients = graph.graph_copy(gm.graph, {})
    graph.output((loss, *gradients))
    ends = Ends(results=[(0, loss)], gradients=list(enumerate(gradients)))
    began = time.perf_counter()
    insert_fused(graph, plan_probes(graph, ends, "standard"))
    return time.perf_counter() - began
