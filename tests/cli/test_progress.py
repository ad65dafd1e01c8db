import time

from guarded.cli import progress as module
from guarded.cli.progress import progress


def test_long_work_shows_how_far_it_is(capsys, monkeypatch):
    monkeypatch.setattr(module, "_QUIET_FOR", 0.01)
    monkeypatch.setattr(module, "_BETWEEN_LINES", 0.01)
    shown, deadline = "", time.monotonic() + 60
    with progress("reading") as report:
        report(1, 4)
        while "25%" not in shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown += capsys.readouterr().err
    assert "guarded: reading: 25%" in shown


def test_short_work_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(module, "_QUIET_FOR", 600)
    with progress("reading") as report:
        report(1, 4)
    assert capsys.readouterr().err == ""
