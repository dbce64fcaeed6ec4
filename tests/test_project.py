"""The layout of the package, and the examples in the docs."""

import ast
import re
import runpy

import pytest
from conftest import TESTS, make_folder, pretrained, read_csv, training_arguments

from jfsl import main

ROOT = TESTS.parent
FLOW = (
    *("errors", "storage", "runtime", "data", "models", "features", "learners", "evaluation"),
    *("training", "report", "classifier", "api", "config", "experiment", "cli", "main", "__init__"),
)


def test_imports_follow_the_flow():
    for file in (ROOT / "jfsl").rglob("*.py"):
        own = file.relative_to(ROOT / "jfsl").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jfsl"):
                for other in {f"{node.module}.{name.name}".split(".")[1] for name in node.names}:
                    assert FLOW.index(other) <= FLOW.index(own), f"{file} imports {other}"
            if isinstance(node, ast.ImportFrom) and node.module == "ml_collections":
                assert own in ("config", "experiment"), f"{file} sees a ConfigDict"


@pytest.mark.slow
def test_the_examples_of_extending_run(photos, sweep, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    (tmp_path / "mine.py").write_text("\n".join(blocks))
    monkeypatch.syspath_prepend(tmp_path)
    (row,) = sweep(photos, methods="mine:nearest_mean", extractors="mine:small")
    assert float(row["accuracy"]) > 50
    (row,) = sweep("mine:digits", extractors="mine:small@2", episodes__shots=5, episodes__count=100)
    assert row["dataset"] == "mine:digits" and float(row["accuracy"]) > 50
    assert "pairs of one image" in sweep("os:getcwd", fails=True)
    own = {"train__backbone": "mine:Backbone", "train__loss": "mine:cosine_loss"}
    many = make_folder(tmp_path / "many", "abcdefghij")
    assert main.main(training_arguments(many, tmp_path / "run", **own)) == 0
    assert read_csv(tmp_path / "run/results.csv")[0]["method"] == "protonet+mine:cosine_loss"


def run_examples(tmp_path, monkeypatch, change=lambda command: command):
    text = (ROOT / "docs/examples.md").read_text()
    (tmp_path / "neighbour.py").write_text(re.search(r"```python\n(.*?)```", text, re.S)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for command in re.findall(r"python -m jfsl.main (.*?)```", text, re.S):
        assert main.main(change(command).replace("\\", "").split()) == 0
    return [read_csv(tmp_path / f"runs/{name}/results.csv") for name in ("row", "compare")]


@pytest.mark.slow
def test_the_worked_examples_run(tmp_path, monkeypatch):
    make_folder(tmp_path / "flowers", "abcde")
    small = "own:small --config.episodes.ways=5 --config.episodes.shots=1"
    small += " --config.episodes.queries=2 --config.episodes.count=4"
    row, rows = run_examples(tmp_path, monkeypatch, lambda text: text.replace("resnet18", small))
    assert [each["method"] for each in row + rows] == [
        "single",
        "neighbour:nearest",
        "ncc",
        "ridge",
    ]
    assert rows[0]["accuracy"] == rows[1]["accuracy"]  # At one shot, they are the same rule.


@pytest.mark.large
def test_the_worked_examples_on_real_flowers(real_images, tmp_path, monkeypatch):
    pretrained("resnet18")
    (tmp_path / "flowers").symlink_to(real_images / "flowers102")
    (row,), rows = run_examples(tmp_path, monkeypatch)
    assert float(row["accuracy"]) == pytest.approx(79.7, abs=2)
    five = {each["method"]: float(each["accuracy"]) for each in rows if each["shots"] == "5"}
    assert 50 < five["neighbour:nearest"] < five["ncc"] < five["ridge"]


def test_the_api_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert made["page"]() == made["PAGE"].read_text(encoding="utf-8")


def test_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page} links to {target}"
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
