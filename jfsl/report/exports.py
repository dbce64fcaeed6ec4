"""Tables as Markdown and LaTeX, in which users' text stays text."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import tabulate

from jfsl.report.tables import Table

MARKDOWN_OPENING = "<!-- jfsl report -->"
LATEX_OPENING = r"% jfsl report. It needs \usepackage{booktabs}."
# Without the package graphicx, a wide table stays as it is.
_SHRUNK_TO_FIT = (
    r"\providecommand{\resizebox}[3]{#3}"
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
)
# After \\, a bracket or a star would be taken for an argument.
_LATEX = str.maketrans(
    tabulate.LATEX_ESCAPE_RULES
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"|": r"\textbar{}", "±": r"$\pm$", "λ": r"$\lambda$", "‖": r"$\|$", "≥": r"$\geq$"}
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

    above = (text for text, width in table.spans for _ in range(width))
    header = [f"{next(above, '')} {text}".strip() for text in table.header]
    rows = []
    for place, row in enumerate(_marked(table, plain, "**{}**")):
        rows += [[f"*{table.groups[place]}*"], row] if place in table.groups else [row]
    sides = ["left" if column < table.words else "right" for column in range(len(header))]
    body = tabulate.tabulate(
        rows, list(map(plain, header)), "pipe", disable_numparse=True, colalign=sides
    )
    yield from ("", f"### {plain(table.title)}", "", body)
    if table.notes:
        yield from ("", plain(" ".join(table.notes)))


def _latex(table: Table) -> Iterator[str]:
    def plain(text: str) -> str:
        return _one_line(text).translate(_LATEX)

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    width, kind = len(table.header), "table*" if table.spans else "table"
    yield from ("", rf"\begin{{{kind}}}", r"\centering")
    yield rf"\caption{{{plain(' '.join([f'{table.title}.', *table.notes]))}}}"
    if table.spans:
        yield r"\footnotesize\setlength{\tabcolsep}{3pt}"
    yield from (
        _SHRUNK_TO_FIT,
        rf"\begin{{tabular}}{{{'l' * table.words}{'r' * (width - table.words)}}}",
        r"\toprule",
    )
    if table.spans:
        yield line(rf"\multicolumn{{{count}}}{{c}}{{{plain(text)}}}" for text, count in table.spans)
        ends = itertools.accumulate(count for _, count in table.spans)
        spans = zip(table.spans, ends, strict=True)
        yield " ".join(rf"\cmidrule(lr){{{end - n + 1}-{end}}}" for (text, n), end in spans if text)
    yield line(map(plain, table.header))
    for place, row in enumerate(_marked(table, plain, r"\textbf{{{}}}")):
        if place in table.groups or not place:
            yield r"\midrule"
        if place in table.groups:
            yield line([rf"\multicolumn{{{width}}}{{l}}{{\emph{{{table.groups[place]}}}}}"])
        if table.citations and table.citations[place]:
            row[0] += rf"~\cite{{{table.citations[place]}}}"
        yield line(row)
    yield from (r"\bottomrule", r"\end{tabular}}", rf"\end{{{kind}}}")


def _marked(table: Table, escape: Callable[[str], str], bold: str) -> Iterator[list[str]]:
    for i, row in enumerate(table.rows):
        yield [
            (bold if (i, j) in table.bold else "{}").format(escape(t)) for j, t in enumerate(row)
        ]


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())
