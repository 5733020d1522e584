"""The project's Markdown pages."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("model_zoo/pretrained/*/README.md")),
]


def name_of(page):
    return page.relative_to(ROOT).as_posix()
