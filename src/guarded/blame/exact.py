"""Exact blame: replay the runs that the value passed through, and walk back along it."""

import math

import torch
from torch.fx import Node

from guarded.blame import links, marks, names, places
from guarded.blame.links import Hop, Site
from guarded.blame.marks import Lead, Mark
from guarded.blame.origin import Origin
from guarded.blame.replay import NotReplayable, Replay, depends_on_updates, replay
from guarded.blame.tracing.logbook import Read, writers
from guarded.records.entry import Entry
from guarded.records.record import Record

THROUGH_EAGER_CODE = "the value passed through code that is not guarded"


def exact_origin(entry: Entry, sink: Site, *known: Replay) -> Origin:
    """Raises NotReplayable if a run on the way cannot be made to repeat itself."""
    search = _Search(entry)
    search.replays.update((attempt.record, attempt) for attempt in known)
    start = search.mark_at(sink)
    if start is None:
        raise NotReplayable("the replay gave a finite value")
    birth = marks.find_birth(start, search.cross)
    run, node = birth.mark.site
    # What an overwritten argument held is unknown, unless its own probe says that it was bad.
    guessed = search.replay_of(run).guessed
    fired = [run.program.probes[index].node for index in run.fired()]
    if guessed and not (node.op == "placeholder" and node.name in fired):
        raise NotReplayable(f"the graph overwrote its input `{names.tensor_name(run, guessed[0])}`")
    certain = birth.certain and not (birth.mask and _made_eagerly(birth.mask.site))
    return Origin(
        sites=[birth.mark.site],
        kind=birth.kind,
        exact=certain,
        path=[mark.site for mark in birth.path if isinstance(mark.site, Site)],
        mask=birth.mask.site if birth.mask else None,
        inputs=search.inputs_at(birth.mark.site),
        inputs_are_later=search.inputs_are_later,
        caveat=None if certain else THROUGH_EAGER_CODE,
        replays=search.replays,
    )


def _made_eagerly(site: Site) -> bool:
    """An Inf from the model's eager code may be a mask, or as well the log of 0."""
    link = site.run.links.get(site.run.program.signature.arguments.get(site.node, -1))
    is_resumed = site.run.program.resumed_at is not None
    return link is not None and (link.grad_fn is not None or (is_resumed and not link.from_caller))


class _Search:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.replays: dict[Record, Replay] = {}
        self.inputs_are_later = False

    def replay_of(self, run: Record) -> Replay:
        if run not in self.replays:
            self.replays[run] = replay(run, self.replay_of(run.forward) if run.forward else None)
        return self.replays[run]

    def mark_at(self, site: Site) -> Mark | None:
        readings = [value for p, value in site.run.probed() if p.node == site.node.name]
        if site.run.kept is None and readings and all(map(math.isfinite, readings)):
            return None
        return self.replay_of(site.run).marks.get(site.node)

    def cross(self, lead: Lead) -> list[Lead]:
        """From a value that an operator has read to its writers, in this run or in another."""
        if isinstance(lead.mark.site, Read):
            if found := writers(lead):
                return found
            raise NotReplayable("a kernel has changed one of its operands without saying so")
        run, node = lead.mark.site
        signature = run.program.signature
        if node in signature.tangents:
            # Eager code between two graphs, or an eager loss, may have passed the value on.
            return self._leads(lead, links.consumers(self.entry, run, node)) or self._leads(
                lead, links.results_behind(self.entry, run, node), through_a_loss=True
            )
        if node.op == "placeholder" and (saved := links.in_forward(run, node)):
            return self._leads(lead, [Hop(saved, True)])
        if node in signature.arguments:
            return self._leads(lead, links.producers(run, signature.arguments[node]))
        return []

    def _leads(self, lead: Lead, hops: list[Hop], through_a_loss: bool = False) -> list[Lead]:
        leads = []
        here = lead.mark.codes
        relevant = here if lead.where is None else here * lead.where
        for site, direct in hops:
            if site.run.kept is None and not direct and not site.run.is_unusual():
                continue
            mark = self.mark_at(site)
            if mark is None:
                continue
            aligned = mark.codes.shape == here.shape and mark.codes.device == here.device
            if direct and aligned and not through_a_loss:
                where = relevant > 0
                if (mark.codes * where).any():
                    leads.append(Lead(mark, where))
                continue
            overlaps = not aligned or bool((mark.codes * relevant).any())
            if through_a_loss:
                leads.append(Lead(mark, None, certain=overlaps and direct))
            elif mark.codes.max() <= here.max():
                # Eager code may as well have dropped an Inf, as tanh does, and made its own fault.
                # It may also have made NaNs in more elements than those that it was given.
                has_more = aligned and bool((relevant > mark.codes).any())
                is_alike = direct or (bool(mark.codes.max() == marks.NAN) and not has_more)
                leads.append(Lead(mark, None, certain=overlaps and is_alike))
        return leads

    def inputs_at(self, site: Site) -> list[tuple[str, torch.Tensor]]:
        if site.node.op in ("placeholder", "get_attr"):
            run, pieces, wanted = site.run, [site.node], [site.node]
        else:
            run, pieces = places.forward_operator(site)
            wanted = places.inputs_of(pieces)
        self.inputs_are_later = depends_on_updates(run, wanted)
        values = self.replay_of(run).values_of(wanted)
        named: list[tuple[Node, torch.Tensor]] = list(zip(wanted, values, strict=True))
        return [
            (places.value_name(Site(run, node), pieces[0]), value)
            for node, value in named
            if isinstance(value, torch.Tensor)
        ]
