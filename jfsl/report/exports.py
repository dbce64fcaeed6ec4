"""Tables as Markdown and LaTeX, in which users' text stays text."""

import re
from collections.abc import Iterator, Sequence

from jfsl.report.tables import Table

MARKDOWN_OPENING = "<!-- jfsl report -->"
LATEX_OPENING = r"% jfsl report. It needs \usepackage{booktabs}."
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # After \\ they would be arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {
        "±": r"$\pm$",
        "λ": r"$\lambda$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "‖": r"$\|$",
        "§": r"\S{}",
        "¶": r"\P{}",
    }
)


def markdown(tables: Sequence[Table]) -> str:
    return "\n".join([MARKDOWN_OPENING, *(line for t in tables for line in _markdown(t)), ""])


def latex(tables: Sequence[Table]) -> str:
    return "\n".join([LATEX_OPENING, *(line for table in tables for line in _latex(table)), ""])


def _markdown(table: Table) -> Iterator[str]:
    def plain(text: str) -> str:
        # An underscore between letters has no effect.
        return re.sub(r"([\\`*\[\]<>|&$~#]|\b_|_\b)", r"\\\1", text.replace("\n", " "))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(plain, cells))} |"

    rule = ["---"] * table.words + ["--:"] * (len(table.header) - table.words)
    yield from ("", f"### {plain(table.title)}", "", line(table.header), line(rule))
    yield from map(line, table.rows)
    if table.notes:
        yield from ("", plain(" ".join(table.notes)))


def _latex(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

    caption = " ".join([f"{table.title}.", *table.notes]).translate(_LATEX)
    columns = "l" * table.words + "r" * (len(table.header) - table.words)
    yield from ("", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}")
    yield from (rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.header), r"\midrule")
    yield from map(line, table.rows)
    yield from (r"\bottomrule", r"\end{tabular}", r"\end{table}")
