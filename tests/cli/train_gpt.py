"""A training script that knows nothing of guarded, with the habits of real ones.

Settings come as `name=value`. It leaves its weights, buffers and rates in `result<rank>.pt`.
"""

import ast
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

steps, micro_steps, clip, half, compile, fused = 6, 2, 0.5, False, True, False
bad, spike, leave_out, resume = None, None, None, False  # steps, and whether to load ckpt.pt
globals().update({k: ast.literal_eval(v) for k, v in (word.split("=") for word in sys.argv[1:])})


class Gate(nn.Module):
    def forward(self, x, weights):
        return x * weights.sqrt()[..., None]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gate = nn.Embedding(8, 8), Gate()
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 8, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, weights):
        logits = self.head(self.norm(self.gate(self.embed(tokens), weights).flatten(0, 1)))
        return nn.functional.cross_entropy(logits, tokens.roll(1, 1).flatten())


def batch(step, micro_step):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_step + rank)
    tokens = torch.randint(8, (8, 8), generator=generator)
    is_bad = (step, micro_step, rank) == (bad, micro_steps - 1, world - 1)
    return tokens, torch.full((8, 8), -1.0 if is_bad else 1.0)


rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = raw_model = Model()
scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=half)
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3, fused=fused or None)
assert type(optimizer) is torch.optim.AdamW
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
start = 0
if resume:
    saved = torch.load("ckpt.pt", weights_only=True)
    for name, part in {"model": model, "optimizer": optimizer, "scheduler": scheduler}.items():
        part.load_state_dict(saved[name])
    start = saved["step"]
if compile:
    model = torch.compile(model)
if world > 1:
    model = nn.parallel.DistributedDataParallel(model)

losses, norms = [], []
for step in range(start, steps):
    if step % 3 == 0:
        with torch.no_grad():
            model.eval()(*batch(1000, 0))
        model.train()
    if step != leave_out:
        losses.append(0.0)
        for micro_step in range(micro_steps):
            model.require_backward_grad_sync = micro_step == micro_steps - 1
            with torch.autocast("cpu", torch.float16, enabled=half):
                loss = model(*batch(step, micro_step)) * (1e4 if step == spike else 1) / micro_steps
            scaler.scale(loss).backward()
            losses[-1] += loss.item()
        if clip:
            scaler.unscale_(optimizer)
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
    scheduler.step()

parts = {"model": raw_model, "optimizer": optimizer, "scheduler": scheduler}
if rank == 0:
    torch.save({"step": steps, **{k: part.state_dict() for k, part in parts.items()}}, "ckpt.pt")
result = {"model": raw_model.state_dict(), "rates": scheduler.get_last_lr()}
torch.save({**result, "losses": losses, "norms": norms}, f"result{rank}.pt")
if world > 1:
    dist.destroy_process_group()
