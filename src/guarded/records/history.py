"""What earlier steps have shown about each model. Models may share a graph, but never this."""

import collections
import weakref
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

# A scaler halves its scale on each bad step. This many take the usual 65536 far below 1.
PATIENCE = 30
# Where gradients are zeroed in place, steps cannot be told from the micro-batches within one.
_MICRO_BATCHES = 32


class History:
    def __init__(self) -> None:
        self._harmless = WeakIdKeyDictionary()  # by model, then by program
        self.version = 0  # rises whenever `harmless` would answer differently
        # By model: how many steps and backward passes in a row were left to a loss scaler.
        self._overflows = WeakIdKeyDictionary()
        self.has_overflows = False
        # By `replay_bytes`: the size of each `Kept` that counts. It leaves when that is freed.
        self.accounts: dict[int | None, dict[Any, int]] = collections.defaultdict(dict)
        # The optimizers that may replay a finite step, to find the samples behind a spike.
        self.want_finite_steps: set[weakref.ref[Any]] = set()

    def harmless(self, model: Any, program: Any) -> frozenset[int]:
        """The probes that have fired on healthy steps, as they do on a mask of -inf."""
        return self._harmless.get(model, {}).get(program, frozenset())  # type: ignore[no-any-return]

    def learn_harmless(self, model: Any, program: Any, fired: list[int]) -> None:
        if not (known := self.harmless(model, program)).issuperset(fired):
            by_program = self._harmless.setdefault(model, weakref.WeakKeyDictionary())
            by_program[program] = known.union(fired)
            self.version += 1

    def may_be_cured(self, models: list[Any], accumulates: bool) -> bool:
        """Count one more overflowing backward, and say whether a loss scaler still has a chance."""
        steps, passes = max(self._overflows.get(model, (0, 0)) for model in models)
        steps, passes = steps + (not accumulates), passes + 1
        hopeful: bool = steps <= PATIENCE and passes <= _MICRO_BATCHES * PATIENCE
        self._overflows.update((model, (steps, passes) if hopeful else (0, 0)) for model in models)
        self.has_overflows = True
        return hopeful

    def cured(self, models: list[Any]) -> None:
        for model in models:
            self._overflows.pop(model, None)
        self.has_overflows = bool(self._overflows)
