"""The runs of a faulty step as JSON, and back into the records that blame works on."""

import base64
import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.blame.replay import Replay
from guarded.compiler import engine
from guarded.compiler.signature import Argument, Signature
from guarded.faultfiles import graphs, outline, values
from guarded.faultfiles.tensors import TensorTable
from guarded.options import Options
from guarded.passes.plan import Probe, Role
from guarded.records.memory import Kept
from guarded.records.program import Program
from guarded.records.record import RECORD, Batch, Link, Run, Sink, Step, run_of
from guarded.records.verdict import Verdict


@dataclasses.dataclass
class Record:
    batch: Batch
    sink: Sink
    runs: list[Run]
    alive: list[Any]  # what the runs refer to only weakly


class _Eager:
    """Stands for the autograd nodes of eager code between two graphs."""

    def __init__(self, name: str, behind: Sequence[Any] = ()) -> None:
        self._name = name
        self.next_functions = [(node, 0) for node in behind]

    def name(self) -> str:
        return self._name


def encode(
    batch: Batch, sink: Sink, replays: Mapping[Run, Replay], tensors: TensorTable
) -> dict[str, Any]:
    """Every run that blame may look at, but inputs only for those that it had to replay."""
    runs = _runs_around(batch)
    numbers = {run: number for number, run in enumerate(runs)}
    steps = list(dict.fromkeys(run.step for run in runs))
    callers = {id(module): number for number, module in enumerate(outline.callers_of(runs))}
    shared: dict[object, int] = {}  # blocks share a graph, unless results are stored in it
    programs: list[dict[str, Any]] = []
    entries: list[dict[str, Any]] = []
    passed: dict[int, int] = {}  # the values that went from one run to another

    def value_number(reference: object) -> int | None:
        return None if reference is None else passed.setdefault(id(reference), len(passed))

    for run in runs:
        wanted = graphs.nodes_to_record(run.program.gm)
        results = replays[run].values_of(wanted) if wanted and run in replays else []
        key = run if results else run.program
        if key not in shared:
            shared[key] = len(programs)
            recorded = dict(zip(wanted, results or [None] * len(wanted), strict=True))
            programs.append(_encode_program(run.program, recorded, tensors))
        entries.append(
            {
                "graph": shared[key],
                "step": steps.index(run.step),
                "forward": numbers[run.forward] if run.forward else None,
                "readings": _encode_readings(run.verdict, tensors),
                "kept": _encode_kept(run.kept, tensors) if run in replays else None,
                "state": [tensors.mention(v) if isinstance(v, Tensor) else None for v in run.state],
                "links": [
                    [index, value_number(link.tensor), link.from_caller, _maker(link, numbers)]
                    for index, link in run.links.items()
                ],
                "outputs": list(map(value_number, run.outputs)),
                "losses": list(run.losses),
                "finals": list(run.finals),
                "caller": callers.get(id(outline.caller_of(run))),
                "escapes": [
                    [index, list(map(tensors.mention, leaves)), _encode_readings(verdict, tensors)]
                    for index, (leaves, verdict) in run.escapes.items()
                ],
            }
        )
    for run, entry in zip(runs, entries, strict=True):
        leaves = [*(run.forward or run).state, *(v for e in run.escapes.values() for v in e[0])]
        entry["excused"] = [tensors.find(leaf) for leaf in leaves if id(leaf) in run.excused]
    return {
        "graphs": programs,
        "runs": entries,
        "steps": [[numbers[run] for run in _runs_of(step) if run in numbers] for step in steps],
        "batch": [numbers[run] for run in batch.runs],
        "trains": batch.trains,
        "sink": [numbers[sink[0]], list(sink[0].program.probes).index(sink[1])],
        "names": outline.encode(runs, tensors),
    }


def decode(entry: dict[str, Any], tensors: Sequence[Tensor]) -> Record:
    model = outline.Outline(entry["names"], tensors)
    programs = [_decode_program(program, tensors) for program in entry["graphs"]]
    steps = [Step(0, 0) for _ in entry["steps"]]
    runs = [Run(programs[r["graph"]], steps[r["step"]], None) for r in entry["runs"]]
    contexts = [_Eager("CompiledFunctionBackward") for _ in runs]
    passed: dict[int, Tensor] = {}

    def reference(number: int) -> "weakref.ref[Tensor]":
        return weakref.ref(passed.setdefault(number, torch.empty(0)))

    def grad_fn(maker: dict[str, Any] | None) -> _Eager | None:
        if maker is None:
            return None
        behind = [contexts[number] for number in maker["behind"]]
        return behind[0] if maker["guarded"] else _Eager(str(maker["name"]), behind)

    for run, context, fields in zip(runs, contexts, entry["runs"], strict=True):
        setattr(context, RECORD, run)
        run.forward = None if fields["forward"] is None else runs[fields["forward"]]
        run.verdict = _decode_readings(fields["readings"])
        run.kept = _decode_kept(fields["kept"], tensors)
        run.state = [None if number is None else tensors[number] for number in fields["state"]]
        run.links = {
            index: Link(reference(number), grad_fn(maker), from_caller)
            for index, number, from_caller, maker in fields["links"]
        }
        run.outputs = [None if n is None else reference(n) for n in fields["outputs"]]
        run.losses, run.finals, run.root = fields["losses"], fields["finals"], weakref.ref(model)
        if fields["caller"] is not None:
            run.module = weakref.ref(model.callers[fields["caller"]][1])
        for index, leaves, readings in fields["escapes"]:
            verdict = _decode_readings(readings)
            assert verdict is not None
            run.escapes[index] = [tensors[number] for number in leaves], verdict
        run.excused = frozenset(id(tensors[number]) for number in fields["excused"])
    for step, members in zip(steps, entry["steps"], strict=True):
        step.runs.extend(weakref.ref(runs[number]) for number in members)
    last = runs[entry["sink"][0]]
    batch = Batch([runs[n] for n in entry["batch"]], last.program.backward, entry["trains"])
    probe, reading = list(last.readings())[entry["sink"][1]]
    return Record(batch, (last, probe, reading), runs, [model, passed])


def _runs_around(batch: Batch) -> list[Run]:
    runs = list(dict.fromkeys(batch.with_forwards()))
    seen, steps = set(runs), set()
    for run in runs:
        near = [other for link in run.links.values() for other in _runs_behind(link)]
        near += [run.forward] if run.forward else []
        near += [] if run.step in steps else _runs_of(run.step)
        steps.add(run.step)
        runs += [other for other in dict.fromkeys(near) if other not in seen]
        seen.update(near)
    return runs


def _runs_of(step: Step) -> list[Run]:
    return [run for reference in step.runs if (run := reference()) is not None]


def _runs_behind(link: Link) -> list[Run]:
    if link.grad_fn is None:
        return []
    nodes = engine.upstream(link.grad_fn, stop=lambda node: run_of(node) is not None)
    return [run for run in map(run_of, nodes) if run is not None]


def _maker(link: Link, numbers: Mapping[Run, int]) -> dict[str, Any] | None:
    if link.grad_fn is None:
        return None
    return {
        "name": link.grad_fn.name(),
        "guarded": run_of(link.grad_fn) is not None,
        "behind": [numbers[run] for run in _runs_behind(link)],
    }


def _encode_readings(verdict: Verdict | None, tensors: TensorTable) -> Any:
    return None if verdict is None else values.encode(list(verdict.values()), tensors)


def _decode_readings(entry: Any) -> Verdict | None:
    if entry is None:
        return None
    readings = values.decode(entry, (), {})
    return Verdict(torch.tensor(readings, dtype=torch.float64, device="cpu"))


def _encode_kept(kept: Kept | None, tensors: TensorTable) -> dict[str, Any]:
    """What another device drew is stored with the nodes that drew it."""
    assert kept is not None
    state = kept.random_states.get(torch.device("cpu"))
    return {
        "inputs": values.encode(list(kept.inputs), tensors),
        "random_state": None if state is None else base64.b64encode(state.numpy().data).decode(),
    }


def _decode_kept(entry: dict[str, Any] | None, tensors: Sequence[Tensor]) -> Kept | None:
    if entry is None:
        return None
    kept = Kept(values.decode(entry["inputs"], tensors, {}))
    if entry["random_state"] is not None:
        state = bytearray(base64.b64decode(entry["random_state"]))
        kept.random_states = {torch.device("cpu"): torch.frombuffer(state, dtype=torch.uint8)}
    return kept


def _encode_program(
    program: Program, recorded: Mapping[Any, Any], tensors: TensorTable
) -> dict[str, Any]:
    signature = program.signature
    return {
        "nodes": graphs.encode(program.gm, recorded, tensors),
        "backward": program.backward,
        "trains": program.trains,
        "inner": program.options.inner,
        "probes": [[probe.node, probe.role.value, probe.subject] for probe in program.probes],
        "usual": sorted(program.usual),
        "sources": [[a.source, a.is_tensor, a.is_state, a.has_grad] for a in program.arguments],
        "graph_break": list(program.graph_break),
        "resumed_at": program.resumed_at,
        "arguments": [[index, node.name] for node, index in signature.arguments.items()],
        "tangents": [[index, node.name] for node, index in signature.tangents.items()],
        "results": [[index, node.name] for index, node in signature.results],
        "updates": [[index, node.name] for index, node in signature.updates],
        "gradients": [[index, node.name] for index, node in signature.gradients],
        "saved": [node.name for node in signature.saved],
    }


def _decode_program(entry: dict[str, Any], tensors: Sequence[Tensor]) -> Program:
    gm = graphs.decode(entry["nodes"], tensors)
    nodes = {node.name: node for node in gm.graph.nodes}
    signature = Signature(
        arguments={nodes[name]: index for index, name in entry["arguments"]},
        tangents={nodes[name]: index for index, name in entry["tangents"]},
        results=[(index, nodes[name]) for index, name in entry["results"]],
        updates=[(index, nodes[name]) for index, name in entry["updates"]],
        gradients=[(index, nodes[name]) for index, name in entry["gradients"]],
        saved=[nodes[name] for name in entry["saved"]],
    )
    return Program(
        gm,
        signature,
        [Probe(name, Role(role), subject) for name, role, subject in entry["probes"]],
        Options(inner=entry["inner"]),
        backward=entry["backward"],
        trains=entry["trains"],
        arguments=[Argument(*fields) for fields in entry["sources"]],
        graph_break=[(file, line) for file, line in entry["graph_break"]],
        resumed_at=entry["resumed_at"] and tuple(entry["resumed_at"]),
        usual=frozenset(entry["usual"]),
    )
