"""jfsl fit, predict and evaluate."""

import csv
import html.parser
import io
import re
import shutil

import pytest
from conftest import finish, make_folder, picture, pretrained, read_csv, start_python
from PIL import Image

from jfsl.classifier import labelling


def test_help_imports_nothing_heavy():
    output = finish(start_python("-X", "importtime", "-m", "jfsl.cli", "--help"))
    assert "predict" in output and not re.search(r"\| +(jax|numpy|PIL)$", output, re.MULTILINE)


def test_fit_reviews_the_examples(jfsl, photos):
    picture(0, 77).save(photos / "dog/misfiled.png")
    shutil.copy(photos / "bee/0.png", photos / "bee/copy.png")
    output = jfsl("fit", photos, "--output", "model")
    assert re.search(r"dog +7 +6 of 7", output)
    assert re.search(r"Held-out accuracy: 9[5-8]\.\d% \(95% interval [4-8]\d\.\d% to 99", output)
    assert "1 example(s) may be mislabelled" in output
    assert re.search(r"misfiled\.png +dog +ant", output)
    assert "1 image(s) are identical copies" in output and "are related to others" in output
    assert re.search(r"own:small +- +100%", output)


def test_one_shot_has_no_held_out_accuracy(jfsl, tmp_path):
    assert "No held-out" in jfsl("fit", make_folder(tmp_path / "one", count=1), "-o", "model")


def test_fit_names_every_unreadable_example_and_saves_nothing(jfsl, photos, tmp_path):
    for name in ("ant/0.png", "bee/3.png"):
        (photos / name).write_bytes(b"")
    message = jfsl("fit", photos, "-o", "model", status=1)
    assert "0.png" in message and "3.png" in message and not (tmp_path / "model").exists()


def test_predict_gives_the_top_labels_and_flags_strangers(jfsl, fitted):
    picture(9, 0).save("stranger.png")
    rows = list(
        csv.DictReader(io.StringIO(jfsl("predict", "model", "stranger.png", "new", "--top", "2")))
    )
    assert list(rows[0])[:3] == ["path", "label", "probability"]
    assert rows[0]["unfamiliar"] == "True" and sum(r["unfamiliar"] == "True" for r in rows) < 4
    for row in rows[1:]:
        assert row["label"] in row["path"] and row["label_2"] not in row["path"]
        assert float(row["probability"]) > float(row["probability_2"])


def test_unreadable_files_get_rows_and_the_rest_are_finished(jfsl, fitted):
    whole = (fitted / "bee/50.png").read_bytes()
    (fitted / "ant/50.png").write_bytes(b"")
    (fitted / "bee/50.png").write_bytes(whole[:100] + bytes(200) + whole[300:])
    assert "3 file(s)" in jfsl("predict", "model", "new", "absent.jpg", "-o", "out.csv", status=1)
    rows = read_csv("out.csv")
    assert [bool(row["error"]) for row in rows] == [True, False, True, *[False] * 5, True]
    assert all(row["label"] == ("" if row["error"] else row["path"][4:7]) for row in rows)


def test_output_appears_only_when_complete_and_a_rerun_resumes(jfsl, fitted, embedded, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    embedded.clear()
    before = set(fitted.parent.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(labelling, "label_rows", interrupt)
        jfsl("predict", "model", "new", "-o", "out.csv", status=130)
    assert set(fitted.parent.iterdir()) == before
    jfsl("predict", "model", "new", "-o", "out.csv")
    assert len(read_csv("out.csv")) == len(embedded) == 8


def test_outputs_replace_earlier_outputs_but_no_other_file(jfsl, fitted, photos):
    precious = fitted / "ant/50.png"
    content = precious.read_bytes()
    for command in (
        ("fit", photos, "-o"),
        ("predict", "model", "new", "-o"),
        ("predict", "model", "new", "--html"),
        ("evaluate", "model", "new", "-o"),
    ):
        assert "Choose another name" in jfsl(*command, precious, status=1)
        for _ in range(2):
            jfsl(*command, f"{command[0]}{command[-1]}")
    assert precious.read_bytes() == content


def test_class_names_stay_text_in_spreadsheets_and_pages(jfsl, tmp_path):
    make_folder(tmp_path / "odd", ["=SUM(A1)", "<script>", '"><img src=x>', "-1"])
    jfsl("fit", "odd", "-o", "model")
    jfsl("predict", "model", "odd", "-o", "out.csv", "--html", "a sheet.html")
    assert {r["label"] for r in read_csv("out.csv")} == {
        "'=SUM(A1)",
        "<script>",
        '"><img src=x>',
        "-1",
    }
    make_folder(tmp_path / "odd", ["=SUM(A1)", "<script>"], first=50)
    jfsl("evaluate", "model", "odd", "-o", "matrix.csv")
    assert "'=SUM(A1)" in read_csv("matrix.csv")[0]

    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "a sheet.html").read_text())
    assert "script" not in dict(tags)
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 24 and Image.open(sources[0].replace("%20", " ")).format == "JPEG"


def test_the_contact_sheet_puts_the_least_sure_first(jfsl, fitted, tmp_path):
    Image.blend(picture(0, 0), picture(1, 0), 0.4).save(fitted / "dog/unsure.png")
    jfsl("predict", "model", "new", "--html", "sheet.html")
    first_class = (tmp_path / "sheet.html").read_text().split("<details")[1]
    assert re.findall(r"% (\S+)</figcaption>", first_class)[0] == "unsure.png"


def test_a_contact_sheet_inside_the_folder_adds_no_photos_to_it(jfsl, fitted):
    for _ in range(2):
        jfsl("predict", "model", "new", "-o", "out.csv", "--html", "new/sheet.html")
    assert len(read_csv("out.csv")) == 8


def test_thumbnails_never_go_into_a_folder_of_the_users(jfsl, fitted):
    fitted.rename(fitted.with_name("trip_files"))
    assert "other files" in jfsl("predict", "model", "trip_files", "--html", "trip.html", status=1)


def test_evaluate_counts_confusions_and_says_what_it_leaves_out(jfsl, fitted, photos):
    picture(0, 60).save(fitted / "bee/really_an_ant.png")
    shutil.copy(photos / "cat/0.png", fitted / "cat")
    (fitted / "dog").rename(fitted / "wolf")
    output = jfsl("evaluate", "model", "new", "-o", "matrix.csv")
    assert (
        re.search(r"bee +3 +100\.0% +66\.7% +80\.0%", output)
        and "Accuracy: 85.7% (6 of 7)" in output
    )
    assert (
        "no such class: wolf" in output and "1 of these images are the classifier's own" in output
    )
    assert list(read_csv("matrix.csv")[1].values()) == ["bee", "1", "2", "0", "0"]


@pytest.mark.slow
def test_the_default_classifier_on_real_flowers(jfsl, real_images, tmp_path):
    for name in ("dinov2_small", "resnet18"):
        pretrained(name)
    for species in sorted((real_images / "flowers102").iterdir())[:5]:
        for number, file in enumerate(sorted(species.iterdir())[:7]):
            folder = tmp_path / ("examples" if number < 3 else "new") / species.name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    assert "LVD-142M" in jfsl("fit", "examples", "-o", "model", extractors=())
    assert "(20 of 20)" in jfsl("evaluate", "model", "new", extractors=())
