"""Which extractors and method a classifier gets. benchmarks/presets.py measures them."""

from typing import NamedTuple

from jfsl.errors import unknown
from jfsl.learners.registry import Method, find_method


class Preset(NamedTuple):
    extractors: tuple[str, ...]
    method: str


_FOR_NAMES = ("siglip2_base",)
PRESETS = {
    "fast": Preset(("dinov2_small@140px", "resnet18@6@3x3@128px"), "ridge"),
    "default": Preset(("dinov2_small@168px", "resnet18@7@3x3@128px"), "ridge"),
    "best": Preset(
        (*_FOR_NAMES, "siglip2_base@8@2x2", "dinov2_small", "resnet18@7@3x3"), "ridge_text"
    ),
}


def choose(
    preset: str | None, extractors: object, method: object, names: bool, examples: bool
) -> tuple[object, Method]:
    """What is given stands. `names` says that the user relies on the classes' names."""
    if preset is not None and preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    own = None if method is None else find_method(method)
    needs_names = names or (own and own.learner.reads_names)
    chosen = PRESETS[preset or ("best" if needs_names else "default")]
    own = own or find_method(chosen.method)
    if extractors is None:
        alone = own.learner.reads_names and (own.learner.views is not None or not examples)
        extractors = _FOR_NAMES if alone else chosen.extractors
    return extractors, own
