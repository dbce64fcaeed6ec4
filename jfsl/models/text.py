"""The text tower of a CLIP or SigLIP model, with its tokenizer."""

from collections.abc import Sequence
from pathlib import Path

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
            self._tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer.read_bytes())
        except ValueError as error:
            raise InputError(f"{tokenizer} is damaged: {error}") from error
        length, padding = config.max_position_embeddings, self._tokenizer.padding
        self._tokenizer.enable_truncation(length)
        # SigLIP reads its last place, so it needs the very padding that it was trained with.
        pad = padding["pad_id"] if padding else config.pad_token_id
        self._tokenizer.enable_padding(pad_id=pad, length=length)
        weights, shape = weights.under("text_model."), (config.vocab_size, config.hidden_size)
        self._table = weights.take("embeddings.token_embedding.weight", *shape)
        self._network = jax.device_put(TextTransformer(weights, config))
        self._compiler = programs.Compiler()

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "text dim"]:
        # Both families were trained on lower case, and SigLIP 2's tokenizer does not see to it.
        encoded = self._tokenizer.encode_batch([text.lower() for text in texts])
        ids, lengths = np.array([e.ids for e in encoded]), [sum(e.attention_mask) for e in encoded]
        ends = np.array(lengths if self._network.causal else [ids.shape[1]] * len(ids)) - 1
        with devices.targeting(precision="float32"):
            rows = self._table[ids], ends.astype(np.int32)
            return self._compiler.in_pages(_embed, rows, self._network, size=_TEXTS_AT_ONCE)


def _embed(rows: tuple[jax.Array, jax.Array], network: TextTransformer) -> jax.Array:
    return network(*rows)
