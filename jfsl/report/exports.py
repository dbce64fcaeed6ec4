"""Tables as Markdown and LaTeX, in which users' text stays text."""

import re
from collections.abc import Callable, Iterator, Sequence

import tabulate

from jfsl.report.tables import Table

MARKDOWN_OPENING = "<!-- jfsl report -->"
LATEX_OPENING = r"% jfsl report. It needs \usepackage{booktabs}."
# What tabulate's own escapes leave out. After \\, the first three would be taken for arguments.
_LATEX = str.maketrans(
    {character: f"{{{character}}}" for character in "[]*"}
    | {"|": r"\textbar{}", "±": r"$\pm$", "λ": r"$\lambda$", "‖": r"$\|$"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "¶": r"\P{}"}
)


def markdown(tables: Sequence[Table]) -> str:
    return "\n".join([MARKDOWN_OPENING, *(line for t in tables for line in _markdown(t)), ""])


def latex(tables: Sequence[Table]) -> str:
    return "\n".join([LATEX_OPENING, *(line for table in tables for line in _latex(table)), ""])


def _markdown(table: Table) -> Iterator[str]:
    def plain(text: str) -> str:
        # An underscore between letters has no effect.
        return re.sub(r"([\\`*\[\]<>|&$~#]|\b_|_\b)", r"\\\1", _one_line(text))

    yield from ("", f"### {plain(table.title)}", "", _body(table, "pipe", plain))
    if table.notes:
        yield from ("", plain(" ".join(table.notes)))


def _latex(table: Table) -> Iterator[str]:
    caption = _one_line(" ".join([f"{table.title}.", *table.notes]))
    caption = caption.translate(str.maketrans(tabulate.LATEX_ESCAPE_RULES)).translate(_LATEX)
    body = _body(table, "latex_booktabs", _one_line).translate(_LATEX)
    yield from (
        "",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        body,
        r"\end{table}",
    )


def _body(table: Table, style: str, escape: Callable[[str], str]) -> str:
    header, *rows = (list(map(escape, row)) for row in (table.header, *table.rows))
    sides = ["left" if column < table.words else "right" for column in range(len(header))]
    return tabulate.tabulate(rows, header, style, disable_numparse=True, colalign=sides)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())
