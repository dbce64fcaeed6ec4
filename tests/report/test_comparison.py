"""The table for a paper."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jfsl import Result
from jfsl.learners.registry import LEARNERS, TRAINED
from jfsl.report import citations, comparison, page
from jfsl.report.tables import Names

HOSTILE = r"a_b & 5% {x} \input{y} ~^#$ [1]"


def results(datasets=("one",)):
    """`tim` is best, `gda` differs from it by noise alone, and the others trail steadily."""
    rng = np.random.default_rng(0)
    marks = {"tsa": {"adapts": True}, "gda": {"class_names": True}, "tim": {"transductive": True}}
    found = []
    for dataset in datasets:
        for shots in (1, 5):
            best, noise = rng.uniform(50, 80, 40), np.tile([3, -3], 20)
            own = {"tsa": best - 2, "gda": best - 0.1 + noise, "tim": best, "ridge": best - 1}
            found += [
                Result(
                    dataset,
                    name,
                    ("net",),
                    5,
                    shots,
                    15,
                    values,
                    {},
                    1,
                    imbalance=2,
                    **marks.get(name, {}),
                )
                for name, values in own.items()
            ]
    return found


def test_methods_are_grouped_ranked_and_bold_where_a_paired_test_says_so():
    (table,) = comparison.comparison_tables(own := results(), Names(own))
    assert [(row[0], row[2], row[-1]) for row in table.rows] == [
        ("ridge", "jfsl", "3.0"),
        ("tim", "paper", "1.0"),
        ("gda", "tuned per episode", "2.0"),
        ("tsa", "paper", "4.0"),
    ]
    assert table.groups == dict(enumerate(comparison.GROUPS))
    assert table.bold == {(1, 3), (1, 4), (2, 3), (2, 4)} and "Dirichlet 2" in table.title


@given(st.integers(0, 99), st.integers(2, 30))
def test_the_paired_test_is_scipys(seed, count):
    first, second = np.random.default_rng(seed).normal([[0], [0.7]], size=(2, count))
    assert comparison.indistinct(first, second) == (
        scipy.stats.ttest_rel(first, second).pvalue >= 0.05
    )


def test_other_episodes_get_their_own_columns_and_few_get_students_interval():
    values, own = np.array([45, 45, 51.67]), results()
    few = Result(
        "one",
        "ncc",
        ("net",),
        5,
        1,
        15,
        values,
        {},
        1,
        imbalance=2,
        sampling_key="other",
        remark="Small.",
    )
    (table,) = comparison.comparison_tables([*own, few], Names([*own, few]))
    assert [text for text, _ in table.spans if text] == ["one (draw 1)", "one (draw 2)"]
    half = scipy.stats.t.ppf(0.975, 2) * scipy.stats.sem(values)
    assert table.rows[1][3:] == ["", "", f"47.2 ± {half:.1f}", ""] and "Small." in table.notes
    assert dataclasses.replace(few, sampler="split").ci95 == pytest.approx(half)


def test_every_published_method_has_an_entry_and_only_those_used_are_written():
    for name in (*LEARNERS, *TRAINED):
        entries = re.findall(r"@\w+\{(\w+),", citations.bibliography([name]))
        assert entries == [citations.paper(name)] * (not name.startswith("ridge"))


@pytest.mark.slow
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_with_its_bibliography(tmp_path, packages):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    texts = page.render(results(("one", HOSTILE, "three", "four")), {})
    (tmp_path / "report.tex").write_text(texts[".tex"])
    (tmp_path / "report.bib").write_text(
        citations.bibliography([*LEARNERS, *TRAINED, "sklearn.svm:SVC"])
    )
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}"
        r"\begin{document}\input{report}\nocite{*}"
        r"\bibliographystyle{plain}\bibliography{report}\end{document}"
    )
    latex = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode"]
    for command in (latex, ["bibtex"], latex, latex):
        done = subprocess.run(
            [*command, "paper"], cwd=tmp_path, capture_output=True, text=True, errors="replace"
        )
        assert not done.returncode, done.stdout
    assert "undefined" not in done.stdout and texts[".tex"].count(r"\cite{") == 6
    widest = max(map(float, re.findall(r"Overfull .hbox \(([\d.]+)pt", done.stdout)), default=0)
    assert (widest < 20) == ("graphicx" in packages)
