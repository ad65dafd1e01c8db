"""Which modules have run inside guarded graphs, and which have not.

A graph is looked at once for each module that it serves. Eager code tells us nothing, so a module
counts as eager if its model was called, no graph holds it, and nothing shows that it was left out.
"""

import collections
import dataclasses
import warnings
import weakref
from collections.abc import Iterator

from torch import nn

from guarded.blame import names, places
from guarded.compiler import frames, targets
from guarded.fault import short_path
from guarded.records.record import Record

_MOST_MODELS, _MOST_SHOWN = 64, 4
_FEW = 3  # eager layers that are no cause for a warning, such as an embedding, a norm and a head

_DISABLED = "torch.compiler.disable is on its forward; take that off to have it probed"
CHECKPOINTED = (
    "it is inside a gradient checkpoint that torch.compile could not trace; compile the function "
    "that is checkpointed, as GuardedTrainer does"
)
_AT_A_BREAK = (
    "torch.compile left it out at a graph break; TORCH_LOGS=graph_breaks shows what to remove"
)
_NOT_COMPILED = "it is outside the compiled modules; compile it too, or the whole model"

Module = weakref.ref[nn.Module]


@dataclasses.dataclass(frozen=True)
class Coverage:
    """What `coverage` returns. Names are those of `named_modules()`; the model itself is `""`."""

    probed: tuple[str, ...]
    eager: tuple[str, ...]
    _reasons: tuple[str, ...] = dataclasses.field(repr=False, default=())

    def __str__(self) -> str:
        if not (self.probed or self.eager or self._reasons):
            return "no module has run in a guarded graph"
        counts = f"{_counted(len(self.probed))} ran probed, and {len(self.eager)} eagerly"
        return "\n  ".join([counts, *self._reasons])


@dataclasses.dataclass(eq=False)
class _Tally:
    """What is known of one model, or of the functions that are called with none in sight."""

    model: Module | None
    probed: set[str] = dataclasses.field(default_factory=set)
    weights: set[int] = dataclasses.field(default_factory=set)  # ids of those in graphs
    unused: set[str] = dataclasses.field(default_factory=set)  # a backward left them no gradient
    breaks: dict[str, None] = dataclasses.field(default_factory=dict)
    has_eager_code: bool = False
    is_compiled_whole: bool = False
    no_graph: str | None = None  # why a call of it ran none
    warned: bool = False

    def modules(self) -> dict[str, nn.Module]:
        model = None if self.model is None else self.model()
        return {} if model is None else {names.plain(n): m for n, m in model.named_modules()}

    def sort(self) -> Iterator[tuple[str, str | None]]:
        """Each module that has run, with the reason if it ran eagerly."""
        modules = self.modules()
        around = {parent for name in self.probed for parent in _parents(name)}
        is_probed = dict.fromkeys(self.probed, True)
        yield from ((name, None) for name in sorted(self.probed - modules.keys()))
        for name, module in modules.items():
            if type(module).forward is nn.Module.forward and "forward" not in vars(module):
                continue  # a container
            parent = next((p for p in _parents(name) if p in is_probed), None)
            if name not in is_probed:
                # A module such as Identity leaves no operator in the graph that it runs in.
                is_bare = next(module.parameters(), None) is None
                is_inside = is_bare and parent is not None and is_probed[parent]
                is_probed[name] = is_inside and not targets.is_disabled(module)
            if is_probed[name]:
                yield name, None
            is_unused = not self.unused.isdisjoint([name, *_parents(name)])
            if self.no_graph is not None:
                yield name, self.no_graph
            elif self.has_eager_code and not (is_probed[name] or name in around or is_unused):
                yield name, self._reason([modules[n] for n in (name, *_parents(name))])

    def _reason(self, outwards: list[nn.Module]) -> str:
        if any(map(targets.is_disabled, outwards)):
            return _DISABLED
        if not self.is_compiled_whole:
            return _NOT_COMPILED
        flags = (m.training and getattr(m, "gradient_checkpointing", None) for m in outwards)
        return CHECKPOINTED if frames.has_left_out_a_checkpoint() and any(flags) else _AT_A_BREAK


class Census:
    """What is known of the coverage of all models."""

    def __init__(self) -> None:
        # By the id of a call's `root`: the weights that torch.compile left out of a whole model.
        self.eager_weights: dict[int, list[weakref.ref[nn.Parameter]]] = {}
        self.unreviewed: list[_Tally] = []
        self._tallies: collections.deque[_Tally] = collections.deque(maxlen=_MOST_MODELS)

    def of_all(self) -> Coverage:
        """Of the models that are alive. If none is, of those that have run."""
        alive = [tally for tally in self._tallies if tally.model is None or tally.model()]
        return _coverage_of(alive or list(self._tallies))

    def of(self, model: nn.Module) -> Coverage:
        return _coverage_of([self._tally_of(model)])

    def note(self, run: Record) -> None:
        """A graph is about to run for a module that it has not served before."""
        if run.call.recomputes:
            return
        program, (caller, _) = run.program, names.caller_name(run)
        module = names.module_at(run.module)
        held = {id(module) if module is not None else 0, *map(id, run.state)}
        holders = (m for m in names.roots(run) if not held.isdisjoint(map(id, _contents(m))))
        tally = self._tally_of(model := next(holders, None))
        found = names.modules_in(run)
        # The graph holds the caller's own forward, unless it is of a function that this calls.
        sources = (names.path_of(argument.source)[0] for argument in program.arguments)
        if caller is not None and (not found or {"self", "fn"}.intersection(sources)):
            found.add(caller)
        tally.probed |= found
        tally.weights.update(id(value) for value in run.state if isinstance(value, nn.Parameter))
        stopped = places.innermost(program.graph_break) or program.resumed_at
        if stopped is not None:
            tally.breaks[f"{short_path(stopped[0])}:{stopped[1]}"] = None
        if run.call.frame is not None and model is not None:
            compiled = targets.module_behind(frames.call_in(run.call.frame)[0])
            tally.is_compiled_whole |= compiled is None or frames.uncompiled(compiled) is model
        tally.has_eager_code |= stopped is not None or "" not in found
        if tally.has_eager_code and tally not in self.unreviewed:
            self.unreviewed.append(tally)

    def note_no_graph(self, model: nn.Module | None, reason: str) -> None:
        tally = self._tally_of(model)
        tally.no_graph, tally.warned = reason, True

    def was_probed(self, model: nn.Module) -> bool:
        return bool(self._tally_of(frames.uncompiled(model)).probed)

    @frames.never_traced
    def review(self, after_backward: bool = False) -> None:
        """After a whole step of a model with eager code, warn if most layers were left out."""
        while self.unreviewed:
            tally = self.unreviewed.pop()
            modules = tally.modules()
            layers = {name for name, m in modules.items() if list(m.parameters(recurse=False))}
            weights = list(modules[""].parameters()) if modules else []
            if after_backward and any(weight.grad is not None for weight in weights):
                tally.unused = {name for name, module in modules.items() if _was_left_out(module)}
            if tally.is_compiled_whole and tally.model is not None and modules:
                left_out = [weight for weight in weights if id(weight) not in tally.weights]
                self.eager_weights[id(tally.model)] = list(map(weakref.ref, left_out))
            elif modules and targets.is_compiled(modules[""]) and not after_backward:
                continue  # only a part has been called so far, as `generate()` calls an encoder
            seen = _coverage_of([tally])
            eager = len(layers.intersection(seen.eager))
            if eager > max(_FEW, len(layers.intersection(seen.probed))) and not tally.warned:
                tally.warned = True
                message = f"guarded: most of {type(modules['']).__name__} is not probed: {seen}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _tally_of(self, model: nn.Module | None) -> _Tally:
        reference = None if model is None else weakref.ref(model)
        if (tally := next((t for t in self._tallies if t.model is reference), None)) is None:
            self._tallies.append(tally := _Tally(reference))
        return tally


def _coverage_of(tallies: list[_Tally]) -> Coverage:
    by_reason: dict[str | None, dict[str, None]] = collections.defaultdict(dict)
    for tally in tallies:
        if tally.no_graph is not None:
            by_reason[tally.no_graph] |= {}
        for name, reason in tally.sort():
            by_reason[reason][name] = None
    probed = by_reason.pop(None, {})
    eager = dict.fromkeys(name for found in by_reason.values() for name in found)
    rows = [f"{_outermost(found)}: {reason}" for reason, found in by_reason.items()]
    if breaks := [place for tally in tallies for place in tally.breaks]:
        rows.append(f"the code at these graph breaks runs eagerly: {_listed(breaks)}")
    return Coverage(tuple(probed), tuple(eager), tuple(rows))


def _was_left_out(module: nn.Module) -> bool:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return bool(trained) and all(parameter.grad is None for parameter in trained)


def _contents(model: nn.Module) -> list[object]:
    return [*model.modules(), *model.parameters(), *model.buffers()]


def _parents(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _outermost(found: dict[str, None]) -> str:
    tops = [name for name in found if found.keys().isdisjoint(_parents(name))]
    return _listed([name or "the whole model" for name in tops]) or "a function"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else ""
    return ", ".join(items[:_MOST_SHOWN]) + more


def _counted(count: int) -> str:
    return "1 module" if count == 1 else f"{count} modules"
