"""Transductive methods on balanced and imbalanced queries, on the features that features.py stores.

    python benchmarks/transduction.py features/*.npz --workdir runs/transduction

Episodes have five ways. A class has 15 queries on average, or 7 where classes are too small for
that. ridge_transductive takes the settings that did best on the other datasets.
"""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import numpy as np
from accuracy import interval
from common import load_features

import jfsl
from jfsl.classifier.solver import Solver
from jfsl.data.samplers.episodes import Setting
from jfsl.learners.registry import find_method
from jfsl.report.terminal import print_table

OURS, SHOTS = "ridge_transductive", (1, 5)
PUBLISHED = (
    *("simpleshot", "logistic", "ridge", "bdcspn", "laplacianshot", "tim", "alpha_tim", "ptmap"),
    *("transductive_finetune", "oslo"),
)
CANDIDATES = [
    (("coverage", coverage), ("penalty", penalty))
    for coverage, penalty in itertools.product((0.1, 0.17), (0.02, 0.06, 0.2))
]


@functools.cache
def solver(method, settings, width, ways):
    return Solver(find_method(method).with_values(dict(settings)), {"block": width}, ways)


def few_queries(rows, labels, method, settings, shots, count, queries):
    """Each episode's accuracy, when only so many queries of its first class are asked."""
    labels = np.unique(labels, return_inverse=True)[1]
    drawn = Setting(min(5, labels.max() + 1), shots).sample(np.bincount(labels), 0, range(count))
    own = solver(method, settings, rows.shape[1], drawn.class_mask.shape[1])
    for episode in map(drawn.take, range(count)):
        support = own.prepare((rows[episode.support],), {})
        state = own.fit(support, episode.support_labels, episode.support_mask)
        asked = rows[episode.queries[episode.query_labels == 0][:queries]]
        yield 100 * np.mean(own.scores(jax.device_get(state), (asked,), True).argmax(1) == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--block", default="resnet18")
    parser.add_argument("--episodes", type=int, default=200)
    flags = parser.parse_args()
    jfsl.tune_process()
    stored = {file.stem: load_features(file) for file in flags.files}
    data = {name: (np.asarray(own[flags.block]), own["labels"]) for name, own in stored.items()}

    @functools.cache
    def run(name, method, shots, imbalance, settings=(), ways=5):
        queries = 15 if np.median(np.unique_counts(data[name][1]).counts) >= 40 else 7
        options = {"queries": queries, "imbalance": imbalance, "settings": dict(settings)}
        options |= {"episodes": flags.episodes * 5 // ways or 1, "workdir": flags.workdir}
        ways = min(ways, len(set(data[name][1])))
        return jfsl.evaluate(*data[name], method, ways, shots, **options).accuracies

    def without(left_out):
        cells = list(itertools.product(data.keys() - {left_out} or data, SHOTS))
        return max(CANDIDATES, key=lambda own: np.mean([run(n, OURS, k, 2, own) for n, k in cells]))

    chosen = {name: without(name) for name in data}
    print("The settings chosen without each dataset:", chosen)
    columns, rows = list(itertools.product(SHOTS, (0, 2))), []
    for method in (*PUBLISHED, OURS):
        own = ([run(n, method, *c, chosen[n] * (method == OURS)) for n in data] for c in columns)
        rows.append([method, *(f"{np.mean(accuracies):.1f}" for accuracies in own)])
    print_table(["method", *("{}-shot, imbalance {}".format(*c) for c in columns)], rows)

    def gain(name, shots, kind):
        if kind in (0, 2, "20 ways"):
            imbalance, ways = (2, 20) if kind == "20 ways" else (kind, 5)
            ours = run(name, OURS, shots, imbalance, chosen[name], ways)
            return ours - run(name, "ridge", shots, imbalance, (), ways)
        sizes = shots, 2 * flags.episodes, 1 if kind == "one query" else 15
        both = (OURS, chosen[name]), ("ridge", ())
        return np.subtract(*([*few_queries(*data[name], *each, *sizes)] for each in both))

    rows = []
    for shots, kind in itertools.product(SHOTS, (2, 0, "20 ways", "one class", "one query")):
        gains = [gain(name, shots, kind) for name in data]
        rows.append([shots, kind, *(f"{own.mean():+.1f}" for own in gains), interval(gains)])
    print(f"{OURS} minus ridge")
    print_table(["shots", "imbalance", *data, "mean"], rows, 2)


if __name__ == "__main__":
    main()
