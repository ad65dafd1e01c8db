"""Find the model that an optimizer trains, and how the ranks share it. A script tells neither."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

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

_homes = WeakIdKeyDictionary()  # by parameter: the largest module that holds it, or None


def model_of(parameters: Sequence[Tensor]) -> nn.Module | None:
    parameters = [parameter for parameter in parameters if isinstance(parameter, nn.Parameter)]
    if any(parameter not in _homes for parameter in parameters):
        _find_homes()
    homes = (_homes.setdefault(parameter, None) for parameter in parameters)
    models = list({id(model): model for home in homes if home and (model := home())}.values())
    for model in reversed(models):
        register(model)
    return as_one(models)


def others_with_state() -> tuple[nn.Module, ...]:
    """The modules that may keep state beside the model, as a loss does with a moving centre.

    An optimizer holds on to them, so of a large model that the script may drop only parts come.
    """
    # The compiler's graphs are modules too.
    found, left = [], [root for root in _roots() if not isinstance(root, GraphModule)]
    while left:
        module = left.pop()
        weights = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
        if sum(weight.numel() for weight in weights) > _MOST_WEIGHTS:
            left += module.children()
        elif any(map(_keeps_a_tensor, module.modules())):
            found.append(module)
    return tuple(found)


def _keeps_a_tensor(module: nn.Module) -> bool:
    values = (*module.buffers(recurse=False), *vars(module).values())
    return any(isinstance(value, Tensor) for value in values)


def _roots() -> list[nn.Module]:
    modules = [module for module in parallel.live(nn.Module) if hasattr(module, "training")]
    inner = {id(child) for module in modules for child in module.children()}
    roots = (frames.uncompiled(module) for module in modules if id(module) not in inner)
    return list(roots)


def _find_homes() -> None:
    for root in sorted(_roots(), key=lambda root: len(list(root.parameters()))):
        for parameter in root.parameters():
            _homes[parameter] = weakref.ref(root)


def sharing_of(parameters: Sequence[Tensor], ranks: str | None) -> dict[str, Any]:
    """The arguments that `protect` needs for these parameters. `ranks` is a key of RANKS."""
    try:
        layouts.find_layout(parameters, None)
    except ValueError:  # neither DDP nor a mesh spans the world
        if ranks is None:
            ranks = _guess(parameters)
            remark(f"assuming that {RANKS[ranks]}; if that is wrong, pass --ranks")
    else:
        return {}
    if ranks == "alone":
        return {"process_group": dist.new_group([dist.get_rank()], use_local_synchronization=True)}
    return {"process_group": dist.group.WORLD, "replicated": ranks == "copies"}


def _guess(parameters: Sequence[Tensor]) -> str:
    if layouts.is_sharded(parameters) or any(parallel.replica_groups(parameters)):
        return "parts"
    # Beside a distributed model, such as a linear probe that only one rank trains.
    others = list(_homes)
    is_aside = layouts.is_sharded(others) or parallel.live(nn.parallel.DistributedDataParallel)
    return "alone" if is_aside else "copies"
