"""Episodes as seeded indices into a dataset's listing."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt32, UInt64

from jfsl.data.dataset import Dataset
from jfsl.errors import InputError, some

MAX_SUPPORT = 50_000
MAX_SCORES = 200_000_000  # Queries × ways in one episode.
# Labels of queries that have no class: one that is not scored, and one of a class outside the task.
LEFT_OUT, UNKNOWN = -1, -2


class Padding(NamedTuple):
    """One size of episode that programs are compiled for."""

    ways: range  # The real numbers of classes that it serves. It has room for the last.
    support: int
    queries: int


class Episodes(NamedTuple):
    """A batch of episodes. Padding is False in the masks, and may point at any example."""

    support: Int[np.ndarray, "episode support"]
    support_labels: Int[np.ndarray, "episode support"]
    support_mask: Bool[np.ndarray, "episode support"]
    queries: Int[np.ndarray, "episode query"]
    query_labels: Int[np.ndarray, "episode query"]
    query_mask: Bool[np.ndarray, "episode query"]
    class_mask: Bool[np.ndarray, "episode way"]
    seeds: UInt32[np.ndarray, "episode 2"]  # For the learner's initialisation.

    def take(self, rows: np.ndarray | int) -> "Episodes":
        if np.array_equal(rows, np.arange(len(self.seeds))):  # Most sweeps want all, three times.
            return self
        return Episodes(*(field[rows] for field in self))

    def shuffled(self) -> "Episodes":
        """Orders the real queries by a hash of seed and image, so that a place betrays no label."""
        ranks = self.queries.astype(np.uint32) + self.seeds[:, :1]
        for factor in (0x7FEB352D, 0x846CA68B, 0x9E3779B1):
            ranks = (ranks ^ (ranks >> 15)) * np.uint32(factor) + self.seeds[:, 1:]
        # Sorting each rank with its place is several times as fast as a stable `argsort`.
        ranks = np.where(self.query_mask, ranks >> 1, 2**31).astype(np.uint64) << 32
        ranks |= np.arange(ranks.size, dtype=np.uint64).reshape(ranks.shape)
        order = np.sort(ranks).astype(np.uint32)
        queries, labels = (field.take(order) for field in (self.queries, self.query_labels))
        return self._replace(queries=queries, query_labels=labels)

    def trim(self, padding: Padding) -> "Episodes":
        sizes = (*[padding.support] * 3, *[padding.queries] * 3, padding.ways[-1], None)
        return Episodes(*(field[:, :size] for field, size in zip(self, sizes, strict=True)))


@dataclasses.dataclass(frozen=True)
class Setting:
    ways: int
    shots: int
    queries: int = 15
    # A training's checkpoints know their setting by its repr.
    imbalance: float = dataclasses.field(default=0.0, kw_only=True, repr=False)
    unknown: int = dataclasses.field(default=0, kw_only=True, repr=False)
    sampler: ClassVar[str] = "fixed"
    varies: ClassVar[bool] = False  # Whether each episode has ways and shots of its own.

    def __str__(self) -> str:
        return f"{self.ways}-way {self.shots}-shot"

    @property
    def cells(self) -> tuple[int | str, int | str]:
        """The ways and shots, as tables give them."""
        return self.ways, self.shots

    @property
    def paddings(self) -> list[Padding]:
        """An episode runs at the first of these that holds it. The last holds any."""
        ways = self.ways
        queries = (ways + self.unknown) * self.queries
        return [Padding(range(ways, ways + 1), ways * self.shots, queries)]

    @property
    def subset(self) -> str:
        """What results must say of it, beside their dataset's name."""
        return ""

    @property
    def validation(self) -> Int[np.ndarray, " example"]:
        """Further labelled examples of every episode's classes, for methods that tune on some."""
        return np.zeros(0, int)

    def remark(self, dataset: Dataset) -> str:
        """What a user may not expect of it on this dataset."""
        return ""

    def within(self, dataset: Dataset) -> "Setting":
        """The setting as the dataset's protocol allows it, once it has been checked."""
        room = dataset.most_per_class - self.shots
        allowed = dataclasses.replace(self, queries=room) if 0 < room < self.queries else self
        allowed.check(dataset)
        return allowed

    def check_size(self) -> None:
        if self.ways < 2 or self.shots < 1 or self.queries < 1:
            raise InputError(f"An episode needs at least 2 ways, 1 shot and 1 query, not {self!r}.")
        (size,) = self.paddings
        if size.support > MAX_SUPPORT or self.ways * size.queries > MAX_SCORES:
            raise InputError(
                f"{self} episodes with {self.queries} queries are past the limit of "
                f"{MAX_SUPPORT:,} support images or {MAX_SCORES:,} query scores."
            )

    def check(self, dataset: Dataset) -> None:
        """Refuses a setting that the dataset cannot fill."""
        self.check_size()
        name = dataset.title
        if self.ways > len(dataset.classes):
            raise InputError(
                f"{self.ways} ways need {self.ways} classes, but {name} has "
                f"{len(dataset.classes)}. Ask for fewer ways."
            )
        self.check_classes(dataset)

    def check_classes(self, dataset: Dataset) -> None:
        name, need = dataset.title, self.shots + self.queries
        short = sorted((len(v), k) for k, v in dataset.classes.items() if len(v) < need)
        if short:
            raise InputError(
                f"{self.shots} shot(s) and {self.queries} queries need {need} images of every "
                f"class, but in {name} {some((f'{k!r} has {n}' for n, k in short), 20)}. "
                "Add images, or ask for fewer shots or queries."
            )

    def sample(self, sizes: Int[np.ndarray, " class"], seed: int, numbers: range) -> Episodes:
        """Draws these episodes of the endless sequence that the seed and the setting define.

        Classes and images are uniform without replacement. Fewer queries give a subset of the
        same episode.
        """
        bits = self.rounds(seed, numbers, 2 + self.shots + self.queries, self.ways)
        classes = without_replacement(bits[1].T, np.array(len(sizes))).T
        images = (np.cumsum(sizes) - sizes)[classes] + without_replacement(bits[2:], sizes[classes])
        queries, labels = _in_rows(images[self.shots :])
        return self.episodes(images[: self.shots], queries, labels, bits[0, :, :2])

    def rounds(
        self, seed: int, numbers: range, count: int, width: int, stream: int = 0
    ) -> UInt64[np.ndarray, "round episode width"]:
        """Random bits. Asking for more rounds leaves the first ones as they are."""
        bits = random_bits(
            [seed, self.ways, self.shots, *[stream] * bool(stream)], numbers, count * width
        )
        return bits.reshape(len(numbers), count, width).swapaxes(0, 1)

    def episodes(
        self,
        support: Int[np.ndarray, "shot episode way"],
        queries: Int[np.ndarray, "episode query"],
        labels: Int[np.ndarray, "episode query"],
        seeds: UInt64[np.ndarray, "episode 2"],
    ) -> Episodes:
        """Without any padding."""
        rows, own = _in_rows(support)
        real = [np.broadcast_to(True, s) for s in (rows.shape, queries.shape, support.shape[1:])]
        fields = rows, own, real[0], queries, labels, real[1], real[2], seeds.astype(np.uint32)
        return Episodes(*fields).shuffled()


def _in_rows(images: Int[np.ndarray, "round episode way"]) -> tuple[np.ndarray, ...]:
    """Each episode's images in one row, and their labels."""
    rounds, count, ways = images.shape
    labels = np.broadcast_to(
        np.tile(np.arange(ways, dtype=np.int32), rounds), (count, rounds * ways)
    )
    return images.swapaxes(0, 1).reshape(labels.shape), labels


class WholeClasses(Setting):
    """The classes of the 1-shot episodes, with all of their images as support.

    `shots` is the largest class's size, and smaller ones are padded. The queries are placeholders.
    """

    def __str__(self) -> str:
        return f"{self.ways}-way with whole classes"

    def check(self, dataset: Dataset) -> None:
        Setting(self.ways, 1, 1).check(dataset)
        if self.ways * self.shots > MAX_SUPPORT:
            raise InputError(
                f"{self} on {dataset.name} is past the limit of {MAX_SUPPORT:,} support images. "
                "Set max_per_class."
            )

    def sample(self, sizes: Int[np.ndarray, " class"], seed: int, numbers: range) -> Episodes:
        few, ends = Setting(self.ways, 1, 1).sample(sizes, seed, numbers), np.cumsum(sizes)
        classes = np.tile(np.searchsorted(ends, few.support, "right"), self.shots)
        shot = np.arange(self.shots).repeat(self.ways)
        real = shot < sizes[classes]
        return few._replace(
            support=(ends - sizes)[classes] + shot * real,
            support_labels=np.tile(few.support_labels, self.shots),
            support_mask=real,
        )


def random_bits(
    seeds: list[int], numbers: range, count: int
) -> UInt64[np.ndarray, "episode count"]:
    """NumPy keeps a bit generator's raw stream the same across versions, unlike its samplers."""
    key = np.random.SeedSequence(seeds).generate_state(2, np.uint64)
    stream, rows = np.random.Philox(key=key), np.empty((len(numbers), count), np.uint64)
    state: Any = stream.state
    for row, number in enumerate(numbers):  # Setting the counter is cheaper than a new generator.
        state["state"]["counter"][2] = number
        stream.state = state
        rows[row] = stream.random_raw(count)
    return rows


def without_replacement(
    bits: UInt64[np.ndarray, "draw ..."], population: Int[np.ndarray, "..."]
) -> Int[np.ndarray, "draw ..."]:
    """Decodes a Lehmer code, whose cost does not grow with the population.

    Draws past the population's end mean nothing.
    """
    taken = np.arange(len(bits)).reshape(-1, *[1] * (bits.ndim - 1))
    picks = bits % np.maximum(population - taken, 1).astype(np.uint64)
    # The loop is several times as fast on narrow numbers that lie in order.
    picks = picks.astype(np.min_scalar_type(population.max(initial=0) + len(bits)), order="C")
    for draw in reversed(range(len(bits) - 1)):
        picks[draw + 1 :] += (picks[draw + 1 :] >= picks[draw]).view(np.uint8)
    return picks.astype(np.int32)


def entries(counts: Int[np.ndarray, "episode way"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lists every image's episode, class, and rank within its class."""
    flat = counts.ravel()
    owner = np.arange(flat.size).repeat(flat)
    ranks = np.arange(len(owner)) - (np.cumsum(flat) - flat)[owner]
    return *np.divmod(owner, counts.shape[1]), ranks
