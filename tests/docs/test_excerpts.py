"""A Python block that begins with a source file's path shows lines of that file, in their order."""

import re

from tests.docs.pages import ROOT

EXCERPT = re.compile(r"^```python\n# (\S+\.py)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def test_the_worked_task_quotes_the_real_files():
    excerpts = EXCERPT.findall((ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(excerpts) == 3
    for path, code in excerpts:
        remaining = iter((ROOT / path).read_text("utf-8").splitlines())
        assert [line for line in code.splitlines() if line and line not in remaining] == [], path
