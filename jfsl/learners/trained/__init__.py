"""Methods that are trained beforehand. Each file has one's loss and its test-time rule."""

from jfsl.learners.trained import (
    baseline,
    domain,
    feat,
    layered,
    maml,
    matchingnet,
    meta_transfer,
    protonet,
    relationnet,
)

TRAINED = {
    "baseline": baseline.BASELINE,
    "baseline_pp": baseline.BASELINE_PP,
    "protonet": protonet.METHOD,
    "matchingnet": matchingnet.METHOD,
    "relationnet": relationnet.METHOD,
    "maml": maml.METHOD,
    "meta_transfer": meta_transfer.METHOD,
    "feat": feat.METHOD,
}
# These others only train an extractor, and have no test-time rule of their own.
TRAINABLE = TRAINED | {
    "domain": domain.DOMAIN,
    "film": domain.FILM,
    "cls": layered.CLS,
    "dense_cls": layered.DENSE_CLS,
    "robust": layered.ROBUST,
    "robust_dist": layered.ROBUST_DIST,
}
