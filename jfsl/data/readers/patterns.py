"""Paths with wildcards, which choose files, and with {class}, which marks a class's folder."""

import fnmatch
import re
from pathlib import Path
from typing import NamedTuple

CLASS = "{class}"
_WILDCARD = re.compile(r"[*?\[]|\{class}")


class Pattern(NamedTuple):
    root: Path
    expression: re.Pattern[str]  # For paths below the root. Its groups name the class.
    text: str

    @classmethod
    def of(cls, path: Path) -> "Pattern | None":
        """Nothing if it has no wildcard, or if a file really has such a name."""
        if not _WILDCARD.search(str(path)):
            return None
        above = [*reversed(path.parents), path]
        wild = [each for each in above if _WILDCARD.search(each.name)]
        first = next((each for each in wild if not each.exists()), None)
        if first is None or not first.parent.is_dir():
            return None
        parts = [each.name for each in above[above.index(first) :]]
        return cls(first.parent, re.compile("".join(map(_part, parts)), re.I), "/".join(parts))

    def match(self, parts: tuple[str, ...], file: str) -> re.Match[str] | None:
        """A pattern that ends at a folder takes everything in it."""
        return self.expression.match("/".join([*parts, file, ""]))


def _part(part: str) -> str:
    if part == CLASS:
        return "([^/]+)/(?=.)"
    if part == "**":
        return "(?:[^/]+/)*"
    pieces = re.findall(r"\[[^]]+]|.", part)
    wild = {"*": "[^/]*", "?": "[^/]"}
    return "".join(wild.get(p) or fnmatch.translate(p)[4:].rpartition(")")[0] for p in pieces) + "/"
