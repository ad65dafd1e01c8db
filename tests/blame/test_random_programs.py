"""Random programs, judged by an oracle that only runs them eagerly.

Each program has up to two hazards, each behind a gate: an input that is all ones until the hazard
is set off. The oracle finds the causes of a fault by setting off one thing at a time.

For a long run, which goes on past failures and prints its tally:

    GUARDED_PROGRAMS=5000 GUARDED_INNER=aot_eager pytest -s tests/blame/test_random_programs.py

GUARDED_SEED chooses other programs, and GUARDED_DEVICE another device.
"""

import collections
import dataclasses
import os
import re
import traceback

import pytest
import torch
from torch.nn import functional as F

import guarded

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

LONG = "GUARDED_PROGRAMS" in os.environ
COUNT = int(os.environ.get("GUARDED_PROGRAMS", "25"))
INNER = os.environ.get("GUARDED_INNER", "aot_eager")
DEVICE = os.environ.get("GUARDED_DEVICE", "cpu")
SEED = int(os.environ.get("GUARDED_SEED", "0"))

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
# G is the gate. `!` marks the line at fault, which makes H.
HAZARDS = """
V = (A.abs() + 1) * G; !V = H = V.log()
V = (A.abs() + 1) * G; !V = H = V.sqrt()
V = (A.abs() + 1) * G; !V = H = V.rsqrt()
V = (A.abs() + 1) * G; !V = H = V.pow(0.3)
V = (A.abs() + 1) * G; !V = H = B / V
V = (A.abs() + 1) * G; !V = H = torch.xlogy(B.sigmoid() + 1, V)
V = (A.abs() + 1) * G; !V = H = eagerly(torch.log, V)
V = (A.abs() + 1) * G; !H = V.log(); V = torch.where(G > 0, H, 0)
V = (A.abs() + 1) * (2 * G - 1); !V = H = V.sqrt()
V = (A.abs() + 1) * (2 * G - 1); !V = H = V.log2()
V = (A.abs() + 1) * (2 * G - 1); !H = V.sqrt(); V = torch.where(G > 0, H, 0)
V = A.tanh() + 1000 * (1 - G); !V = H = V.exp()
V = A.tanh() * G / 2 + (1 - G); !V = H = V.acos()
V = A.tanh() * G / 2 + (1 - G); !V = H = V.atanh()
V = A.tanh() * G / 2 - (1 - G); !V = H = V.log1p()
V = A.masked_fill(G == 0, -torch.inf); !V = H = V.softmax(-1)
V = (A * G).sum(1, keepdim=True); !H = V / G.sum(1, keepdim=True); V = B + H
V = (A.abs() + 1) * G; T = V.norm(dim=1, keepdim=True); !V = H = V / T
V = (A.abs() + 1) * G; !V = H = torch.special.digamma(V)
"""
STEPS = st.sampled_from([s for s in (ARITHMETIC + VIEWS + MASKS + IN_PLACE).splitlines() if s])
TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    hazards: tuple[tuple[int, str], ...]  # the line at fault, and the variable that it makes
    dtype: torch.dtype
    ending: str  # "loss", "loss outside" or "no gradients"
    level: str
    plants: tuple[tuple[str, int, int | None, float], ...]  # tensor, row, column, value


def substitute(line, names):
    return re.sub(r"\b[VABTGH]\b", lambda found: names[found[0]], line)


@st.composite
def programs(draw):
    steps = draw(st.lists(STEPS, min_size=2, max_size=5))
    gates = draw(st.sampled_from([1, 1, 2, 0]))
    extras = [draw(st.sampled_from(HAZARDS.strip().splitlines())) for _ in range(gates)]
    if draw(st.integers(0, 5)) == 3:
        extras.append(draw(st.sampled_from(BREAKS.strip().splitlines())))
    for extra in extras:
        steps.insert(draw(st.integers(0, len(steps))), extra)
    lines, hazards = ["def forward(self, x, g0, g1):", "v0 = x * self.weight"], []
    for number, step in enumerate(steps, start=1):
        other = draw(st.integers(0, number - 1))
        names = {"V": f"v{number}", "A": f"v{number - 1}", "B": f"v{other}", "T": f"t{number}"}
        names |= {"G": f"g{len(hazards)}", "H": f"h{number}"}
        for line in step.split("; "):
            if line.startswith("!"):
                hazards.append((len(lines) + 1, names["H"]))
            lines.append(substitute(line.lstrip("!"), names))
    ending = draw(st.sampled_from(["loss", "loss", "loss outside", "no gradients"]))
    lines.append(f"return v{len(steps)}" + (".mean()" if ending == "loss" else ""))
    index = st.integers(0, 3)
    plants = [(f"g{n}", draw(index), draw(st.none() | index), 0.0) for n in range(gates)]
    if draw(st.integers(0, 3)) == 2:
        name, value = draw(st.sampled_from(["x", "weight"])), draw(st.sampled_from(["nan", "inf"]))
        plants.append((name, draw(index), draw(index), float(value)))
    return Program(
        "\n    ".join(lines) + "\n",
        tuple(hazards),
        draw(st.sampled_from([torch.float32, *TOLERANCE])),
        ending,
        draw(st.sampled_from(["standard", "ends", "ops"])),
        tuple(plants),
    )


@torch.compiler.disable
def eagerly(function, value):
    return function(value)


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


def build(program, source=None):
    scope = {"torch": torch, "F": F, "eagerly": eagerly, "__name__": "program"}
    exec(compile(source or program.source, "program.py", "exec"), scope)
    return type("Model", (State,), {"forward": scope["forward"]})().to(DEVICE, program.dtype)


def run(program, model, call, plants):
    """The result, the buffer and the gradients of one step."""
    torch.manual_seed(0)
    given = {"x": torch.randn(4, 4), "weight": torch.randn(4, 4) / 2}
    given |= {"g0": torch.ones(4, 4), "g1": torch.ones(4, 4)}
    for name, row, column, value in plants:
        given[name][row, slice(None) if column is None else column] = value
    model.zero_grad()
    model.mean.zero_()
    model.weight.data.copy_(given.pop("weight"))
    with torch.set_grad_enabled(program.ending != "no gradients"):
        result = call(*(value.to(DEVICE, program.dtype) for value in given.values()))
        if result.requires_grad:
            (result if program.ending == "loss" else result.square().mean()).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [result.detach(), model.mean.clone(), *gradients]


def is_faulty(program, outcome):
    result, *rest = outcome
    bad = {"loss": ~result.isfinite(), "no gradients": result.isnan()}.get(program.ending)
    return (bad is not None and bool(bad.any())) or not all(t.isfinite().all() for t in rest)


def causes(program, plants):
    """The (phase, line or tensor) of each plant that makes a fault alone, or whose Inf runs into
    the elements of one that does; else of all of them."""
    watched = program.source.replace("    return ", "    self.seen = locals()\n    return ")
    model, alone, joint, together = build(program, watched), set(), set(), set()
    for plant in plants:
        outcome = run(program, model, model, [plant])
        if plant[0] in ("x", "weight"):
            found = {("input" if plant[0] == "x" else "parameter", plant[0])}
        else:
            line, variable = program.hazards[int(plant[0][1])]
            found = set() if model.seen[variable].isfinite().all() else {("forward", line)}
            # Where the forward value is dropped, the derivative may fail by itself.
            if not found or not is_faulty(program, outcome[:2]):
                found.add(("backward", line))
        together |= found
        alone |= found if is_faulty(program, outcome) else set()
        if any(reaches_gate(program, model.seen, other) for other in plants if other != plant):
            joint |= found
    return (alone | joint) if alone else together


def reaches_gate(program, seen, plant):
    """Whether the very elements that a gate would spoil are non-finite before they get there."""
    name, row, column, _ = plant
    if name in ("x", "weight"):
        return False
    step = int(program.hazards[int(name[1])][1].removeprefix("h"))
    return not seen[f"v{step - 1}"][row, slice(None) if column is None else column].isfinite().all()


def agree(first, second, tolerance):
    return len(first) == len(second) and all(
        torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def judge(program):
    """Run a program with nothing planted and with everything, and say how each went."""
    torch.compiler.reset()
    guarded.reset()
    faults = []
    model, twin = build(program), build(program)
    options = {"level": program.level, "loss_scaling": False, "on_fault": faults.append}
    call = torch.compile(model, backend=guarded.backend(inner=INNER, **options))
    tolerance = TOLERANCE[program.dtype] if INNER == "inductor" else 0
    for plants in dict.fromkeys([(), program.plants]):
        faults.clear()
        outcome = run(program, model, call, plants)
        guarded.check()
        eager = expected = run(program, twin, twin, plants)
        if not agree(outcome, eager, tolerance):  # only then is a second compilation worth it
            expected = run(program, twin, torch.compile(twin, backend=INNER), plants)
            assert agree(outcome, expected, tolerance), "the guard changed the results"
        if not is_faulty(program, expected):
            assert not faults, f"false alarm: {faults[0]}"
            yield "quiet"
            continue
        assert faults, "missed"
        fault = faults[0]
        assert "failed" not in dict(fault.details).get("note", ""), str(fault)
        if not plants or not is_faulty(program, eager):
            yield "found, with no place from the oracle"
        elif fault.exact:
            wanted = causes(program, plants)
            assert (fault.phase, fault.tensor or fault.line) in wanted, f"{fault}\nnot {wanted}"
            yield "blamed exactly"
        else:
            assert "eagerly" in program.source or INNER == "inductor", f"not exact: {fault}"
            yield "found, not exact"


def test_no_miss_no_false_alarm_and_no_wrong_blame():
    tally, done, failures = collections.Counter(), set(), []

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=COUNT,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def check(program):
        hypothesis.assume(program.source not in done)
        try:
            tally.update(judge(program))
        except Exception:
            if not LONG:
                raise
            failures.append(program)
            print(f"\n{program!r}\n{program.source}{traceback.format_exc(-3)}", flush=True)
        done.add(program.source)
        if LONG and (len(done) % 10 == 0 or INNER == "inductor"):
            print(f"{len(done)} programs, {len(failures)} failed; steps: {dict(tally)}", flush=True)

    if INNER == "inductor":  # so that it draws the oracle's dropout masks
        with torch._inductor.config.patch(fallback_random=True):
            check()
    else:
        check()
    assert not failures
    assert tally["quiet"]
    assert tally["blamed exactly"]
