"""jfsl label: its table, its server, and its page in a browser."""

import contextlib
import io
import itertools
import re
import signal
import threading
import time

import numpy as np
import pytest
import requests
from conftest import clusters, make_folder, picture, read_csv, start_python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jfsl import FewShotClassifier, InputError
from jfsl.classifier import fitting
from jfsl.classifier.page import pile, server
from jfsl.classifier.page.session import Session
from jfsl.classifier.page.table import LabelTable
from jfsl.classifier.suggestions import networks_for
from jfsl.data.readers.labels import clean_label, read_labels
from jfsl.data.sources import image_sources

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_users_rows_and_columns_are_kept(photos, encoding):
    text = 'Été 2026\nNote;Class;File\n=1+1;fourmi;ant/0.png\n"a;b";;bee/0.png\n\ngone;bee;no.png\n'
    (path := photos / "labels.csv").write_text(text, encoding)
    path.chmod(0o600)
    table = LabelTable(path)
    table.label({photos / "bee/0.png": "=bee", photos / "cat/0.png": " FOURMI "})
    changed = text.replace('";;', "\";'=bee;") + ";fourmi;cat/0.png\n"
    assert path.read_text("utf-8-sig") == changed and path.stat().st_mode & 0o777 == 0o600
    assert "no.png" in table.problems()[0]
    table.rename("fourmi", "bee")
    with path.open("a") as file:
        file.write("meanwhile;dog;dog/0.png\n")
    table.undo(), table.undo()
    assert path.read_text("utf-8-sig") == text + "meanwhile;dog;dog/0.png\n"


@given(st.text(min_size=1, max_size=12) | st.text("=' \",;é猫-1", min_size=1, max_size=5))
def test_fit_reads_whatever_label_the_page_accepts(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("table")
    (photo := folder / "=a, b.png").touch()
    table = LabelTable(folder / "labels.csv")
    with contextlib.suppress(InputError):
        table.label({photo: name})
    if entries := table.entries():
        assert entries == LabelTable(table.path).entries()
        assert read_labels(table.path).labels.tolist() == [entries[0].label]
        assert clean_label(name).endswith(entries[0].label)


def test_two_tables_on_one_file_lose_no_label(photos):
    files, tables = sorted(photos.glob("*/*")), [LabelTable(photos / "l.csv") for _ in range(2)]

    def work(n):
        for file in files[n::2]:
            tables[n].label({file: file.parent.name})

    threads = [threading.Thread(target=work, args=[n]) for n in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert read_labels(photos / "l.csv").sizes.tolist() == [6] * 4


@pytest.mark.slow
@pytest.mark.parametrize("shots", [1, 4])
def test_a_padded_fit_is_the_plain_one(shots):
    features, labels = clusters(5, shots)
    plain, padded = (
        fitting.fit_features(features, labels, fitting.Choices(padded=p)) for p in (False, True)
    )
    queries = tuple(clusters(5, 9, seed=1)[0].values())
    np.testing.assert_allclose(
        padded.probabilities(queries), plain.probabilities(queries), atol=2e-3
    )
    assert padded.held_out == plain.held_out


@pytest.fixture
def session(photos):
    (photos / "empty.jpg").touch()
    own = pile.Pile(image_sources(photos), [], networks_for(None, "own:small"))
    choices = fitting.Choices(extractors="own:small")
    return Session(own, LabelTable(photos / "labels.csv"), choices, photos / "model")


def test_only_the_token_holder_gets_only_the_listed_photos(session):
    session.pile.embed(threading.Event(), lambda: None)
    client = server.application(session, "secret").test_client()
    number = int(session.pile.usable.argmax())
    for path in ("/", "/state", "/static/page.js", f"/photo/{number}/small", "/view/suggested"):
        assert client.get(f"{path}?token=secret").status_code == 200
        assert client.get(path).status_code == client.get(f"{path}?token=é").status_code == 403
        for header in (
            {"Host": "other.test"},
            {"Origin": "http://localhost:1"},
            {"Origin": "null"},
        ):
            assert client.get(f"{path}?token=secret", headers=header).status_code in (400, 403)
    for path in (
        "/photo/25/small",
        "/photo/-1/small",
        "/static/../server.py",
        "/static/%2e%2e/server.py",
    ):
        assert client.get(f"{path}?token=secret").status_code in (400, 404)
    for body in (
        [1],
        {"x": "a"},
        {"0": 1},
        {"99": "a"},
        {str(number): " "},
        {str(number): "a" * 999},
    ):
        assert client.post("/labels?token=secret", json=body).status_code == 400
    assert client.post("/labels", json={number: "a"}).status_code == 403
    assert not read_csv(session.table.path)
    assert Image.open(io.BytesIO(client.get(f"/photo/{number}/large?token=secret").data)).size == (
        40,
        32,
    )
    assert "empty.jpg" in client.get("/state?token=secret").json["problems"][0]


def test_labelling_starts_before_the_pile_is_embedded(session, monkeypatch):
    monkeypatch.setattr(pile, "_FIRST", 8)
    session.pile.embed(stop := threading.Event(), stop.set)
    first = session.view("suggested", 0)["numbers"]
    session.label([(first[0], "ant")])
    state = session.state(first)
    assert (state["ready"], state["total"], state["photos"][0]["label"]) == (8, 25, "ant")
    session.pile.embed(threading.Event(), lambda: None)
    pages = [session.view("suggested", start)["numbers"] for start in (0, 18)]
    assert len({*pages[0], *pages[1]} - {first[0]}) == 23


@contextlib.contextmanager
def serving(photos, table):
    command = "-m", "jfsl.cli", "label", photos, "--labels", table, "--extractors=own:small"
    with start_python(*command, "--no-browser") as process:
        try:
            yield (
                process,
                next(m[0] for line in process.stdout if (m := re.search(r"http://127\S+", line))),
            )
        finally:
            process.kill()


@pytest.mark.slow
def test_a_kill_loses_no_confirmed_label(photos, tmp_path):
    table, counter = tmp_path / "labels.csv", itertools.count()
    for delay in (0.2, 0.33, 0.5):
        with serving(photos, table) as (process, address):
            base, token = address.split("?")
            while requests.get(f"{base}state?{token}").json()["ready"] < 24:
                time.sleep(0.1)
            threading.Timer(delay, process.kill).start()
            with contextlib.suppress(requests.RequestException):
                for sent in counter:
                    requests.post(
                        f"{base}labels?{token}", json={sent % 24: f"n{sent}"}
                    ).raise_for_status()
            process.wait()
        written = {int(label[1:]) for label in read_labels(table).labels}
        assert sent - 1 in written and max(written) <= sent


@pytest.mark.slow
def test_the_whole_loop_in_a_browser(browser, tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=60_000)
    photos, table = tmp_path / "pile", tmp_path / "labels.csv"
    for file in list(make_folder(photos, ("ant", "bee", "cat"), 20).glob("*/*")):
        file.rename(file.with_name(f"{file.parent.name} {MARKUP}{file.name}"))
    tiles, keys, names = (
        browser.locator("#photos figure"),
        {},
        {"ant": "ant", "bee": MARKUP, "cat": "cat"},
    )

    def counts(number):
        expect(browser.locator("#progress")).to_have_text(f"{number} of 60 photos labelled")
        assert len(labelled()) == number

    def labelled():
        return [row for row in read_csv(table) if row["label"]]

    # Without groups, a class's synthetic pictures would pass for copies of each other.
    rows = (f"{f.relative_to(tmp_path)},,{n}\n" for n, f in enumerate(photos.glob("*/*")))
    table.write_text("path,label,group\n" + "".join(rows))
    with serving(photos, table) as (process, address):
        browser.goto(address)
        counts(0)
        for number in range(6):
            expect(tiles.nth(number)).to_have_attribute("title", re.compile("png"))
            if (kind := tiles.nth(number).get_attribute("title")[:3]) in keys:
                browser.keyboard.press(keys[kind])
            else:
                keys[kind] = str(len(keys) + 1)
                browser.keyboard.press("n")
                browser.keyboard.type(f"{names[kind]}\n")
            counts(number + 1)
        browser.keyboard.press("Enter")
        counts(18)
        assert all(row["label"] == names[row["path"][5:8]] for row in labelled())
        expect(browser.locator("#accuracy")).to_have_text("100% held-out accuracy")
        browser.keyboard.press("z")
        counts(6)
        browser.keyboard.press("Enter")
        counts(18)

        browser.reload()
        counts(18)
        expect(tiles.first).to_have_attribute("title", re.compile("png"))
        mistaken = tiles.first.get_attribute("title")
        browser.keyboard.press(next(key for kind, key in keys.items() if kind != mistaken[:3]))
        counts(19)
        expect(browser.locator("#held-out")).not_to_have_class(re.compile("stale"))
        browser.click("text=Suspect labels")
        expect(browser.locator("#title")).to_have_text("Suspect labels")
        expect(tiles.first).to_have_attribute("title", mistaken)
        browser.keyboard.press(" ")
        expect(browser.locator("#nearest figcaption").first).to_have_text(names[mistaken[:3]])
        browser.keyboard.press("Escape")
        browser.keyboard.press("Backspace")
        counts(18)

        browser.get_by_title("Show cat").click()
        browser.click("#rename")
        browser.keyboard.type("ANT\n")
        expect(browser.locator("#classes li")).to_have_count(2)
        expect(browser.locator("#title")).to_have_text("ant")
        browser.set_viewport_size({"width": 360, "height": 700})
        assert browser.evaluate("document.documentElement.scrollWidth") == 360
        browser.click("#save")
        expect(browser.locator("#toast")).to_contain_text("from 18 photos of 2 classes")
        assert all(url.startswith(address.split("?")[0]) for url in browser.requests)
        assert not [problem for problem in browser.problems if not hasattr(problem, "url")]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    saved = FewShotClassifier.load(tmp_path / "labels.jfsl", "own:small")
    assert saved.predict([picture(n, 99) for n in range(3)]).tolist() == ["ant", MARKUP, "ant"]
