"""Turn an entry whose verdict shows a fault into a `Fault`."""

import math
import os
from typing import Any

import torch
from torch.fx import Node

from guarded.blame import advice, names, places, samples
from guarded.blame.eager import closer
from guarded.blame.eager.notes import Unplaced
from guarded.blame.exact import THROUGH_EAGER_CODE, exact_origin
from guarded.blame.finding import Finding, describe
from guarded.blame.links import Site
from guarded.blame.marks import can_overflow, codes_of
from guarded.blame.origin import Origin, failure
from guarded.blame.replay import (
    STAYS_FINITE,
    NotReplayable,
    plain_eager,
    recurs_when_compiled,
    why_not,
)
from guarded.blame.suspects import likely_origin, writes_inf
from guarded.compiler import private
from guarded.compiler.private import pytree
from guarded.fault import Fault, kind_of
from guarded.passes.operators import Form, name_of, rule_of
from guarded.passes.plan import Probe, Role
from guarded.passes.uninitialised import is_fill
from guarded.records.entry import Entry
from guarded.records.program import Place
from guarded.records.record import Record, Sink

_FOR_THE_LINE = "to get the line at once, run this batch under guarded.detect_anomaly()"
_FLOAT16_MAX = torch.finfo(torch.float16).max


def blame(entry: Entry, sink: Sink) -> Fault:
    """Never fails: if blame does, the fault is reported without it."""
    run, probe, reading = sink
    try:
        if run.explain is not None:
            finding = run.explain(entry, sink)
        else:
            origin = find_origin(entry, run, probe)
            finding = finding_of(origin, entry, run, reached_by(entry, run, probe))
            # The input of a recomputed checkpoint is not the user's.
            is_inner = finding.phase == "input" and origin.sites[0].run.call.recomputes
            if is_inner or finding.phase == "outside" or origin.caveat == THROUGH_EAGER_CODE:
                spoilt = weights_are_overwritten(entry)
                finding = closer.look_closer(finding, entry, origin.sites[0], spoilt)
            elif finding.phase == "input" and not entry.trains:
                finding = closer.look_closer_at_an_input(finding, origin.sites[0])
            finding = samples.with_samples(finding, origin)
    except Exception as error:
        finding = failure(
            error, "backward" if run.program.backward else "forward", kind_of(reading)
        )
    finding = closer.with_witnesses(finding, run.step)
    entry.has_lost_eager_code = isinstance(finding, Unplaced)
    entry.culprit = finding.culprit
    return describe(finding, run.step.number)


def of_eager_gradients(entry: Entry, sink: Sink) -> Finding:
    """For weights that no graph holds, when every graph of their backward has stayed finite."""
    run, probe, reading = sink
    leaf = run.state[probe.subject]
    name = names.parameter_name(run, leaf) or names.unnamed(leaf)
    reached = advice.gradients_reached(name, len(entry.sinks(run)))
    why = f"no graph has made it; {_FOR_THE_LINE}"
    found = Finding("outside", kind_of(reading), tensor=name, reached=reached, why=why)
    if weights_are_overwritten(entry):
        return found
    return closer.look_closer_at_gradients(found, [entry], [leaf], {id(leaf): name})


@plain_eager()
def find_origin(entry: Entry, run: Record, probe: Probe) -> Origin:
    """By replay if that is possible, else from the probes alone."""
    sink = Site(run, run.program.nodes[probe.node])
    try:
        require_replayable(entry)
        return exact_origin(entry, sink)
    except Exception as error:
        caveat = why_not(error)
    return likely_origin(entry, sink, caveat, not weights_are_overwritten(entry))


def require_replayable(entry: Entry) -> None:
    if entry.captured:
        raise NotReplayable("a captured step keeps no inputs; run this batch outside the capture")
    if weights_are_overwritten(entry):
        raise NotReplayable(
            "the weights are non-finite now, and an optimizer may have made them so before the "
            "verdict arrived; guarded.protect(optimizer) keeps them clean"
        )


def weights_are_overwritten(entry: Entry) -> bool:
    """An update from bad gradients spoils many weights; a replay would then blame them."""
    if not entry.late or not entry.had_backward():
        return False
    weights = {
        id(value): value
        for run in entry.around
        for value in run.state
        if type(value) is torch.nn.Parameter and value.untyped_storage().nbytes()
    }
    bad = [
        w for key, w in weights.items() if key not in entry.protected and codes_of(w) is not None
    ]
    if len(bad) != 1:
        return len(bad) > 1
    return len(list(entry.bad_gradients()) or weights) == 1 and entry.is_optimized


def reached_by(entry: Entry, run: Record, probe: Probe) -> str:
    if probe.role is Role.UPDATE:
        return f"the buffer {names.argument_name(run, probe.subject)}"
    if probe.role is Role.RESULT:
        return "the loss" if probe.subject in run.losses else "the result"
    bad = list(entry.bad_gradients())
    if not bad:
        return advice.SOME_GRADIENT
    first, argument, leaf = bad[0]
    if first.forward is None or first.forward.state[argument] is None:
        name = names.parameter_name(first, leaf) or names.unnamed(leaf)
    else:
        name = names.argument_name(first.forward, argument)
    return advice.gradients_reached(name, len(bad))


@plain_eager()
def finding_of(origin: Origin, entry: Entry, run: Record, reached: str | None) -> Finding:
    entered = origin.sites[0].node.op in ("placeholder", "get_attr")
    fields, notes = _entered(origin) if entered else _operator(origin)
    phase = fields["phase"]
    if phase == "input" and run.forward is not None and run.forward.losses:
        fields["why"] = advice.MASKED_TOO_LATE
    elif origin.caveat == STAYS_FINITE:  # so what usually goes wrong in this operator did not
        fields["why"] = _why_a_replay_stays_finite(entry, origin.sites[0].run)
    elif "why" not in fields:
        fields["why"] = advice.why(phase, fields.get("op"), origin.kind, origin.inputs)
    if _is_beside_a_finite_loss(run) or (origin.exact and _is_unused(origin.sites[0], run)):
        fields["why"] = "; ".join(filter(None, [fields["why"], advice.UNUSED_OUTPUT]))
    # What has come from eager code is the result of its operator, and no operand.
    inputs = [] if entered and phase == "outside" else advice.input_rows(origin.inputs)
    return Finding(
        kind=origin.kind,
        other_places=[places.place_of(other) for other in origin.sites[1:]],
        exact=origin.exact and phase != "outside",
        seen=[
            *(advice.as_replayed(inputs) if origin.inputs_are_later else inputs),
            *notes,
            *_path_row(origin),
        ],
        reached=reached,
        caveat=origin.caveat,
        **fields,
    )


def _why_a_replay_stays_finite(entry: Entry, run: Record) -> str | None:
    recurs = recurs_when_compiled(run)
    if recurs:
        return advice.ONLY_WHEN_COMPILED
    if entry.late and entry.trains:
        return None  # the weights may have changed since
    return advice.COMPILED_OR_TRANSIENT if recurs is None else advice.TRANSIENT


@plain_eager()
def overflowed_result(entry: Entry) -> Sink | None:
    """An Inf in a final result is a fault if an overflow made it, and not a mask or log(0)."""
    for run in entry.records:
        for index in run.fired():
            probe = run.program.probes[index]
            is_final = probe.role is Role.RESULT and probe.subject in run.finals
            if is_final and index not in run.harmless and _has_overflowed(entry, run, probe):
                return run, probe, math.inf
    return None


def _has_overflowed(entry: Entry, run: Record, probe: Probe) -> bool:
    if run.explain is not None:
        culprit = run.explain(entry, (run, probe, math.inf)).culprit
        if culprit is None or any(
            codes_of(v) is not None for v in pytree.tree_leaves(culprit.args)
        ):
            return False
        args = pytree.tree_map_only(torch.Tensor, torch.clone, culprit.args)
        return can_overflow(culprit.op, pytree.tree_leaves(culprit.op(*args, **culprit.kwargs))[0])
    origin, nodes = find_origin(entry, run, probe), run.program.nodes
    if not origin.replays:  # only float16 overflows easily enough to be presumed
        has_masks = any(map(_may_mask, nodes.values()))
        return (
            run.program.uses_float16 and not has_masks and origin.sites[0].node.op != "placeholder"
        )
    node = origin.sites[0].node
    [result] = origin.replays[run].values_of([nodes[probe.node]])
    is_made = node.op == "call_function" and not (origin.mask or writes_inf(node))
    return is_made and can_overflow(node.target, result)


def _may_mask(node: Node) -> bool:
    is_huge = any(isinstance(arg, float) and abs(arg) >= _FLOAT16_MAX for arg in node.args)
    return is_huge or "log" in name_of(node.target)


def _is_beside_a_finite_loss(run: Record) -> bool:
    losses = (v for p, v in run.probed() if p.role is Role.RESULT and p.subject in run.losses)
    return set(map(math.isfinite, losses)) == {True, False}


def _is_unused(site: Site, backward: Record) -> bool:
    """Whether an operator leads only to results whose gradients came back as zeros."""
    run, pieces = places.forward_operator(site)
    if backward.forward is not run or backward.kept is None:
        return False
    reached = set(pieces)
    for node in run.program.gm.graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    results = {index for index, node in run.program.signature.results if node in reached}
    given = dict(zip(backward.program.inputs, backward.kept.inputs, strict=True))
    tangents = backward.program.signature.tangents
    used = {index for node, index in tangents.items() if given[node].any()}
    return bool(used) and results.isdisjoint(used) and not results.isdisjoint(tangents.values())


Described = tuple[dict[str, Any], list[tuple[str, str]]]


def _operator(origin: Origin) -> Described:
    site = origin.sites[0]
    node = places.described(site.node)
    module, module_type = names.module_name(site.run, node)
    fields: dict[str, Any] = {
        "phase": "backward" if places.is_backward(site) else "forward",
        "op": places.operator_name(site),
        "module": module,
        "module_type": module_type,
        "place": places.place_of(site),
    }
    notes = [] if fields["place"] else [("node", f"{site.node.name} (traced without source lines)")]
    if is_fill(site.node) or rule_of(site.node).form is Form.UNINITIALISED:
        fields["op"] = "empty"
        fields["why"] = advice.UNINITIALISED
    elif rule_of(site.node).form is Form.WAIT:
        fields.update(phase="outside", op=name_of(site.node.all_input_nodes[0].target))
        fields["why"] = advice.RECEIVED
    elif isinstance(site.node.target, private.HigherOrderOperator):
        notes.append(("within", f"`{fields['op']}` counts as one operator; look at what it calls"))
    if origin.mask is not None:
        run, mask = origin.mask
        written = None if mask.op == "placeholder" else places.place_of(origin.mask)
        if written is None:
            where = f"in {names.tensor_name(run, mask)}"
        elif fields["place"] and fields["place"][0] == written[0]:
            where = f"written at line {written[1]}"
        else:
            where = f"written at {_short(written)}"
        notes.append(("mask", f"the Inf {where} is taken to be deliberate"))
    return fields, notes


def _entered(origin: Origin) -> Described:
    """The value was non-finite when it entered a graph."""
    run, node = site = origin.sites[0]
    program = run.program
    if node in program.signature.tangents:
        return _from_eager_code("the gradient", _after(site))
    tensor = names.tensor_name(run, node)
    reader = next((s for s in origin.path[1:] if s.node.stack_trace and s.run is run), site)
    fields: dict[str, Any] = {"tensor": tensor, "place": places.place_of(reader)}
    argument = program.argument_of(node)
    link = run.links.get(program.signature.arguments.get(node, -1))
    if node.op == "get_attr" or (
        argument and (argument.is_state or "L['self']" in argument.source)
    ):
        return {**fields, "phase": "parameter", "module": tensor.rpartition(".")[0]}, []
    is_local = argument is not None and len(names.path_of(argument.source)) == 1
    if link is None or (link.grad_fn is None and (link.from_caller or not is_local)):
        if run.module or run.forward:
            fields["module"], fields["module_type"] = names.module_name(run, node)
        return {**fields, "phase": "input"}, []
    is_named = not tensor.startswith("___stack")  # Dynamo's name for an unnamed value
    where = f", and was first used at {_short(fields['place'])}" if fields["place"] else ""
    fields, rows = _from_eager_code(f"`{tensor}`" if is_named else "it", where)
    return {**fields, "tensor": tensor if is_named else None}, rows


def _from_eager_code(what: str, where: str) -> Described:
    """The graphs know the lines around eager code but none in it, so there is no `source` row."""
    rows = [("eager", f"{what} came from eager code{where}"), ("eager", _FOR_THE_LINE)]
    return {"phase": "outside", "why": None}, rows


def _after(tangent: Site) -> str:
    """Where the graph ends that this gradient came back to."""
    run, node = tangent
    assert run.forward is not None
    if stopped := places.innermost(run.forward.program.graph_break):
        return f" after the graph break at {_short(stopped)}"
    wanted = run.program.signature.tangents[node]
    results = (n for index, n in run.forward.program.signature.results if index == wanted)
    made = next((places.place_of(Site(run.forward, result)) for result in results), None)
    is_users = made is not None and places.is_user_file(made[0])
    return f" that uses the result of {_short(made) if made and is_users else 'the model'}"


def _short(place: Place) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"


def _path_row(origin: Origin) -> list[tuple[str, str]]:
    stops: dict[object, Site] = {}
    for site in origin.path:
        stack = site.node.meta.get("nn_module_stack") or site.node.meta.get("fwd_nn_module_stack")
        if site.node.op != "placeholder":
            stops.setdefault((site.run, list(stack.values())[-1][0] if stack else None), site)
    return advice.path_rows(list(stops.values()), lambda site: names.module_name(*site)[0])
