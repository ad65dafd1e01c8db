"""A small GPT learns from Python's documentation, until one batch breaks its gradients.

Nothing plants a NaN, and the loss stays finite. The model has a common slip, which does no harm
until the last piece of the text comes up short and is padded.

    python examples/demo.py
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import guarded

PAD, BYTES, LENGTH, WIDTH, BATCH, STEPS = 0, 256, 64, 64, 8, 100


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        rms = torch.sqrt(x.square().mean(-1, keepdim=True))
        return self.weight * x / (rms + 1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = RMSNorm(), RMSNorm()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(BYTES, WIDTH)
        self.position = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, tokens, targets):
        x = (self.embed(tokens) + self.position) * (tokens != PAD).unsqueeze(-1)
        logits = self.head(self.blocks(x))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)


def batches():
    size = STEPS * BATCH * (LENGTH + 1)
    text = " ".join(" ".join(topics.values()).split()).encode()[: size - LENGTH // 2]
    tokens = F.pad(torch.tensor(list(text)), (0, size - len(text)), value=PAD)
    for rows in tokens.view(STEPS, BATCH, LENGTH + 1):
        yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def train(inner):
    torch.manual_seed(0)
    model = torch.compile(GPT(), backend="guarded", options={"guarded.inner": inner})
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, (tokens, targets) in enumerate(batches()):
        loss = model(tokens, targets)
        if step % 20 == 0 or step == STEPS - 1:
            print(f"step {step:2}   loss {loss.item():.3f}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    guarded.check()  # on a GPU, the last verdicts may still be on their way


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--inner",
        choices=("inductor", "aot_eager"),
        default="inductor",
        help="aot_eager starts faster and needs no C++ compiler",
    )
    inner = parser.parse_args(argv).inner
    print("compiling ...", flush=True)
    try:
        train(inner)
    except guarded.NonFiniteError as error:
        print(f"\nguarded.NonFiniteError: {error}")
    else:
        raise SystemExit("the demo should have met a fault, and did not")


if __name__ == "__main__":
    main()
