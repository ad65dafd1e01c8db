"""What many test files share."""

import linecache
import re
from pathlib import Path

import pytest
import torch

import guarded

INNERS = ("aot_eager", "inductor")


def compiled(target, inner="aot_eager", **options):
    return torch.compile(target, backend=guarded.backend(inner=inner, **options))


def fault_of(action):
    """The fault that `action` raises, at once or at the check after it."""
    with pytest.raises(guarded.NonFiniteError) as caught:  # noqa: PT012
        action()
        guarded.check()
    return caught.value.fault


def logged_by(action, caplog):
    """The report of a fault that skips no step of a protected run."""
    caplog.clear()
    action()
    guarded.check()
    (message,) = caplog.messages
    assert message.startswith("No step was skipped for this: ")
    return message


def source_of(fault):
    return linecache.getline(fault.file, fault.line).strip()


def code_of(page, test_file):
    """The example on a page of the manual that tests/test_manual.py leaves to that file."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    mark = rf"<!-- run by \S*/{re.escape(Path(test_file).name)} -->"
    return re.search(rf"{mark}\n```python\n(.*?)```", text, re.DOTALL)[1]
