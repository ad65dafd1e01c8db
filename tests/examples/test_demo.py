import re
from pathlib import Path

import torch

from examples import demo

ROOT = Path(__file__).parents[2]


def test_the_model_learns_and_then_the_report_is_the_one_in_the_readme(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)  # a report gives paths from the working directory
    demo.main(["--inner", "aot_eager"])
    printed = capsys.readouterr().out
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] - 2
    assert "born in the backward pass of `sqrt`, step 99" in printed
    assert "blocks.0.attention_norm (RMSNorm)" in printed
    assert "rms = torch.sqrt(" in printed
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    assert printed.partition("guarded.NonFiniteError: ")[2] == shown


def test_the_fault_is_there_without_the_guard():
    model, batches = demo.GPT(), list(demo.batches())
    for batch, healthy in ((batches[-2], True), (batches[-1], False)):
        loss = model(*batch)
        gradients = torch.autograd.grad(loss, model.parameters())
        assert loss.isfinite()
        assert all(gradient.isfinite().all() for gradient in gradients) == healthy
