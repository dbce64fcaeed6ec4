"""jfsl fit: learns from class folders, and says how far the result can be trusted."""

from collections.abc import Sequence
from pathlib import Path

from jfsl.commands.outputs import check_output
from jfsl.data.sources import open_path
from jfsl.data.stored import choose_blocks
from jfsl.features.identity import describe_copies
from jfsl.models.choices import as_choices, pretraining
from jfsl.prediction import saved
from jfsl.prediction.model import Examples, Model, fit_features, fit_images
from jfsl.prediction.review import Review, review
from jfsl.report.terminal import print_table


def run(support: Path, output: Path, extractors: str | None, method: str, view: str) -> None:
    check_output(output, "a classifier", saved.is_classifier)
    dataset = open_path(support)
    print(dataset.describe(), flush=True)
    if dataset.blocks:
        chosen = choose_blocks(dataset, as_choices(extractors or ()))
        features = {name: dataset.blocks[name](dataset.examples) for name in chosen}
        names, labels = [f"row {example}" for example in dataset.examples], dataset.labels
        del dataset  # It holds a second copy of the features.
        model, examples = fit_features(features, labels, method)
    else:
        model, examples = fit_images(dataset.examples, dataset.labels, method, extractors, view)
        names = [str(example) for example in dataset.examples]
        if copies := describe_copies(model.example_keys, dataset.examples):
            print(copies)
    saved.save(model, output)
    held_out = review(model.solver, examples)
    _print_classes(model, held_out)
    _print_accuracy(model, examples, held_out)
    if held_out:
        _print_suspects(model, held_out, names)
    _print_shares(model)
    print(f"Saved {output}")


def _print_classes(model: Model, held_out: Review | None) -> None:
    rows = []
    for index, (label, count) in enumerate(zip(model.classes, model.counts, strict=True)):
        right = held_out.guesses[held_out.labels == index] == index if held_out else ()
        rows.append((label, count, f"{sum(right)} of {len(right)}" if len(right) else "-"))
    print_table(("class", "examples", "right when held out"), rows)


def _print_accuracy(model: Model, examples: Examples, held_out: Review | None) -> None:
    if held_out is None:
        print(
            "No held-out accuracy: that needs two examples of a class that are not near-duplicates."
        )
        return
    print(
        f"Held-out accuracy: {held_out.accuracy:.1%} (the mean over classes, on "
        f"{len(held_out.rows):,} examples; chance is {1 / len(model.classes):.1%})"
    )
    distinct = len(set(zip(examples.labels.tolist(), examples.groups.tolist(), strict=True)))
    if near := len(examples.labels) - distinct:
        print(f"{near:,} example(s) are near-duplicates of others, and were held out with them.")


def _print_suspects(model: Model, held_out: Review, names: Sequence[str]) -> None:
    rows = [
        (
            names[held_out.rows[place]],
            model.classes[held_out.labels[place]],
            model.classes[held_out.guesses[place]],
            f"{held_out.guess_probabilities[place]:.0%}",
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
