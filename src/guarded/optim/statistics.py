"""The hooks that models saved whole by release 0.1.0 refer to by these names. They do nothing."""

from typing import Any

from torch import Tensor, nn

from guarded.compiler import private


def _before_forward(layer, args: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    """TorchScript takes a hook only in this form."""


def _after_load(layer: nn.Module, keys: Any) -> None:
    pass


def remove_hooks(model: nn.Module) -> None:
    """So that the model holds nothing of ours when it is saved again."""
    for module in model.modules():
        for hooks in (private.forward_pre_hooks_of(module), private.load_hooks_of(module)):
            for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
                del hooks[key]


def _is_ours(hook: object) -> bool:
    return hook is _before_forward or hook is _after_load
