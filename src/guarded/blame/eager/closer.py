"""The graphs have shown that a value came from eager code. Find out where in it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from guarded.blame import advice, links, marks, names, places
from guarded.blame.eager import mentions, rerun, statements, stretch
from guarded.blame.eager.stretch import Stretch
from guarded.blame.finding import Finding
from guarded.blame.links import Site
from guarded.blame.marks import Mark
from guarded.blame.replay import NotReplayable, plain_eager, replay, why_not
from guarded.compiler.dispatch import dense_parts
from guarded.fault import short_path
from guarded.records.entry import Entry
from guarded.records.memory import Memory
from guarded.records.program import Place
from guarded.records.record import EagerNode, Record, eager_nodes

_MOST_SUSPECTS = 4


def look_closer(found: Finding, entry: Entry, site: Site, weights_are_spoilt: bool) -> Finding:
    """`site` is where the graphs' own blame ends."""
    run = site.run.forward or site.run
    is_entry_point = site.node.op == "placeholder"
    if not is_entry_point and found.phase == "outside":
        return found  # another rank sent it
    try:
        if weights_are_spoilt:
            raise NotReplayable(found.caveat)
        return _rerun(found, entry, run)
    except Exception as error:
        caveat = why_not(error)
        models = (
            [] if isinstance(error, rerun.StaysFinite) else [*names.roots(run), *stretch.modules()]
        )
    if not is_entry_point:
        return found
    if run.call.invocation or run.step.loss_call:
        found = dataclasses.replace(found, caveat=caveat)
    seen = _stretch_at(entry, site)
    weights = [leaf for leaf in (seen.leaves if seen else ()) if isinstance(leaf, nn.Parameter)]
    named = ((stretch.variable_of(weight) or names.unnamed(weight), weight) for weight in weights)
    # An optimizer may have spoilt the weights of a model that took no part.
    used = set(map(id, weights)).union(*(map(id, m.parameters()) for m in names.roots(run)))
    held = (p for p in _state_of(models) if id(p[1]) in used or _is_untrained(p[1]))
    state = itertools.chain(held, named)
    is_shown = seen is not None and any(operation.failed() for operation in seen.operations)
    stored_in = None if weights_are_spoilt or is_shown else _bad_state(found, state)
    entry.has_lost_eager_code = stored_in is None
    found = stored_in or (found if seen is None else _from_stretch(found, seen, site))
    is_unplaced = found.phase == "outside" and found.op is None and not found.other_places
    if is_unplaced and not run.program.is_part and (guess := statements.likeliest_line()):
        why = f"it was born in eager code of your own, such as a loss; {advice.LOOK_INSIDE}"
        fields: dict[str, Any] = {"module": None, "module_type": None, "why": why}
        rows = [*found.seen, ("eager", guess[1])]
        return dataclasses.replace(found, place=guess[0], seen=rows, **fields)
    return found


def look_closer_at_gradients(
    found: Finding, entries: Sequence[Entry], parameters: Sequence[Tensor], known: Mapping[int, str]
) -> Finding:
    """For gradients that an optimizer has found bad, where no probe has fired."""
    runs = {id(run.call.invocation): (entry, run) for entry in entries for run in entry.around}
    for entry, run in runs.values():
        try:
            return _rerun(found, entry, run.forward or run)
        except Exception as error:
            why_not(error)
    for step in dict.fromkeys(step for entry in entries for step in entry.steps):
        for witness in step.witnesses:
            found = witness(found)
    if found.place is not None:
        return found
    roots = [root for _, run in runs.values() for root in names.roots(run)]
    named = ((known.get(id(weight)) or names.unnamed(weight), weight) for weight in parameters)
    return _bad_state(found, itertools.chain(named, _state_of(roots))) or found


def look_closer_at_an_input(found: Finding, entry: Entry) -> Finding:
    """An argument with no history may have been made by any module or loop of the caller's."""
    for model in stretch.modules():
        if (stored_in := _bad_state(found, _state_of([model]))) is not None:
            note = f"`{stored_in.tensor}` in {type(model).__name__} is not finite either"
            return dataclasses.replace(found, note=note)
    if (loop := statements.feedback()) is None:
        return found
    entry.has_lost_eager_code = entry.feeds_back = True
    if entry.late or not loop.has_turned:
        where = ", ".join(f"{short_path(file)}:{line}" for file, line in loop.lines)
        note = f"unless this was the loop's first turn, it made that argument at {where}"
        return dataclasses.replace(found, note=note)
    return Finding(
        "outside",
        found.kind,
        place=loop.lines[0],
        other_places=loop.lines[1:],
        seen=found.seen,
        reached=found.reached,
        why="the model's last result was finite, and the loop makes the next argument from it",
        caveat="that code cannot be run again",
    )


def in_eager_code(found: Finding) -> Finding:
    """What a tracer has found, as a fault of eager code."""
    if found.phase not in ("forward", "backward"):
        return found
    rows = [("eager", "it was born in this operator's backward")] * (found.phase == "backward")
    return dataclasses.replace(found, phase="outside", seen=[*rows, *found.seen])


def _rerun(found: Finding, entry: Entry, run: Record) -> Finding:
    """The model's call, or else that of the trainer's function around it."""
    if not (kept := list(filter(None, (run.call.invocation, run.step.loss_call)))):
        raise NotReplayable("the arguments of the call were not kept")
    if len(kept) > 1:
        with contextlib.suppress(NotReplayable):
            return _rerun_call(found, entry, run, kept[0])
    return _rerun_call(found, entry, run, kept[-1])


def _rerun_call(found: Finding, entry: Entry, run: Record, memory: Memory) -> Finding:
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
    """Whether a graph made it, though only eager code made it matter. Both may run that line."""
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


def _stretch_at(entry: Entry, site: Site) -> Stretch | None:
    run, node = site
    if run.forward is not None and node in run.program.signature.tangents:
        if between := links.eager_nodes_after(entry, run.forward):
            return stretch.of_nodes(between, stretch.held_results())
        return run.step.stretch or stretch.from_variables(entry)
    link = run.links.get(run.program.signature.arguments.get(node, -1))
    if link is None or link.grad_fn is None:
        return None
    if isinstance(link.grad_fn, EagerNode):
        return run.step.stretch  # type: ignore[no-any-return]
    held = stretch.held_results()
    if run.kept is not None:
        held[link.grad_fn] = run.kept.inputs[run.program.inputs.index(node)]
    return stretch.of_nodes(eager_nodes(link.grad_fn), held)


def _from_stretch(found: Finding, seen: Stretch, site: Site) -> Finding:
    run = site.run.forward or site.run
    suspects = _suspects_in(seen, run)
    ops = list(dict.fromkeys(op for op, _ in suspects))
    lines: list[Place | None] = list(dict.fromkeys(p for _, found in suspects for p in found))
    if not lines or len(lines) > _MOST_SUSPECTS:
        lines = [found.place]
    rows = [row for row in found.seen if row[0] != "eager"]
    fields: dict[str, Any] = {"op": None, "place": lines[0], "other_places": lines[1:]}
    if len(ops) == 1:
        # Of these, the result may be finite where the slope is not.
        is_slope = site.run.program.backward and ops[0] in ("sqrt", "pow", "std", "acos", "asin")
        phases = ["backward"] * is_slope + ["forward"] * (not is_slope or found.kind == "nan")
        why = ". Or ".join(filter(None, (advice.why(p, ops[0], found.kind, ()) for p in phases)))
        rows = [row for row in rows if row[0] != "inputs"]  # those are the graph's
        fields.update(op=ops[0], why=why or found.why, tensor=None, seen=rows)
    elif ops:
        fields["seen"] = [("eager", f"one of {', '.join(ops)}"), *rows]
    if lines != [found.place]:
        fields.update(module=None, module_type=None)
    caveat = found.caveat or "that code cannot be run again"
    return dataclasses.replace(found, caveat=caveat, **fields)


def _suspects_in(seen: Stretch, run: Record) -> list[tuple[str, list[Place]]]:
    """The operators that may have failed, each with the lines where it may be written."""
    compiled = _compiled_places(run)

    def written(op: str) -> list[mentions.Mention]:
        return [] if run.program.is_part else mentions.of(op, compiled)

    found = []
    for index in seen.suspects():
        op = seen.operations[index].op
        alike = [i for i, other in enumerate(seen.operations) if other.op == op]
        lines = written(op)
        lines = [lines[alike.index(index)]] if len(lines) == len(alike) else lines[::-1]
        if not lines or seen.operations[index].failed() or any(line.can_fail for line in lines):
            found.append((op, [line.place for line in lines if line.can_fail]))
    # A division with no gradient, as that of an advantage by its spread, leaves no node. It fails
    # more easily than an exponential does.
    is_shown = any(operation.failed() or operation.op == "div" for operation in seen.operations)
    if not is_shown and {op for op, _ in found} == {"exp"}:
        divisions = [line.place for line in written("div") if line.can_fail]
        found[:0] = [("div", divisions)] if divisions else []
    return found


def _bad_state(found: Finding, state: Iterable[tuple[str, Tensor]]) -> Finding | None:
    """The first of these weights and buffers that is not finite."""
    for name, value in state:
        parts = [] if nn.parameter.is_lazy(value) else dense_parts(value)
        codes = marks.codes_of(local := parts[0]) if parts else None
        if codes is not None and (isinstance(value, nn.Parameter) or not marks.is_mask_like(local)):
            kind: Any = "nan" if codes.max() == marks.NAN else "inf"
            return Finding(
                "parameter",
                kind,
                module=name.rpartition(".")[0],
                tensor=name,
                seen=advice.input_rows([(name, local)]),
                reached=found.reached,
                why=advice.why("parameter", None, kind, ()),
                caveat="it is not finite now, and eager code may read it",
            )
    return None


def _is_untrained(value: Tensor) -> bool:
    """A teacher is often left with `requires_grad`. Only for a bad weight is that looked into."""
    if not value.requires_grad:
        return True
    is_bad = type(value) is nn.Parameter and marks.codes_of(value.detach()) is not None
    return is_bad and value.grad is None


def _state_of(roots: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Without what the faulty step may have spoilt: the buffers of a layer that trains."""
    for prefix, module in (pair for root in roots for pair in root.named_modules()):
        state = [*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)]
        for name, value in state:
            if not (module.training and name.endswith(("running_mean", "running_var"))):
                yield names.plain(name), value


def _compiled_places(run: Record) -> set[Place | None]:
    runs = filter(None, (reference() for reference in run.step.records))
    graphs = {other.program.gm for other in (run, *runs)}
    traces = {node.stack_trace or "" for gm in graphs for node in gm.graph.nodes}
    return {places.innermost(places.parse_stack(trace)) for trace in traces} - {None}
