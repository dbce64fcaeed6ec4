"""Prototypical networks (Snell et al. 2017): the nearest class mean."""

from jaxtyping import PRNGKeyArray

from jfsl.learners.base import Labels, Mask, Scores
from jfsl.learners.trained.base import Model, Trained, class_means, closeness
from jfsl.models.layers import Features


def fit(model: Model, key: PRNGKeyArray, support: Features, labels: Labels, mask: Mask) -> Features:
    return class_means(support, labels, mask)


def score(model: Model, prototypes: Features, queries: Features) -> Scores:
    return closeness(queries, prototypes)


METHOD = Trained(fit, score)
