"""The speed of `jfsl suggest` and `jfsl label` on large piles that are embedded already.

    python benchmarks/piles.py [--scale 1]

It needs the extra `integration` and chromium. The photos are small and synthetic, and the cache is
filled with synthetic features of the default preset's widths, in 20 classes.
"""

import argparse
import contextlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import python
from PIL import Image
from playwright.sync_api import sync_playwright

import jfsl
from jfsl.classifier.suggestions import networks_for
from jfsl.features.extraction import identify_all
from jfsl.report.terminal import print_table

CLASSES, PRESSES = 20, 15
# Resolves once the guesses that follow from the key have been drawn.
PRESS = """key => new Promise(done => {
    const started = performance.now();
    const counts = () => document.getElementById("progress").textContent;
    const before = counts();
    const watch = () => counts() === before
        ? setTimeout(watch, 2) : done(performance.now() - started);
    document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    watch();
})"""
SHOWN = """() => { const images = [...document.querySelectorAll("#photos img")];
    return images.length && images.every(image => image.naturalWidth && image.alt); }"""


def embedded_folder(folder, count, networks):
    rng, centres = np.random.default_rng(len(folder.name) + count), np.random.default_rng(0)
    Image.effect_noise((160, 120), 40).save(photo := io.BytesIO(), "JPEG")
    folder.mkdir()
    files = [folder / f"{number}.jpg" for number in range(count)]
    for file in files:  # A comment makes each file another image.
        comment = f"{folder.name}/{file.name}".encode().ljust(30)
        file.write_bytes(b"\xff\xd8\xff\xfe\x00\x20" + comment + photo.getvalue()[2:])
    time.sleep(3)  # A file that has only just changed is not remembered.
    keys = identify_all(files)
    for network in networks:
        means = 0.3 * centres.standard_normal((CLASSES, network.width), np.float32)
        with network.store:
            for rows in np.array_split(np.arange(count), count // 1000 + 1):
                noise = rng.standard_normal((len(rows), network.width), np.float32)
                network.store.add([keys[row] for row in rows], means[rows % CLASSES] + noise)
    return folder


@contextlib.contextmanager
def page(browser, folders, table, labels):
    """Yields the tab, and the seconds until the address is printed and from then to the photos."""
    rows = (
        f"{folders[0].name}/{number}.jpg,class {number % CLASSES},{number}\n"
        for number in range(labels)
    )
    # All photos look alike, so without groups none could be held out.
    table.write_text("path,label,group\n" + "".join(rows))
    command = [
        sys.executable,
        "-m",
        "jfsl.cli",
        "label",
        *folders,
        "--labels",
        table,
        "--no-browser",
    ]
    tab, started = browser.new_page(), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, printed = process.stdout.readline().split()[1], time.perf_counter()
            tab.goto(address)
            tab.wait_for_function(SHOWN, timeout=120_000)
            yield tab, printed - started, time.perf_counter() - printed
        finally:
            tab.close()
            process.kill()


def measure(scratch, scale, browser):
    networks, sizes = networks_for(None, None), {"a": 10_000, "b": 40_000, "c": 50_000}
    folders = [
        embedded_folder(scratch / n, int(size * scale), networks) for n, size in sizes.items()
    ]
    total, table = int(100_000 * scale), scratch / "labels.csv"
    for _ in range(2):  # The first run compiles.
        run = python(
            "-m", "jfsl.cli", "suggest", *folders, "--count=100", "-o", scratch / "out.csv"
        )
    yield f"suggest 100 of {total:,}", f"{run.seconds:.1f} s, {run.gigabytes:.2f} GB"

    labels = min(200, total // 20)
    with page(browser, folders[:1], table, labels) as (tab, *_):
        settled = "#held-out:not(.stale) >> text=95% interval"
        tab.wait_for_selector(settled, timeout=300_000)
        tab.wait_for_selector("#progress:not(:has-text('embedded'))", timeout=300_000)
        times = []
        for number in range(PRESSES):
            times.append(tab.evaluate(PRESS, str(number % 10)))
            time.sleep(1)  # A person's pace, at which the reviews run too.
    figures = f"{np.median(times):.0f} ms, and at most {max(times):.0f}"
    yield f"label, from a key to new guesses, {total // 10:,} photos, {labels} labels", figures
    with page(browser, folders[:2], table, 0) as (tab, start_up, first_view):
        started = time.perf_counter()
        tab.wait_for_selector("#progress:not(:has-text('embedded'))", timeout=300_000)
        rest = time.perf_counter() - started
    yield f"label, {total // 2:,} photos, until the address is printed", f"{start_up:.1f} s"
    yield "from the address to the first view", f"{first_view:.1f} s"
    yield "from then until all features are read", f"{rest:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the piles' sizes")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        os.environ["JFSL_CACHE"] = f"{scratch}/cache"
        jfsl.tune_process()
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        print_table(("work", "time"), list(measure(Path(scratch), flags.scale, browser)))


if __name__ == "__main__":
    main()
