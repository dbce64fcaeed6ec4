"""The presets' accuracy, calibration and time, with all classes of each dataset at once.

    python benchmarks/presets.py DATA --features FOLDER --plot docs/presets.png

six_datasets.py says what DATA holds. The features are stored in FOLDER, for the next run.
"""

import collections
import functools
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import six_datasets
from common import load_features, photo_folder
from matplotlib.figure import Figure

import jfsl
from jfsl.classifier import embedder
from jfsl.classifier.presets import PRESETS, Preset
from jfsl.classifier.solver import Solver, probabilities
from jfsl.data.features import specs_of
from jfsl.data.prompts import texts_of
from jfsl.data.samplers.episodes import Setting
from jfsl.data.sources import image_sources
from jfsl.features.extraction import features_of
from jfsl.features.text import embed_classes
from jfsl.learners import ridge
from jfsl.learners.registry import find_method
from jfsl.models import specs
from jfsl.report.terminal import print_table

BINS, DRAWS, SHOTS = 15, 30, (1, 5)
EARLIER, NO_NAMES = "0.2.0's default", "best, without names"
CANDIDATES = {
    "fast": PRESETS["fast"],
    EARLIER: Preset(("dinov2_small", "resnet18"), "ridge"),
    "default": PRESETS["default"],
    "siglip2_base alone": Preset(("siglip2_base",), "ridge_text"),
    NO_NAMES: PRESETS["best"]._replace(method="ridge"),
    "best": PRESETS["best"],
}
RENAMINGS = {
    "meaningless": lambda names: [f"class_{number:02}" for number in range(len(names))],
    "misleading": lambda names: [*names[1:], names[0]],
}


def networks(extractors):
    return embedder.load(specs.parse(extractors), "whole")[0]


def stored(flags, name):
    if not (file := flags.features / f"{name}.npz").exists():
        dataset = six_datasets.open_cut(flags.data, name, flags.classes)
        blocks = list(dict.fromkeys(b for each in CANDIDATES.values() for b in each.extractors))
        features_of(networks(blocks), dataset.examples).save(file, dataset.labels)
    return load_features(file)


@functools.cache
def solver_for(title, widths, ways, trusted, with_text):
    solver = Solver(find_method(CANDIDATES[title].method), dict(widths), ways, trusted, with_text)
    if title == EARLIER:
        solver.params = ridge.RidgeParams(solver.params.strong, dominance=4.0, caution=0.0)
    return solver


def measure(arrays, title, shots, rename=list):
    """The accuracy in percent, and the expected calibration error."""
    names, labels = np.unique(arrays["labels"], return_inverse=True)
    blocks = {name: arrays[name] for name in CANDIDATES[title].extractors}
    known, words = specs_of(blocks), texts_of(rename(names.tolist()), None, {})
    texts = {n: embed_classes(own.text_tower, words) for n, own in known.items() if own.text_tower}
    widths = tuple((name, block.shape[1]) for name, block in blocks.items())
    trusted = frozenset(name for name in blocks if known[name].trusted)
    solver = solver_for(title, widths, len(names), trusted, frozenset(texts))
    episodes = Setting(len(names), shots).sample(np.bincount(labels), 0, range(DRAWS))
    chances = []
    for own, asked in zip(episodes.support, episodes.queries, strict=True):
        support, queries = (tuple(np.asarray(b[r]) for b in blocks.values()) for r in (own, asked))
        prepared = solver.prepare(support, texts)
        state = solver.fit(prepared, labels[own].astype(np.int32), np.ones(len(own), bool))
        chances.append(probabilities(solver.scores(state, queries)))
    sure, guesses = np.max(chances, 2).ravel(), np.argmax(chances, 2).ravel()
    right, bins = guesses == labels[episodes.queries].ravel(), np.minimum(sure * BINS, BINS - 1)
    return 100 * right.mean(), np.abs(np.bincount(bins.astype(int), sure - right)).sum() / len(sure)


@functools.cache
def milliseconds():
    """For one synthetic JPEG of 667 × 500, from its file to its features in the cache."""
    own = {each.extractors: networks(each.extractors) for each in CANDIDATES.values()}
    seconds = collections.defaultdict(list)
    # They take turns, since a machine's speed drifts. The first round compiles.
    for _, extractors in itertools.product(range(4), own):
        with tempfile.TemporaryDirectory() as folder:
            files = image_sources(photo_folder(Path(folder), 2, 8, seed=time.time_ns()))
            started = time.perf_counter()
            features_of(own[extractors], files)
            seconds[extractors].append((time.perf_counter() - started) / len(files))
    return {t: 1e3 * np.median(seconds[each.extractors][1:]) for t, each in CANDIDATES.items()}


def plot(results, file):
    figure = Figure((8, 3.6), layout="constrained")
    times = {title: own / milliseconds()["default"] for title, own in milliseconds().items()}
    for axes, shots in zip(figure.subplots(1, 2), SHOTS, strict=True):
        for title, relative in times.items():
            place = relative, results[title, shots][:, 0].mean()
            axes.plot(*place, "o", color="C0" if title in PRESETS else "0.6")
            shift, side = (-6, "right") if title.endswith("alone") and shots == 1 else (6, "left")
            options = {"textcoords": "offset points", "ha": side, "va": "center", "size": 8}
            axes.annotate(title, place, (shift, 0), **options)
        axes.set(title=f"{shots}-shot", xlabel="time, where default takes 1")
        axes.set(ylabel="accuracy in percent", xlim=(0, 1.6 * times["best"]))
    figure.savefig(file, dpi=90)


def main():
    parser = six_datasets.parser(__doc__)
    parser.add_argument("--features", type=Path, required=True)
    parser.add_argument("--plot", type=Path, help="also times the presets")
    flags, results = parser.parse_args(), {}
    jfsl.tune_process()
    data = {name: stored(flags, name) for name in flags.datasets.split(",")}

    def table(heading, rows, digits=1):
        cells = ((title, *(f"{x:.{digits}f}" for x in (*own, own.mean()))) for title, own in rows)
        print_table((heading, *data, "mean"), cells)

    for shots in SHOTS:
        for title in CANDIDATES:
            results[title, shots] = np.array([measure(own, title, shots) for own in data.values()])
        table(f"accuracy, {shots}-shot", ((t, results[t, shots][:, 0]) for t in CANDIDATES))
        table(f"ECE, {shots}-shot", ((t, results[t, shots][:, 1]) for t in PRESETS), 3)
        rows = []
        for kind, rename in RENAMINGS.items():
            scores = [measure(own, "best", shots, rename)[0] for own in data.values()]
            rows.append((kind, scores - results[NO_NAMES, shots][:, 0]))
        table(f"best with such names, minus none, {shots}-shot", rows, 2)
    if flags.plot:
        times = ((title, f"{own:.0f}") for title, own in milliseconds().items())
        print_table(("preset", "ms a photo"), times)
        plot(results, flags.plot)


if __name__ == "__main__":
    main()
