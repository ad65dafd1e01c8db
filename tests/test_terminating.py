"""SIGTERM loses no line of a run log, and leaves the script's handler and exit status alone."""

import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be handled there")

SCRIPT = """
import datetime, os, signal, sys, threading, torch, guarded

def again(number, frame):
    print("handled", flush=True)
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)

def at_once(number, frame):
    print("handled", flush=True)
    os._exit(7)

def passing_on(number, frame):
    print("handled", flush=True)
    if callable(previous):
        previous(number, frame)

weight = torch.nn.Parameter(torch.ones(1))
optimizer = guarded.protect(torch.optim.SGD([weight]), run_log="own.jsonl")
if handler := globals().get(sys.argv[1]):
    previous = signal.signal(signal.SIGTERM, handler)
with guarded.testing.held_back(0 if handler else 1000):
    for step in range(20):
        weight.grad = torch.ones(1)
        optimizer.step()
    assert signal.getsignal(signal.SIGTERM) == (handler or signal.SIG_DFL)
    if sys.argv[1] == "stuck":
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        torch.distributed.HashStore().wait(["never"], datetime.timedelta(seconds=100))
    signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize(
    ("command", "handler", "status"),
    [
        ([], "none", -signal.SIGTERM),
        ([], "stuck", -signal.SIGTERM),
        ([], "at_once", 7),
        ([], "passing_on", 0),
        (["-m", "guarded", "run", "--protect"], "again", -signal.SIGTERM),
    ],
)
def test_sigterm(tmp_path, command, handler, status):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = [sys.executable, *command, "train.py", handler]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (
        status,
        "handled\n" * (handler not in ("none", "stuck")),
    ), done.stderr
    assert (tmp_path / "own.jsonl").read_text().count('"type":"step"') == 20
    if command:
        assert "20 steps, 0 skipped" in done.stderr
        assert "own.jsonl (open it" in done.stderr
