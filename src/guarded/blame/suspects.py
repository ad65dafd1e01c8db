"""Blame from the probes alone: a short list of the places that the readings leave open."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from guarded.blame import links, places
from guarded.blame.links import Site
from guarded.blame.marks import FINITE, INF, NAN, codes_of, entering
from guarded.blame.origin import Origin
from guarded.passes.operators import (
    Form,
    Passes,
    Risk,
    name_of,
    operands,
    public_name,
    risk_of,
    rule_for,
    rule_of,
)
from guarded.passes.plan import Role, left_operand
from guarded.passes.uninitialised import is_fill
from guarded.passes.values import dtype_of, is_floating
from guarded.records.entry import Entry
from guarded.records.record import Record

_SHORT_LIST = 3  # unlikely places only fill the list up to this length
_CARRIERS = (Form.VIEW, Form.MOVE)
_KEEP_MASKS = ("add", "sub", "neg", "log_softmax", "convert_element_type", "to_copy")


def writes_inf(node: Node) -> bool:
    return any(isinstance(arg, float) and math.isinf(arg) for arg in node.args)


def _is_tame(node: Node) -> bool:
    """Whether a node only shifts or shrinks by a constant, or widens a type."""
    name, number = name_of(node.target), node.args[1] if len(node.args) > 1 else None
    if public_name(name) == "to":
        return dtype_of(node) in (torch.float64, torch.float32) and (
            dtype_of(node.all_input_nodes[0]) is not torch.float64
        )
    if not isinstance(number, int | float) or not math.isfinite(number):
        return False
    shrinks = {"mul": 0 < abs(number) <= 1, "div": abs(number) >= 1}
    return shrinks.get(name, name in ("add", "sub", "rsub"))


def _is_bad_now(site: Site, code: int, trust_weights: bool) -> bool:
    """Whether an argument that no probe has read is still there, and is non-finite."""
    run, node = site
    index = run.program.signature.arguments.get(node)
    if index is None or index >= len(run.state):
        return False
    value = run.state[index]
    if index in run.links:
        if links.producers(run, index):
            return False
        value = run.links[index].tensor()
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return False
    if not value.untyped_storage().nbytes() or (codes := codes_of(value)) is None:
        return False
    if isinstance(value, torch.nn.Parameter):
        return trust_weights
    if any(updated == index for updated, _ in run.program.signature.updates):
        # The run has written it since. If only updates fired, a NaN was in it before the run.
        alone = all(run.program.probes[i].role is Role.UPDATE for i in run.fired())
        return alone and code == NAN and any(p.role is not Role.UPDATE for p in run.program.probes)
    return not entering(value, codes, site).only_negative or int(codes.max()) == NAN == code


class _Facts:
    """What one run's readings say of each of its nodes."""

    def __init__(self, run: Record) -> None:
        self.seen: dict[Node, int] = {}  # the code that its probe showed
        self.harmless: set[Node] = set()
        self.at_most: dict[Node, int] = {}  # the worst code that it can have held
        self.clean_columns: set[Node] = set()
        self.masked: set[Node] = set()  # it may hold an Inf that was written on purpose
        for index, (probe, value) in enumerate(run.probed()):
            node = run.program.nodes[probe.node]
            code = FINITE if math.isfinite(value) else NAN if math.isnan(value) else INF
            if code != FINITE:
                self.seen[node] = code
                self.harmless.update([node] if index in run.harmless else [])
            if probe.role is not Role.COLUMN:
                self._limit(node, code)
            elif code == FINITE and (operand := left_operand(node)) is not None:
                self.clean_columns.add(node)
                if name_of(node.target) != "convolution" or node.args[-1] == 1:  # one group
                    self._limit(operand, FINITE)
        for node in reversed(run.program.gm.graph.nodes):
            limit = self.at_most.get(node, NAN)
            if limit == NAN:
                continue
            if places.is_part(node):  # the other results of its operator may differ
                source = node.all_input_nodes[0]
                if rule_of(source).form is Form.REDUCTION:
                    self._limit(source, limit)
                continue
            for operand, passes in operands(node):
                if passes is not Passes.NOTHING:
                    self._limit(operand, limit if passes is Passes.BOTH else INF)
        for node in run.program.gm.graph.nodes:
            carries = rule_of(node).form in _CARRIERS or name_of(node.target) in _KEEP_MASKS
            inherits = carries and not self.masked.isdisjoint(node.all_input_nodes)
            holds = inherits or node in self.harmless or writes_inf(node)
            if holds and self.at_most.get(node) != FINITE:
                self.masked.add(node)

    def _limit(self, node: Node, code: int) -> None:
        self.at_most[node] = min(code, self.at_most.get(node, NAN))


@dataclasses.dataclass
class _Region:
    """The nodes between a fired probe and the probes before it, nearest first."""

    code: int
    sites: list[Site]
    earlier: dict[Site, bool]  # fired probes that lead here, and whether they must have


def likely_origin(entry: Entry, sink: Site, caveat: str, trust_weights: bool) -> Origin:
    search = _Walk(entry)
    regions = [search.explore(sink)]
    also: list[list[Site]] = [[]]  # by region: later suspects, if the link to it is not certain
    while (step := search.next_back(regions[-1])) is not None:
        site, certain = step
        also.append(also[-1] if certain else [*search.likely(regions[-1]), *also[-1]])
        regions.append(search.explore(site))
    if regions[-1].code == INF and search.is_mask(regions[-1]):
        while len(regions) > 1 and regions[-1].code == INF:
            regions.pop()
    region = regions[-1]
    sites = search.ranked(region, also[len(regions) - 1], trust_weights)
    path = [sites[0], *(r.sites[0] for r in reversed(regions))]
    return Origin(sites, "nan" if region.code == NAN else "inf", path=path, caveat=caveat)


class _Walk:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._facts: dict[Record, _Facts] = {}

    def facts(self, run: Record) -> _Facts:
        if run not in self._facts:
            self._facts[run] = _Facts(run)
        return self._facts[run]

    def seen(self, site: Site) -> int:
        return self.facts(site.run).seen.get(site.node, FINITE)

    def explore(self, start: Site) -> _Region:
        region = _Region(self.seen(start), [start], {})
        passing = {start: Passes.BOTH}
        for site in region.sites:
            for source, passes in self._sources(site):
                passes = min(passes, passing[site])
                limit = self.facts(source.run).at_most.get(source.node, NAN)
                if code := self.seen(source):
                    certain = passes is Passes.BOTH or (passes is Passes.NAN and code == NAN)
                    if code <= region.code:
                        region.earlier[source] = certain or region.earlier.get(source, False)
                elif limit != FINITE and source not in passing and is_floating(source.node):
                    passing[source] = passes
                    region.sites.append(source)
        return region

    def next_back(self, region: _Region) -> tuple[Site, bool] | None:
        def merit(site: Site) -> tuple[bool, int, bool]:
            return not self._is_harmless(site), self.seen(site), region.earlier[site]

        best = max(region.earlier, key=merit, default=None)
        if best is None or (self._is_harmless(best) and self.likely(region)):
            return None
        return best, region.earlier[best]

    def is_mask(self, region: _Region) -> bool:
        """Whether an Inf written on purpose is the best account of a region."""
        if any(
            risk_of(node) is Risk.DOMAIN for _, node in region.sites if node.op != "placeholder"
        ):
            return False
        return any(self._is_harmless(site) or writes_inf(site.node) for site in region.sites)

    def likely(self, region: _Region) -> list[Site]:
        scored = [(self._risk(site, region), site) for site in region.sites]
        return [site for risk, site in sorted(scored, key=lambda s: -s[0]) if risk >= Risk.MASK]

    def ranked(self, region: _Region, also: list[Site], trust_weights: bool) -> list[Site]:
        start = region.sites[0]
        stored = (site for site in region.sites if _is_bad_now(site, region.code, trust_weights))
        if start.node in start.run.program.signature.tangents:
            # An eager loss made it, unless the forward did where no probe looks.
            likely = self.likely(region)
            ahead = [site for site in likely if self._risk(site, region) is Risk.DOMAIN]
            return places.distinct([*itertools.islice(stored, 1), *ahead, start, *likely])
        if start.node.op in ("placeholder", "get_attr"):
            return [start]
        eager = (site for site in region.sites if self._comes_from_eager_code(site))
        chosen = [*itertools.islice(stored, 1), *self.likely(region), *also]
        chosen = places.distinct(chosen or itertools.islice(eager, 1))
        unlikely = [site for site in region.sites if self._risk(site, region) is Risk.OVERFLOW]
        unlikely.sort(key=self._calmness)
        return places.distinct([*chosen, *unlikely])[: max(_SHORT_LIST, len(chosen))] or [start]

    def _calmness(self, site: Site) -> int:
        """Lowest for the operators that grow their values most, and so overflow first."""
        node = site.node
        if rule_of(node).form is Form.PRODUCT:
            return 1 if node in self.facts(site.run).clean_columns else 0
        return 2 if name_of(node.target) in ("add", "sub", "sum", "mean") else 0

    def _comes_from_eager_code(self, site: Site) -> bool:
        run, node = site
        if node in run.program.signature.tangents:
            return not any(hop.direct for hop in links.consumers(self.entry, run, node))
        index = run.program.signature.arguments.get(node, -1)
        return index in run.links and not any(hop.direct for hop in links.producers(run, index))

    def _risk(self, site: Site, region: _Region) -> Risk:
        node = site.node
        if not node.op.startswith("call_") or places.is_part(node) or links.in_forward(*site):
            return Risk.NONE
        risk, original = risk_of(node), node.meta.get("original_aten")
        if is_fill(node):
            return Risk.DOMAIN
        if original is not None and rule_for(original).risk is Risk.MASK:
            risk = Risk.MASK
        facts, name = self.facts(site.run), name_of(node.target)
        meets_mask = not facts.masked.isdisjoint(node.all_input_nodes)
        if risk is Risk.MASK and region.code != NAN and not meets_mask:
            return Risk.OVERFLOW
        if risk is not Risk.OVERFLOW:
            return risk
        if name == "mul" and (meets_mask or writes_inf(node)) and region.code == NAN:
            return Risk.DOMAIN  # Inf times 0
        grows = rule_of(node).form is Form.PRODUCT and node not in facts.clean_columns
        if dtype_of(node) is torch.float16 and (grows or public_name(name) == "to"):
            return Risk.MASK
        return Risk.NONE if _is_tame(node) else risk

    def _is_harmless(self, site: Site) -> bool:
        return site.node in self.facts(site.run).harmless

    def _sources(self, site: Site) -> Iterator[tuple[Site, Passes]]:
        run, node = site
        signature = run.program.signature
        hops = []
        if (forward := links.in_forward(run, node)) is not None:
            yield forward, Passes.BOTH
        elif node in signature.tangents:
            hops = links.consumers(self.entry, run, node)
            for hop in links.results_behind(self.entry, run, node):
                yield hop.site, Passes.NOTHING
        elif node in signature.arguments:
            hops = links.producers(run, signature.arguments[node])
        else:
            for operand, passes in operands(node):
                yield Site(run, operand), Passes.BOTH if places.is_part(node) else passes
        for source, direct in hops:
            yield source, Passes.BOTH if direct else Passes.NOTHING
