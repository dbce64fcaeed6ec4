"""What transductive methods share. Their arrays have a row per class, and a column per image."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jfsl.learners.base import Labels, Learner, Mask, inverse_root, l2_normalise, one_hot
from jfsl.learners.prototypes import Prototypes
from jfsl.runtime.products import materialised

Columns = Float[Array, "way image"]
Rows = Float[Array, "image dim"]


class Episode(NamedTuple):
    support: Rows
    targets: Float[Array, "way support"]  # One-hot, and 0 in padding.
    classes: Bool[Array, " way"]
    queries: Rows
    real: Bool[Array, " query"]

    @property
    def rows(self) -> Rows:
        return jnp.vstack([self.support, self.queries])

    def unit(self) -> "Episode":
        return self._replace(support=unit(self.support), queries=unit(self.queries))

    def centred(self) -> "Episode":
        totals = _total(self.targets.sum(0), self.support) + _total(self.real, self.queries)
        mean = totals / (self.targets.sum() + self.real.sum())
        return self._replace(support=self.support - mean, queries=self.queries - mean)

    def prototypes(self) -> Prototypes:
        return weighted_means(self.targets, self.support)

    def support_mean(self) -> Float[Array, " dim"]:
        return _total(self.targets.sum(0), self.support) / self.targets.sum()

    def over_queries(self, values: Float[Array, "... query"]) -> Array:
        return jnp.sum(values * self.real, -1) / self.real.sum()

    def query_mean(self) -> Float[Array, " dim"]:
        return _total(self.real, self.queries) / self.real.sum()

    def means(self, assigned: Float[Array, "way query"]) -> Prototypes:
        """Of each class's support images, and the queries as far as they are assigned to it."""
        assigned *= self.real
        sums = self.targets @ self.support + assigned @ self.queries
        return sums / jnp.maximum(self.targets.sum(1) + assigned.sum(1), 1e-12)[:, None]

    def masked(self, logits: Columns) -> Columns:
        return jnp.where(self.classes[:, None], logits, -1e9)

    def softmax(self, logits: Columns) -> Columns:
        return jax.nn.softmax(self.masked(logits), axis=0)

    def log_softmax(self, logits: Columns) -> list[Columns]:
        """Takes the columns of `rows`. Returns the support's, and the queries'."""
        return jnp.split(jax.nn.log_softmax(self.masked(logits), axis=0), [len(self.support)], 1)

    def cross_entropy(self, log_probabilities: Float[Array, "way support"]) -> Array:
        return -jnp.sum(self.targets * log_probabilities) / self.targets.sum()


def _total(weights: Array, rows: Rows) -> Float[Array, " dim"]:
    """`weights @ rows`, which under `vmap` would be several times slower on a CPU."""
    return jnp.sum(weights[:, None] * rows, axis=0)


def unit(rows: Rows) -> Rows:
    return rows * inverse_root(squared_norms(rows))[:, None]


def squared_norms(rows: Rows) -> Float[Array, " image"]:
    return jnp.sum(rows * rows, axis=1)


def weighted_means(weights: Columns, rows: Rows) -> Prototypes:
    return weights / jnp.maximum(weights.sum(1, keepdims=True), 1e-12) @ rows


def products(prototypes: Prototypes, rows: Rows) -> Columns:
    return materialised(rows @ prototypes.T).T


def cosines(prototypes: Prototypes, rows: Rows) -> Columns:
    return products(unit(prototypes), rows) * inverse_root(squared_norms(rows))


def closeness(prototypes: Prototypes, rows: Rows) -> Columns:
    """Minus the squared distances, but for each image's own squared norm."""
    return 2 * products(prototypes, rows) - squared_norms(prototypes)[:, None]


def entropy(log_probabilities: Float[Array, "way ..."]) -> Array:
    return -jnp.sum(jnp.exp(log_probabilities) * log_probabilities, axis=0)


def method(solve: Callable[[Any, Episode], Any], params: Any, **forms: Learner) -> Learner:
    """`solve(params, episode)` gives `[way, query]` scores, from blocks of unit length."""

    def fit(params: Any, key: PRNGKeyArray, support: Rows, labels: Labels, mask: Mask) -> Any:
        return support, one_hot(labels, mask).T, mask.classes

    def score(params: Any, state: Any, queries: Rows, mask: Bool[Array, " query"]) -> Any:
        return jax.tree.map(jnp.transpose, solve(params, Episode._make([*state, queries, mask])))

    return Learner(
        fit, score, lambda task: params, transform=l2_normalise, transductive=True, forms=forms
    )


def on_raw_features(solve: Callable[[Any, Episode], Any], params: Any) -> Learner:
    """As easyfsl's methods take them, unless they are told otherwise."""
    return dataclasses.replace(method(solve, params), transform=Learner.transform)
