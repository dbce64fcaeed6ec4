"""jfsl cache: shows what the cache holds, and prunes it."""

import collections

from jfsl.storage import cache
from jfsl.storage.paths import cache_dir


def run(prune: str | None) -> None:
    if prune is not None:
        print(f"Removed {_megabytes(cache.prune(cache.parse_size(prune)))}.")
    sizes = collections.Counter(dict.fromkeys(cache.PARTS, 0))
    for entry in cache.entries():
        sizes[entry.part] += entry.size
    total, limit = _megabytes(sizes.total()), _megabytes(cache.limit())
    print(f"{cache_dir()} holds {total}, of at most {limit} (JFSL_CACHE_LIMIT).")
    for part, size in sizes.items():
        print(f"  {part:<10}{_megabytes(size):>14}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
