"""Decides which levels of a tree of folders name its classes, or says why that is not clear."""

import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from jfsl.data.dataset import canonical
from jfsl.errors import InputError, some

Parts = tuple[str, ...]
Tree = Mapping[Parts, list[str]]  # Each folder that holds images, with their names.

_UNLABELLED = {"test", "testing", "unlabelled", "unlabeled"}
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "valid": {"val", "valid", "validation", "dev"},
    "test": {"eval", *_UNLABELLED},
}
_SPLITS = set().union(*_SPLIT_WORDS.values())
_FILLERS = {"set", "data", "dataset", "split", "images", "image", "imgs", "img", "photos"}
_LEAST_PAIRS = 5


def class_levels(root: Path, tree: Tree) -> tuple[list[int], str]:
    """Returns the levels, and says in words what is not obvious about them."""
    shallow, deep = min(tree, key=len), max(tree, key=len)
    if not deep:
        raise InputError(f"{root} holds images but no class folders: use {root}/<class>/<image>.")
    if len(shallow) < len(deep):
        raise _ambiguous(
            root,
            f"{root.joinpath(*shallow)} holds images ({some(tree[shallow], 3)}), but others lie "
            f"deeper, in {root.joinpath(*deep)}. Put every class folder at the same depth",
            "*/" * len(deep) + "*",
        )
    names = [sorted({parts[level] for parts in tree}) for level in range(len(deep))]
    varying = [level for level, seen in enumerate(names) if len(seen) > 1] or [len(deep) - 1]
    splits = [level for level in varying if all(map(_is_split, names[level]))]
    levels = [level for level in varying if level not in splits]
    if not levels:
        raise InputError(
            f"{root} holds splits ({some(names[splits[0]])}) but no class folders. If a table "
            "holds the labels, give that."
        )
    for level in levels:
        _refuse_stray_splits(root, names[level], level, innermost=level == levels[-1])
    remarks = [f"pooled across {some(names[level])}" for level in splits]
    for level in splits:
        _refuse_mismatched_splits(root, _children(tree, [level], levels), level)
    if len(levels) > 1:
        _refuse_repeated_classes(root, _children(tree, levels[:-1], levels[-1:]), levels)
        remarks.append(
            f"each innermost folder is a class, such as {'/'.join(deep)} (for the top ones, give "
            f"'{root}/{_pattern(levels[:1])}')"
        )
    return levels, "; ".join(remarks)


def levels_of_known(root_name: str, tree: Tree, known: Collection[str]) -> list[int] | None:
    """The levels that spell most of a classifier's classes. Level −1 is the root's own name."""
    spans = itertools.combinations(range(-1, len(min(tree, key=len)) + 1), 2)
    found = {
        span: sum(class_name((*parts, root_name), range(*span)) in known for parts in tree)
        for span in spans
    }
    best = max(found, key=found.__getitem__)
    return list(range(*best)) if found[best] else None


def class_name(parts: Parts, levels: Iterable[int]) -> str:
    return canonical("/".join(parts[level] for level in levels))


def refuse_companions(root: Path, tree: Tree) -> None:
    """A mask, or a second format, beside most images would count as an example of its own."""
    kinds: collections.Counter[tuple[str, ...]] = collections.Counter()
    for files in tree.values():
        endings = collections.defaultdict(list)
        for file in files:
            found = re.fullmatch(r"(.*?)((?:[_. -](?:mask|gt|seg\w*))?\.\w+)", file, re.IGNORECASE)
            endings[found[1] if found else file].append(found[2].lower() if found else "")
        kinds.update(tuple(sorted(own)) for own in endings.values() if len(own) > 1)
    if kinds.total() >= _LEAST_PAIRS and 4 * kinds.total() > sum(map(len, tree.values())):
        ((endings_, count),) = kinds.most_common(1)
        pattern = "*/" * len(max(tree, key=len)) + f"*{endings_[0]}"
        raise InputError(
            f"In {root}, {count:,} names each come with the endings {' and '.join(endings_)}. One "
            "may be a mask or a copy, which must not count as an example. Choose the images by a "
            f"pattern, such as '{root}/{pattern}', or list them in a CSV file."
        )


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _is_split(name: str) -> bool:
    words = _words(name) - _FILLERS
    return bool(words) and words <= _SPLITS


@functools.lru_cache(1024)
def split_named(name: str) -> str:
    """The split that a name such as `Training set` means, or nothing."""
    words = _words(name) if _is_split(name) else set()
    return next((split for split, own in _SPLIT_WORDS.items() if own & words), "")


def split_in_path(label: str, path: str) -> str:
    folders = (part for part in path.split("/")[:-1] if part != label)
    return next(filter(None, map(split_named, folders)), "")


def _children(tree: Tree, parents: Sequence[int], levels: Sequence[int]) -> dict[str, set[str]]:
    children = collections.defaultdict(set)
    for parts in tree:
        children[class_name(parts, parents)].add(class_name(parts, levels))
    return children


def _refuse_stray_splits(root: Path, names: Sequence[str], level: int, innermost: bool) -> None:
    """A train may be a class, but a folder called test hardly is."""
    mentions = [name for name in names if _words(name) & _SPLITS]
    if 2 * len(mentions) >= len(names) and (not innermost or len(mentions) == len(names) > 1):
        cause = f"{some(names)} may be splits or groups of classes. Give one of those folders"
        raise _ambiguous(root, cause, _pattern([level + (not innermost)]))
    if strays := [name for name in names if _is_split(name) and _words(name) & _UNLABELLED]:
        cause = f"{some(strays)} may hold unlabelled images, and not a class. Move it away"
        raise _ambiguous(root, cause, _pattern([level]))


def _refuse_mismatched_splits(root: Path, classes: Mapping[str, set[str]], level: int) -> None:
    spellings = collections.defaultdict(set)
    for name in set().union(*classes.values()):
        spellings[_plain(name)].add(name)
    pairs = sorted(
        " and ".join(sorted(own))
        for own in spellings.values()
        if len(own) > 1 and not any(own <= each for each in classes.values())
    )
    if pairs:
        raise InputError(f"The splits in {root} spell their classes differently: {some(pairs)}.")
    for split, own in classes.items():
        others = set().union(*(each for name, each in classes.items() if name != split))
        if level == 0 and len(own) == 1 < len(others) and not own & others:
            labelled = max(classes, key=lambda name: len(classes[name]))
            raise InputError(
                f"{root / split} holds only the folder {min(own)}, which no other split has, so "
                f"its images may be unlabelled. Give {root / labelled} alone."
            )


def _refuse_repeated_classes(
    root: Path, children: Mapping[str, set[str]], levels: list[int]
) -> None:
    """With monday/cat beside tuesday/cat, one class would silently become two.

    Folders that are merely numbered, as in each of Omniglot's alphabets, mean nothing by that.
    """
    named = [
        {_plain(name) for name in own if not re.fullmatch(r"(?!class)[a-z]+\d+", _plain(name))}
        for own in children.values()
    ]
    counts = collections.Counter(itertools.chain(*named))
    repeated = [name for name, count in counts.items() if count > 1]
    if 2 * sum(counts[name] for name in repeated) > sum(map(len, children.values())):
        choices = "', '".join(f"{root}/{_pattern(own)}" for own in (levels[:1], levels))
        raise InputError(
            f"The classes in {root} are ambiguous: {some(children, 3)} hold folders of the same "
            f"names ({some(sorted(repeated), 3)}), and may be splits or groups of classes. Say "
            f"which folders name a class: '{root}/{_pattern(levels[-1:])}', or '{choices}'."
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _pattern(levels: Sequence[int]) -> str:
    return "/".join("{class}" if level in levels else "*" for level in range(max(levels) + 1))


def _ambiguous(root: Path, cause: str, pattern: str) -> InputError:
    return InputError(
        f"The classes in {root} are ambiguous: {cause}, or give a pattern such as "
        f"'{root}/{pattern}'."
    )
