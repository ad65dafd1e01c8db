import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import compiled, fault_of

from guarded.cli import main

FAULT = str(Path(__file__).parent.parent / "files/faults/samples/version1.guarded")
LOG = str(Path(__file__).parent.parent / "files/runlog/samples/version1.jsonl")


def status_of(*words):
    try:
        return main([str(word) for word in words])
    except SystemExit as exit:
        return exit.code


def test_replay_needs_neither_the_script_nor_its_process(tmp_path):
    command = [sys.executable, "-m", "guarded", "replay", FAULT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0
    assert done.stdout.startswith("Inf born in the backward pass of `sqrt`, step 0\n")
    assert "return torch.sqrt(kept).sum()" in done.stdout
    assert "reproduced" in done.stderr


def test_replay_as_json(capsys):
    assert status_of("replay", "--json", FAULT) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["reproduced"], shown["fault"]["op"]) == (True, "sqrt")


def test_a_file_with_only_a_report_prints_it_and_fails(tmp_path, capsys):
    fault_of(lambda: compiled(torch.log, fault_dir=tmp_path, replay_bytes=0)(-torch.ones(2)))
    assert status_of("replay", *tmp_path.iterdir()) == 1
    shown = capsys.readouterr()
    assert "probably born in the forward pass of `log`" in shown.out
    assert "not replayed" in shown.err


def test_report_writes_beside_the_log_or_where_it_is_told(tmp_path, capsys):
    log = shutil.copy(LOG, tmp_path / "run.jsonl")
    assert status_of("report", log) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'run.html'}\n"
    assert status_of("report", log, "-o", tmp_path / "new" / "page.html") == 0
    assert (tmp_path / "new" / "page.html").read_bytes() == (tmp_path / "run.html").read_bytes()
    assert status_of("report", log, "-o", log) == 2
    assert Path(log).read_bytes() == Path(LOG).read_bytes()


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["--version"], "guarded 0."),
        (["--help"], "exit status"),
        (["run", "--help"], "torchrun"),
        (["replay", "--help"], "FILE"),
        (["report", "--help"], "--output"),
    ],
)
def test_help_and_version(capsys, words, text):
    assert status_of(*words) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["replay", "missing"], "missing: No such file"),
        (["replay", "."], "Is a directory"),
        (["replay", LOG], "it is a run log"),
        (["report", "missing"], "missing: No such file"),
        (["report", "."], "Is a directory"),
        (["report", FAULT], "it is a fault file"),
        (["report", LOG, "-o", f"{LOG}/page.html"], "cannot write"),
        (["run"], "name the script"),
        (["run", "missing.py"], "missing.py: No such file"),
        (["run", "python", "train.py"], "leave out 'python'"),
        (["run", "--level", "high", "train.py"], "invalid choice"),
        (["run", "--replay-bytes", "lots", "train.py"], "not a size"),
        (["run", "--fault-dir", LOG, "train.py"], "is a file"),
    ],
)
def test_mistakes_get_one_message_and_status_2(capsys, words, message):
    assert status_of(*words) == 2
    shown = capsys.readouterr()
    assert message in shown.err
    assert shown.out == ""
