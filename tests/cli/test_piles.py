"""jfsl suggest, and predict's review, shares and sorting."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import make_folder, picture, read_csv
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from jfsl.classifier import sorting


def tree(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes()
        for p in Path(folder).rglob("*")
        if p.is_file()
    }


def test_a_filled_table_of_suggestions_is_fitted_and_never_replaced(jfsl, photos):
    for file in list(photos.glob("*/*")):
        file.rename(file.with_name(f"={file.name}"))
    shutil.copytree(photos / "ant", photos / "ant again")
    for _ in range(2):
        jfsl("suggest", photos, "--count", 4, "-o", "tables/next.csv")
    assert "Fill those rows in" in jfsl("fit", "tables/next.csv", "-o", "model", status=1)
    rows = read_csv("tables/next.csv")
    filled = [f"{row['path']},{Path(row['path']).parent.name[:3]}\n" for row in rows]
    assert sorted(line[-4:-1] for line in filled) == ["ant", "bee", "cat", "dog"]
    Path("tables/next.csv").write_text("path,label\n" + "".join(filled))
    assert "Choose another name" in jfsl(
        "suggest", photos, "-n", 4, "-o", "tables/next.csv", status=1
    )
    jfsl("fit", "tables/next.csv", "-o", "model")

    (photos / "empty.jpg").touch()
    assert "empty.jpg" in jfsl(
        "suggest", photos, "-n", 99, "--model=model", "-o", "tables/more.csv", status=1
    )
    more = [Path("tables", row["path"]).read_bytes() for row in read_csv("tables/more.csv")]
    assert len(set(more)) == len(more) > 10
    assert not {Path("tables", row["path"]).read_bytes() for row in rows} & set(more)


@pytest.mark.parametrize("link", [(), ("--link",)])
def test_sorting_keeps_every_photo_and_can_be_run_again(jfsl, fitted, link):
    shutil.copy(fitted / "ant/50.png", fitted / "bee/copy.png")
    picture(0, 60).save(fitted / "dog/50.png")
    picture(77, 0).save(fitted / "stranger.png")
    (theirs := fitted / "sorted/ant/51.png").parent.mkdir(parents=True)
    picture(0, 61).save(theirs)
    before, command = tree(fitted), ("predict", "model", "new", "--sort-into", "new/sorted", *link)
    jfsl(*command, "-o", "out.csv")
    after = tree(fitted)
    assert before.items() <= after.items() and len(after) == len(before) + 10
    for row in read_csv("out.csv"):
        folder = "review" if row["unfamiliar"] == "True" else row["label"]
        assert Path(row["path"]).read_bytes() in tree(fitted / "sorted" / folder).values()
    assert (fitted / "sorted/review/stranger.png").is_symlink() == bool(link)
    (fitted / "sorted/review/stranger.png").rename(fitted / "sorted/cat/checked.png")
    checked = tree(fitted)
    jfsl(*command)
    assert tree(fitted) == checked


def test_sorting_never_leaves_its_folder(jfsl, photos, tmp_path):
    names = ["../up", "/root", "..", "review"]
    rows = (f"{file},{names[n // 6]}\n" for n, file in enumerate(sorted(photos.glob("*/*"))))
    Path("labels.csv").write_text("path,label\n" + "".join(rows))
    jfsl("fit", "labels.csv", "-o", "model")
    before = tree(tmp_path).keys()
    jfsl("predict", "model", photos, "--sort-into", "a/b")
    new = tree(tmp_path).keys() - before
    assert len(new) == 24 and all(re.fullmatch("a/b/[^/.][^/]*/[^/]+", name) for name in new)
    Path("c").mkdir()
    Path("c/review").symlink_to(photos)
    for folder, cause in (("c", "a link"), (".", "inside"), ("model", "not a folder")):
        assert cause in jfsl("predict", "model", photos, "--sort-into", folder, status=1)


@given(
    st.lists(
        st.text("aA./\\ :é\n", max_size=4) | st.text(max_size=300) | st.just("NUL"), max_size=8
    )
)
def test_any_classes_get_plain_and_different_folders(classes):
    names = sorting._folder_names(classes)
    assert len({name.casefold() for name in names}) == len(classes)
    for name in names:
        assert Path("top", name).parts == ("top", name) and name[0] != "." and name != "NUL"
        assert len(name.encode()) < 255 and "\\" not in name


def test_a_minimum_accuracy_marks_photos_or_says_what_it_needs(jfsl, fitted, capsys):
    picture(77, 0).save(fitted / "stranger.png")
    jfsl("predict", "model", "new", "--min-accuracy=0.6", "-o", "out.csv")
    marks = {row["path"]: row["review"] == "True" for row in read_csv("out.csv")}
    assert marks["new/stranger.png"] and sum(marks.values()) < 5
    (fitted / "empty.png").touch()
    errors = jfsl(
        "predict",
        "model",
        "new",
        "--min-accuracy=0.98",
        "--shares=estimate",
        "-o",
        "out.csv",
        status=1,
    )
    assert "at least 149" in errors and re.search(
        r"estimated count.*ant +[23] +[23] ", errors, re.S
    )
    assert {row["review"] for row in read_csv("out.csv")} == {"True"}
    assert "as in 0.95" in jfsl("predict", "model", "new", "--min-accuracy=98", status=1)


def test_evaluate_gives_scikit_learns_figures(jfsl, fitted):
    make_folder(fitted, count=3, first=60)
    for number, (source, target) in enumerate((("ant", "bee"), ("ant", "bee"), ("cat", "ant"))):
        (fitted / source / f"6{number}.png").rename(fitted / target / f"moved{number}.png")
    jfsl("predict", "model", "new", "-o", "out.csv")
    rows, output = read_csv("out.csv"), jfsl("evaluate", "model", "new")
    true, guessed = [row["path"][4:7] for row in rows], [row["label"] for row in rows]
    figures = zip(*precision_recall_fscore_support(true, guessed, average=None), strict=True)
    for name, (*shares, count) in zip(sorted(set(true)), figures, strict=True):
        assert re.search(" +".join([name, str(count), *(f"{s:.1%}" for s in shares)]), output)
    assert re.search(r"100% +20 +[\d.]+ +85\.0%", output)
