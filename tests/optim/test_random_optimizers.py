"""Random optimizers, protected, beside the bare ones. `GUARDED_OPTIMIZERS=2000` runs many.

Nearly each one would need a compilation, so most run their traced step as it is.
`GUARDED_INNER=inductor` compiles them all.
"""

import contextlib
import copy
import io
import math
import os
import random
import warnings

import torch
from torch import nn, optim
from uncompiled import uncompiled_updates

import guarded
from guarded.testing import held_back

COUNT, SEED = int(os.environ.get("GUARDED_OPTIMIZERS", 150)), int(os.environ.get("GUARDED_SEED", 0))
COMPILED = COUNT if os.environ.get("GUARDED_INNER") == "inductor" else 4
COMMON = {"weight_decay": [0, 0.1], "maximize": [False, True]}
HOW = [{}, {}, {}, {"foreach": False}, {"foreach": True}]
FUSED = [*HOW, {"fused": True}, {"fused": False}]
KINDS = {
    optim.Adam: ({**COMMON, "amsgrad": [False, True], "eps": [1e-3]}, FUSED),
    optim.AdamW: ({**COMMON, "betas": [(0.9, 0.999), (0.5, 0.9)], "eps": [1e-3]}, FUSED),
    optim.SGD: ({**COMMON, "momentum": [0, 0.9], "dampening": [0, 0.1]}, HOW),
    optim.Adagrad: ({**COMMON, "lr_decay": [0, 0.1], "eps": [1e-3]}, HOW),
    optim.Adadelta: ({**COMMON, "eps": [1e-3]}, HOW),
    optim.Adamax: ({**COMMON, "eps": [1e-3]}, HOW),
    optim.ASGD: (COMMON, HOW),
    optim.NAdam: ({**COMMON, "decoupled_weight_decay": [False, True], "eps": [1e-3]}, HOW),
    optim.RAdam: ({**COMMON, "eps": [1e-3]}, HOW),
    optim.RMSprop: ({**COMMON, "momentum": [0, 0.5], "centered": [False], "eps": [1e-3]}, HOW),
    optim.Rprop: ({"maximize": [False, True]}, HOW),
    optim.Adafactor: (COMMON, [{}]),
    optim.Muon: ({"nesterov": [False, True]}, [{}]),
}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.bfloat16: 5e-2}


def draw(rng):
    """The weights of one optimizer, and what builds it over them."""
    kind = rng.choice([*KINDS, optim.Adam, optim.AdamW, optim.SGD])
    choices, hows = KINDS[kind]
    options = {name: rng.choice(values) for name, values in choices.items()} | rng.choice(hows)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])
    shapes = [(3, 4), (5, 2), (40, 9)] if kind is optim.Muon else [(), (7,), (3, 4), (4, 3, 2, 3)]
    weights = [torch.randn(rng.choice(shapes), dtype=dtype) for _ in range(rng.randint(2, 4))]
    for index, weight in enumerate(weights):
        if weight.dim() == 4 and rng.random() < 0.5:
            weights[index] = weight.contiguous(memory_format=torch.channels_last)
    cut, as_tensor = rng.randint(1, len(weights)), rng.random() < 0.2 and not options.get("foreach")

    def build(parameters):
        groups = [{"params": parameters[:cut]}, {"params": parameters[cut:], "lr": 0.003}]
        lr = torch.tensor(0.01) if as_tensor else 0.01
        return kind(groups[: 1 + (cut < len(parameters))], lr=lr, **options)

    rough = kind is optim.Muon  # it computes in bfloat16
    tolerance = max(TOLERANCES[dtype], 1e-2 if rough else 1e-6 if options.get("fused") else 0)
    return weights, build, tolerance


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def compare(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    parts = [draw(rng) for _ in range(rng.choice([1, 1, 2]))]
    max_norm, delay = rng.choice([None, 1.0, 100.0]), rng.choice([None, 1, 3, 1000])
    tolerance = max(part[2] for part in parts)
    ours, theirs = ([[nn.Parameter(w.clone()) for w in part[0]] for part in parts] for _ in "ab")
    all_ours, all_theirs = sum(ours, []), sum(theirs, [])  # noqa: RUF017

    def protected():
        members = [part[1](some) for part, some in zip(parts, ours, strict=True)]
        return guarded.protect(
            members if len(members) > 1 else members[0], max_norm, max_skips=None
        )

    optimizer, skipped = protected(), 0
    bare = [part[1](some) for part, some in zip(parts, theirs, strict=True)]
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    warms_up = rng.random() < 0.5
    with held_back(delay) if delay else contextlib.nullcontext() as clock:
        for step in range(12):
            for groups in (optimizer.param_groups, [g for o in bare for g in o.param_groups]):
                for group, rate in zip(groups, rates, strict=True) if warms_up else ():
                    group["lr"] = group["lr"] * 0 + rate * min(1, step / 4)
            for index, (mine, other) in enumerate(zip(all_ours, all_theirs, strict=True)):
                is_missing = index > 0 and rng.random() < 0.2
                other.grad = None if is_missing else torch.randn_like(other)
                mine.grad = None if is_missing else other.grad.clone()
            if rng.random() < 0.25:
                all_ours[0].grad.fill_(rng.choice([math.nan, math.inf, -math.inf]))
                before = copy.deepcopy((all_ours, optimizer.state_dict()["state"]))
                optimizer.step()
                after = all_ours, optimizer.state_dict()["state"]
                torch.testing.assert_close(after, before, rtol=0, atol=0)
                skipped += 1
            else:
                optimizer.step()
                gradients = [p.grad for p in all_theirs if p.grad is not None]
                norm = math.hypot(*(gradient.double().norm() for gradient in gradients))
                for gradient in gradients if max_norm else ():
                    gradient.mul_(min(1, max_norm / (norm + 1e-6)))
                for member in bare:
                    member.step()
            if clock:
                clock.tick()
            if step == 6:
                saved, optimizer = through_a_file(optimizer.state_dict()), protected()
                optimizer.load_state_dict(saved)
                for member in bare:  # torch casts state as it loads it
                    member.load_state_dict(member.state_dict())
        guarded.check()
    torch.testing.assert_close(all_ours, all_theirs, rtol=tolerance, atol=tolerance)
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (12, skipped)
    if len(bare) == 1:
        saved, expected = optimizer.state_dict(), bare[0].state_dict()
        assert saved["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(
            saved["state"], expected["state"], rtol=9 * tolerance, atol=9 * tolerance
        )


def test_healthy_steps_agree_with_the_bare_optimizer_and_bad_ones_change_no_bit():
    warnings.filterwarnings("error", "guarded.protect")
    warnings.filterwarnings("ignore", "guarded.protect: .*(Adafactor|through a view)")
    failures = {}
    for seed in range(SEED * COUNT, (SEED + 1) * COUNT):
        try:
            with contextlib.nullcontext() if seed % COUNT < COMPILED else uncompiled_updates():
                compare(seed)
        except Exception as error:
            failures[seed] = f"{error!r:.300}"
    assert not failures, "\n".join(map(str, failures.items()))
