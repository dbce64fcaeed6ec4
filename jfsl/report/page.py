"""One self-contained page from results, with its tables as Markdown and LaTeX too."""

import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import jinja2

from jfsl.evaluation.results import Result, Tables
from jfsl.report import citations, exports, tables

OPENING = "<!doctype html><!-- jfsl report -->"
# How each of a report's files begins.
OPENINGS = {
    ".html": OPENING,
    ".md": exports.MARKDOWN_OPENING,
    ".tex": exports.LATEX_OPENING,
    ".bib": citations.OPENING,
}


def render(results: Sequence[Result], studies: Tables) -> dict[str, str]:
    """Returns each file's text under its suffix."""
    # A rerun with nothing new need not import Matplotlib and SciPy.
    from jfsl.report.charts import charts
    from jfsl.report.comparison import comparison_tables

    names, sound = tables.Names(results), [result for result in results if not result.failure]
    sections = {
        "Study": [] if "trials" in studies else list(tables.study_tables(studies)),
        "Comparison": list(comparison_tables(results, names))
        if studies.keys() <= {"trials"}
        else [],
        "Accuracy": list(tables.accuracy_tables(results, names)),
        "Paired differences": list(tables.paired_tables(sound, names)),
        "Selection": list(tables.selection_tables(sound, names)),
        "Search": list(tables.study_tables(studies)) if "trials" in studies else [],
    }
    everything = [table for section in sections.values() for table in section]
    texts = {".md": exports.markdown(everything), ".tex": exports.latex(everything)}
    texts[".bib"] = citations.bibliography(result.method for result in results)
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        datasets=list(tables.grouped(results, names.dataset)),
        failures=[result.failure for result in results if result.failure],
        sections={title: own for title, own in sections.items() if own},
        charts=charts(sound, names, studies),
        downloads={suffix: urllib.parse.quote(t, errors="replace") for suffix, t in texts.items()},
    )
    return {".html": f"{OPENING}\n{page}\n", **texts}
