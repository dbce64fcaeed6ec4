"""The result of one cell of a sweep."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from jfsl.data.episodes import Setting

Tables = dict[str, list[dict[str, Any]]]  # A study's findings: rows, under their file's name.


def half_interval(values: Float[np.ndarray, " episode"]) -> float:
    """Half of the mean's 95% confidence interval, as the papers compute it."""
    return float(1.96 * values.std() / len(values) ** 0.5)


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """One method on one dataset and setting.

    Attributes:
        ways, shots: Both are 0 where they vary, as in Meta-Dataset's episodes.
        accuracies: Each episode's accuracy in percent. Methods see the same episodes, so these
            can be compared in pairs.
        selection: Each episode's weight per extractor (SUR's λ), if the method has one.
        seconds: The time that the episodes took, without start-up and compilation. Methods that
            share fits each show the whole time.
        classes, images: The size of the dataset.
        draw: Equal for results whose episodes are the same at equal settings.
        precision: float32, or the 16-bit type of mixed precision.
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
    draw: str = ""
    head_settings: str = ""
    training: str = ""  # Describes the training runs among the extractors.
    precision: str = "float32"
    error: str = ""
    run: str = ""  # Set only where several runs disagree.

    @property
    def episodes(self) -> int:
        return len(self.accuracies)

    @property
    def accuracy(self) -> float:
        return float(self.accuracies.mean())

    @property
    def ci95(self) -> float:
        return half_interval(self.accuracies)

    @property
    def cell(self) -> str:
        blocks = "+".join(self.extractors)
        return f"{self.method} ({blocks}) on {self.dataset} at {self.setting}"

    @property
    def setting(self) -> Setting:
        return Setting(self.ways, self.shots, self.queries)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.cell, self.queries, self.subset, self.draw, self.head_settings, self.precision

    @property
    def failure(self) -> str:
        """Why this result cannot be reported, or nothing."""
        if self.error:
            return f"{self.cell} failed: {self.error}"
        bad = np.flatnonzero(np.isnan(self.accuracies))
        if not len(bad):
            return ""
        return (
            f"{self.cell} failed: its scores were not finite in {len(bad):,} of "
            f"{self.episodes:,} episodes, first in episode {bad[0]}."
        )

    def __repr__(self) -> str:
        return f"<{self.cell}: {self.accuracy:.2f} ± {self.ci95:.2f}>"
