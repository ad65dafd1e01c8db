"""A GPT that is small enough to train in a test, on real text, with several kinds of attention."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
WIDTH, HEADS, LENGTH = 32, 4, 16


def batch(size=4):
    return TEXT[torch.randint(len(TEXT) - LENGTH, (size, 1)) + torch.arange(LENGTH + 1)]


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.qkv, self.out = kind, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def heads(self, x):
        return [t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1)]

    def logits(self, q, k):
        logits = q @ k.mT * q.shape[-1] ** -0.5
        if self.kind == "unmasked":
            return logits
        ahead = torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1)
        return logits + ahead.to(logits.dtype) * torch.finfo(logits.dtype).min

    def forward(self, x):
        q, k, v = self.heads(x)
        if self.kind == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        elif self.kind == "exp":
            weights = self.logits(q, k).exp()
            mixed = weights / weights.sum(-1, keepdim=True) @ v
        else:
            mixed = self.logits(q, k).softmax(-1).clamp(max=0.99) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(kind)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, [WIDTH]))))


class GPT(nn.Module):
    def __init__(self, *kinds):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(map(Block, kinds))
        self.head = nn.Linear(WIDTH, 128)
        self.call = lambda block, x: block(x)

    def forward(self, text):
        x = self.letters(text[:, :-1]) + self.places(torch.arange(text.shape[1] - 1))
        for block in self.blocks:
            x = self.call(block, x)
        logits = self.head(F.layer_norm(x, [WIDTH]))
        return F.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def step(forward, optimizer, text=None, dtype=None):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = forward(batch() if text is None else text)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
