"""The examples of the manual run as they stand, and its links lead somewhere.

A page's Python blocks run as one program, in an empty folder. A comment on the line before a block
changes what is done with it:

    <!-- file: train.py -->        it is saved under that name, and not run
    <!-- run -->                   a shell block: it is run, after the program
    <!-- prints -->                a text block: its main rows are among what was printed
    <!-- run by tests/x/y.py -->   that file runs it, as it needs ranks, a GPU or a download

The `guarded` commands of all other shell blocks must at least get past the argument parser.
"""

import logging
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from guarded import cli

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("benchmarks/**/*.md"),
]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# Rows of a report whose wording may change, and their further lines.
ADVICE = re.compile(r"  (inputs|path|reached|why|note|saved|norm|grew| ) ")


def blocks(page, language):
    found = BLOCK.findall(page.read_text("utf-8"))
    return [(mark, text) for mark, kind, text in found if kind == language]


def name_of(page):
    return str(page.relative_to(ROOT))


def shape_of(line):
    """Without figures, paths and alignment, which differ from one run to the next."""
    return " ".join(re.sub(r"\S+\.py:\d+|-?\d*\.\d+(e[-+]\d+)?", "#", line).split())


def run_shell(commands):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = f'guarded() {{ python -m guarded "$@"; }}\n{commands}'
    done = subprocess.run(
        ["bash", "-ec", script], env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_examples_run_and_print_what_the_page_shows(
    page, tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    caplog.set_level(logging.INFO, "guarded")
    code = ""
    for mark, text in blocks(page, "python"):
        if mark.startswith("file: "):
            Path(mark.removeprefix("file: ")).write_text(text, encoding="utf-8")
        elif mark.startswith("run by "):
            assert page.name in (ROOT / mark.removeprefix("run by ")).read_text("utf-8")
        else:
            code += f"{text}\n"
    Path("page.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")
    printed = "\n".join([capsys.readouterr().out, *caplog.messages, ""])
    for headline in re.findall(r"print\(error\)  # (.*`)", code):
        assert headline in printed
    printed += "".join(run_shell(text) for mark, text in blocks(page, "sh") if mark == "run")
    shown = "".join(text for mark, text in blocks(page, "text") if mark == "prints").splitlines()
    lines = set(map(shape_of, printed.splitlines()))
    missing = [line for line in shown if not ADVICE.match(line) and shape_of(line) not in lines]
    assert list(filter(None, missing)) == [], printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands(page):
    for _, text in blocks(page, "sh"):
        for words in re.findall(r"(?:^|-m )guarded (.*)", text.replace("\\\n", ""), re.MULTILINE):
            cli._parser().parse_args(shlex.split(words, comments=True))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/(\w+\.md)\)", PAGES[0].read_text("utf-8")))
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == set()
