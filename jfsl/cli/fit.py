"""jfsl fit: learns from class folders, and says how far the result can be trusted."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jfsl.classifier import saved
from jfsl.classifier.fitting import Choices, fit_features, fit_images
from jfsl.classifier.model import Model
from jfsl.classifier.review import Review
from jfsl.cli.outputs import check_output
from jfsl.data.dataset import Dataset
from jfsl.data.prompts import split_names
from jfsl.data.readers.stored import read_blocks
from jfsl.data.sources import open_paths
from jfsl.errors import InputError
from jfsl.features.identity import describe_copies
from jfsl.models.extractors import pretraining
from jfsl.models.specs import spelled_out
from jfsl.report.terminal import print_table
from jfsl.storage.formats import CLASSIFIER


def run(support: Sequence[Path], output: Path, classes: str, **options: Any) -> None:
    check_output(output, "a classifier", CLASSIFIER.describes)
    choices = Choices(classes=split_names(classes), **options)
    if not (support or choices.classes):
        raise InputError("Give a folder of examples, or the classes' names with --classes.")
    dataset = open_paths(support) if support else Dataset("", {})
    if support:
        print(dataset.describe(), flush=True)
    examples, labels = dataset.examples, dataset.labels
    if dataset.blocks:
        features = read_blocks(dataset, spelled_out(choices.extractors or ()))
        names = [f"row {example}" for example in examples]
        del dataset  # It holds a second copy of the features.
        model = fit_features(features, labels, choices)
    else:
        given, names = dataset.groups_of(examples), list(map(str, examples))
        model = fit_images(examples, labels, choices, given)
        if copies := describe_copies(model.example_keys, examples):
            print(copies)
    saved.save(model, output)
    _print_classes(model, model.review)
    _print_accuracy(model, model.review)
    if model.review:
        _print_suspects(model, model.review, names)
    _print_shares(model)
    print(f"Saved {output}")


def _print_classes(model: Model, held_out: Review | None) -> None:
    rows, guesses = [], held_out.guesses if held_out else np.zeros(0)
    for index, (label, count) in enumerate(zip(model.classes, model.counts, strict=True)):
        right = guesses[held_out.labels == index] == index if held_out else ()
        rows.append((label, count, f"{sum(right)} of {len(right)}" if len(right) else "-"))
    print_table(("class", "examples", "right when held out"), rows)


def _print_accuracy(model: Model, held_out: Review | None) -> None:
    if not model.counts.any():
        return print("There is no held-out accuracy without examples. Test it with jfsl evaluate.")
    if held_out is None or model.held_out is None:
        print(
            "No held-out accuracy: that needs two examples of a class that are not related. Where "
            "different photos look like copies, give each a group in a CSV file."
        )
        return
    accuracy, low, high = model.held_out
    print(
        f"Held-out accuracy: {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}; the mean over "
        f"classes, on {len(held_out.rows):,} examples; chance is {1 / len(model.classes):.1%})"
    )
    if accuracy - held_out.accuracy >= 0.01:
        print(f"The table's fits, which each lacked some examples, scored {held_out.accuracy:.1%}.")
    if not model.counts.all():
        print("That figure covers only the classes that have examples.")
    groups = model.examples.groups if model.examples else ()
    if related := len(groups) - len(np.unique(groups)):
        print(f"{related:,} example(s) are related to others, and were held out with them.")


def _print_suspects(model: Model, held_out: Review, names: Sequence[str]) -> None:
    rows = [
        (
            names[held_out.rows[place]],
            model.classes[held_out.labels[place]],
            model.classes[held_out.chances[place].argmax()],
            f"{held_out.chances[place].max():.0%}",
        )
        for place in held_out.suspects
    ]
    if rows:
        print(f"{len(rows):,} example(s) may be mislabelled:")
        print_table(("example", "filed under", "looks like", "probability"), rows, words=3)
    else:
        print("No example looks mislabelled.")


def _print_shares(model: Model) -> None:
    rows = [
        (name, pretraining(name) or "-", f"{share:.0%}")
        for name, share in zip(model.solver.widths, model.shares, strict=True)
    ]
    print_table(("extractor", "trained on", "counts for"), rows, words=2)
