"""Lower the learning rate for the length of an update, so that the user's groups never show it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import private

_SHARE = 0.25  # of the rate, after each repeat of an incident
_RISEN = 2.0


class Brake(NamedTuple):
    """The rate in effect is the user's, up to `ceiling`, times `share`."""

    share: float = 1.0
    ceiling: float = math.inf

    def factor_at(self, rate: float | None) -> float:
        return self.share * self.ceiling / rate if rate and rate > self.ceiling else self.share

    def harder(self, recent: float, proven: float) -> "Brake":
        """From the rate of an incident, and the highest at which the loss has improved.

        A rate that has risen past that is held there. No share would keep up with a schedule that
        goes on rising, and any share would slow one down that falls again.
        """
        if has_risen(recent, proven):
            return self._replace(ceiling=proven / self.share)
        return self._replace(share=self.share * _SHARE)


def has_risen(recent: float, proven: float) -> bool:
    return recent > _RISEN * proven > 0


@contextlib.contextmanager
def lowered(optimizer: Optimizer, factor: float | Tensor, is_hooked: bool) -> Iterator[None]:
    """A tensor is for a capture, where it can lower only the rates that are on the device.

    Step hooks see the user's rates, since one of them may run the scheduler.
    """
    groups, users = list(optimizer.param_groups), list[tuple[dict[str, Any], Any]]()

    def lower(*_: Any) -> None:
        for group in groups:
            rate = group.get("lr")
            if is_on_a_device(rate) if isinstance(factor, Tensor) else rate is not None:
                users.append((group, rate))
                group["lr"] = rate * factor  # type: ignore[operator]

    def put_back(*_: Any) -> None:
        while users:
            group, group["lr"] = users.pop()

    with contextlib.ExitStack() as stack:
        stack.callback(put_back)
        if is_hooked and any(map(private.is_hook_table, vars(optimizer))):
            for handle in private.add_innermost_step_hooks(optimizer, lower, put_back):
                stack.callback(handle.remove)
        else:
            lower()
        yield


def is_on_a_device(rate: object) -> bool:
    return isinstance(rate, Tensor) and not rate.is_cpu


def can_be_lowered_in_a_graph(optimizers: Sequence[Optimizer]) -> bool:
    return all(is_on_a_device(group.get("lr")) for o in optimizers for group in o.param_groups)
