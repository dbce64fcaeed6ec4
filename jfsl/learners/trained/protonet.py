"""Prototypical networks (Snell et al. 2017): the nearest class mean."""

from jfsl.learners.prototypes import fit_means, score_distances
from jfsl.learners.trained.base import Trained

METHOD = Trained(fit_means, score_distances)
