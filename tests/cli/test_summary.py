"""What the summary of `guarded run`, and the page, say of the loss of a real run."""

import re
from pathlib import Path

from guarded.cli import main

SCRIPT = """
import sys, torch, guarded

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if "rewind" in sys.argv:
    optimizer = guarded.protect(optimizer, rewind=guarded.Rewind(every=10), run_log="run.jsonl")
for step in range(160):
    if step == 100 and "harm" in sys.argv:
        model.bias.data += 1000
    optimizer.zero_grad()
    loss = (model(torch.randn(64, 4)) - 1).abs().mean() + 1
    (guarded.probe_loss(loss) if "rewind" in sys.argv else loss).backward()
    optimizer.step()
"""


def row(label, shown):
    return "".join(re.findall(rf"^  {label} +(.*)", shown.partition("guarded: summary")[2], re.M))


def test_the_summary_tells_how_the_loss_ended(run, capsys, delivery):
    assert run(SCRIPT, "--protect", "train.py") == 0
    shown = capsys.readouterr().err
    assert re.fullmatch(
        r"from 1\S+ to 1.0\d+; its best was 1.0\d+, at step \d+", row("loss", shown)
    )
    assert not row("rewinds", shown)
    assert run(SCRIPT, "--protect", "train.py", "harm") == 0
    assert re.match(r"diverged: from 1\S+ to 99\d", row("loss", capsys.readouterr().err))


def test_the_summary_and_the_page_tell_of_a_rewind(run, capsys):
    assert run(SCRIPT, "--protect", "train.py", "harm", "rewind") == 0
    shown = capsys.readouterr().err
    assert re.match(r"from 1\S+ to 1.0", row("loss", shown))
    assert row("rewinds", shown) == "1 since the run began; rate_factor is 1"
    assert main(["report", "run.jsonl"]) == 0
    page = Path("run.html").read_text("utf-8")
    assert re.search(r"The run reached step 159.* to 1.0.*1 rewind was made", page)
