"""A small training run on the pretend device."""

import copy

import torch
from support import compiled
from torch import nn

import guarded


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU())
        self.head = nn.Linear(8, 2)

    def forward(self, x, weight):
        return torch.sqrt(self.head(self.body(x)).square().mean() * weight)


class Run:
    """A weight below 0 makes a NaN in the forward, and 0 one in the backward."""

    def __init__(self, gpu, device="cuda", is_compiled=True, protect=True, **options):
        torch.manual_seed(0)
        self.gpu, self.model = gpu, Net().to(device)
        self.x, self.weight = torch.randn(6, 4).to(device), torch.ones((), device=device)
        self.forward = compiled(self.model) if is_compiled else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        if protect:
            self.optimizer = guarded.protect(self.optimizer, 1.0, model=self.model, **options)

    def step(self):
        self.optimizer.zero_grad()
        self.forward(self.x, self.weight).backward()
        self.optimizer.step()

    def train(self, *weights, step=None):
        for weight in weights:
            self.weight.fill_(weight)
            (step or self.step)()
            self.gpu.tick()
        return self

    def warm_up(self):
        self.train(1, 1, 1)
        guarded.check()
        self.gpu.waits.clear()
        return self

    def capture(self):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        self.gpu.waits.clear()
        return graph.replay

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)
