"""The run behind report.png: a small character model whose learning rate rises until it diverges.

python docs/images/report.py; guarded report run.jsonl
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import guarded

WIDTH, LENGTH, STEPS = 48, 32, 600


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = (q @ k.mT / WIDTH**0.5).tril()
        weights = scores.exp().tril()
        weights = weights / weights.sum(-1, keepdim=True)
        return self.out(weights @ v)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(F.layer_norm(x, [WIDTH]))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, [WIDTH]))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(128, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, text):
        x = self.blocks(self.letters(text[:, :-1]) + self.places.weight)
        return F.cross_entropy(self.head(F.layer_norm(x, [WIDTH])).mT, text[:, 1:])


torch.manual_seed(0)
text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
model = torch.compile(Model(), backend=guarded.backend(inner="aot_eager"))
optimizer = guarded.protect(
    torch.optim.SGD(model.parameters(), momentum=0.9),
    max_norm=10.0,
    rewind=True,
    run_log="run.jsonl",
)
for step in range(STEPS):
    optimizer.param_groups[0]["lr"] = 0.02 * 100 ** (step / STEPS)
    starts = torch.randint(len(text) - LENGTH, (8, 1))
    model(text[starts + torch.arange(LENGTH + 1)]).backward()
    optimizer.step()
    optimizer.zero_grad()
