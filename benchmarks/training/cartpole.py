"""The cart and pole of Barto, Sutton and Anderson, many at a time."""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

LONGEST = 200  # steps of an episode, and so the best return
_GRAVITY, _CART_MASS, _POLE_MASS, _HALF_LENGTH, _FORCE, _SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
_TRACK, _TILT = 2.4, math.radians(12)
_SCALES = torch.tensor([_TRACK, 2.0, _TILT, 2.0])


class CartPoles:
    """Each step earns 1. A cart whose episode has ended starts again at once."""

    def __init__(self, count: int, random: Generator) -> None:
        self.random, self.ages = random, torch.zeros(count)
        self.states = self._fresh()

    def _fresh(self) -> Tensor:
        return 0.1 * torch.rand(len(self.ages), 4, generator=self.random) - 0.05

    def observe(self) -> Tensor:
        return self.states / _SCALES

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Push left (0) or right (1).

        Returns what is seen before any restart, which poles fell, and which episodes ended.
        """
        _, speed, angle, spin = self.states.unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), _CART_MASS + _POLE_MASS
        lever = _POLE_MASS * _HALF_LENGTH / mass
        push = _FORCE / mass * (2 * actions - 1) + lever * spin**2 * sin
        turn = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * 4 / 3 - lever * cos**2)
        changes = torch.stack([speed, push - lever * turn * cos, spin, turn], 1)
        states, ages = self.states + _SECONDS * changes, self.ages + 1
        fell = (states[:, 0].abs() > _TRACK) | (states[:, 2].abs() > _TILT)
        ended = fell | (ages >= LONGEST)
        self.states = torch.where(ended[:, None], self._fresh(), states)
        self.ages = ages.masked_fill(ended, 0)
        return states / _SCALES, fell, ended


def mean_return(scores: Callable[[Tensor], Tensor]) -> float:
    """Of the policy that takes the action with the higher score, over 64 episodes."""
    carts = CartPoles(64, torch.Generator().manual_seed(0))
    is_running, returns = torch.ones(64, dtype=torch.bool), torch.zeros(64)
    while is_running.any():
        returns += is_running
        is_running &= ~carts.step(scores(carts.observe()).argmax(1))[2]
    return float(returns.mean())
