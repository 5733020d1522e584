"""The recipe for wrong labels in docs/archive.md, run on any scores."""

import re

from tests.docs.pages import ROOT


def suspects(scores):
    blocks = re.findall(r"```python ci\n(.*?)```", (ROOT / "docs/archive.md").read_text("utf-8"), re.DOTALL)
    (recipe,) = (block for block in blocks if "cleanlab" in block)
    variables = {"print": lambda *_: None}
    exec(recipe.replace('"embedded.parquet"', repr(str(scores))), variables)
    return list(variables["suspects"]["name"])
