import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["traced", "anomaly"])
def test_the_examples_run_and_print_what_their_comments_say(page, tmp_path, capsys):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"))
    printed = re.findall(r"^(.*`), step \d+$", capsys.readouterr().out, re.MULTILINE)
    assert printed
    assert printed == re.findall(r"print\(error\)  # (.*`)", code)
