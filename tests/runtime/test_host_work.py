"""What a healthy step asks of the host when verdicts are late: counts, so no timing is needed."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from guarded.testing import held_back

PACKAGE = str(Path(guarded.__file__).parent)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))

    def forward(self, x):
        return x + self.inner(x).relu()


class OwnOperators(TorchDispatchMode):
    """Those that the package dispatches, not its graphs or the optimizer that it wraps."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        frame = sys._getframe(1)
        while not (file := frame.f_code.co_filename).startswith((PACKAGE, "<", __file__)):
            if "optim" in Path(file).parts:
                break
            frame = frame.f_back
        if file.startswith(PACKAGE) and not op.is_view:
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


def work(blocks, make):
    model = nn.Sequential(nn.Embedding(4, 8), *(Block() for _ in range(blocks)), nn.Linear(8, 4))
    for block in model[1:-1]:
        block.compile(backend=guarded.backend(inner="aot_eager"))
    optimizer = guarded.protect(make(model.parameters()), max_norm=1.0)

    with held_back(2) as clock:

        def step():
            optimizer.zero_grad()
            model(torch.arange(4)).square().mean().backward()
            optimizer.step()
            clock.tick()

        for _ in range(5):
            step()
        waits = clock.waits
        with OwnOperators() as operators:
            step()
        assert clock.waits == waits
    guarded.check()
    return operators.seen


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        torch.optim.AdamW,
        torch.optim.SGD,
    ],
    ids=["fused", "AdamW", "SGD"],
)
def test_a_step_has_few_operators_and_a_further_block_adds_none(make):
    operators = work(1, make)
    assert 0 < len(operators) <= 16, operators
    assert work(5, make) == operators
