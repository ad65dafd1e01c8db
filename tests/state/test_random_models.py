"""Random models with random kinds of state: a run with bad batches equals the run without them.

`GUARDED_MODELS=500` runs that many.
"""

import copy
import math
import os
import random

import pytest
import torch
from support import compiled
from torch import nn

import guarded
from guarded.testing import held_back

WIDTH, ROWS, STEPS = 4, 8, 14
INNER = os.environ.get("GUARDED_INNER", "aot_eager")


def in_place(layer, h):
    layer.kept.lerp_(h.mean(0), 0.1)


def augmented(layer, h):
    layer.kept += 0.1 * (h.mean(0) - layer.kept)


def assigned(layer, h):
    layer.kept = 0.9 * layer.kept + 0.1 * h.mean(0)


def through_data(layer, h):
    layer.kept.data.mul_(0.9).add_(h.mean(0), alpha=0.1)


def data_assigned(layer, h):
    layer.kept.data = 0.9 * layer.kept.data + 0.1 * h.mean(0)


def a_row_of_the_batch(layer, h):
    layer.kept = h[0]


WRITERS = in_place, augmented, assigned, through_data, data_assigned, a_row_of_the_batch


class Average(nn.Linear):
    def __init__(self, draw):
        super().__init__(WIDTH, WIDTH)
        self.write, self.is_read = draw.choice(WRITERS), draw.random() < 0.7
        place = draw.choice(["buffer", "unsaved buffer", "attribute", "frozen parameter"])
        if place == "frozen parameter" and self.write in (in_place, through_data, data_assigned):
            self.kept = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        elif place == "attribute":
            self.kept = torch.zeros(WIDTH)
        else:
            self.register_buffer("kept", torch.zeros(WIDTH), persistent=place == "buffer")

    def forward(self, x):
        h = super().forward(x)
        out = h - self.kept.clone() if self.is_read else h
        self.write(self, h.detach())
        return out


class Queue(nn.Linear):
    def __init__(self, draw):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("queue", torch.randn(WIDTH, draw.choice([32, 8192])).T)
        self.register_buffer("at", torch.zeros((), dtype=torch.long))
        self.register_buffer("is_full", torch.tensor(False))

    def forward(self, x):
        h = super().forward(x)
        out = h + self.queue[:32].mean(0)
        self.enqueue(h.detach())
        return out

    @torch.compiler.disable
    def enqueue(self, keys):
        at = int(self.at)
        self.queue.data[at : at + ROWS] = keys
        self.at.fill_((at + ROWS) % 32)
        self.is_full |= self.at == 0


class Counter(nn.Module):
    def __init__(self, draw):
        super().__init__()
        dtype = draw.choice([torch.int32, torch.uint8, torch.bfloat16, torch.float64])
        self.register_buffer("calls", torch.zeros((), dtype=dtype))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, x):
        self.calls += 1
        return x + self.calls.float() / 100


class Carried(nn.Linear):
    """A hidden state with autograd history, as in truncated backpropagation through time."""

    def __init__(self, draw):
        super().__init__(WIDTH, WIDTH)
        self.hidden = torch.zeros(ROWS, WIDTH)

    def forward(self, x):
        self.hidden = (super().forward(x) + self.hidden.detach()).tanh()
        return self.hidden + x


def norm(draw):
    return nn.BatchNorm1d(WIDTH, momentum=draw.choice([0.1, 0.5]))


def spectral(draw):
    return nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))


LAYERS = Average, Average, Average, Queue, Counter, Carried, norm, spectral
OPTIMIZERS = torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.first, self.second, self.third = (draw.choice(LAYERS)(draw) for _ in range(3))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.third(self.second(self.first(x))))


def state_of(model, optimizer):
    found = {
        f"{path}.{name}": value.detach().clone()
        for path, module in model.named_modules()
        for table in (module._parameters, module._buffers, vars(module))
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    }
    return found, copy.deepcopy(optimizer.state_dict()["state"])


def train(seed, has_bad_batches):
    torch.manual_seed(seed)
    torch.compiler.reset()
    draw = random.Random(seed)
    model, parts = Model(draw), draw.choice(["none", "whole", "some", "some"])
    forward = compiled(model, INNER) if parts == "whole" else model
    for name, layer in model.named_children():
        if parts == "some" and draw.random() < 0.5:
            setattr(model, name, compiled(layer, INNER))
    optimizer = guarded.protect(
        draw.choice(OPTIMIZERS)([p for p in model.parameters() if p.requires_grad], lr=1e-3),
        max_norm=1.0,
        model=None if parts == "whole" and draw.random() < 0.5 else model,
        spikes=guarded.Spikes(warmup=4, min_ratio=100),
    )
    looks_first, delay = draw.random() < 0.3, draw.choice([1, 2, 1000])
    kinds = {at: draw.choice(["input", "target", "spike"]) for at in draw.sample(range(STEPS), 3)}
    batches = []
    for at in range(STEPS):
        x, y = torch.randn(ROWS, WIDTH), torch.randn(ROWS, 1) + 3
        kind = kinds.get(at) if has_bad_batches else None
        if kind == "input":
            batches.append((x.index_fill(0, torch.tensor(0), math.nan), y))
        elif kind is not None:
            batches.append(
                (x, y * (1e8 if kind == "spike" and at == max(kinds) > 10 else math.inf))
            )
        batches.append((x, y))
    given = copy.deepcopy(batches)
    with held_back(delay) as clock:
        for x, y in batches:
            optimizer.zero_grad()
            if looks_first:
                with torch.no_grad():
                    forward(x)
            (forward(x) - y).square().mean().backward()
            optimizer.step()
            clock.tick()
        guarded.check()
    torch.testing.assert_close(batches, given, rtol=0, atol=0, equal_nan=True)
    assert optimizer.stats.skipped == len(batches) - STEPS
    return state_of(model, optimizer)


@pytest.mark.filterwarnings("ignore:guarded")
@pytest.mark.parametrize("seed", range(int(os.environ.get("GUARDED_MODELS", 16))))
def test_bad_batches_leave_no_trace(seed):
    torch.testing.assert_close(train(seed, True), train(seed, False), rtol=0, atol=0)
