"""A small model with one fault in each direction."""

import torch
from torch import nn


class Root(nn.Module):
    def forward(self, x):
        return torch.sqrt(x)


class Model(nn.Module):
    """NaN in the forward for a negative input, Inf in the backward for a zero."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.root = Root()
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.root(x * self.gain)).mean()
