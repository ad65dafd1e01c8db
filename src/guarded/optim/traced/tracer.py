"""Rehearse an optimizer's step, and run what it would do as compiled code."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.compiler import private, updating
from guarded.devices import LAZY_DEVICES
from guarded.optim import sharing
from guarded.optim.traced import kernels
from guarded.optim.traced.kernels import Kernel
from guarded.optim.traced.operators import Untraceable
from guarded.optim.traced.python_state import PythonState
from guarded.optim.traced.recipes import GRADIENT, Recipe
from guarded.optim.traced.rehearsal import Rehearsal, Trace, Tree, Weight
from guarded.passes.readings import stored
from guarded.runtime import capture

_SPARE_SHAPES = 4
_PLAIN = {Tensor, nn.Parameter}
_COUNTS = ("step", "mu_product", "eta", "mu")  # in the state of torch's optimizers
_BRANCH_ON_COUNTS = ("ASGD", "RAdam", "Rprop")  # unless capturable=True


# Each kernel, with a row of hyperparameters and the tensors of the weights that have it.
Work = list[tuple[Kernel, tuple[Any, ...], list[list[Tensor]]]]


class StepTracer:
    def __init__(self, optimizer: Optimizer, kind: str | None) -> None:
        """`kind` names the optimizer of torch whose step it has, if any."""
        self._optimizer, self._kind = optimizer, kind
        self._trees: dict[tuple[Any, ...], Tree] = {}
        self._kernels: dict[Trace, Kernel] = {}
        self._shapes = 0  # how many of those were compiled for one shape alone
        self._rows: dict[torch.device, tuple[list[Any], list[Tensor]]] = {}

    def rehearse(self, captured: bool) -> Work:
        """Changes nothing, even if it raises. Then only the optimizer itself can take the step."""
        found: dict[tuple[int, tuple[Any, ...]], tuple[Any, ...]] = {}
        addresses = []
        for weight, lead in (traced := self._traced_weights()):
            tensors, numbers = weight.tensors, tuple(lead.numbers)
            if not lead.is_written_openly:
                tensors = [tensors[0].data, *tensors[1:]]
            if not _PLAIN.issuperset(map(type, tensors)):
                tensors = _shards(tensors, lead.trace.recipe)
            if (kernel := self._kernels.get(lead.trace)) is None:
                if captured:
                    raise Untraceable("it has not been compiled for these weights and options yet")
                kernel = self._kernels[lead.trace] = self._compile(lead.trace.recipe)
                self._shapes += not kernel.is_flat
                if self._shapes > _SPARE_SHAPES + 2 * len(traced):
                    raise Untraceable("the shapes of its weights keep changing")
            if self._kind is None and _share_memory(tensors):
                raise Untraceable("its state lies in the memory of a weight or a gradient")
            if kernel.width > 1 and tensors[0].numel():
                addresses.append(tensors[0].data_ptr())
            found.setdefault((id(kernel), numbers), (kernel, numbers, []))[2].append(tensors)
        if len(set(addresses)) < len(addresses):
            raise Untraceable("two of its weights lie in the same memory")
        return list(found.values())

    def launch(self, work: Work, skip: Tensor, divisor: Tensor | None, captured: bool) -> None:
        skip = skip != 0
        factor = torch.ones_like(skip) if divisor is None else divisor.reciprocal().reshape(())
        for device in {kernel.recipe.device for kernel, *_ in work}:
            here = [part for part in work if part[0].recipe.device == device]
            controls = skip.to(device), factor.to(device, torch.float64)
            rows = self._on_device([numbers for _, numbers, _ in here], device, captured)
            for (kernel, _, weights), row in zip(here, rows, strict=True):
                kernel.launch((*controls, row), weights)
            if captured:
                capture.hold_forever(rows, [w[GRADIENT + 1 :] for *_, some in here for w in some])

    def _compile(self, recipe: Recipe) -> Kernel:
        # None of torch's steps has a compensated sum, which lives on its rounding errors.
        if recipe.is_narrow and self._kind is None and not updating.ROUNDS_INTERMEDIATES:
            raise Untraceable("before torch 2.13, its half precision would be rounded otherwise")
        return kernels.kernel_for(recipe)

    def _on_device(self, rows: list[Any], device: torch.device, captured: bool) -> list[Tensor]:
        """All hyperparameters go in one copy, and in none if they are those of the last step."""
        rows = [[*row, *[0.0] * (kernels.padded(len(row)) - len(row))] for row in rows]
        numbers = [number for row in rows for number in row]
        tensors = {at: number for at, number in enumerate(numbers) if isinstance(number, Tensor)}
        numbers = [0.0 if at in tensors else float(number) for at, number in enumerate(numbers)]
        sizes = list(map(len, rows))
        known, parts = self._rows.get(device, (None, []))
        if not tensors and known == [numbers, sizes]:
            return parts
        if captured:  # a graph would copy from the host's memory in each replay
            fill = functools.partial(torch.full, (1,), dtype=torch.float64, device=device)
            table = torch.cat(list(map(fill, numbers)))
        else:
            table = sharing.constant(numbers, torch.float64, device)
        for at, tensor in tensors.items():
            table[at].copy_(tensor.reshape(()))
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        parts = [table[start:end] for start, end in ends]  # a lazy device has no `split`
        if not (tensors or captured):
            self._rows[device] = [numbers, sizes], parts
        return parts

    def _traced_weights(self) -> list[tuple[Weight, Weight]]:
        """Each weight that has a gradient, with the one whose trace holds for it."""
        optimizer, kind = self._optimizer, self._kind
        states = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        groups = [[p for p in g["params"] if p.grad is not None] for g in optimizer.param_groups]
        weights = {id(p): self._weight(p, states.get(id(p), {})) for some in groups for p in some}
        leads = {weight: weight for weight in weights.values()}
        is_as_built = type(optimizer).__module__.startswith("torch.optim.")
        if kind is not None:
            # torch's steps treat each weight alone, so one can stand for all of its form.
            if is_as_built and sum(map(len, groups)) == len(weights):
                groups = [
                    self._leads([weights[id(p)] for p in some], states, leads) for some in groups
                ]
            optimizer = self._twin(groups, states)
        elif any(vars(w.tensors[GRADIENT]) for w in leads if type(w.tensors[GRADIENT]) is Tensor):
            raise Untraceable("its gradients have attributes")
        rehearsal = Rehearsal(
            dict.fromkeys(leads.values()), kind is not None, kind in _BRANCH_ON_COUNTS
        )
        before = PythonState(optimizer, is_as_built)
        try:
            rehearsal.run(functools.partial(private.step_without_hooks, optimizer))
        finally:
            has_changed = before.put_back()
        if has_changed:
            raise Untraceable("it changes Python state, such as a counter")
        return list(leads.items())

    def _weight(self, parameter: Any, state: dict[str, Any]) -> Weight:
        device = parameter.device
        own = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.device == device}
        tensors = [parameter, parameter.grad, *own.values()]
        key = (device, tuple(own), *[(t.shape, t.stride(), t.dtype) for t in tensors])
        if (tree := self._trees.get(key)) is None:
            places = enumerate(own, GRADIENT + 1)
            counts = frozenset(at for at, name in places if self._kind and name in _COUNTS)
            tree = self._trees[key] = Tree(device, counts, *key[2:])
        return Weight(tensors, tree.root)

    def _leads(self, weights: list[Weight], states: Any, leads: dict[Weight, Weight]) -> list[Any]:
        by_form: dict[Any, Weight] = {}
        for weight in weights:
            tree = weight.trace.tree
            # All but Muon are elementwise.
            form = tree.flat_forms if tree.flat_forms and self._kind != "Muon" else tree
            keys = states.get(id(weight.tensors[0]), ())
            leads[weight] = by_form.setdefault((tree.device, form, *keys), weight)
        return [weight.tensors[0] for weight in by_form.values()]

    def _twin(self, parameters: list[list[Tensor]], states: dict[int, Any]) -> Any:
        """It has only what a step of torch's reads, and options that trace to plain arithmetic."""
        plain = {"foreach": False, "fused": False, "capturable": self._kind in _BRANCH_ON_COUNTS}
        pairs = zip(self._optimizer.param_groups, parameters, strict=True)
        groups = [{**group, **plain, "params": some} for group, some in pairs]
        for group in groups:
            if betas := group.get("betas"):  # Adam would copy a tensor to the device, and wait
                group["betas"] = [float(b) if getattr(b, "is_cpu", False) else b for b in betas]
        state = {p: states.get(id(p), {}) for some in parameters for p in some}
        return private.twin_of(self._optimizer, groups, {"state": state})


def _share_memory(tensors: list[Tensor]) -> bool:
    if tensors[0].device.type in LAZY_DEVICES:
        return False
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.numel()]
    return len(set(addresses)) < len(addresses)


def _shards(tensors: list[Any], recipe: Recipe) -> list[Tensor]:
    """The parts on this rank. Each can be updated alone if the step is elementwise."""
    if not all(type(tensor) in _PLAIN or hasattr(tensor, "placements") for tensor in tensors):
        raise Untraceable("it has tensors of a subclass")
    cuts = {getattr(tensor, "placements", ()) for tensor in tensors if tensor.dim()}
    placements = [place for tensor in tensors for place in getattr(tensor, "placements", ())]
    is_whole = all(place.is_replicate() for place in placements)
    if not is_whole and (
        len(cuts) > 1 or not recipe.is_flat or any(p.is_partial() for p in placements)
    ):
        raise Untraceable("it needs more of a sharded weight than each rank holds")
    parts = list(map(stored, tensors))
    if not all(tensor.is_contiguous() for tensor in (*tensors, *parts)):
        raise Untraceable("its shards are not contiguous")
    return parts
