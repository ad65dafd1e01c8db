"""The examples of the manual run as they stand, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_HERE = ["README", "start", "optimizers", "options", "internals", "traced", "anomaly"]


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem in RUN_HERE], ids=lambda p: p.stem)
def test_the_examples_run_and_print_what_their_comments_say(page, tmp_path, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    assert code
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"))
    printed = re.findall(r"^(.*`), step \d+$", capsys.readouterr().out, re.MULTILINE)
    assert printed == re.findall(r"print\(error\)  # (.*`)", code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
