"""The graphs have shown that a value came from eager code. Find out what is known of its birth.

A second run of the call gives the line, where one is allowed. Else the report has what the autograd
nodes, the weights and the arguments show, and it is `Unplaced` until a watch has seen that code.
"""

import dataclasses
import itertools
import logging
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from guarded.blame import advice, links, marks, names, places
from guarded.blame.eager import rerun, stretch
from guarded.blame.eager.notes import Unplaced, in_eager_code
from guarded.blame.eager.stretch import Stretch
from guarded.blame.finding import Finding
from guarded.blame.links import Site
from guarded.blame.marks import Mark
from guarded.blame.replay import NotReplayable, plain_eager, replay, why_not
from guarded.compiler.dispatch import dense_parts
from guarded.records.entry import Entry
from guarded.records.memory import Memory
from guarded.records.program import Place
from guarded.records.record import EagerNode, Link, Record, Step, eager_nodes

log = logging.getLogger("guarded")

_RAN_AGAIN = "guarded ran the call again to look into its eager code"
_STEEP = ("sqrt", "pow", "acos", "asin")  # their result may be finite where their slope is not


def look_closer(found: Finding, entry: Entry, site: Site, weights_are_spoilt: bool) -> Finding:
    """`site` is where the graphs' own blame ends."""
    run = site.run.forward or site.run
    is_entry_point = site.node.op == "placeholder"
    if not is_entry_point and found.phase == "outside":
        return found  # another rank sent it
    if not weights_are_spoilt:
        found, has_recurred = _run_again(found, entry, run)
        if has_recurred:
            return found
    if not is_entry_point:
        return found
    nodes = _stretch_at(entry, site)
    op = nodes and nodes.failed()
    if op is None:
        leaves = [
            leaf for leaf in (nodes.leaves if nodes else ()) if isinstance(leaf, nn.Parameter)
        ]
        weights = itertools.chain(_weights_of([run]), ((names.unnamed(w), w) for w in leaves))
        if not weights_are_spoilt and (stored_in := _bad_weight(found, weights)):
            return stored_in
        arguments = [] if site.run.forward else run.call.invocation or run.step.invocation
        if came_in := _bad_argument(found, arguments, _taken_only_from(run)):
            return _unplaced(came_in, _handed_over(site))
    if nodes is not None and (op := op or nodes.only_operator()):
        found = _with_operator(found, op, site, is_alone=nodes.length == 1)
    return _unplaced(found, _handed_over(site))


def look_closer_at_gradients(
    found: Finding,
    entries: Sequence[Entry],
    parameters: Sequence[Tensor],
    known: Mapping[int, str],
) -> Finding:
    """For gradients that an optimizer has found bad, where no probe has fired."""
    runs = {id(run.call.invocation): (entry, run) for entry in entries for run in entry.around}
    for entry, run in runs.values():
        found, has_recurred = _run_again(found, entry, run.forward or run)
        if has_recurred:
            return found
    found = _unplaced(found, [weakref.ref(weight) for weight in parameters])
    steps = dict.fromkeys(step for entry in entries for step in entry.steps)
    for step in steps:
        found = with_witnesses(found, step)
    if not isinstance(found, Unplaced):
        return found
    named = ((known.get(id(weight)) or names.unnamed(weight), weight) for weight in parameters)
    held = _weights_of([run for _, run in runs.values()])
    stored_in = _bad_weight(found, itertools.chain(named, held))
    came_in = (_bad_argument(found, step.invocation) for step in steps)
    return stored_in or next(filter(None, came_in), found)


def look_closer_at_an_input(found: Finding, site: Site) -> Finding:
    """Without gradients, a loop may make a call's argument from its last result, as a sampler does.

    No node shows that, so only a watch can. The first call of all has no such loop behind it.
    """
    return _unplaced(found, _handed_over(site)) if site.run.step.number else found


def with_witnesses(found: Finding, step: Step) -> Finding:
    for witness in step.witnesses:
        try:
            found = witness(found)
        except Exception:
            log.exception("guarded failed to add what it had watched to a fault")
    return found


def _unplaced(found: Finding, handed_over: Sequence["weakref.ref[Any]"]) -> Unplaced:
    return Unplaced(**{**vars(found), "handed_over": handed_over})


def _with_note(found: Finding, note: str) -> Finding:
    return dataclasses.replace(found, note="; ".join(filter(None, [found.note, note])))


def _run_again(found: Finding, entry: Entry, run: Record) -> tuple[Finding, bool]:
    """Try the model's call, then the trainer's function around it. True if the fault came back."""
    # Under a loss scaler a fault is first explained, and only then found worth raising or not.
    is_ending = entry.raises and not entry.scaled
    if not (is_ending if run.program.options.rerun is None else run.program.options.rerun):
        return found, False
    calls: list[Any] = [memory for memory in (run.call.invocation, run.step.loss_call) if memory]
    intact = [memory for memory in calls if memory[0].is_intact()]
    caveat = "the arguments of the call have been changed or let go since" if calls else None
    for memory in intact:
        try:
            return _with_note(_rerun(found, entry, run, memory), _RAN_AGAIN), True
        except Exception as error:
            caveat = why_not(error)
    found = dataclasses.replace(found, caveat=caveat or found.caveat)
    return (_with_note(found, _RAN_AGAIN) if intact else found), False


def _rerun(found: Finding, entry: Entry, run: Record, memory: Memory) -> Finding:
    kept: Any = memory[0]
    runs = [other for other in entry.around if other.call.invocation is memory]
    trains = memory is run.step.loss_call or any(r.program.trains for r in (run, *runs))
    last = next((other for other in runs if other.forward and other.kept), None)
    tangents = [v for v in last.kept.inputs if isinstance(v, Tensor)] if last and last.kept else []
    again = rerun.find(kept, trains, tangents, found.reached or advice.SOME_GRADIENT)
    was_made = again.phase == "input" and any(value.grad_fn for value in kept.held)
    if was_made or again.phase == "outside":
        raise NotReplayable("the value is older than the call")
    is_same = again.tensor == found.tensor if found.tensor else again.place == found.place
    if found.phase != "outside" and is_same and again.op == found.op:
        return dataclasses.replace(found, exact=again.exact, caveat=again.caveat)
    is_compiled = found.phase != "outside" and again.place in _compiled_places(run)
    return again if is_compiled or _is_in_a_graph(again, entry) else in_eager_code(again)


def _is_in_a_graph(found: Finding, entry: Entry) -> bool:
    """Whether a graph made the value. Its line alone does not tell: eager code may run it too."""
    for run in (run for run in entry.around if run.forward is None):
        nodes = run.program.gm.graph.nodes
        there = [node for node in nodes if places.place_of(Site(run, node)) == found.place]
        if not any(names.module_name(run, places.described(n))[0] == found.module for n in there):
            continue
        if found.phase == "backward":
            return True
        try:
            with plain_eager():
                made = map(replay(run, None).marks.get, there)
        except NotReplayable:
            return True
        if any(isinstance(mark, Mark) and marks.gives_birth(mark, found.kind) for mark in made):
            return True
    return False


def _compiled_places(run: Record) -> set[Place | None]:
    graphs = {other.program.gm for other in (run, *run.step.runs())}
    traces = {node.stack_trace or "" for gm in graphs for node in gm.graph.nodes}
    return {places.innermost(places.parse_stack(trace)) for trace in traces} - {None}


def _link_at(site: Site) -> Link | None:
    return site.run.links.get(site.run.program.signature.arguments.get(site.node, -1))


def _handed_over(site: Site) -> list["weakref.ref[Any]"]:
    """The tensor that entered a forward graph, or the record whose gradient came back."""
    if site.run.forward is not None:
        return [weakref.ref(site.run.forward)]
    return [link.tensor] if (link := _link_at(site)) else []


def _stretch_at(entry: Entry, site: Site) -> Stretch | None:
    run, link = site.run, _link_at(site)
    before_the_loss: Stretch | None = run.step.stretch
    if run.forward is not None:
        between = links.eager_nodes_after(entry, run.forward)
        return stretch.of_nodes(between) if between else before_the_loss
    if link is None or link.grad_fn is None:
        return None
    if isinstance(link.grad_fn, EagerNode):
        return before_the_loss
    return stretch.of_nodes(eager_nodes(link.grad_fn))


def _with_operator(found: Finding, op: str, site: Site, is_alone: bool) -> Finding:
    """An operator that is all of the eager code at a graph break was called from that line."""
    run, link = site.run, _link_at(site)
    may_be_slope = run.program.backward and op in _STEEP
    phases = ["backward"] * may_be_slope + ["forward"] * (not may_be_slope or found.kind == "nan")
    why = ". Or ".join(filter(None, (advice.why(p, op, found.kind, ()) for p in phases)))
    if run.forward is not None:
        place = places.innermost(run.forward.program.graph_break)
    else:
        place = None if link is None or link.from_caller else run.program.resumed_at
    return dataclasses.replace(
        found,
        op=op,
        tensor=None,
        place=place if is_alone else None,
        why=why or found.why,
        caveat=found.caveat or "only the autograd nodes of that code were seen",
    )


def _bad_argument(found: Finding, memory: Memory, elsewhere: Container[int] = ()) -> Finding | None:
    """An argument of the outermost call that holds such a value, unless its id is `elsewhere`."""
    kept: Any = memory[0] if memory else None
    if kept is None or not kept.is_intact():
        return None
    for name, value in kept.named_tensors():
        is_data = value.grad_fn is None and id(value) not in elsewhere
        kind = _kind_in(value) if is_data else None
        if kind == "nan" or (kind == found.kind and not marks.is_mask_like(value)):
            return dataclasses.replace(
                found,
                phase="input",
                kind=kind,
                tensor=name,
                seen=advice.input_rows([(name, value)]),
                why=advice.why("input", None, found.kind, ()),
                caveat="the argument holds it, but its way through eager code was not seen",
            )
    return None


def _taken_only_from(run: Record) -> set[int]:
    """What no graph before this one has taken, such as labels, has not come through eager code."""
    earlier = links.runs_before(run)
    later = (other for other in run.step.runs() if other not in earlier)
    return _taken_by(later) - _taken_by(earlier)


def _taken_by(runs: Iterable[Record]) -> set[int]:
    return {id(link.tensor()) for run in runs for link in run.links.values()}


def _bad_weight(found: Finding, weights: Iterable[tuple[str, Tensor]]) -> Finding | None:
    """A NaN does not turn into an Inf, so a weight that holds one explains none."""
    for name, value in weights:
        if (kind := _kind_in(value)) is not None and (kind, found.kind) != ("nan", "inf"):
            return Finding(
                "parameter",
                kind,
                module=name.rpartition(".")[0],
                tensor=name,
                seen=advice.input_rows([(name, dense_parts(value)[0])]),
                reached=found.reached,
                why=advice.why("parameter", None, kind, ()),
                caveat="it is not finite now, and eager code may read it",
                note=found.note,
            )
    return None


def _weights_of(runs: Iterable[Record]) -> Iterator[tuple[str, Tensor]]:
    roots = (root for run in runs for root in names.roots(run) if _has_run_in(root, run))
    for root in dict.fromkeys(roots):
        for name, weight in root.named_parameters():
            yield names.plain(name), weight


def _has_run_in(model: nn.Module, run: Record) -> bool:
    """A model that is registered may have nothing to do with this step."""
    used = *map(names.module_at, (run.call.root, run.module)), *(run.forward or run).state
    return not {*map(id, model.modules()), *map(id, model.parameters())}.isdisjoint(map(id, used))


def _kind_in(value: Tensor) -> Any:
    """Of the worst element on this rank. None if all are finite."""
    parts = [] if nn.parameter.is_lazy(value) else dense_parts(value)
    codes = marks.codes_of(parts[0]) if parts else None
    return None if codes is None else "nan" if codes.max() == marks.NAN else "inf"
