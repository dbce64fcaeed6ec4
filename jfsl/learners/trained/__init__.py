"""Methods that are trained beforehand. Each file has one's loss and its test-time rule."""

from jfsl.learners.trained import (
    baseline,
    feat,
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
