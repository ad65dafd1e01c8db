"""Real architectures at tiny sizes, on padded batches."""

import pytest
import torch
from architectures import ARCHITECTURES, assert_blames, with_trap
from support import compiled, fault_of
from torch._dynamo.utils import counters

import guarded

GENERATORS = [name for name, architecture in ARCHITECTURES.items() if architecture.generates]


def cases(names, slow):
    return [pytest.param(name, marks=pytest.mark.slow if name in slow else ()) for name in names]


def compiles():
    """Frames, graphs and graph breaks since the last call."""
    found = counters["frames"]["total"], counters["stats"]["unique_graphs"]
    breaks = sum(counters["graph_break"].values())
    counters.clear()
    return *found, breaks


def train(model, call, architecture):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        loss = call(**architecture.batch()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    guarded.check()
    return losses


def generate(model, architecture):
    torch.manual_seed(1)
    inputs = {key: value for key, value in architecture.batch().items() if key != "labels"}
    tokens = model.generate(**inputs, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    guarded.check()
    return tokens


@pytest.mark.parametrize("name", cases(ARCHITECTURES, slow={"mamba", "whisper", "clip"}))
def test_training_is_unchanged_and_faults_are_blamed(name):
    architecture = ARCHITECTURES[name]
    plain, _, _ = with_trap(architecture)
    compiles()
    expected = train(plain, torch.compile(plain, backend="aot_eager"), architecture)
    expected_compiles = compiles()
    assert expected_compiles[1] > 0

    torch.compiler.reset()
    model, trap, module = with_trap(architecture)
    call = compiled(model)
    assert train(model, call, architecture) == pytest.approx(expected, rel=1e-6)
    assert compiles() == expected_compiles

    for phase, gain in (("forward", -1), ("backward", 0)):
        trap.gain.fill_(gain)
        model.zero_grad()
        fault = fault_of(lambda: call(**architecture.batch()).loss.backward())
        assert_blames(fault, phase, module)
    assert compiles() == (0, 0, 0)


@pytest.mark.parametrize("name", cases(GENERATORS, slow={"gpt2", "mixtral", "mamba", "whisper"}))
def test_generation_is_unchanged_and_a_fault_is_blamed(name):
    architecture = ARCHITECTURES[name]
    plain, _, _ = with_trap(architecture)
    plain.eval().compile(backend="aot_eager")
    compiles()
    expected = generate(plain, architecture)
    expected_compiles = compiles()
    assert expected_compiles[1] > 0

    torch.compiler.reset()
    model, trap, module = with_trap(architecture)
    model.eval().compile(backend=guarded.backend(inner="aot_eager"))
    assert torch.equal(generate(model, architecture), expected)
    assert compiles() == expected_compiles

    trap.gain.fill_(-1)
    assert_blames(fault_of(lambda: generate(model, architecture)), "forward", module)
