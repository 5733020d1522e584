"""A comparison as JSON, and as one self-contained HTML page."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

from matplotlib.figure import Figure

from ap2zoo.evaluation import curves, plots
from ap2zoo.evaluation.comparison import Comparison
from ap2zoo.evaluation.tables import Fields, Table

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; } img { width: 100%; } div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem; white-space: nowrap; }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #ccc; text-align: right; }
th:first-child, td:first-child { text-align: left; } p { white-space: pre-line; }
td img { width: 6rem; display: block; image-rendering: pixelated; }
"""


def json_report(heading: Mapping[str, Any], comparison: Comparison) -> str:
    """`heading` holds the fields that come first."""
    distances = {
        name: {key: asdict(distance) for key, distance in found.items()}
        for name, found in comparison.distances.items()
    }
    fields = {
        **heading,
        "images": len(comparison.labels),
        "methods": comparison.quality,
        "distance_from_sampling": distances,
        "reference_images": len(comparison.reference.entropy) if comparison.reference else 0,
        "corruptions": comparison.corruptions,
        "reliability": curves.reliability(comparison),
        "risk": curves.risk(comparison),
        "spread": curves.spread(comparison),
    }
    return json.dumps(fields, indent=2)


def html_report(title: str, comparison: Comparison, tables: Sequence[Table], advice: Fields) -> str:
    sections = list(map(html_table, tables))
    text = (
        "Lines are the best thresholds in hindsight. Dots are what a max_error accepts, with its guarantee."
    )
    figure = plots.acceptance(comparison, advice.get("acceptance", []))
    sections.insert(1, _figure("Accepted share against rate", text, figure))
    text = "On the diagonal, a confidence of 0.8 is right 80% of the time. Larger dots hold more images."
    sections.append(_figure("Reliability", text, plots.reliability(comparison)))
    if comparison.reference is not None:
        text = "Each dot is one class of one image. On the diagonal, one pass agrees with sampling."
        sections.append(_figure("Spread of the probabilities", text, plots.spread(comparison)))
    if comparison.corruptions:
        text = "Where accuracy falls, a useful model keeps its ECE low or flags the images."
        sections.append(_figure("Under noise, blur and rotation", text, plots.corruptions(comparison)))
    return html_page(title, sections)


def html_page(title: str, sections: Sequence[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n"
        + "\n".join(sections)
        + "\n</html>\n"
    )


def html_table(table: Table) -> str:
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
