"""Embeds classes' texts with an extractor's text tower, through the cache."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jfsl.errors import InputError
from jfsl.models import specs, text
from jfsl.models.architectures import families, transformer
from jfsl.runtime.hashing import digest
from jfsl.storage.paths import cache_dir, file_stamp
from jfsl.storage.rows import RowStore


def embed_classes(tower: str, texts: Sequence[Sequence[str]]) -> Float[np.ndarray, "class dim"]:
    """The unit mean of each class's unit embeddings. The tower is loaded only for new texts."""
    # A file of features may name the tower, and must not cause an import.
    if (
        not specs.is_built_in(tower.partition("=")[0])
        or not (spec := specs.parse([tower])[0]).text_tower
    ):
        raise InputError(f"{tower} has no text tower.")
    assert isinstance(spec, specs.BuiltIn)
    keys = {each: digest(each.encode(errors="replace")) for own in texts for each in own}
    stamp, tokenizer = spec.stamp, spec.tokenizer()
    key = _tower_key(stamp, tokenizer, file_stamp(tokenizer) or object())
    with RowStore(cache_dir() / "features" / key.hex() if stamp else None, is_cache=True) as store:
        lacking = store.lacks(list(keys.values()))
        if new := [each for each, lacks in zip(keys, lacking, strict=True) if lacks]:
            clean = [each.encode(errors="replace").decode() for each in new]
            store.add([keys[each] for each in new], _unit(spec.load_text()(clean)))
        rows = dict(zip(keys, store.read(list(keys.values())), strict=True))
    return _unit(np.stack([np.mean([rows[each] for each in own], axis=0) for own in texts]))


@functools.lru_cache(8)
def _tower_key(weights: str, tokenizer: Path, *causes: object) -> bytes:
    code = map(inspect.getsource, (text, transformer, families))
    return digest(weights, tokenizer.read_bytes(), *code)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
