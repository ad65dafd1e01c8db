"""What `guarded report` exports is what `metrics()` gave during the run."""

import csv
import io
import shutil
from pathlib import Path

import pytest
import torch
from support import compiled
from torch import nn

import guarded
from guarded.cli import main
from guarded.files.runlog import lines

OLD = Path(__file__).parent / "samples/version1.jsonl"
NEW = OLD.with_name("version3.jsonl")
FORMULA = '=HYPERLINK("x"),\n@é'


class Exponential(nn.Linear):
    def forward(self, x):
        return super().forward(x).exp().log1p().mean()


@pytest.fixture
def run(tmp_path):
    """A run that goes on in the log of an earlier release, and drifts. Its log and its metrics."""
    log = shutil.copy(OLD, tmp_path / "run.jsonl")
    model, x, metrics = nn.Sequential(), torch.randn(8, 4), []
    model.add_module(FORMULA, Exponential(4, 4))
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), run_log=log, health_every=1)
    while not optimizer.stats.skipped:
        model[0].weight.data *= 1.1
        forward(x).backward()
        optimizer.step()
        optimizer.zero_grad()
        metrics.append(optimizer.metrics())
    optimizer._stepper.ledger.monitor.run_log.flush()
    return str(log), metrics, optimizer.alerts[0]


def test_csv(run, tmp_path):
    log, metrics, alert = run
    assert main(["report", log, "--csv", str(tmp_path)]) == 0
    assert not (tmp_path / "run.html").exists()
    with open(tmp_path / "run.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    old, new = rows[:6], rows[6:]
    assert [row["loss"] for row in old] == ["4.0", "3.0", "nan", "2.5", "2.75", ""]
    assert old[2]["events"].startswith("nan: NaN born")
    for row, expected in zip(new[:-1], metrics[:-1], strict=True):
        assert {key: float(row[key]) for key in expected} == pytest.approx(expected, rel=1e-3)
    assert new[alert.step]["events"].startswith("alert: `=HYPERLINK")
    assert (new[-1]["skipped"], new[-1]["events"][:4]) == ("1", "inf:")


def test_csv_has_rates_times_and_rewinds_where_the_log_has_them(capsys):
    def last_row(log):
        assert main(["report", str(log), "--csv", "-"]) == 0
        row = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))[-1]
        return [row[name] for name in ("lr", "rate_factor", "test", "rewinds", "time", "events")]

    assert last_row(OLD) == [""] * 6
    report = "rewind: Rewound from step 3 to step 2 | reason the loss rose | first tête"
    assert last_row(NEW) == ["0.002", "0.25", "1", "1", "1798202081.0", report]


def test_tensorboard_has_rates_times_and_rewinds(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert main(["report", str(NEW), "--tensorboard", str(tmp_path)]) == 0
    events = reading.EventAccumulator(str(tmp_path), purge_orphaned_data=False).Reload()
    last = [events.Scalars(name)[-1] for name in ("lr", "rate_factor", "rewinds")]
    assert [point.value for point in last] == pytest.approx([0.002, 0.25, 1])
    [text] = events.Tensors("rewind/text_summary")
    assert {(point.step, point.wall_time) for point in (*last, text)} == {(3, 1798202081)}


def test_no_text_of_a_log_becomes_a_formula(tmp_path, capsys):
    fault = lines.fault(guarded.Fault("forward", "nan")).replace('"nan"', '"-1+1"')
    text = [lines.step(0, -1.0, 1.0, 1.0, False, []), lines.health(0, {(" =1", "x"): -2.0}), fault]
    (log := tmp_path / "run.jsonl").write_text("".join(text))
    assert main(["report", str(log), "--csv", "-"]) == 0
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["loss"], row["' =1/x"], row["events"][:6]) == ("-1.0", "-2", "'-1+1:")


def test_tensorboard(run, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log, metrics, alert = run
    page, board = tmp_path / "page.html", tmp_path / "board"
    assert main(["report", log, "--tensorboard", str(board), "-o", str(page)]) == 0
    assert "First sign of trouble" in page.read_text("utf-8")
    events = reading.EventAccumulator(str(board), purge_orphaned_data=False).Reload()
    for key, value in metrics[alert.step].items():
        if key != "step":
            logged = {point.step: point.value for point in events.Scalars(key)}
            assert logged[alert.step] == pytest.approx(value, rel=1e-3)
    text = events.Tensors("alert/text_summary")[0]
    assert text.step == alert.step
    assert all(line.startswith(b"    ") for line in text.tensor_proto.string_val[0].splitlines())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--csv", "run.jsonl"], "would overwrite the log"),
        (["--csv", "out", "-o", "out"], "the same place"),
        (["--csv", "run.jsonl/run.csv"], "cannot write"),
        (["--tensorboard", "run.jsonl"], "needs a folder"),
    ],
)
def test_a_wrong_place_is_refused_and_nothing_is_lost(
    flags, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(OLD, "run.jsonl")
    assert main(["report", "run.jsonl", *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [OLD.read_bytes()]
