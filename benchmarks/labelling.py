"""What suggestions, a minimum accuracy and the classes' shares gain, with the default preset.

    python benchmarks/labelling.py DATA --features FOLDER [--draws 20]

six_datasets.py says what DATA holds. The features are stored in FOLDER, for the next run.
"""

from pathlib import Path

import numpy as np
import six_datasets
from common import load_features

import jfsl
from jfsl.classifier import fitting, suggestions
from jfsl.classifier.decisions import Wishes
from jfsl.features.extraction import features_of
from jfsl.report.terminal import print_table

PER_CLASS, EXAMPLES, WANTED = 50, 20, 0.95


class Data:
    def __init__(self, flags, name):
        if not (file := flags.features / f"{name}.npz").exists():
            dataset = six_datasets.open_cut(flags.data, name, flags.classes, PER_CLASS)
            features = features_of(suggestions.networks_for(None, None), dataset.examples)
            features.save(file, dataset.labels)
        self.blocks = load_features(file)
        self.labels = self.blocks.pop("labels")
        self.classes = np.unique(self.labels)

    def take(self, rows):
        return {name: block[rows] for name, block in self.blocks.items()}

    def members(self, rng, ways):
        classes = rng.permutation(self.classes)[:ways]
        return [rng.permutation(np.flatnonzero(self.labels == label)) for label in classes]

    def fit(self, rows, enough=np.inf):
        choices = fitting.Choices(enough=enough, padded=True)
        return fitting.fit_features(self.take(rows), self.labels[rows], choices)

    def decide(self, model, rows, shares=None, min_accuracy=None):
        """Which labels are right, which are kept, and the probabilities."""
        blocks = model.blocks_of(self.take(rows))
        rule = Wishes.of(model, shares, min_accuracy).rule(
            model, own := model.probabilities(blocks)
        )
        chances = rule.adjust(own)
        right = model.classes[chances.argmax(1)] == self.labels[rows]
        return right, ~rule.review(chances, model.unfamiliar(blocks)), chances


def suggested(data, rng):
    """A third of each class stays outside the pile. A class that gets no label counts as wrong."""
    members = data.members(rng, None)
    new = np.hstack([own[: len(own) // 3] for own in members])
    pile = rng.permutation(np.hstack([own[len(own) // 3 :] for own in members]))
    picks = pile[jfsl.suggest(data.take(pile), 5 * len(members))]
    chosen = (rows[: shots * len(members)] for shots in (2, 5) for rows in (pile, picks))
    return [100 * data.decide(data.fit(rows, 0), new)[0].mean() for rows in chosen]


def promised(data, rng, ways):
    members = data.members(rng, ways)
    model = data.fit(np.hstack([own[:EXAMPLES] for own in members]))
    new = np.hstack([own[EXAMPLES:] for own in members])
    right, kept, _ = data.decide(model, new, min_accuracy=WANTED)
    return right[kept].sum() >= WANTED * kept.sum(), kept.any(), kept.mean(), right.mean()


def rare(data, rng):
    """Five classes with five examples each. In the pile, one is ten times each other's size."""
    members = data.members(rng, 5)
    model, size = data.fit(np.hstack([own[:5] for own in members])), len(members[0]) - 5
    parts = [members[0][5:], *(own[5 : 5 + max(size // 10, 1)] for own in members[1:])]
    pile, true = np.hstack(parts), {data.labels[own[0]]: len(own) for own in parts}
    found = [data.decide(model, pile, shares) for shares in (None, true, "estimate")]
    counts = np.bincount(found[0][2].argmax(1), minlength=len(parts)), found[2][2].sum(0)
    errors = (
        np.abs(own - [true[c] for c in model.classes]).sum() / 2 / len(pile) for own in counts
    )
    return [100 * value for value in (*(own[0].mean() for own in found), *errors)]


def main():
    parser = six_datasets.parser(__doc__)
    parser.add_argument("--features", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=20)
    flags = parser.parse_args()
    jfsl.tune_process()
    datasets = {name: Data(flags, name) for name in flags.datasets.split(",")}

    def draws(measure, data, *arguments):
        rng = np.random.default_rng(0)
        return np.array([measure(data, rng, *arguments) for _ in range(flags.draws)])

    def table(measure, *header):
        means = {name: draws(measure, data).mean(0) for name, data in datasets.items()}
        means["mean"] = np.mean(list(means.values()), axis=0)
        print_table(
            ("dataset", *header), ((n, *(f"{v:.1f}" for v in own)) for n, own in means.items())
        )

    table(suggested, "random, 2 a class", "suggested", "random, 5 a class", "suggested")
    table(rare, "accuracy", "with shares", "with an estimate", "miscounted", "with an estimate")
    rows = []
    for name, data in datasets.items():
        large = np.unique_counts(data.labels).counts.min() > EXAMPLES + 5
        for ways in dict.fromkeys((min(5, len(data.classes)), len(data.classes))) if large else ():
            holds, any_kept, kept, right = draws(promised, data, ways).T
            figures = f"{right.mean():.1%}", f"{kept.mean():.0%}", any_kept.sum(), holds.sum()
            rows.append((name, ways, *(f"{f:.0f}" if isinstance(f, float) else f for f in figures)))
    print_table(
        ("dataset", "classes", "accuracy", "kept", "draws that keep any", "that hold"), rows
    )


if __name__ == "__main__":
    main()
