"""Methods that adapt a network in a sweep: which extractors they suit, and their weights."""

import dataclasses
import functools
from collections.abc import Sequence

from jfsl.errors import InputError, some
from jfsl.evaluation.sweep import Sweep
from jfsl.learners.adaptation import with_backbone
from jfsl.learners.base import Task
from jfsl.learners.registry import Method
from jfsl.models.extractors import Extractor
from jfsl.models.specs import ExtractorSpec, RawPixels


def suitable(method: Method, given: Sequence[ExtractorSpec]) -> list[ExtractorSpec]:
    """Whole networks, each once however many of its layers are blocks."""
    wholes, kinds = dict.fromkeys(spec.whole for spec in given), method.learner.backbones
    if found := [spec for spec in wholes if issubclass(spec.architecture, kinds)]:
        return found
    raise InputError(
        f"{method.name} adapts a {kinds[0].__name__} that is written in Flax, and there is none "
        f"among {some(spec.name for spec in wholes)}."
    )


def with_backbones(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """Such a method's sweep gives it pixels, and its learner holds the network."""

    @functools.cache
    def load(spec: ExtractorSpec) -> Extractor:
        own = spec.load_trainable()
        return dataclasses.replace(own, view=own.view.at(spec.size)) if spec.size else own

    def bound(sweep: Sweep) -> Sweep:
        (spec,) = sweep.extractors
        task, own = Task(sweep.settings[0].ways, (spec.block,)), load(spec)
        methods = tuple(
            dataclasses.replace(m, learner=with_backbone(m.learner, own, task), built_in=False)
            for m in sweep.methods
        )
        pixels = RawPixels(spec.block, spec.given, own.view)
        return dataclasses.replace(sweep, methods=methods, extractors=(pixels,))

    return [bound(s) if s.methods[0].learner.input == "pixels" else s for s in sweeps]
