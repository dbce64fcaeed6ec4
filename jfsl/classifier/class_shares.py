"""How common each class is among the photos, as a user states it or as the photos suggest."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jfsl.data.prompts import readable, split_names
from jfsl.errors import InputError, unknown

ESTIMATE = "estimate"
# That word, each class's share, or text such as "good=90%,crack=0.02".
Given = str | Mapping[Any, float] | None
Shares = Float[np.ndarray, " way"]
Chances = Float[np.ndarray, "*photo way"]
_STEPS, _SETTLED = 200, 1e-5


def parse(given: str | Mapping[Any, float], classes: np.ndarray) -> Shares:
    """The classes that are left out divide the rest equally. If none is, counts serve as well."""
    names, shares = [str(label) for label in classes], np.full(len(classes), np.nan)
    spoken = list(map(readable, names))
    for name, share in _pairs(given):
        if name not in names and spoken.count(readable(name)) != 1:
            raise unknown("class in the shares", name, names)
        place = names.index(name) if name in names else spoken.index(readable(name))
        if not np.isnan(shares[place]):
            raise InputError(f"The share of {name} is given twice.")
        if not 0 < share < np.inf:
            raise InputError(f"The share of {name} must be above 0, not {share:g}.")
        shares[place] = share
    if (left_out := np.isnan(shares)).any():
        if (rest := 1 - np.nansum(shares)) < 1e-9:
            raise InputError(
                f"The shares add up to {1 - rest:g}, which leaves nothing for "
                f"{names[left_out.argmax()]}. Write a share as 0.9 or as 90%."
            )
        shares[left_out] = rest / left_out.sum()
    return shares / shares.sum()


def _pairs(given: str | Mapping[Any, float]) -> list[tuple[str, float]]:
    parts = (
        split_names(given)
        if isinstance(given, str)
        else [f"{k}={v}" for k, v in dict(given).items()]
    )
    found = [re.fullmatch(r"(.+?)\s*=\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*(%?)", part) for part in parts]
    if not (found and all(found)):
        raise InputError(
            f"Give the shares as in 'good=0.9,crack=2%', or as '{ESTIMATE}', not as {given!r}."
        )
    return [(each[1], float(each[2]) / (100 if each[3] else 1)) for each in filter(None, found)]


def adjust(chances: Chances, factors: Shares) -> Chances:
    """Bayes' rule. `factors` are the classes' new shares over those that the chances assume."""
    odds = chances * factors
    return odds / odds.sum(-1, keepdims=True)


def estimate(chances: Chances, assumed: Shares) -> Shares:
    """Expectation maximisation (Saerens et al. 2002). A made-up photo of each class keeps all."""
    shares = np.full(len(assumed), 1 / len(assumed))
    for _ in range(_STEPS):
        factors, before = shares / assumed, shares
        counts = factors * ((1 / (chances @ factors)) @ chances) + 1
        if np.abs((shares := counts / counts.sum()) - before).max() < _SETTLED:
            break
    return shares
