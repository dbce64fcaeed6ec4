"""Paired comparisons of the heads, on the features that features.py stores.

    python benchmarks/accuracy.py features/*.npz --workdir runs/accuracy

A dataset with fewer classes than a setting's ways gives all of them. The part `span` fits the exact
head, which takes an hour on two cores. The workdir keeps the episodes for the next run.
"""

import argparse
import dataclasses
import functools
import itertools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from common import load_features

import jfsl
from jfsl.evaluation.results import half_interval
from jfsl.learners import base, ridge
from jfsl.report.terminal import print_table

SETTINGS = ((5, 1), (40, 1), (40, 5))
STRONG = "dinov2_small"
TRANSFORMS = {
    "asinh": ridge.compress,
    "root": lambda block: base.l2_normalise(jnp.sign(block) * jnp.sqrt(jnp.abs(block))),
}
# The search starts from the first of each: plain ridge on square roots.
CANDIDATES = {
    "transform": ("root", "asinh"),
    "evenness": (0, 0.5),
    "blend": (0, 0.5),
    "penalty": (0.1, 0.03, 0.3),
    "trust": ((1, 0), (2, 0), (4, 0), (1.5, 1), (3, 1), (6, 1)),  # Dominance and caution.
}


class Bench:
    def __init__(self, files, workdir, episodes):
        self.data = {file.stem: load_features(file) for file in files}
        self.workdir, self.episodes = workdir, episodes

    def count(self, setting):
        return self.episodes * (10 if setting[0] == 5 else 1)

    @functools.cache  # noqa: B019 (there is one bench, for the whole run)
    def run(self, name, method, setting, blocks="ilsvrc", episodes=None):
        """Each episode's accuracy. For a method with a result per block, their mean."""
        features = dict(self.data[name])
        labels = features.pop("labels")
        chosen = {"ilsvrc": features.keys() - {STRONG}, "all": features}.get(blocks, [blocks])
        features = {block: values for block, values in features.items() if block in chosen}
        count, ways = episodes or self.count(setting), min(setting[0], len(set(labels)))
        found = jfsl.evaluate(
            features, labels, method, ways, setting[1], episodes=count, workdir=self.workdir
        )
        results = found.values() if isinstance(found, dict) else [found]
        return np.mean([result.accuracies for result in results], axis=0)


def interval(differences):
    return f"{np.mean(differences):+.2f} ± {half_interval(np.ravel(differences)):.2f}"


def compare(bench, title, ours, exact="library_span", episodes=None):
    """`ours(dataset, setting)` minus one of the paper's heads on the ILSVRC blocks."""
    rows = []
    for setting in SETTINGS:
        gains = [
            ours(name, setting) - bench.run(name, exact, setting, episodes=episodes)
            for name in bench.data
        ]
        rows.append(["{}-way {}-shot".format(*setting), *map(interval, gains), interval(gains)])
    print(f"{title} minus {exact}")
    print_table(["setting", *bench.data, "pooled"], rows)


@functools.cache
def ridge_with(transform, trust, **priors):
    def params(task):
        return ridge.params_for(task)._replace(dominance=trust[0], caution=trust[1], **priors)

    return dataclasses.replace(ridge.LEARNER, transform=TRANSFORMS[transform], params=params)


def choose_without(bench, reported):
    """Ridge's priors, one after another, by the mean accuracy on the other datasets."""

    def score(candidate, blocks):
        cells = itertools.product(bench.data.keys() - {reported}, SETTINGS)
        runs = (bench.run(name, ridge_with(**candidate), s, blocks) for name, s in cells)
        return np.mean([accuracies.mean() for accuracies in runs])

    best = {name: values[0] for name, values in CANDIDATES.items()}
    for name, values in CANDIDATES.items():
        blocks = "all" if name == "trust" else "ilsvrc"
        best = max((best | {name: value} for value in values), key=lambda c: score(c, blocks))
    return best


def against_best_block(bench, episodes=200):
    rows = []
    for name, setting in itertools.product(bench.data, SETTINGS):
        count = episodes if setting[0] < 40 else bench.episodes
        blocks = [block for block in bench.data[name] if block != "labels"]
        alone = {block: bench.run(name, "ridge", setting, block, count) for block in blocks}
        best = max(alone, key=lambda block: alone[block].mean())
        together = bench.run(name, "ridge", setting, "all", count)
        cell = [name, "{}-way {}-shot".format(*setting), best]
        rows.append([*cell, f"{together.mean():.1f}", interval(together - alone[best])])
    print_table(["dataset", "setting", "best block", "ridge on all", "minus the best"], rows, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--episodes", type=int, default=34)
    parser.add_argument("--parts", default="span,ridge,held-out,blocks")
    flags = parser.parse_args()
    jfsl.tune_process()
    bench, parts = Bench(flags.files, flags.workdir, flags.episodes), flags.parts.split(",")
    for exact in ("library", "single") if "span" in parts else ():
        span = functools.partial(bench.run, method=f"{exact}_span", episodes=bench.episodes)
        compare(bench, f"{exact}_span", lambda n, s, f=span: f(n, setting=s), exact, bench.episodes)
    choices = {}
    if "ridge" in parts:
        choices["shipped priors"] = dict.fromkeys(bench.data, "ridge")
    if "held-out" in parts:
        chosen = {name: choose_without(bench, name) for name in bench.data}
        print("The priors chosen without each dataset:", chosen)
        choices["priors from the other datasets"] = {k: ridge_with(**v) for k, v in chosen.items()}
    for (title, heads), blocks in itertools.product(choices.items(), ("ilsvrc", "all")):

        def ours(name, setting, heads=heads, blocks=blocks):
            return bench.run(name, heads[name], setting, blocks)

        compare(bench, f"ridge ({title}, {blocks} blocks)", ours)
    if "blocks" in parts:
        against_best_block(bench)


if __name__ == "__main__":
    main()
