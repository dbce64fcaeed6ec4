"""jfsl evaluate: how far a classifier can be trusted, on labelled folders."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jfsl.classifier import saved
from jfsl.classifier.decisions import Wishes
from jfsl.classifier.labelling import decided, label_files, label_rows
from jfsl.cli.outputs import check_output, starts_with
from jfsl.data.readers.stored import read_blocks
from jfsl.data.sources import open_paths
from jfsl.errors import InputError, some
from jfsl.features.extraction import identify_all
from jfsl.report.spreadsheet import write_rows
from jfsl.report.terminal import print_pretraining, print_table
from jfsl.storage.files import atomic_write

_CORNER = "true \\ predicted"
_WIDEST_MATRIX = 12

Counts = dict[str, collections.Counter[str]]


def run(
    model: Path,
    checked: Sequence[Path],
    output: Path | None,
    shares: str | None,
    min_accuracy: float | None,
    extractors: str | None,
    method: str | None,
) -> None:
    check_output(output, "a confusion matrix", starts_with(_CORNER))
    classes = saved.class_names(model)
    dataset = open_paths(checked, classes)
    print(dataset.describe(), flush=True)
    unlisted = [name for name in dataset.classes if name not in classes]
    if len(unlisted) == len(dataset.classes):
        found = f"{some(checked)} has the classes {some(unlisted)}"
        raise InputError(f"{found}; {model} has {some(classes)}.")
    if not dataset.blocks:
        identify_all(dataset.examples)
    classifier = saved.load(model, extractors, method)
    wishes = Wishes.of(classifier, shares, min_accuracy)
    if dataset.blocks:
        features = read_blocks(dataset)
        predictions = label_rows(classifier, classifier.blocks_of(features), list(dataset.labels))
    else:
        predictions = label_files(classifier, dataset.examples)
    rule, predictions = decided(classifier, predictions, wishes)

    counts: Counts = collections.defaultdict(collections.Counter)
    flagged: collections.Counter[str] = collections.Counter()
    strangers = set(unlisted)
    seen, failed, scored = 0, [], []
    for label, prediction in zip(dataset.labels, predictions, strict=True):
        if prediction.error:
            failed.append(f"\n  {prediction.path}: {prediction.error}")
        elif prediction.is_example:
            seen += 1
        else:
            counts[label][prediction.best[0][0]] += 1
            flagged[label] += prediction.unfamiliar
            if label not in strangers:
                ((guess, probability),) = prediction.best
                scored.append((probability, guess == label, prediction.review))
    if failed:
        raise InputError(f"Cannot read {len(failed):,} image(s):{''.join(failed)}")
    if not counts.keys() - unlisted:
        raise InputError(
            f"Nothing is left to score, since {seen:,} image(s) are the classifier's examples."
        )

    _print_accuracy(counts, flagged, unlisted)
    if seen:
        print(f"{seen:,} of these images are the classifier's own examples, and are left out.")
    _print_kept(scored, rule.shortfall, min_accuracy)
    print_pretraining(list(classifier.solver.widths))
    matrix = [[label, *(row[guess] for guess in classes)] for label, row in counts.items()]
    if len(classes) <= _WIDEST_MATRIX:
        print_table([_CORNER, *classes], matrix)
    else:
        _print_worst_confusions(counts)
    if output:
        with atomic_write(output, "w", encoding="utf-8", errors="replace", newline="") as file:
            write_rows(file, [[_CORNER, *classes], *matrix])


def _print_accuracy(counts: Counts, flagged: collections.Counter, unlisted: Sequence[str]) -> None:
    listed = {label: row for label, row in counts.items() if label not in unlisted}
    shares = {label: row[label] / row.total() for label, row in listed.items()}
    guessed = sum(listed.values(), collections.Counter[str]())

    def figures(label: str) -> list[str]:
        right, has, got = counts[label][label], counts[label].total(), guessed[label]
        fractions = (right, got), (right, has), (2 * right, has + got)
        return [f"{a / b:.1%}" if b and label in listed else "-" for a, b in fractions]

    rows = ((label, row.total(), *figures(label), flagged[label]) for label, row in counts.items())
    print_table(("class", "images", "precision", "recall", "F1", "unfamiliar"), rows)
    right, total = sum(row[c] for c, row in listed.items()), sum(r.total() for r in listed.values())
    mean = sum(shares.values()) / len(shares)
    print(f"Accuracy: {right / total:.1%} ({right:,} of {total:,}); mean over classes: {mean:.1%}")
    if unlisted:
        print(f"Not counted, since the classifier has no such class: {some(unlisted)}")


def _print_kept(
    scored: Sequence[tuple[float, bool, bool]], shortfall: str, wanted: float | None
) -> None:
    probability, right, review = map(np.array, zip(*scored, strict=True))
    order = np.argsort(-probability, kind="stable")
    sizes = dict.fromkeys(-(-len(order) * tenths // 10) for tenths in range(10, 0, -1))
    rows = (
        (
            f"{n / len(order):.0%}",
            f"{n:,}",
            f"{probability[order[n - 1]]:.3f}",
            f"{right[order[:n]].mean():.1%}",
        )
        for n in sizes
    )
    print("If only the surest images are kept:")
    print_table(("kept", "images", "from probability", "accuracy"), rows, words=0)
    if wanted is not None and review.all():
        print(shortfall or f"--min-accuracy {wanted:g} keeps none of them.")
    elif wanted is not None:
        print(
            f"--min-accuracy {wanted:g} keeps {np.mean(~review):.0%} of them, "
            f"with an accuracy of {right[~review].mean():.1%}."
        )


def _print_worst_confusions(counts: Counts) -> None:
    wrong = [(a, b, n) for a, row in counts.items() for b, n in row.items() if a != b]
    print("The most frequent confusions (--output writes the whole matrix):")
    print_table(("true", "predicted", "images"), sorted(wrong, key=lambda w: -w[2])[:20], words=2)
