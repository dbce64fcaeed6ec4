"""The figures of Dvornik et al. 2020. Those of SUR and SUR-pf are the authors' corrected ones."""

import re
from collections.abc import Sequence

from jfsl.data.benchmarks import named
from jfsl.data.benchmarks.meta_dataset import DOMAINS
from jfsl.evaluation.results import Result
from jfsl.models.architectures.trainable import FILM
from jfsl.models.specs import layer_range
from jfsl.report.quoted import Cell, figures

CREDIT = "Paper: Dvornik, Schmid and Mairal 2020, with their later figures for SUR and SUR-pf."
_BANKS = {
    frozenset(DOMAINS): "networks",
    frozenset([DOMAINS[0], *(name + FILM for name in DOMAINS[1:])]): "film",
    frozenset(DOMAINS) - {"cub", "texture", "flowers"}: "reduced",
}
_CORRECTED = (("sur", "networks"), ("sur", "film"))
# The paper's own backbones and data, at any length of training.
_TRAINING = re.compile(r"with (sur_resnet18\w* on md:\w+:train|resnet12 on mini_imagenet:train)")


def figure(result: Result) -> str:
    blocks = result.extractors
    extractor = _BANKS.get(frozenset(blocks)) or layer_range(blocks) or "+".join(blocks)
    method = result.method.removesuffix("_single")
    cell = Cell(method, extractor, _dataset(result), result.ways, result.shots)
    if not (found := figures("dvornik").get(cell)):
        return ""
    other_training = not all(map(_TRAINING.search, result.training.split("; ")))
    uncorrected = result.setting.varies and cell[:2] not in _CORRECTED
    return f"{found} {_data_mark(result)}{'‡' * other_training}{'¶' * uncorrected}".strip()


def baselines(results: Sequence[Result]) -> dict[str, str]:
    """The methods that the paper quotes in turn, for results of one dataset and setting."""
    first = results[0]
    return {
        cell.method: f"{found} {_data_mark(first)}¶"
        for cell, found in figures("dvornik").items()
        if cell[1:] == ("", _dataset(first), first.ways, first.shots)
    }


def _dataset(result: Result) -> str:
    """Only the paper's own test sets are set beside its figures."""
    name, split, prepared = named.parse(result.dataset)
    tested = split == "test" or (not split and name not in (*DOMAINS, "mscoco", "mini_imagenet"))
    return name if tested and (prepared or name == "mini_imagenet") else ""


def _data_mark(result: Result) -> str:
    other_queries = not result.setting.varies and result.queries != 15
    # We read a thousand of each class's drawings.
    return "†" * bool(result.subset or other_queries or _dataset(result) == "quickdraw")
