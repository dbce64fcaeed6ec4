"""Training runs in a sweep: their methods, and the classes that they must not be tested on."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from flax import nnx

from jfsl.data.benchmarks import named
from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import Setting
from jfsl.errors import InputError, some
from jfsl.evaluation.leaks import shared_classes
from jfsl.evaluation.sweep import Sweep
from jfsl.features.identity import shorten
from jfsl.learners import overrides
from jfsl.learners.registry import Method, find_trained
from jfsl.learners.trained.base import Model, Trained, frozen
from jfsl.models import runs, specs
from jfsl.models.extractors import Extractor
from jfsl.models.layers import Features, Maps

_STRAY_SHARE = 0.005


def trained_methods(
    trained: Trained,
    given: Sequence[specs.FromRun],
    settings: Sequence[Setting],
    candidates: Sequence[overrides.Values] = ({},),
    searched_on: str = "",
) -> Iterator[tuple[tuple[Method, ...], specs.ExtractorSpec]]:
    """For each of its runs, the method with each candidate's settings, and what gives it input."""
    name = trained.name
    matching = [spec for spec in given if spec.run.recipe.method == name]
    if not matching:
        others = "".join(f" {s.run.name} is a run of {s.run.recipe.method}." for s in given)
        raise InputError(f"{name} needs the workdir of its training among the extractors.{others}")
    if any(s.varies for s in settings) and (trained.fixed_ways or trained.transductive):
        raise InputError(f"{name} takes episodes of fixed ways and shots, not Meta-Dataset's.")
    for spec in matching:
        run, recipe = spec.run, spec.run.recipe
        if trained.fixed_ways and (other := sorted({s.ways for s in settings} - {recipe.ways})):
            raise InputError(
                f"{run.name} has a {recipe.ways}-way head, and cannot take {some(other)} ways. "
                f"Set --config.episodes.ways={recipe.ways}, or train another."
            )
        model = frozen(trained.model(recipe, run.backbone(), nnx.Rngs(0)), run.weights)
        source: specs.ExtractorSpec = spec
        if trained.input == "maps":
            maps, built_in = functools.partial(_flat_maps, model), not run.own_backbone
            (source,) = specs.parse(
                Extractor(run.name, maps, recipe.view, mixed_precision=built_in)
            )
        elif trained.input == "pixels":
            source = specs.RawPixels(run.name, spec.given, recipe.view)
        title = f"{name}+{recipe.loss}" if recipe.loss else name
        own_search = f"its own validation classes of {recipe.dataset}" * bool(recipe.searched)
        methods = []
        for values in (overrides.checked(name, each, trained.inner) for each in candidates):
            own = dataclasses.replace(recipe, **values)
            learner = trained.learner(own, trained.with_inner(model, own))
            text = overrides.describe(recipe.searched | own.inner)
            marks = {"searched_on": searched_on or own_search, "candidate": bool(searched_on)}
            methods.append(Method(title, learner, built_in=False, settings=text, **marks))  # type: ignore[arg-type]
        yield tuple(methods), source


def _flat_maps(model: Model, images: Maps) -> Features:
    return model.maps(images).reshape(len(images), -1)


def held_out(dataset: Dataset, run: runs.Run) -> Dataset:
    """Only the classes that the run neither trained nor validated on."""
    seen = _classes(run, "train", dataset) | _classes(run, "valid", dataset)
    classes = {name: members for name, members in dataset.classes.items() if name not in seen}
    if len(classes) == len(dataset.classes):
        return dataset
    return dataclasses.replace(
        dataset, classes=classes, subset=f"{dataset.subset} held out".strip()
    )


def refuse_seen_classes(dataset: Dataset, run: runs.Run) -> None:
    """A bank's networks are meant for other domains, which may well have a dog too."""
    source, trained_on = named.parse(dataset.name), _classes(run, "train", dataset)
    same = source.name in (named.parse(name).name for name in run.recipe.datasets)
    if same and not run.recipe.classes and source.split not in ("valid", "test"):
        raise _leak(run, f"the training split of {source.name}")
    shared = shared_classes(trained_on, dataset.classes, same)
    if shared and (same or not find_trained(run.recipe.method).in_bank):
        raise _leak(run, f"{len(shared):,} of the classes of {dataset.name} ({some(shared, 3)})")


def _classes(run: runs.Run, part: str, dataset: Dataset) -> set[str]:
    """Of a run on several datasets, only this one's classes."""
    names, own = run.recipe.classes.get(part, ()), named.parse(dataset.name).name
    if len(run.recipe.datasets) == 1:
        return set(names)
    prefixes = [f"{name}/" for name in run.recipe.datasets if named.parse(name).name == own]
    return {name.removeprefix(p) for p in prefixes for name in names if name.startswith(p)}


def check_seen_images(sweep: Sweep, keys: Sequence[bytes], run: runs.Run) -> str:
    """Refuses a leak. Published splits repeat a few images across classes, which go unscored."""
    seen, classes = np.isin(shorten(keys), run.images), sweep.classes
    what = f"{seen.sum():,} of the images that these episodes take from {sweep.dataset.name}"
    most_of_a_class = (2 * np.bincount(classes, seen) > np.bincount(classes)).any()
    if most_of_a_class or seen.mean() > _STRAY_SHARE:
        raise _leak(run, what)
    remark = f"{run.name} was trained on {what}, under other classes. They are not scored."
    return remark if seen.any() else ""


def _leak(run: runs.Run, what: str) -> InputError:
    count = len(run.recipe.classes.get("test", ()))
    offer = f", or on the {count:,} classes that it held out with --config.held_out={run.name}"
    return InputError(f"{run.name} was trained on {what}. Test on other data{offer * bool(count)}.")
