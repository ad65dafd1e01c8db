import json
import math
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import guarded
from guarded.files.runlog import writing
from guarded.files.runlog.writing import RunLog

MODULES = ("embed", "head")


def write_steps(log, steps, modules=MODULES, value=1.5):
    for step in steps:
        norms = [value] * len(modules)
        log.step(
            step, loss=value, norm=value, clip=1.0, skipped=False, modules=modules, norms=norms
        )


def records(path, kind=None):
    """Fails on the NaN and Infinity that Python's parser would let through."""
    found = [json.loads(row, parse_constant=pytest.fail) for row in path.read_text().splitlines()]
    return [record for record in found if kind in (None, record["type"])]


def steps_in(path):
    return [record["step"] for record in records(path, "step")]


def test_lines_are_strict_json_and_names_are_written_when_they_change(tmp_path):
    log = RunLog(path := tmp_path / "new" / "run.jsonl")
    for step, value in enumerate([1e-30, math.nan, math.inf, -math.inf]):
        write_steps(log, [step], value=value)
    log.step(4, loss=None, norm=2.0, clip=0.5, skipped=True, modules=('a"\n',), norms=[2.0])
    log.flush()
    assert [r["type"] for r in records(path)] == [
        "start",
        "modules",
        *["step"] * 4,
        "modules",
        "step",
    ]
    assert [r["loss"] for r in records(path, "step")] == [
        1e-30,
        "NaN",
        "Infinity",
        "-Infinity",
        None,
    ]
    assert records(path)[-2:] == [
        {"type": "modules", "names": ['a"\n']},
        {
            "type": "step",
            "step": 4,
            "loss": None,
            "norm": 2,
            "clip": 0.5,
            "skipped": True,
            "norms": [2],
        },
    ]


def test_a_fault_carries_the_line_that_it_blames_and_no_other(tmp_path):
    (source := tmp_path / "model.py").write_text("one\ntwo\nthree\n")
    log = RunLog(path := tmp_path / "run.jsonl")
    fault = guarded.Fault(phase="forward", kind="nan", file=str(source), line=2)
    log.fault(fault)
    log.flush()
    [record] = records(path, "fault")
    assert record["fault"] == fault.to_dict()
    assert record["sources"][0]["text"] == ["two"]


@pytest.mark.parametrize("text", ['{"text": "mine"}\n', '{"step": 1, "norms": [2.0]}\n'])
def test_no_line_goes_into_a_file_of_the_users(tmp_path, text):
    for name in ("run.1.jsonl", "taken.jsonl"):
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="not a run log"):
        RunLog(tmp_path / "taken.jsonl")
    older, newer = RunLog(path := tmp_path / "run.jsonl"), RunLog(path)
    path.write_text(text)
    for log in (older, newer):
        write_steps(log, [0])
        log.flush()
    assert steps_in(tmp_path / "run.2.jsonl") == [0]
    assert {(tmp_path / f"{name}.jsonl").read_text() for name in ("run", "run.1", "taken")} == {
        text
    }


def test_a_resumed_run_appends_even_after_half_a_line(tmp_path):
    write_steps(first := RunLog(path := tmp_path / "run.jsonl"), range(3))
    first.flush()
    path.write_bytes(path.read_bytes()[:-10])
    write_steps(second := RunLog(path), range(2, 4))
    second.flush()
    lines = path.read_text().splitlines()
    assert [json.loads(line).get("step") for line in lines[5:]] == [None, None, 2, 3]


def test_each_rank_has_its_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    RunLog(tmp_path / "run.jsonl").flush()
    assert os.listdir(tmp_path) == ["run.rank3.jsonl"]
    assert records(tmp_path / "run.rank3.jsonl")[0]["rank"] == 3


def test_two_optimizers_do_not_mix_their_steps(tmp_path, caplog):
    older, newer = RunLog(tmp_path / "run.jsonl"), RunLog(tmp_path / "run.jsonl")
    write_steps(older, [1])
    write_steps(newer, [2])
    older.flush()
    newer.flush()
    assert (steps_in(tmp_path / "run.1.jsonl"), steps_in(tmp_path / "run.jsonl")) == ([1], [2])
    assert "two optimizers share" in caplog.text


def test_a_log_that_is_moved_away_starts_again(tmp_path):
    write_steps(log := RunLog(path := tmp_path / "run.jsonl"), [0])
    log.flush()
    path.unlink()
    write_steps(log, [1])
    log.flush()
    assert [record["type"] for record in records(path)] == ["start", "modules", "step"]


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a folder"), ("train.py", "not a run log"), ("train.py/run.jsonl", "cannot write")],
)
def test_a_bad_path_fails_at_once_and_harms_nothing(tmp_path, name, message):
    (tmp_path / "train.py").write_text("import torch\n")
    with pytest.raises(ValueError, match=message):
        RunLog(tmp_path / name)
    assert (tmp_path / "train.py").read_text() == "import torch\n"


def test_a_full_disk_loses_steps_says_so_and_recovers(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    log, before = RunLog(path := tmp_path / "run.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, before[1]))
    try:
        for step in range(3):
            write_steps(log, [step])
            log.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    write_steps(log, [3])
    log.flush()
    assert [record["type"] for record in records(path)] == ["start", "lost", "modules", "step"]
    assert records(path, "lost")[0]["count"] == 3
    assert caplog.text.count("training goes on") == 1


def test_a_disk_that_hangs_bounds_the_memory_and_keeps_the_faults(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_CAPACITY", 100)
    monkeypatch.setattr(writing, "_PATIENCE", 0.01)
    log, responds, writers = RunLog(path := tmp_path / "run.jsonl"), threading.Event(), set()
    append = log._append

    def hanging(*arguments, **options):
        writers.add(threading.current_thread())
        responds.wait(60)
        append(*arguments, **options)

    log._append = hanging
    write_steps(log, range(5000))
    log.fault(guarded.Fault(phase="forward", kind="nan"))
    responds.set()
    log.flush()
    assert threading.current_thread() not in writers
    assert len(steps_in(path)) <= 200
    assert len(steps_in(path)) + sum(r["count"] for r in records(path, "lost")) == 5000
    assert len(records(path, "fault")) == 1


def test_steps_reach_the_file_without_a_flush(tmp_path):
    write_steps(RunLog(path := tmp_path / "run.jsonl"), range(3))
    deadline = time.monotonic() + 60
    while path.read_text().count("\n") < 5 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert steps_in(path) == [0, 1, 2]


ENDINGS = """
import atexit, os, signal, sys
atexit.register(lambda: write(4))  # it runs after guarded's own exit handler
from guarded.files.runlog.writing import RunLog

def write(step):
    log.step(step, loss=1.0, norm=1.0, clip=1.0, skipped=False, modules=(), norms=())

log = RunLog("run.jsonl")
write(0)
log.flush()
write(1)
if os.fork() == 0:
    log.flush()
    os._exit(0)
os.wait()
write(2)
write(3)
if sys.argv[1] == "SIGTERM":
    signal.raise_signal(signal.SIGTERM)
if sys.argv[1] == "error":
    raise OSError("no room\\nsecond line")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("ending", "count"), [("error", 5), ("SIGTERM", 4)])
def test_each_step_is_written_once_across_a_fork_and_the_end(tmp_path, ending, count):
    done = subprocess.run([sys.executable, "-c", ENDINGS, ending], cwd=tmp_path, timeout=300)
    assert done.returncode == (1 if ending == "error" else -signal.SIGTERM)
    assert steps_in(tmp_path / "run.jsonl") == list(range(count))
    error = {"error": "OSError: no room"} if ending == "error" else {}
    assert records(tmp_path / "run.jsonl", "end") == [
        {"type": "end", "how": ending.lower(), **error}
    ]


def test_a_log_ends_once_also_after_its_optimizer_is_gone_and_a_deleted_one_stays_away(tmp_path):
    for name in ("run.jsonl", "run.jsonl", "deleted.jsonl"):
        write_steps(RunLog(tmp_path / name), [0])
    writing.flush_all()
    (tmp_path / "deleted.jsonl").unlink()
    writing.end_all("error", KeyboardInterrupt())
    writing.end_all("exit")
    writing.flush_all()
    assert os.listdir(tmp_path) == ["run.jsonl"]
    assert [end["error"] for end in records(tmp_path / "run.jsonl", "end")] == ["KeyboardInterrupt"]


def test_a_burst_larger_than_the_buffer_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_CAPACITY", 100)
    monkeypatch.setattr(writing, "_PATIENCE", 60)
    write_steps(log := RunLog(path := tmp_path / "run.jsonl"), range(5000))
    log.flush()
    assert steps_in(path) == list(range(5000))
