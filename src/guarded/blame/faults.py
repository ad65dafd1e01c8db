"""Turn an entry whose verdict shows a fault into a `Fault`."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from guarded.blame import advice, links, names, places
from guarded.blame.exact import exact_origin
from guarded.blame.finding import Finding, describe
from guarded.blame.links import Site
from guarded.blame.marks import codes_of
from guarded.blame.origin import Origin
from guarded.blame.replay import STAYS_FINITE, NotReplayable, why_not
from guarded.blame.suspects import likely_origin
from guarded.compiler import engine, private
from guarded.fault import Fault, Kind, Phase, kind_of
from guarded.passes.operators import Form, name_of, rule_of
from guarded.passes.plan import Probe, Role
from guarded.passes.uninitialised import is_fill
from guarded.records.entry import Entry
from guarded.records.record import Record, Sink

log = logging.getLogger("guarded")


def blame(entry: Entry, sink: Sink) -> Fault:
    """Never fails: if blame does, the fault is reported without it."""
    run, probe, reading = sink
    try:
        if run.explain is not None:
            finding = run.explain(entry, sink)
        else:
            origin = find_origin(entry, run, probe)
            finding = finding_of(origin, entry, run, reached_by(entry, run, probe))
    except Exception as error:
        finding = failure(
            error, "backward" if run.program.backward else "forward", kind_of(reading)
        )
    for witness in run.step.witnesses:
        try:
            finding = witness(finding)
        except Exception:
            log.exception("guarded failed to add what a watched module saw to a fault")
    return describe(finding, run.step.number)


def failure(error: Exception, phase: Phase, kind: Kind, reached: str | None = None) -> Finding:
    log.exception("guarded found a fault but failed to find its origin")
    return Finding(phase, kind, reached=reached, note=f"finding the origin failed: {error!r}")


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """The graphs hold their own casts, whatever autocast the safe point happens to be under."""
    with torch.no_grad(), engine.without_autocast():
        yield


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
    bad = sum(codes_of(w) is not None for key, w in weights.items() if key not in entry.protected)
    return bad > 1 or (bad == 1 and len(list(entry.bad_gradients()) or weights) == 1)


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
    fields, notes = _entered(origin, entry) if entered else _operator(origin)
    phase = fields["phase"]
    if phase == "input" and run.forward is not None and run.forward.losses:
        fields["why"] = advice.MASKED_TOO_LATE
    elif origin.caveat == STAYS_FINITE:  # so what usually goes wrong in this operator did not
        fields["why"] = None if entry.late else advice.ONLY_WHEN_COMPILED  # else weights changed
    elif "why" not in fields:
        fields["why"] = advice.why(phase, fields.get("op"), origin.kind, origin.inputs)
    if _is_beside_a_finite_loss(run):
        fields["why"] = "; ".join(filter(None, [fields["why"], advice.UNUSED_OUTPUT]))
    return Finding(
        kind=origin.kind,
        other_places=[places.place_of(other) for other in origin.sites[1:]],
        exact=origin.exact and phase != "outside",
        seen=[*advice.input_rows(origin.inputs), *notes, *_path_row(origin)],
        reached=reached,
        caveat=origin.caveat,
        **fields,
    )


def _is_beside_a_finite_loss(run: Record) -> bool:
    losses = (v for p, v in run.probed() if p.role is Role.RESULT and p.subject in run.losses)
    return set(map(math.isfinite, losses)) == {True, False}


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
            where = f"written at {os.path.basename(written[0])}:{written[1]}"
        notes.append(("mask", f"the Inf {where} is taken to be deliberate"))
    return fields, notes


def _entered(origin: Origin, entry: Entry) -> Described:
    """The value was non-finite when it entered a graph."""
    run, node = site = origin.sites[0]
    program = run.program
    module, module_type = (
        names.module_name(run, node) if run.module or run.forward else (None, None)
    )
    fields: dict[str, Any] = {"module": module, "module_type": module_type}
    if node in program.signature.tangents:
        assert run.forward is not None
        stopped = places.innermost(run.forward.program.graph_break)
        result = [
            n
            for i, n in run.forward.program.signature.results
            if i == program.signature.tangents[node]
        ]
        made = places.place_of(Site(run.forward, result[0])) if result else None
        fields.update(phase="outside", place=stopped or made)
        used = "this line's result" if made else "the model's result"
        after = "after this graph break" if stopped else f"that uses {used}, as a loss does"
        fields["why"] = f"the gradient was born in the backward of eager code {after}"
        eager = list(dict.fromkeys(links.eager_nodes_after(entry, run.forward)))
        fields["op"] = eager[0] if len(eager) == 1 else None
        listed = ", ".join(eager[: advice.MOST_STOPS_SHOWN])
        return fields, [("eager", listed)] if len(eager) > 1 else []
    fields["tensor"] = names.tensor_name(run, node)
    reader = next((s for s in origin.path[1:] if s.node.stack_trace and s.run is run), site)
    fields["place"] = places.place_of(reader)
    argument = program.argument_of(node)
    link = run.links.get(program.signature.arguments.get(node, -1))
    if node.op == "get_attr" or (
        argument and (argument.is_state or "L['self']" in argument.source)
    ):
        owner = fields["tensor"].rpartition(".")[0]
        return {**fields, "phase": "parameter", "module": owner, "module_type": None}, []
    is_local = argument is not None and len(names.path_of(argument.source)) == 1
    if link is None or (link.grad_fn is None and (link.from_caller or not is_local)):
        return {**fields, "phase": "input"}, []
    breaks = (places.innermost(other.program.graph_break) for other in links.runs_before(run))
    stopped = None if link.from_caller else next(breaks, None) or program.resumed_at
    fields.update(phase="outside", place=stopped or fields["place"])
    if fields["tensor"].startswith("___stack"):
        fields["tensor"] = None
    if link.grad_fn is not None:
        fields["op"] = link.grad_fn.name()
    where = "ran eagerly at this graph break" if stopped else "ran eagerly before it was used here"
    fields["why"] = f"the code that made it {where}; {advice.LOOK_INSIDE}"
    return fields, []


def _path_row(origin: Origin) -> list[tuple[str, str]]:
    stops: dict[object, Site] = {}
    for site in origin.path:
        stack = site.node.meta.get("nn_module_stack") or site.node.meta.get("fwd_nn_module_stack")
        if site.node.op != "placeholder":
            stops.setdefault((site.run, list(stack.values())[-1][0] if stack else None), site)
    return advice.path_rows(list(stops.values()), lambda site: names.module_name(*site)[0])
