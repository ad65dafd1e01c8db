"""The runs of a faulty step as JSON, and back into the records that blame works on."""

import base64
import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.blame import names
from guarded.blame.replay import Replay
from guarded.compiler import engine
from guarded.compiler.signature import Argument, Signature
from guarded.files.faults import graphs, outline, values
from guarded.files.faults.tensors import TensorTable
from guarded.options import Options, name_of
from guarded.passes.plan import Probe, Role
from guarded.records.entry import Entry
from guarded.records.memory import Kept
from guarded.records.program import Program
from guarded.records.record import (
    RECORD,
    Call,
    EagerNode,
    Link,
    Record,
    Sink,
    Step,
    record_of,
    records_behind,
)


@dataclasses.dataclass
class Saved:
    entry: Entry
    sink: Sink
    alive: list[Any]  # what the records refer to only weakly


def encode(
    faulty: Entry, sink: Sink, replays: Mapping[Record, Replay], tensors: TensorTable
) -> dict[str, Any]:
    """Holds every run that blame may look at, and the inputs of those that it replayed."""
    runs = _runs_around(faulty)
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
        key = run if results else (run.program, run.harmless)
        if key not in shared:
            shared[key] = len(programs)
            recorded = dict(zip(wanted, results or [None] * len(wanted), strict=True))
            programs.append(_encode_program(run, recorded, tensors))
        entries.append(
            {
                "graph": shared[key],
                "step": steps.index(run.step),
                "forward": numbers[run.forward] if run.forward else None,
                "readings": _encode_readings(run, tensors),
                "kept": _encode_kept(run.kept, tensors) if run in replays else None,
                "state": [tensors.mention(v) if isinstance(v, Tensor) else None for v in run.state],
                "links": [
                    [index, value_number(link.tensor), link.from_caller, _maker(link, numbers)]
                    for index, link in run.links.items()
                ],
                "outputs": list(map(value_number, run.outputs)),
                "losses": list(run.losses),
                "finals": list(run.finals),
                "caller": callers.get(id(names.module_at(run.module))),
                "escapes": [
                    [
                        index,
                        list(map(tensors.mention, bad)),
                        values.encode([math.nan] * len(bad), tensors),
                    ]
                    for index in (run.forward.links if run.forward else ())
                    if (run.forward or run).state[index] is None
                    and (bad := faulty.leaves_behind(run, index))
                ],
            }
        )
    for run, entry in zip(runs, entries, strict=True):
        leaves = [*(run.forward or run).state, *faulty.upstream]
        judged = (tensors.find(leaf) for leaf in leaves if id(leaf) in faulty.judged)
        entry["excused"] = [number for number in judged if number is not None]
    return {
        "graphs": programs,
        "runs": entries,
        "steps": [[numbers[run] for run in step.runs() if run in numbers] for step in steps],
        "batch": [numbers[run] for run in faulty.records],
        "trains": faulty.trains,
        "sink": [numbers[sink[0]], list(sink[0].program.probes).index(sink[1])],
        "names": outline.encode(runs, tensors),
    }


def decode(entry: dict[str, Any], tensors: Sequence[Tensor]) -> Saved:
    model = outline.Outline(entry["names"], tensors)
    programs = [_decode_program(program, tensors) for program in entry["graphs"]]
    steps = [Step(number=0, thread=0, records=[]) for _ in entry["steps"]]
    contexts = [EagerNode("CompiledFunctionBackward") for _ in entry["runs"]]
    passed: dict[int, Tensor] = {}
    runs: dict[int, Record] = {}
    spoilt: dict[int, Tensor] = {}
    judged: set[int] = set()

    def reference(number: int) -> "weakref.ref[Tensor]":
        return weakref.ref(passed.setdefault(number, torch.empty(0)))

    def grad_fn(maker: dict[str, Any] | None) -> EagerNode | None:
        if maker is None:
            return None
        behind = [contexts[number] for number in maker["behind"]]
        return behind[0] if maker["guarded"] else EagerNode(str(maker["name"]), behind)

    forwards_first = sorted(enumerate(entry["runs"]), key=lambda run: run[1]["forward"] is not None)
    for number, fields in forwards_first:
        call = Call(steps[fields["step"]], weakref.ref(model))
        caller = fields["caller"]
        runs[number] = Record(
            program=programs[fields["graph"]],
            call=call,
            vector=_decode_readings(fields["readings"]),
            memory=_decode_kept(fields["kept"], tensors),
            forward=None if fields["forward"] is None else runs[fields["forward"]],
            state=[None if n is None else tensors[n] for n in fields["state"]],
            sources=[
                (index, *Link(reference(n), grad_fn(maker), from_caller))
                for index, n, from_caller, maker in fields["links"]
            ],
            module=None if caller is None else weakref.ref(model.callers[caller][1]),
        )
        runs[number].values = values.decode(fields["readings"], (), {})
        runs[number].outputs = [None if n is None else reference(n) for n in fields["outputs"]]
        runs[number].losses, runs[number].finals = tuple(fields["losses"]), fields["finals"]
        setattr(contexts[number], RECORD, runs[number])
        for _, leaves, readings in fields["escapes"]:
            pairs = zip(leaves, values.decode(readings, (), {}), strict=True)
            spoilt.update({id(tensors[n]): tensors[n] for n, v in pairs if not math.isfinite(v)})
        judged.update(id(tensors[n]) for n in fields["excused"])
    for step, members in zip(steps, entry["steps"], strict=True):
        step.records.extend(weakref.ref(runs[number]) for number in members)
    last = runs[entry["sink"][0]]
    batch = [runs[number] for number in entry["batch"]]
    faulty = Entry(records=batch, backward=last.program.backward, trains=entry["trains"])
    faulty.upstream, faulty.spoilt = list(spoilt.values()), frozenset(spoilt)
    faulty.judged = frozenset(judged)
    probe, reading = list(last.probed())[entry["sink"][1]]
    return Saved(faulty, (last, probe, reading), [model, passed, runs])


def _runs_around(faulty: Entry) -> list[Record]:
    runs = list(faulty.around)
    seen, steps = set(runs), set()
    for run in runs:
        near = [other for link in run.links.values() for other in _runs_behind(link)]
        near += [run.forward] if run.forward else []
        near += [] if run.step in steps else run.step.runs()
        steps.add(run.step)
        runs += [other for other in dict.fromkeys(near) if other not in seen]
        seen.update(near)
    return runs


def _runs_behind(link: Link) -> list[Record]:
    return [] if link.grad_fn is None else records_behind(link.grad_fn)


def _maker(link: Link, numbers: Mapping[Record, int]) -> dict[str, Any] | None:
    if link.grad_fn is None:
        return None
    return {
        "name": engine.name_of(link.grad_fn),
        "guarded": record_of(link.grad_fn) is not None,
        "behind": [numbers[run] for run in _runs_behind(link)],
    }


def _encode_readings(run: Record, tensors: TensorTable) -> Any:
    return None if run.vector is None else values.encode(list(run.read()), tensors)


def _decode_readings(entry: Any) -> Tensor | None:
    if entry is None:
        return None
    return torch.tensor(values.decode(entry, (), {}), dtype=torch.float64, device="cpu")


def _encode_kept(kept: Kept | None, tensors: TensorTable) -> dict[str, Any]:
    """Only the CPU's random state is saved. For other devices, the drawn values are stored."""
    assert kept is not None
    state = (kept.random_states or {}).get(torch.device("cpu"))
    return {
        "inputs": values.encode(list(kept.inputs), tensors),
        "random_state": None if state is None else base64.b64encode(state.numpy().data).decode(),
    }


def _decode_kept(entry: dict[str, Any] | None, tensors: Sequence[Tensor]) -> list[Kept]:
    if entry is None:
        return []
    kept = Kept(values.decode(entry["inputs"], tensors, {}))
    if entry["random_state"] is not None:
        state = bytearray(base64.b64decode(entry["random_state"]))
        kept.random_states = {torch.device("cpu"): torch.frombuffer(state, dtype=torch.uint8)}
    return [kept]


def _encode_program(
    run: Record, recorded: Mapping[Any, Any], tensors: TensorTable
) -> dict[str, Any]:
    program, signature = run.program, run.program.signature
    return {
        "nodes": graphs.encode(program.gm, recorded, tensors),
        "backward": program.backward,
        "trains": program.trains,
        "inner": name_of(program.options.inner),
        "probes": [[probe.node, probe.role.value, probe.subject] for probe in program.probes],
        "usual": sorted(run.harmless),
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
        gm=gm,
        signature=signature,
        probes=[Probe(name, Role(role), subject) for name, role, subject in entry["probes"]],
        options=Options(inner=entry["inner"]),
        backward=entry["backward"],
        trains=entry["trains"],
        arguments=[Argument(*fields) for fields in entry["sources"]],
        graph_break=[(file, line) for file, line in entry["graph_break"]],
        resumed_at=entry["resumed_at"] and tuple(entry["resumed_at"]),
        harmless=frozenset(entry["usual"]),
    )
