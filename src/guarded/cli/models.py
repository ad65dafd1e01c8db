"""Find the model that an optimizer trains, and how the ranks share it. A script tells neither."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import GraphModule

from guarded.blame.names import register
from guarded.cli.remarks import remark
from guarded.compiler import frames, parallel
from guarded.optim import layouts
from guarded.optim.settings import as_one

RANKS = {
    "copies": "every rank trains a copy of one model",
    "parts": "the ranks hold different parts of one model",
    "alone": "each rank trains a model of its own",
}

_MOST_WEIGHTS = 2**22  # elements


class ScriptModules:
    """The modules that the script has made, for as long as it holds them."""

    def __init__(self) -> None:
        self._made = weakref.WeakValueDictionary[int, nn.Module]()  # by id, oldest first

    def add(self, module: nn.Module) -> None:
        if not isinstance(module, GraphModule):  # the compiler's graphs are modules too
            self._made[id(module)] = module

    def all(self) -> list[nn.Module]:
        return list(self._made.values())

    def model_of(self, parameters: Sequence[Tensor]) -> nn.Module | None:
        """The largest module that holds each of them, and several such modules as one."""
        roots = sorted(self._roots(), key=lambda root: len(list(root.parameters())))
        homes = {id(parameter): root for root in roots for parameter in root.parameters()}
        found = (homes[id(parameter)] for parameter in parameters if id(parameter) in homes)
        models = list({id(model): model for model in found}.values())
        for model in reversed(models):
            register(model)
        whole = as_one(models)
        if len(models) > 1:
            del self._made[id(whole)]  # the script has not made this one
        return whole

    def with_state(self) -> tuple[nn.Module, ...]:
        """Those that may keep state beside the model, as a loss does with a moving centre.

        An optimizer keeps them alive, so of a large model only the small parts are given.
        """
        found, left = [], self._roots()
        while left:
            module = left.pop()
            weights = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
            if sum(weight.numel() for weight in weights) > _MOST_WEIGHTS:
                left += module.children()
            elif any(map(_keeps_a_tensor, module.modules())):
                found.append(module)
        return tuple(found)

    def copies_of(self, parameters: Sequence[Tensor], trained: set[int]) -> list[nn.Module]:
        """Those with the names and shapes of their model and no id in `trained`, as an EMA."""
        ids, roots = set(map(id, parameters)), set(map(id, self._roots()))
        held = [(module, set(map(id, module.parameters()))) for module in self.all()]
        models = (m for m, its in held if (ids & its if id(m) in roots else ids <= its))
        outlines = {outline for model in models if (outline := _outline(model))}
        return [m for m, its in held if trained.isdisjoint(its) and _outline(m) in outlines]

    def sharing_of(self, parameters: Sequence[Tensor], ranks: str | None) -> dict[str, Any]:
        """The arguments that `protect` needs for these parameters. `ranks` is a key of RANKS."""
        parallel.note_ddps(self.all())
        try:
            layouts.find_layout(parameters, None)
        except ValueError:  # neither DDP nor a mesh spans the world
            if ranks is None:
                ranks = self._likely_ranks(parameters)
                remark(f"assuming that {RANKS[ranks]}; if that is wrong, pass --ranks")
        else:
            return {}
        if ranks == "alone":
            alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
            return {"process_group": alone}
        return {"process_group": dist.group.WORLD, "replicated": ranks == "copies"}

    def _likely_ranks(self, parameters: Sequence[Tensor]) -> str:
        if _is_distributed(parameters):
            return "parts"
        # Beside a distributed model, such as a linear probe that only one rank trains.
        every = [parameter for root in self._roots() for parameter in root.parameters()]
        return "alone" if _is_distributed(every) else "copies"

    def _roots(self) -> list[nn.Module]:
        modules = self.all()
        inner = {id(child) for module in modules for child in module.children()}
        return [frames.uncompiled(module) for module in modules if id(module) not in inner]


def _outline(module: nn.Module) -> tuple[tuple[str, Sequence[int]], ...]:
    named = module.named_parameters()
    return tuple((name, () if nn.parameter.is_lazy(p) else p.shape) for name, p in named)


def _keeps_a_tensor(module: nn.Module) -> bool:
    values = (*module.buffers(recurse=False), *vars(module).values())
    return any(isinstance(value, Tensor) for value in values)


def _is_distributed(parameters: Sequence[Tensor]) -> bool:
    return layouts.is_sharded(parameters) or any(parallel.ddps_of(parameters))
