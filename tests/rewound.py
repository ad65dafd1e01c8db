"""A small noisy regression, and ways to damage it."""

import copy
import math

import torch
from torch import nn

import guarded

EVERY = guarded.Rewind(every=10)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)

    def forward(self, x, y):
        return (self.head(self.norm(self.body(x)).tanh()) - y).square().mean()


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02)


class Run:
    """`history[n]` is the state before step n."""

    def __init__(self, tick=None, make=adam, device="cpu", wrap=None, seed=0, **options):
        torch.manual_seed(0)
        self.model, self.tick, self.device = Net().to(device), tick, device
        self.forward = self.model if wrap is None else wrap(self.model)
        self.bare = make(self.model.parameters())
        options = {"rewind": EVERY, "max_norm": 1.0, **options}
        self.optimizer = guarded.protect(self.bare, model=self.model, **options)
        self.random = torch.Generator().manual_seed(seed)
        self.shift, self.scale, self.keeps_history = 0.0, 1.0, True
        self.noise = 0.3
        self.losses, self.history = [], []

    def batch(self):
        x, noise = torch.randn(32, 5, generator=self.random).split(4, 1)
        y = x.sum(1, True) / 2 + self.noise * noise + self.shift
        return (t.to(self.device, non_blocking=True) for t in (x * self.scale, y))

    def steps(self, count, after=None):
        for _ in range(count):
            self.history.append(self.state() if self.keeps_history else None)
            self.optimizer.zero_grad()
            loss = guarded.probe_loss(self.forward(*self.batch()))
            loss.backward()
            self.losses.append(loss.detach())
            self.optimizer.step()
            for action in filter(None, (after, self.tick)):
                action()
        return self

    def until_a_rewind(self, most=60):
        before = self.optimizer.stats.rewinds
        for _ in range(most):
            if self.steps(1).optimizer.stats.rewinds > before:
                return self
        raise AssertionError("no rewind came")

    def state(self):
        state = [self.bare.state.get(p, {}) for p in self.model.parameters()]
        return copy.deepcopy([dict(self.model.state_dict()), state])

    def level(self):
        return float(torch.stack(self.losses[-16:]).median())

    def weight(self):
        weight = self.model.head.weight.detach()
        return weight.to_local() if hasattr(weight, "to_local") else weight

    def flip(self):
        self.weight()[0, 0] *= 2**24
        return self

    def spoil(self):
        self.weight()[0, 0] = math.nan
        return self


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def headlines(caplog, *starts):
    starts = starts or ("Rewound", "Undid")
    return [m.partition("\n")[0] for m in caplog.messages if m.startswith(starts)]
