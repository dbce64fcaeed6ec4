"""The report's page and tables, and the stored results that they are built from."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
from conftest import clusters, make_folder
from markdown_it import MarkdownIt

from jfsl import Result, cli
from jfsl.classifier import contact_sheet
from jfsl.classifier.labelling import Prediction
from jfsl.models.extractors import LIBRARY
from jfsl.report import chowdhury, page, stored

HOSTILE = r"<script>alert(1)<\script> $x_1$ & 5% | *b*"


def result(method="library", extractors=LIBRARY, dataset="flowers", shift=0, seed=0, **fields):
    accuracies = np.random.default_rng(seed).uniform(50, 80, 40) + shift
    fields = {"ways": 40, "shots": 1, "queries": 15, "classes": 102, "images": 8189} | fields
    return Result(
        dataset, method, extractors, accuracies=accuracies, selection={}, seconds=1, **fields
    )


@pytest.mark.parametrize(
    ("changes", "figure"),
    [
        ({}, "67.6 ± 0.3"),
        ({"dataset": "flowers102", "images": 2040}, "67.6 ± 0.3 †"),
        ({"method": "library_span", "extractors": LIBRARY[:3]}, "67.6 ± 0.3 ‡§"),
        ({"method": "single", "extractors": ("densenet161",), "queries": 5}, "62.8 ± 0.3 †"),
        ({"method": "single", "extractors": ("bit_r50x1",), "ways": 5}, "98.5 ± 0.2"),
        ({"method": "sur"}, ""),
        ({"dataset": "my photos"}, ""),
    ],
)
def test_published_figures_mark_what_differs(changes, figure):
    assert chowdhury.figure(result(**changes)) == figure


def test_differences_are_paired_and_only_where_episodes_match():
    a, b = result("a", shift=2), result("b")
    b.accuracies[::2] += 1
    error = 1.96 * scipy.stats.sem(a.accuracies - b.accuracies, ddof=0)
    text = page.render([a, b, result("c", sampling_key="other")], {})[".md"]
    assert re.findall(r"\| (\w), all 9 \| (\w), all 9 \| (.*) \|", text) == [
        ("a", "b", f"+1.50 ± {error:.2f}")
    ]


def test_names_stay_text_in_markdown_and_latex():
    texts = page.render([result(dataset=HOSTILE)], {})
    html = MarkdownIt("commonmark").enable("table").render(texts[".md"])
    assert (
        f">{HOSTILE.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')}</th>" in html
    )
    assert r"\$x\_1\$ \& 5\%" in texts[".tex"] and r"\script" not in texts[".tex"]


@pytest.mark.slow
def test_runs_merge_and_those_that_disagree_are_named(photos, sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep(photos, workdir=tmp_path / "a", methods="ncc,sur")
    sweep(photos, workdir=tmp_path / "b", methods="ncc,ridge")
    sweep(make_folder(photos, ["ant"] * 3), workdir=tmp_path / "c", methods="sur")
    assert cli.main(["report", "a", "b", "c"]) == 0
    rows = re.findall(
        r"^\| (.*?) +\| own:small +\| +\d", (tmp_path / "report.md").read_text(), re.M
    )
    assert rows == ["ncc", "sur (a)", "ridge", "sur (c)"]
    (tmp_path / "report.tex").write_text("My own paper")
    assert cli.main(["report", "a", "b"]) == cli.main(["report", "photos"]) == 1
    assert (tmp_path / "report.tex").read_text() == "My own paper"


def test_results_of_format_1_open(tmp_path):
    """Format 1, spelled out. Every later release must open this."""
    cell = {"dataset": "d", "method": "sur", "extractors": ["x"], "ways": 5, "shots": 1}
    cell |= {"queries": 15, "selection": ["x"], "seconds": 1.0, "transductive": False, "subset": ""}
    cell |= {"classes": 9, "images": 99, "draw": "ab", "head_settings": "", "error": "", "run": ""}
    header = json.dumps({"version": 1, "results": [cell], "tables": {"search": [{"ways": 5}]}})
    arrays = {"0/accuracies": np.array([40.0, 60.0]), "0/selection/0": np.array([0.2, 0.4])}
    safetensors.numpy.save_file(arrays, tmp_path / "results.safetensors", {"jfsl.results": header})
    (found,), tables = stored.load(tmp_path)
    assert (found.accuracy, found.selection["x"][1], tables["search"]) == (50, 0.4, [{"ways": 5}])


@pytest.mark.slow
def test_the_page_in_a_browser(browser, sweep, tmp_path):
    for seed, name in enumerate(("flowers", "猫", HOSTILE)):
        features, labels = clusters(seed=seed)
        np.savez(tmp_path / f"{name}.npz", labels=labels, **features)
    files = ",".join(map(str, sorted(tmp_path.glob("*.npz"))))
    rows = sweep(files, methods="sur,ncc", episodes__ways="3,5", episodes__shots="1,2")
    browser.goto((sweep.workdir / "report.html").as_uri())
    text = browser.inner_text("body")
    assert f"{float(rows[0]['accuracy']):.2f} ±" in text and "the mean λ" in text
    assert browser.locator("svg:visible").count() == 4
    assert browser.locator("svg text", has_text=HOSTILE).count() > 0
    assert "ProtoNet" not in text
    browser.get_by_label("Show the paper's baselines").check()
    assert "ProtoNet" in browser.inner_text("body")
    with browser.expect_download() as download:
        browser.get_by_text("LaTeX").click()
    assert download.value.path().read_bytes() == (sweep.workdir / "report.tex").read_bytes()
    assert len(browser.requests) == 1 and not browser.problems


@pytest.mark.slow
def test_a_contact_sheet_of_50000_photos_opens_and_fetches_few(browser, photos, tmp_path):
    files = sorted(photos.glob("*/*"))
    predictions = [
        Prediction(str(files[n % 24]), ((f"class {n % 7}", n / 50_000),), key=bytes([n % 24]))
        for n in range(50_000)
    ]
    contact_sheet.write_contact_sheet(tmp_path / "sheet.html", predictions)
    browser.goto((tmp_path / "sheet.html").as_uri())
    count = "test => [...document.images].filter(eval(test)).length"
    assert browser.evaluate(count, "image => true") == 50_000
    assert browser.evaluate(count, "image => image.checkVisibility()") == 700
    browser.wait_for_function("document.images[0].naturalWidth == 40")
    assert not browser.problems
