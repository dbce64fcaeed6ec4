"""The protocol of CoOp (Zhou et al. 2022): all classes, and the whole test split as queries."""

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from jfsl.data.dataset import SPLITS, Dataset, seeded_order
from jfsl.data.samplers.episodes import Episodes, Padding, Setting, without_replacement
from jfsl.errors import InputError, some

TRAIN, VALID, TEST = range(3)
_DRAWN_ENDS = (0.5, 0.7)  # As CoOp divides the datasets that have no splits.


@dataclasses.dataclass(frozen=True)
class Split(Setting):
    """`queries` counts the whole test split. `within` fills in all fields but the shots."""

    splits: bytes = dataclasses.field(default=b"", repr=False)  # One for each example.
    drawn: bool = False
    sampler: ClassVar[str] = "split"

    def __str__(self) -> str:
        return f"all classes, {self.shots}-shot"

    @property
    def paddings(self) -> list[Padding]:
        return [Padding(range(self.ways, self.ways + 1), self.ways * self.shots, self.queries)]

    @property
    def subset(self) -> str:
        return "random split" * self.drawn

    @property
    def validation(self) -> Int[np.ndarray, " example"]:
        return self._examples(VALID)

    def remark(self, dataset: Dataset) -> str:
        return self.drawn * (
            f"{dataset.name} has no splits of its images, so jfsl takes half of each class for "
            "training, a fifth for validation and the rest for the test."
        )

    def within(self, dataset: Dataset) -> "Split":
        given = _given(dataset)
        splits = _drawn(dataset) if given is None else given
        if TEST not in splits:  # ImageNet and many others are tested on their validation split.
            splits[splits == VALID] = TEST
        tested = int(np.sum(splits == TEST))
        own = Split(len(dataset.classes), self.shots, tested, splits.tobytes(), given is None)
        own.check(dataset)
        return own

    def check(self, dataset: Dataset) -> None:
        self.check_size()
        counts = zip(self._training_sizes(dataset.sizes), dataset.classes, strict=True)
        if short := sorted((count, name) for count, name in counts if count < self.shots):
            raise InputError(
                f"{self.shots} shot(s) need as many training images of every class, but in "
                f"{dataset.title} {some((f'{name!r} has {n}' for n, name in short), 20)}. "
                f"Ask for fewer shots. {self.remark(dataset)}".strip()
            )

    def sample(self, sizes: Int[np.ndarray, " class"], seed: int, numbers: range) -> Episodes:
        bits = self.rounds(seed, numbers, 1 + self.shots, self.ways, stream=3)
        own = self._training_sizes(sizes)
        support = self._examples(TRAIN)[
            np.cumsum(own) - own + without_replacement(bits[1:], own[None])
        ]
        queries = np.tile(self._examples(TEST), (len(numbers), 1))
        labels = np.searchsorted(np.cumsum(sizes), queries, "right").astype(np.int32)
        return self.episodes(support, queries, labels, bits[0, :, :2])

    def _examples(self, split: int) -> Int[np.ndarray, " example"]:
        return np.flatnonzero(np.frombuffer(self.splits, np.uint8) == split)

    def _training_sizes(self, sizes: Int[np.ndarray, " class"]) -> Int[np.ndarray, " class"]:
        return np.diff(np.searchsorted(self._examples(TRAIN), np.cumsum(sizes)), prepend=0)


def _given(dataset: Dataset) -> np.ndarray | None:
    members = [(label, name) for label, own in dataset.classes.items() for name in own]
    named = [dataset.split_of(*member) for member in members]
    if not set(named) - {"", "train"}:
        return None
    if stray := [
        f"{m[1]} of {m[0]}" for m, n in zip(members, named, strict=True) if n not in SPLITS
    ]:
        raise InputError(
            f"Some images of {dataset.name} are in none of the splits train, valid and test: "
            f"{some(stray, 3)}."
        )
    return np.array([SPLITS.index(name) for name in named], np.uint8)


def _drawn(dataset: Dataset) -> np.ndarray:
    """The same for every seed, as a published split would be."""
    splits = []
    for label, members in dataset.classes.items():
        ranks = {name: rank for rank, name in enumerate(seeded_order(members, f"split/{label}"))}
        ends = [max(int(share * len(members)), 1) for share in _DRAWN_ENDS]
        splits.append(np.searchsorted(ends, [ranks[name] for name in members], "right"))
    return np.concatenate(splits).astype(np.uint8)
