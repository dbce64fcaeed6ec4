"""The report's charts, as SVG."""

import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from jfsl.evaluation.results import Result, Tables
from jfsl.report.tables import Names, by_setting, grouped

_COLOURS = [*matplotlib.color_sequences["tab20"][::2], *matplotlib.color_sequences["tab20"][1::2]]
_PANELS_PER_ROW = 3
_IMBALANCE = "imbalance (the Dirichlet's parameter)"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jfsl",
    "text.parse_math": False,  # Users' names may hold dollar signs.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


class Chart(NamedTuple):
    title: str
    svg: str
    legend: dict[str, str]  # Names and their colours.


def charts(results: Sequence[Result], names: Names, tables: Tables) -> list[Chart]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        return [*_accuracy_charts(results, names), *_importance_charts(tables)]


def _accuracy_charts(results: Sequence[Result], names: Names) -> Iterator[Chart]:
    rows = grouped(results, names.row)
    ranked = sorted(rows, key=lambda row: -np.mean([result.accuracy for result in rows[row]]))
    colours = dict(zip(ranked, map(matplotlib.colors.to_hex, _COLOURS), strict=False))
    shown = [result for row in colours for result in rows[row]]
    which = f" (the {len(colours)} most accurate)" if len(colours) < len(rows) else ""

    def lines(axis: str, x: Callable[[Result], float], fixed: Callable[[Result], str]) -> Any:
        placed = [result for result in shown if x(result)]  # Variable ways and shots are 0.
        panels = grouped(placed, lambda result: names.dataset(result) + fixed(result))
        panels = {title: own for title, own in panels.items() if len(set(map(x, own))) > 1}
        if panels:
            svg = _panels(panels, lambda axes, own: _lines(axes, own, axis, x, names, colours))
            yield Chart(f"Accuracy against {axis}{which}", svg, colours)

    yield from lines("ways", lambda r: r.ways, lambda r: f", {r.shots}-shot{_queries(r)}")
    yield from lines("shots", lambda r: r.shots, lambda r: f", {r.ways}-way{_queries(r)}")
    # From balanced queries on the left to the smallest parameter, which is the most unequal.
    levels = sorted({result.imbalance for result in shown}, key=lambda a: -a if a else -np.inf)
    yield from lines(
        _IMBALANCE,
        lambda r: 1 + levels.index(r.imbalance),
        lambda r: f", {dataclasses.replace(r, imbalance=0).setting}",
    )
    yield from lines(
        "milliseconds an episode", lambda r: 1e3 * r.seconds / r.episodes, lambda r: ""
    )
    wide = {title: own for title, own in by_setting(shown) if len(grouped(own, names.dataset)) > 2}
    if wide:
        svg = _panels(wide, lambda axes, own: _radar(axes, own, names, colours), polar=True)
        yield Chart(f"Accuracy across datasets{which}", svg, colours)


def _queries(result: Result) -> str:
    """What its setting says beyond the ways and shots."""
    return str(result.setting).partition("-shot")[2]


def _lines(
    axes: Any,
    results: Sequence[Result],
    label: str,
    x: Callable[[Result], float],
    names: Names,
    colours: Mapping[str, str],
) -> None:
    timed = label not in ("ways", "shots", _IMBALANCE)
    for row, own in grouped(sorted(results, key=x), names.row).items():
        points = np.array([(x(result), result.accuracy, result.ci95) for result in own]).T
        axes.errorbar(*points, fmt="o" if timed else "o-", ms=3.5, lw=1.3, color=colours[row])
    axes.set(xlabel=label, ylabel="accuracy (%)")
    if timed:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 3), numticks=12))
    else:
        ticks = {
            x(r): (f"{r.imbalance:g}" if r.imbalance else "none") if label == _IMBALANCE else x(r)
            for r in results
        }
        axes.set_xticks(list(ticks), list(ticks.values()))


def _radar(axes: Any, results: Sequence[Result], names: Names, colours: Mapping[str, str]) -> None:
    datasets = list(grouped(results, names.dataset))
    angles = np.linspace(0, 2 * np.pi, len(datasets) + 1)
    for row, own in grouped(results, names.row).items():
        values = {names.dataset(result): result.accuracy for result in own}
        ring = [values.get(name, np.nan) for name in (*datasets, datasets[0])]
        axes.plot(angles, ring, "o-", ms=3, lw=1.3, color=colours[row])
    axes.set_theta_zero_location("N")
    axes.set_xticks(angles[:-1], [name.replace(" (", "\n(") for name in datasets])
    axes.tick_params(axis="x", pad=12)
    axes.set_ylim(max(min(result.accuracy for result in results) - 15, 0), None)
    axes.yaxis.set_major_locator(matplotlib.ticker.MaxNLocator(4))


def _importance_charts(tables: Tables) -> Iterator[Chart]:
    panels: dict[str, list[Any]] = {}
    for row in tables.get("importance", ()):
        shots = "whole classes" if row["shots"] == "all" else f"{row['shots']}-shot"
        title = f"{row.get('run', '')} {row['dataset']}, {row['ways']}-way, {shots}"
        panels.setdefault(title, []).append(row)

    def bars(axes: Any, rows: list[Any]) -> None:
        axes.barh([r["extractor"] for r in rows], [float(r["share_of_top"]) for r in rows])
        axes.set(xlabel="share of the top fifth (%)")
        axes.invert_yaxis()

    if panels:
        yield Chart("Which features matter", _panels(panels, bars), {})


def _panels(
    panels: Mapping[str, Any], draw: Callable[[Any, Any], None], polar: bool = False
) -> str:
    rows = -(-len(panels) // _PANELS_PER_ROW)
    figure = Figure((3.7 * _PANELS_PER_ROW, (3.4 if polar else 2.7) * rows), layout="constrained")
    for number, (title, content) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _PANELS_PER_ROW, number, polar=polar)
        axes.set_title(title)
        draw(axes, content)
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()[text.getvalue().index("<svg") :]
