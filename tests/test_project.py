"""The layout of the package, and the examples in the docs."""

import ast
import re

from conftest import TESTS, make_folder, read_csv
from test_training import arguments

from jfsl import main

ROOT = TESTS.parent
FLOW = (
    ("errors", "storage", "memo", "rows", "runtime", "plugins", "formats", "cache"),
    ("data",),
    ("models", "process"),
    ("features",),
    ("learners",),
    ("training", "evaluation", "prediction"),
    ("report", "config", "api", "classifier"),
    ("planning", "curriculum", "bank", "experiment"),
    ("commands",),
    ("main", "cli", "__init__"),
)


def test_imports_follow_the_flow():
    stage = {name: place for place, names in enumerate(FLOW) for name in names}
    for file in (ROOT / "jfsl").rglob("*.py"):
        own = file.relative_to(ROOT / "jfsl").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jfsl"):
                for other in {f"{node.module}.{name.name}".split(".")[1] for name in node.names}:
                    assert stage[other] <= stage[own], f"{file} imports {other}"
                    assert other == own or not stage[other] == stage[own] == stage["training"]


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
    assert main.main(arguments(many, tmp_path / "run", **own)) == 0
    assert read_csv(tmp_path / "run/results.csv")[0]["method"] == "protonet+mine:cosine_loss"


def test_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page} links to {target}"
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
