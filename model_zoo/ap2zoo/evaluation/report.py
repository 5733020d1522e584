"""A report as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure

from ap2zoo.evaluation import plots
from ap2zoo.evaluation.tables import Fields, Table

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; } img { width: 100%; } div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem; white-space: nowrap; }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #ccc; text-align: right; }
th:first-child, td:first-child { text-align: left; } p { white-space: pre-line; }
td img { width: 6rem; display: block; image-rendering: pixelated; }
"""


def html_report(report: Fields, tables: Sequence[Table]) -> str:
    title, sections = f"{report['model']} on {report['data']}", list(map(_table, tables))
    if "risk" in report:
        text = "Lines are the best thresholds in hindsight. Dots are what a max_error accepts, with its guarantee."
        sections.insert(1, _figure("Accepted share against rate", text, plots.acceptance(report)))
        text = "On the diagonal, a confidence of 0.8 is right 80% of the time. Larger dots hold more images."
        sections.append(_figure("Reliability", text, plots.reliability(report)))
    if report.get("spread"):
        text = "Each dot is one class of one image. On the diagonal, one pass agrees with sampling."
        sections.append(_figure("Spread of the probabilities", text, plots.spread(report)))
    if report.get("corruptions"):
        text = "Where accuracy falls, a useful model keeps its ECE low or flags the images."
        sections.append(_figure("Under noise, blur and rotation", text, plots.corruptions(report)))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n"
        + "\n".join(sections)
        + "\n</html>\n"
    )


def _table(table: Table) -> str:
    header, *body = ([escape(cell) for cell in row] for row in table.rows)
    if table.pictures:
        header = ["as the model saw it", *header]
        body = [[f'<img alt="" src="{url}">', *row] for url, row in zip(table.pictures, body, strict=True)]
    rows = (
        "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in row) + "</tr>"
        for tag, row in [("th", header), *(("td", row) for row in body)]
    )
    note = f"\n<p>{escape(table.note)}</p>" if table.note else ""
    return f"<h2>{escape(table.title)}</h2>\n<div><table>{''.join(rows)}</table></div>{note}"


def _figure(title: str, text: str, figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return f'<h2>{title}</h2>\n<p>{text}</p>\n<img alt="{title}" src="{source}">'
