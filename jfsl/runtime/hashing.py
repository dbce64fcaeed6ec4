"""Keys, which say when something stored may be used again. All of jfsl's follow one rule.

A key is the `digest` of everything that decides a value, and of no name or path:

- An image's is that of its file's bytes, or of its pixels (`data.examples.content_key`).
- A program's is that of its traced operations and its weights (`features.tracing`,
  `evaluation.runner`). So an edit of a user's own code changes it too.
- A block of features has the keys of its program, its view and the decoder (`features.network`).
  Its rows lie under their images' keys.
- A cell has the keys of its learner's programs and of its blocks (`evaluation.cells`). Its records
  lie under a key of each episode's images, labels and seed.
"""

import hashlib

import jax
import numpy as np


def digest(*parts: object) -> bytes:
    """Identifies arrays by their content, programs by their operations, and the rest by repr."""
    result = hashlib.sha256()
    for part in parts:
        if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            part = jax.random.key_data(part)
        if isinstance(part, jax.stages.Lowered):
            # From jax 0.12, a large constant is a hidden argument, and not in the text.
            result.update(digest(part.as_text().encode(), *part._lowering.const_args))
        elif isinstance(part, bytes):
            result.update(part)
        elif isinstance(part, np.ndarray | jax.Array):
            result.update(f"{part.dtype}{part.shape}".encode())
            result.update(np.ravel(np.asarray(part)).view(np.uint8).data)
        else:
            result.update(repr(part).encode())
    return result.digest()[:16]
