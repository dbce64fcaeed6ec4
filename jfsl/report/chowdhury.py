"""The figures of Chowdhury et al. 2021, from tables 2 to 7 of their supplement.

Of the single extractors they print only the best and the worst. Two of their cells name a
DenseNet152, which does not exist, and so match no result.
"""

from collections.abc import Sequence

from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.evaluation.results import Result
from jfsl.models.extractors import LIBRARY
from jfsl.report.quoted import Cell, figures

CREDIT = "Paper: Chowdhury, Jiang, Chaudhuri and Jermaine, ICCV 2021, supplement."
_BASELINES = {
    **{"baseline": "Baseline", "baseline_pp": "Baseline++", "protonet": "ProtoNet"},
    **{"matchingnet": "MatchingNet", "relationnet": "RelationNet", "maml": "MAML"},
    **{"meta_transfer": "Meta-transfer", "feat": "FEAT"},
}
_BASELINE_QUERIES = {5: 15, 20: 10, 40: 5}


def figure(result: Result) -> str:
    """What the paper prints for this cell, with marks for what we did otherwise."""
    if name := _BASELINES.get(result.method):
        found = figures("chowdhury").get(
            Cell(name, "", _dataset(result), result.ways, result.shots)
        )
        other_training = "with resnet18 on ilsvrc," not in result.training
        return f"{found} {_data_mark(result, True)}{'‡' * other_training}".strip() if found else ""
    method = result.method.removesuffix("_span")
    extractor = result.extractors[0] if method == "single" else "library"
    found = figures("chowdhury").get(
        Cell(method, extractor, _dataset(result), result.ways, result.shots)
    )
    if not found:
        return ""
    other_extractors = method != "single" and sorted(result.extractors) != sorted(LIBRARY)
    other_solver = method != result.method or bool(result.head_settings)
    return f"{found} {_data_mark(result)}{'‡' * other_extractors}{'§' * other_solver}".strip()


def baselines(results: Sequence[Result]) -> dict[str, str]:
    """The paper's figures for the methods that these results, of one dataset and setting, lack."""
    first, ours = results[0], {_BASELINES.get(result.method) for result in results}
    return {
        cell.method: f"{found} {_data_mark(first, True)}".strip()
        for cell, found in figures("chowdhury").items()
        if cell[1:] == ("", _dataset(first), first.ways, first.shots) and cell.method not in ours
    }


def _dataset(result: Result) -> str:
    name = result.dataset.removeprefix("tfds:").partition(":")[0].lower()
    return next((known for known, entry in DATASETS.items() if name in entry.aliases), name)


def _data_mark(result: Result, baseline: bool = False) -> str:
    entry = DATASETS[_dataset(result)]
    usual = _BASELINE_QUERIES[result.ways] if baseline else 15
    queries = entry.most_per_class - result.shots if entry.most_per_class else usual
    same = (result.classes, result.images, result.queries) == (entry.classes, entry.images, queries)
    return "†" * (not same) + "‖" * (_dataset(result) == "fc100")
