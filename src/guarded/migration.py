"""Open the pickles of earlier releases. `tests/released/` holds some from each."""

import importlib
import importlib.util
import sys
import types
from typing import Any

from torch import Tensor, nn

from guarded.compiler import private
from guarded.options import Options

# A module that old pickles name, and the one that now holds the same names.
MOVED = {
    "guarded.optim.statistics": "guarded.migration",
    "guarded.watching.probing": "guarded.frontends.watching.probing",
}


def install() -> None:
    """A pickle imports `guarded` before any module in it, so the end of that import is in time."""
    for old, new in MOVED.items():
        _alias(old, importlib.import_module(new))
    Options.__getstate__ = _state_of_options  # type: ignore[assignment, method-assign]
    Options.__setstate__ = _restore_options  # type: ignore[attr-defined]


def _alias(name: str, module: types.ModuleType) -> None:
    """Python imports the package of a module first, so a package that is gone gets an empty one."""
    sys.modules[name] = module
    package = name.rpartition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        _alias(package, types.ModuleType(package))


def _state_of_options(options: Options) -> dict[str, Any]:
    return {**vars(options), "version": 2}


def _restore_options(options: Options, state: dict[str, Any]) -> None:
    """Before version 2, `rerun=True` was the default, and so was not asked for."""
    vars(options).update(state)
    if vars(options).pop("version", 1) == 1 and options.rerun:
        vars(options)["rerun"] = None


# Earlier releases put these two hooks on normalisation layers, and they were saved with the model.
def _before_forward(layer, args: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    """TorchScript takes a hook only with these annotations."""


def _after_load(layer: nn.Module, keys: Any) -> None:
    pass


def remove_old_hooks(model: nn.Module) -> None:
    """So that the model holds nothing of ours when it is saved again."""
    for module in model.modules():
        for hooks in (private.forward_pre_hooks_of(module), private.load_hooks_of(module)):
            for key, hook in list(hooks.items()):
                if hook is _before_forward or hook is _after_load:
                    del hooks[key]
