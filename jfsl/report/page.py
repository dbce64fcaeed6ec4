"""One self-contained page from results, with its tables as Markdown and LaTeX too."""

import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import jinja2

from jfsl.evaluation.results import Result, Tables
from jfsl.report import exports, tables

OPENING = "<!doctype html><!-- jfsl report -->"


def render(results: Sequence[Result], studies: Tables) -> dict[str, str]:
    """Returns each file's text under its suffix."""
    from jfsl.report.charts import charts  # A rerun with nothing new need not import Matplotlib.

    names, sound = tables.Names(results), [result for result in results if not result.failure]
    sections = {
        "Study": list(tables.study_tables(studies)),
        "Accuracy": list(tables.accuracy_tables(results, names)),
        "Paired differences": list(tables.paired_tables(sound, names)),
        "Selection": list(tables.selection_tables(sound, names)),
    }
    everything = [table for section in sections.values() for table in section]
    texts = {".md": exports.markdown(everything), ".tex": exports.latex(everything)}
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        datasets=list(tables.grouped(results, names.dataset)),
        failures=[result.failure for result in results if result.failure],
        sections={title: own for title, own in sections.items() if own},
        charts=charts(sound, names, studies),
        downloads={suffix: urllib.parse.quote(t, errors="replace") for suffix, t in texts.items()},
    )
    return {".html": f"{OPENING}\n{page}\n", **texts}
