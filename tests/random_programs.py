"""Random models of many operators, with up to two hazards.

Each hazard is a module behind a gate: an input that is all ones until the hazard is set off. It
runs in the graph, eagerly, or in a checkpoint.
"""

import dataclasses
import linecache
import random
import re
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

FILE = "program.py"

# Every value is 4 x 4. A step makes V from the earlier values A and B; `;` starts a new line.
ARITHMETIC = """
V = A + B
V = A - 0.5 * B
V = A * B.tanh()
V = A / (B.abs() + 1)
V = A @ self.weight
V = F.linear(A, self.weight, self.bias)
V = A @ B.t() / 4
V = torch.addcmul(A, B, self.bias, value=0.1)
V = torch.lerp(A, B, 0.25)
V = torch.maximum(A, B)
V = A.relu()
V = A.tanh()
V = A.sigmoid()
V = A.sin()
V = F.gelu(A)
V = F.silu(A)
V = F.softplus(A)
V = F.leaky_relu(A)
V = A.clamp(-1, 1)
V = (-A.abs()).exp()
V = (A.abs() + 1).log()
V = A.softmax(-1)
V = A.log_softmax(0)
V = F.layer_norm(A, (4,), self.bias)
V = A.cumsum(1)
V = A - B.mean(0)
V = A + B.amax(1, keepdim=True)
V = A + B.logsumexp(1)
V = A.sort(1).values
V = F.conv1d(A[None], self.weight[..., None])[0]
V = F.max_pool1d(A, 3, 1, 1)
V = F.dropout(A, 0.5)
V = A.double().to(A.dtype)
V = A.float().cos().to(A.dtype)
V = torch.complex(A.float(), B.float()).mul(1j).real.to(A.dtype)
"""
VIEWS = """
V = A.t()
V = A.reshape(2, 8).flip(1).view(4, 4)
V = A[:1].expand(4, 4)
V = A[2:].repeat(2, 1)
V = torch.cat([A[:, :2], B[:, 2:]], 1)
V = torch.stack(A.unbind(0)[::-1], 1)
V = A.roll(1, 0)
V = A[self.rows]
V = A.gather(1, self.rows.expand(4, 4))
V = F.pad(A[1:], (0, 0, 0, 1))
V = A.detach() + self.bias
"""
MASKS = """
V = torch.where(self.future, A, B)
V = A.masked_fill(self.future, 0)
V = A.triu()
V = A.nan_to_num(0.0, 1.0, -1.0)
V = A.masked_fill(self.future, -torch.inf); V = V.softmax(-1)
V = A + self.mask; V = V.softmax(-1) @ B
V = (~self.future).to(A.dtype).log(); V = (A + V).softmax(-1)
V = A.masked_fill(self.future, -torch.inf); V = V.sigmoid()
V = A.masked_fill(self.future.t(), -torch.inf); V = B + V.amax(1)
V = A - self.labels; V = V.masked_fill(self.labels.isnan(), 0)
V = A.masked_fill(self.all_of_row_0, -torch.inf); V = V.detach().softmax(1).nan_to_num() * B
"""
IN_PLACE = """
V = A.clone(); V[1] = B[2]
V = A.clone(); V[:, :2].mul_(0.5)
V = A + 1; V.t()[0].add_(B[3])
V = A + B; V.relu_()
V = A.clone(); V.masked_fill_(self.future, 1.0)
V = torch.empty_like(A); V[:2] = A[:2]; V[2:] = B[:2]
V = torch.zeros_like(A); V.index_add_(0, self.rows, A)
self.mean.lerp_(A.detach().mean(0), 0.1); V = A + 1
"""
BREAKS = """
torch._dynamo.graph_break(); V = A + B
V = eagerly(torch.tanh, A)
"""
# The operator at fault, and the code. G is the gate. `!` marks the line at fault, which makes H.
HAZARDS = """
log: V = (A.abs() + 1) * G; !V = H = V.log()
sqrt: V = (A.abs() + 1) * G; !V = H = V.sqrt()
rsqrt: V = (A.abs() + 1) * G; !V = H = V.rsqrt()
pow: V = (A.abs() + 1) * G; !V = H = V.pow(0.3)
div: V = (A.abs() + 1) * G; !V = H = B / V
xlogy: V = (A.abs() + 1) * G; !V = H = torch.xlogy(B.sigmoid() + 1, V)
log: V = (A.abs() + 1) * G; !H = V.log(); V = torch.where(G > 0, H, 0)
sqrt: V = (A.abs() + 1) * (2 * G - 1); !V = H = V.sqrt()
log2: V = (A.abs() + 1) * (2 * G - 1); !V = H = V.log2()
sqrt: V = (A.abs() + 1) * (2 * G - 1); !H = V.sqrt(); V = torch.where(G > 0, H, 0)
exp: V = A.tanh() + 1000 * (1 - G); !V = H = V.exp()
acos: V = A.tanh() * G / 2 + (1 - G); !V = H = V.acos()
atanh: V = A.tanh() * G / 2 + (1 - G); !V = H = V.atanh()
log1p: V = A.tanh() * G / 2 - (1 - G); !V = H = V.log1p()
softmax: V = A.masked_fill(G == 0, -torch.inf); !V = H = V.softmax(-1)
div: V = (A * G).sum(1, keepdim=True); !H = V / G.sum(1, keepdim=True); V = B + H
div: V = (A.abs() + 1) * G; T = V.norm(dim=1, keepdim=True); !V = H = V / T
digamma: V = (A.abs() + 1) * G; !V = H = torch.special.digamma(V)
"""
STEPS = [step for step in (ARITHMETIC + VIEWS + MASKS + IN_PLACE).splitlines() if step]
WAYS = {  # to call a hazard's module
    "in the graph": "V = self.M(A, B, G)",
    "eagerly": "V = eagerly(self.M, A, B, G)",
    "checkpoint": "V = checkpoint(self.M, A, B, G, use_reentrant=False)",
    "reentrant": "V = checkpoint(self.M, A, B, G, use_reentrant=True)",
    "eager checkpoint": "V = eagerly(checkpoint, self.M, A, B, G, use_reentrant=True)",
}
ENDINGS = {
    "loss": "V.mean()",
    "loss outside": "V",
    "no gradients": "V",
    "pixels": "(V.clamp(0, 1) * 255).to(torch.uint8)",
    "classes": "V.argmax(1)",
}
DTYPES = (torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Hazard(NamedTuple):
    op: str
    line: int
    is_eager: bool


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    hazards: tuple[Hazard, ...]
    dtype: torch.dtype
    ending: str
    level: str
    is_late: bool
    is_protected: bool
    plants: tuple[tuple[str, int, int | None, float], ...]  # tensor, row, column, value

    @property
    def trains(self):
        return self.ending.startswith("loss")


def substitute(line, names):
    return re.sub(r"\b[VAB]\b", lambda found: names[found[0]], line)


def program_of(seed):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=rng.randint(2, 5))
    if rng.randint(0, 5) == 3:
        extra = rng.choice(BREAKS.strip().splitlines())
        steps.insert(rng.randint(0, len(steps)), extra)
    lines, hazards, gates = [], [], rng.choice([1, 1, 2, 0])
    for gate in range(gates):
        op, code = rng.choice(HAZARDS.strip().splitlines()).split(": ", 1)
        way = rng.choice(["in the graph", *WAYS])
        lines.append(f"def hazard{gate}(self, A, B, G):")
        for line in code.split("; "):
            lines.append("    " + line.lstrip("!"))
            hazards += [Hazard(op, len(lines), "eager" in way)] if line.startswith("!") else []
        lines.append("    return V")
        call = WAYS[way].replace("M", f"hazard{gate}").replace("G", f"g{gate}")
        steps.insert(rng.randint(0, len(steps)), call)
    lines += ["def forward(self, x, g0, g1):", "    v0 = x * self.weight"]
    for number, step in enumerate(steps, start=1):
        other = rng.randint(0, number - 1)
        names = {"V": f"v{number}", "A": f"v{number - 1}", "B": f"v{other}"}
        lines += ["    " + substitute(line, names) for line in step.split("; ")]
    ending = rng.choice(["loss", "loss", *ENDINGS])
    lines.append(f"    return {ENDINGS[ending].replace('V', f'v{len(steps)}')}")
    plants = [(f"g{n}", rng.randrange(4), rng.choice([None, *range(4)]), 0.0) for n in range(gates)]
    if rng.randint(0, 3) == 2:
        name, value = rng.choice(["x", "weight"]), rng.choice(["nan", "inf"])
        plants.append((name, rng.randrange(4), rng.randrange(4), float(value)))
    return Program(
        "\n".join(lines) + "\n",
        tuple(hazards),
        rng.choice(DTYPES),
        ending,
        rng.choice(["standard", "ends", "ops"]),
        is_late=rng.random() < 0.5,
        is_protected=rng.random() < 0.5 and ending.startswith("loss"),
        plants=tuple(plants),
    )


@torch.compiler.disable
def eagerly(function, *args, **kwargs):
    return function(*args, **kwargs)


class State(torch.nn.Module):
    def __init__(self):
        super().__init__()
        future = torch.ones(4, 4, dtype=torch.bool).triu(1)
        self.weight = torch.nn.Parameter(torch.empty(4, 4))
        self.bias = torch.nn.Parameter(torch.linspace(-1, 1, 4))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("future", future)
        self.register_buffer("all_of_row_0", (torch.arange(4) == 0)[:, None])
        self.register_buffer("mask", torch.zeros(4, 4).masked_fill(future, -torch.inf))
        self.register_buffer("labels", torch.ones(4, 4).masked_fill(future, torch.nan))
        self.register_buffer("rows", torch.tensor([2, 0, 0, 1]))


def build(program, device):
    scope = {"torch": torch, "F": F, "eagerly": eagerly, "checkpoint": checkpoint}
    scope["__name__"] = "program"
    linecache.cache[FILE] = (0, None, program.source.splitlines(keepends=True), FILE)
    exec(compile(program.source, FILE, "exec"), scope)
    model = type("Model", (State,), {"forward": scope["forward"]})()
    for name in (f"hazard{gate}" for gate in range(len(program.hazards))):
        setattr(model, name, type("Hazard", (torch.nn.Module,), {"forward": scope[name]})())
    return model.to(device, program.dtype)
