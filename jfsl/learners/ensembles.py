"""A learner fitted on each block alone, and the paper's two ways to combine those fits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.base import Labels, Learner, Mask, Scores, Task

BlockScores = Float[Array, "block query way"]


def per_block(learner: Learner, params: Callable[[Task, str], Any] | None = None) -> Learner:
    """Fits `learner` once per block. `params(task, block)` can give each its own settings."""

    def block_params(task: Task) -> dict[str, Any]:
        return {
            name: params(task, name) if params else learner.params(task._replace(blocks=(name,)))
            for name in task.blocks
        }

    def alone(block: Array) -> Any:
        return (block,) if learner.input.startswith("block") else block

    def fit(
        params: dict[str, Any], key: PRNGKeyArray, support: Any, labels: Labels, mask: Mask
    ) -> list[Any]:
        # With one key for all, a block's result depends neither on its name nor on the others.
        fits = zip(params.values(), support, strict=True)
        return [learner.fit(own, key, alone(block), labels, mask) for own, block in fits]

    def score(params: dict[str, Any], states: list[Any], queries: Any) -> BlockScores:
        fits = zip(params.values(), states, queries, strict=True)
        return jnp.stack([learner.score(own, state, alone(block)) for own, state, block in fits])

    return dataclasses.replace(
        learner,
        fit=fit,
        score=score,
        params=block_params,
        input="block_products" if learner.takes_products else "blocks",
        selection=None,
        on_products=None,
        per_block=True,
    )


def mean_logits(scores: BlockScores) -> Scores:
    return scores.mean(0)


def votes(scores: BlockScores) -> Scores:
    """Counts each block's prediction. `argmax` then breaks ties towards the lowest class."""
    counts = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1]).sum(0)
    return jnp.where(jnp.isnan(scores).any(0), jnp.nan, counts)


ENSEMBLES = {"soft": mean_logits, "hard": votes}
