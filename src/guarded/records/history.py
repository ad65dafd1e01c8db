"""What earlier steps have shown about a model. Models may share a graph, but never this."""

import weakref
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

# A scaler halves its scale on each bad step. This many take the usual 65536 far below 1.
PATIENCE = 30

# Where gradients are zeroed in place, steps cannot be told from the micro-batches within one.
_MICRO_BATCHES = 32

_harmless = WeakIdKeyDictionary()  # by model, then by program
_overflows = WeakIdKeyDictionary()  # by model: steps and backward passes in a row left to a scaler

optimized = WeakIdKeyDictionary()  # the weights that an optimizer has been seen to step
version = 0  # rises whenever `harmless` would answer differently
has_overflows = False


def harmless(model: Any, program: Any) -> frozenset[int]:
    """The probes that have fired on healthy steps, as they do on a mask of -inf."""
    return _harmless.get(model, {}).get(program, frozenset())  # type: ignore[no-any-return]


def learn_harmless(model: Any, program: Any, fired: list[int]) -> None:
    global version
    if not (known := harmless(model, program)).issuperset(fired):
        _harmless.setdefault(model, weakref.WeakKeyDictionary())[program] = known.union(fired)
        version += 1


def may_be_cured(models: list[Any], accumulates: bool) -> bool:
    """Count one more overflowing backward, and say whether a loss scaler still has a chance."""
    global has_overflows
    steps, passes = max(_overflows.get(model, (0, 0)) for model in models)
    steps, passes = steps + (not accumulates), passes + 1
    hopeful: bool = steps <= PATIENCE and passes <= _MICRO_BATCHES * PATIENCE
    _overflows.update((model, (steps, passes) if hopeful else (0, 0)) for model in models)
    has_overflows = True
    return hopeful


def cured(models: list[Any]) -> None:
    global has_overflows
    for model in models:
        _overflows.pop(model, None)
    has_overflows = bool(_overflows)


def forget() -> None:
    global version, has_overflows
    _harmless.clear()
    _overflows.clear()
    version, has_overflows = version + 1, False
