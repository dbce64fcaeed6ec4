"""The result of one cell of a sweep."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jfsl.data.samplers import setting_of
from jfsl.data.samplers.episodes import Setting

Tables = dict[str, list[dict[str, Any]]]  # A study's findings: rows, under their file's name.


def half_interval(values: Float[np.ndarray, " episode"]) -> float:
    """Half of the mean's 95% confidence interval, as the papers compute it."""
    return float(1.96 * values.std() / len(values) ** 0.5)


def students_half_interval(values: Float[np.ndarray, " episode"]) -> float:
    """The same by Student's t, which also holds for a few episodes. One alone has none."""
    from scipy.special import stdtrit  # It is slow to import.

    freedom = len(values) - 1
    return float(stdtrit(freedom, 0.975) * values.std() / freedom**0.5) if freedom else 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """One method on one dataset and setting.

    Attributes:
        accuracy, ci95: The mean accuracy in percent, and half of its 95% interval.
        auroc, aurocs: With unknown classes, the area under the ROC curve for telling those from
            the known ones, in percent, and each episode's. Otherwise they are None.
        settings, searched_on: The method's settings that are not its defaults, and the validation
            data on which they were chosen, if any.
        ways, shots: Both are 0 where they vary, as in Meta-Dataset's episodes.
        accuracies: Each episode's accuracy in percent. Methods see the same episodes, so these
            can be compared in pairs.
        selection: Each episode's weight per extractor (SUR's λ), if the method has one.
        seconds: The time that the episodes took, without start-up and compilation. Methods that
            share fits each show the whole time.
        classes, images: The size of the dataset.
        sampling_key: Equal for results whose episodes are the same at equal settings.
        precision: float32, or the 16-bit type of mixed precision.
        left_out: The queries that were not scored, since they would have leaked.
        seen_classes: Whether an extractor was trained on the dataset's classes.
        class_names: Whether the method read the classes' names.
        key: Equal for results that were computed alike.
        variant: Tells it from other results of the same names.
    """

    dataset: str
    method: str
    extractors: tuple[str, ...]
    ways: int
    shots: int
    queries: int
    accuracies: Float[np.ndarray, " episode"]
    selection: dict[str, Float[np.ndarray, " episode"]]
    seconds: float
    transductive: bool = False
    subset: str = ""
    classes: int = 0
    images: int = 0
    sampling_key: str = ""
    head_settings: str = ""
    training: str = ""  # Describes the training runs among the extractors.
    precision: str = "float32"
    error: str = ""
    left_out: int = 0
    seen_classes: bool = False
    key: str = ""
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # See `told_apart`.
    variant: str = ""
    class_names: bool = False
    adapts: bool = False
    sampler: str = "fixed"
    imbalance: float = 0.0
    unknown: int = 0
    aurocs: Float[np.ndarray, " episode"] | None = None
    settings: str = ""
    searched_on: str = ""
    remark: str = ""  # What a reader may not expect of its episodes.
    run: str = ""  # Set only where several runs disagree.

    def __post_init__(self) -> None:
        if not self.ways:
            object.__setattr__(self, "sampler", "meta_dataset")

    @property
    def episodes(self) -> int:
        return len(self.accuracies)

    @property
    def accuracy(self) -> float:
        return float(self.accuracies.mean())

    @property
    def ci95(self) -> float:
        few = self.sampler == "split"  # Its papers draw about three episodes.
        return (students_half_interval if few else half_interval)(self.accuracies)

    @property
    def auroc(self) -> float | None:
        return None if self.aurocs is None else float(self.aurocs.mean())

    @property
    def cell(self) -> str:
        blocks = "+".join(self.extractors)
        return f"{self.method} ({blocks}) on {self.dataset} at {self.setting}"

    @property
    def setting(self) -> Setting:
        sizes = self.ways, self.shots, self.queries
        return setting_of(self.sampler, *sizes, self.imbalance, self.unknown)

    @property
    def label(self) -> tuple[object, ...]:
        """All that a table shows of it, besides its figures."""
        return (
            self.cell,
            self.queries,
            self.subset,
            self.head_settings,
            self.settings,
            self.searched_on,
            self.precision,
            self.variant,
        )

    @property
    def failure(self) -> str:
        """Why this result cannot be reported, or nothing."""
        if self.error:
            return f"{self.cell} failed: {self.error}"
        bad = np.flatnonzero(
            np.isnan(self.accuracies + (0 if self.aurocs is None else self.aurocs))
        )
        if not len(bad):
            return ""
        return (
            f"{self.cell} failed: its scores were not finite in {len(bad):,} of "
            f"{self.episodes:,} episodes, first in episode {bad[0]}."
        )

    def __repr__(self) -> str:
        return f"<{self.cell}: {self.accuracy:.2f} ± {self.ci95:.2f}>"


def told_apart(results: Sequence[Result]) -> list[Result]:
    """Keeps one of each distinct result. Those with one label get what differs as their variant."""
    alike: dict[object, dict[str, Result]] = collections.defaultdict(dict)
    learners: dict[str, list[object]] = collections.defaultdict(list)
    for result in results:
        alike[result.label].setdefault(result.key, result)
        if result.origin["learner"] not in learners[result.method]:
            learners[result.method].append(result.origin["learner"])

    def causes(result: Result) -> dict[str, object]:
        return result.origin | {
            "learner": learners[result.method].index(result.origin["learner"]) + 1
        }

    kept = []
    for own in (list(each.values()) for each in alike.values()):
        differing = [name for name in causes(own[0]) if len({causes(r)[name] for r in own}) > 1]
        # Each cell of a config makes its own learners, which may well be equal.
        for names in ([name for name in differing if name != "learner"], differing):
            variants = [", ".join(f"{name} {causes(r)[name]}" for name in names) for r in own]
            if len(set(variants)) == len(own):
                break
        else:
            variants = [f"number {number + 1}" for number in range(len(own))]
        kept += [
            dataclasses.replace(r, variant=v, origin={}) for r, v in zip(own, variants, strict=True)
        ]
    return kept
