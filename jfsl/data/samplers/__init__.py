"""Samplers of episodes, and the choice among them."""

import itertools
import numbers
from collections.abc import Sequence

from jfsl.data.samplers.episodes import Setting
from jfsl.data.samplers.realistic import Realistic
from jfsl.data.samplers.split import Split
from jfsl.data.samplers.variable import Variable
from jfsl.errors import InputError, unknown

MAX_EPISODES = 10_000_000
SAMPLERS = {kind.sampler: kind for kind in (Setting, Variable, Split)}


def choose_settings(
    sampler: str,
    ways: Sequence[int],
    shots: Sequence[int],
    queries: int,
    imbalances: Sequence[float] = (0,),
    unknown_classes: int = 0,
) -> tuple[Setting, ...]:
    if sampler not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    if not all(isinstance(value, numbers.Real) for value in imbalances):
        raise InputError(f"An imbalance is a number, such as 2, and not {imbalances}.")
    if sampler != "fixed" and (any(imbalances) or unknown_classes):
        raise InputError(
            f"The sampler {sampler} chooses its own queries, so it takes neither an imbalance nor "
            "unknown classes. Set episodes.imbalance=0 and episodes.unknown=0."
        )
    if sampler == "meta_dataset":
        return (Variable(),)
    if not (ways and shots and imbalances):
        raise InputError("Give at least one value each for ways, shots and imbalance.")
    _check_integers(*ways, *shots, queries, unknown_classes)
    ways, queries = ([0], 0) if sampler == "split" else (ways, queries)
    return tuple(
        setting_of(sampler, int(n), int(k), int(queries), float(alpha), int(unknown_classes))
        for n, k, alpha in dict.fromkeys(itertools.product(ways, shots, imbalances))
    )


def setting_of(
    sampler: str, ways: int, shots: int, queries: int, imbalance: float, unknown: int
) -> Setting:
    kind = Realistic if imbalance or unknown else SAMPLERS[sampler]
    return kind(ways, shots, queries, imbalance=imbalance, unknown=unknown)


def check_sampling(count: int, seed: int) -> None:
    _check_integers(count, seed)
    if not 1 <= count <= MAX_EPISODES:
        raise InputError(f"The count of episodes must be 1 to {MAX_EPISODES:,}, not {count}.")
    if seed < 0:
        raise InputError(f"The seed must not be negative, but is {seed}.")


def _check_integers(*values: object) -> None:
    for value in values:
        if not isinstance(value, numbers.Integral):
            raise InputError(f"Ways, shots, queries, counts and seeds are integers, not {value!r}.")
