"""What the policy is given of each step, and the orders that it gives."""

import enum
import statistics
from collections.abc import Iterable
from typing import NamedTuple

TEST_STEPS = 4


class Reason(enum.IntEnum):
    """From the least certain to the most."""

    LOSS = 1
    FAILURES = 2
    WEIGHT = 3


class Action(enum.Enum):
    BACK = "back"
    FORWARD = "forward"
    GIVE_UP = "give_up"
    # The second half of a test, and its end. The user is told of neither.
    CROSS_CHECK = "cross_check"
    CONFIRM = "confirm"


class Row(NamedTuple):
    steps: int  # so far, with this one
    loss: float | None  # if it is known and finite
    is_taken: bool
    has_failed: bool  # and not by the overflow of a loss scale alone
    is_held: bool  # it was not allowed to update
    blames_the_weights: bool  # in a test: those that were left have visibly moved
    follows_a_load: bool  # the user has loaded weights since the step before
    rate: float  # the learning rate in effect
    alarm: Reason | None  # that some rank has raised


class Order(NamedTuple):
    """To be carried out once `due` steps have been taken: first the save, then the load."""

    due: int
    save: int | None  # the slots
    load: int | None = None
    action: Action | None = None
    reason: Reason = Reason.LOSS
    losses: tuple[float, float] | None = None  # the one that has led to it, and what that should be


def median_loss(rows: Iterable[Row]) -> float | None:
    losses = [row.loss for row in rows if row.loss is not None]
    return statistics.median(losses) if losses else None
