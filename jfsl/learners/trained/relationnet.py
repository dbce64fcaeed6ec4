"""Relation networks (Sung et al. 2018), as Chen et al. 2019 run them.

The head normalises over all pairs of an episode, also in testing, so it is transductive.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.errors import InputError
from jfsl.learners.base import Scores
from jfsl.learners.prototypes import fit_means
from jfsl.learners.trained.base import Model, Trained, fresh_dense
from jfsl.models.layers import BatchNorm, Maps, conv_kernel
from jfsl.models.runs import Recipe
from jfsl.runtime.convolution import convolve


class Relation(nnx.Module):
    """Its convolutions have no biases, which batch statistics would remove again."""

    def __init__(self, recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        height, width, dim = shape
        if min(height, width) < 4:
            raise InputError(f"RelationNet needs maps of 4 × 4 or more, not {height} × {width}.")
        self.first, self.second = conv_kernel(rngs, 3, 2 * dim, dim), conv_kernel(rngs, 3, dim, dim)
        self.norms = nnx.List(BatchNorm(rngs, "", dim) for _ in range(2))
        self.hidden = fresh_dense(rngs, (height // 4) * (width // 4) * dim, 8)
        self.output = fresh_dense(rngs, 8, 1)

    def __call__(self, prototypes: Maps, queries: Maps) -> Scores:
        # Convolving a concatenation is a sum, so each map is convolved once and not once per pair.
        for_prototypes, for_queries = jnp.split(self.first[...], 2, axis=2)
        x = convolve(queries, for_queries)[:, None] + convolve(prototypes, for_prototypes)
        x = jax.nn.relu(self.norms[0](x.reshape(-1, *x.shape[2:]), pool=True, running=False))
        x = jax.nn.relu(self.norms[1](convolve(x, self.second[...]), pool=True, running=False))
        x = self.output(jax.nn.relu(self.hidden(x.reshape(len(x), -1))))
        return x.reshape(len(queries), len(prototypes))


def score(model: Model, prototypes: Maps, queries: Maps) -> Scores:
    return model.head(prototypes, queries)


METHOD = Trained(fit_means, score, Relation, input="maps", transductive=True)
