"""The text tower of a CLIP or SigLIP model, with its tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jfsl.errors import InputError
from jfsl.models.architectures.families import Config
from jfsl.models.architectures.transformer import TextTransformer
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime import devices, programs

TOKENIZER = "tokenizer.json"
_TEXTS_AT_ONCE = 4


class TextTower:
    """It always computes in float32, since each text is embedded only once."""

    def __init__(self, weights: Checkpoint, config: Config, tokenizer: Path) -> None:
        import tokenizers  # Few runs need it.

        try:
            content = json.loads(tokenizer.read_bytes())
            # SigLIP reads its last place, so it needs the very padding that it was trained with.
            self._pad = (content.get("padding") or {}).get("pad_id", config.pad_token_id)
            plain = json.dumps(content | {"padding": None, "truncation": None})
            own: Any = tokenizers.Tokenizer.from_str(plain)
            # Version 1 encodes only once it is compiled. transformers still installs an older one.
            self._tokenizer = own.compile() if hasattr(own, "compile") else own
        except Exception as error:  # The library raises a bare Exception.
            raise InputError(f"{tokenizer} is damaged: {error}") from error
        self._length = config.max_position_embeddings
        weights, shape = weights.under("text_model."), (config.vocab_size, config.hidden_size)
        self._table = weights.take("embeddings.token_embedding.weight", *shape)
        self._network = jax.device_put(TextTransformer(weights, config))
        self._compiler = programs.Compiler()

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "text dim"]:
        ids, ends = np.full((len(texts), self._length), self._pad), np.empty(len(texts))
        for row, text in enumerate(texts):
            # Both families were trained on lower case, and SigLIP 2's tokenizer does not see to it.
            *words, end = np.ravel(self._tokenizer.encode(text.lower()).ids)
            own = [*words[: self._length - 1], end]
            ids[row, : len(own)] = own
            ends[row] = (len(own) if self._network.causal else self._length) - 1
        with devices.targeting(precision="float32"):
            rows = self._table[ids], ends.astype(np.int32)
            return self._compiler.in_pages(_embed, rows, self._network, size=_TEXTS_AT_ONCE)


def _embed(rows: tuple[jax.Array, jax.Array], network: TextTransformer) -> jax.Array:
    return network(*rows)
