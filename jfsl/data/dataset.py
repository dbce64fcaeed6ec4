"""A dataset is a listing of lazy examples, sorted by class."""

import dataclasses
import functools
import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

BlockReader = Callable[[Sequence[Any]], Float[np.ndarray, "example dim"]]

SPLITS = ("train", "valid", "test")


class BlockSpec(NamedTuple):
    """What a block's extractor says of itself. See `Extractor`."""

    trusted: bool = False
    trained_on: str = ""
    text_tower: str = ""  # The extractor whose embeddings of text these can be compared with.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Examples grouped by class. Episodes index the groups' concatenation, `examples`.

    An example is an image source, unless the dataset has `blocks`: then it is whatever those
    readers of stored features take.
    """

    name: str
    classes: Mapping[str, Mapping[str, Any]]  # Class name → example name → example.
    blocks: Mapping[str, BlockReader] = dataclasses.field(default_factory=dict)
    layout: str = ""  # How the classes were found, where that is not obvious.
    subset: str = ""
    whole: bool = False  # Whether its protocol sees images whole, with no centre crop.
    most_per_class: int = 0  # If set, queries give way so that an episode takes no more.
    nodes: tuple[frozenset[str], ...] = ()  # The classes under each node of its hierarchy.
    groups: Mapping[Any, str] = dataclasses.field(default_factory=dict)  # Of related examples.
    specs: Mapping[str, BlockSpec] = dataclasses.field(default_factory=dict)  # By block.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of numbered classes.
    # An example's split or nothing, from its class's name and its own.
    split_of: Callable[[str, str], str] = lambda label, name: ""

    @classmethod
    def of(cls, name: str, listing: Iterable[tuple[str, str, Any]], **fields: Any) -> "Dataset":
        """From a class name, a name and an example each. Examples keep their order."""
        classes: dict[str, dict[str, Any]] = {}
        for label, member, example in listing:
            classes.setdefault(label, {})[member] = example
        return cls(name, dict(sorted(classes.items())), **fields)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.subset})" if self.subset else self.name

    @property
    def examples(self) -> list[Any]:
        return [example for members in self.classes.values() for example in members.values()]

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " class"]:
        return np.array([len(members) for members in self.classes.values()], np.int64)

    @property
    def labels(self) -> np.ndarray:
        return np.repeat(np.array(list(self.classes), str), self.sizes)

    def groups_of(self, examples: Sequence[Any]) -> list[str | None] | None:
        return [self.groups.get(example) for example in examples] if self.groups else None

    def describe(self) -> str:
        unit = "rows of stored features" if self.blocks else "images"
        remarks = "".join(f"; {remark}" for remark in (self.layout, self.subset) if remark)
        return f"{self.name}: {len(self.classes):,} classes, {self.sizes.sum():,} {unit}{remarks}"

    def cut(self, seed: int, max_classes: int = 0, max_per_class: int = 0) -> "Dataset":
        """Keeps a seeded subset. A limit of 0 keeps everything."""
        classes = _seeded_subset(self.classes, max_classes, str(seed))
        classes = {
            name: _seeded_subset(members, max_per_class, f"{seed}/{name}")
            for name, members in classes.items()
        }
        marks = []
        if len(classes) < len(self.classes):
            marks.append(f"max_classes={max_classes}")
        if any(len(classes[name]) < len(self.classes[name]) for name in classes):
            marks.append(f"max_per_class={max_per_class}")
        return dataclasses.replace(self, classes=classes, subset=" ".join(marks))


def canonical(name: str) -> str:
    """One spelling for a file name, since macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name)


def seeded_order(names: Iterable[str], seed: str) -> list[str]:
    """Ranking by a hash of the name keeps the order steady when other files come and go."""

    def rank(name: str) -> bytes:
        return hashlib.sha256(canonical(f"{seed}/{name}").encode(errors="replace")).digest()

    return sorted(names, key=rank)


def _seeded_subset(items: Mapping[str, Any], count: int, seed: str) -> Mapping[str, Any]:
    if not 0 < count < len(items):
        return items
    kept = set(seeded_order(items, seed)[:count])
    return {name: item for name, item in items.items() if name in kept}
