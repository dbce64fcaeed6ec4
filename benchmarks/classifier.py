"""The classifier's calibration, and its accuracy per extractor, on stored features.

python benchmarks/classifier.py features/*.npz --plot docs/reliability.png
"""

import argparse
import functools
import itertools
import time
from pathlib import Path

import numpy as np
from common import load_features
from matplotlib.figure import Figure

from jfsl.classifier import model
from jfsl.data.samplers.episodes import Setting
from jfsl.features.network import load_networks
from jfsl.report.terminal import print_table
from jfsl.runtime import host

BINS = 15
DEFAULT = model.DEFAULT_EXTRACTORS


def trials(arrays, extractors, ways, shots, count):
    """Yields each episode's probabilities and labels."""
    labels = np.unique(arrays["labels"], return_inverse=True)[1]
    episodes = Setting(ways, shots).sample(np.bincount(labels), 0, range(count))
    for episode in map(episodes.take, range(count)):
        own = {name: arrays[name][episode.support] for name in extractors}
        queries = tuple(np.asarray(arrays[name][episode.queries]) for name in extractors)
        fitted = model.fit_features(own, episode.support_labels, "ridge", enough=0).model
        yield fitted.probabilities(queries), episode.query_labels


def measure(*arguments):
    chances, labels = map(np.concatenate, zip(*trials(*arguments), strict=True))
    sure, right = chances.max(1), chances.argmax(1) == labels
    bins = np.minimum(sure * BINS, BINS - 1).astype(int)
    count, sure_sum, right_sum = (np.bincount(bins, w, BINS) for w in (None, sure, right))
    error, seen = np.abs(sure_sum - right_sum).sum() / len(sure), count >= 30
    curve = sure_sum[seen] / count[seen], right_sum[seen] / count[seen]
    return right.mean(), error, curve


@functools.cache
def milliseconds(name, batches=20):
    """A network's own time for one image, with every core busy as in extraction."""
    (network,) = load_networks(name)
    program = network.program
    pixels = np.zeros((program.batch_size, 224, 224, 3), np.uint8)
    np.asarray(program(pixels)[0])
    started = time.perf_counter()
    list(host.in_threads(lambda _: np.asarray(program(pixels)[0]), range(batches), host.cores()))
    return 1e3 * (time.perf_counter() - started) / (batches * len(pixels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path, required=True)
    parser.add_argument("--classes", type=int, default=500, help="in all episodes of a setting")
    flags = parser.parse_args()
    data = {file.stem: load_features(file) for file in flags.files}

    figure, rows = Figure((7.5, 3.4), layout="constrained"), []
    panels = dict(zip((5, 20), figure.subplots(1, 2), strict=True))
    for name, (ways, shots) in itertools.product(data, ((5, 1), (5, 5), (20, 5))):
        accuracy, error, curve = measure(data[name], DEFAULT, ways, shots, flags.classes // ways)
        rows.append((name, f"{ways}-way {shots}-shot", f"{accuracy:.1%}", f"{error:.3f}"))
        if shots == 5:
            panels[ways].plot(*curve, "o-", ms=3, label=name)
    print_table(("dataset", "setting", "accuracy", "ECE"), rows, 2)
    for ways, axes in panels.items():
        axes.plot((0, 1), (0, 1), "k:", lw=1)
        axes.set(title=f"{ways}-way 5-shot", xlabel="probability given", ylabel="share right")
        axes.legend(frameon=False)
    figure.savefig(flags.plot, dpi=90)

    blocks = [name for name in next(iter(data.values())) if name != "labels"]
    pairs = [(DEFAULT[0], name) for name in blocks if name != DEFAULT[0]]
    rows = [
        (
            "+".join(chosen),
            f"{sum(map(milliseconds, chosen)):.0f}",
            *(f"{each:.1%}" for each in (*scores, np.mean(scores))),
        )
        for chosen in (*([name] for name in blocks), *pairs, blocks)
        for scores in [
            [measure(arrays, chosen, 20, 3, flags.classes // 20)[0] for arrays in data.values()]
        ]
    ]
    print_table(("extractors, at 20-way 3-shot", "ms", *data, "mean"), rows)


if __name__ == "__main__":
    main()
