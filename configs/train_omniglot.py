"""A small training: Conv4 at 28 pixels, 5-way 1-shot, in a few minutes on two cores.

It holds out whole alphabets, and ends with a test on them. Any folder of classes will do too.

    python -m jfsl.main --config=train_omniglot:protonet --config.data_dir=DATA --workdir=RUN
    python -m jfsl.main --config=train_omniglot:maml --config.datasets=FOLDER --workdir=RUN
"""

from typing import Any

from ml_collections import ConfigDict

from jfsl.config import default_config
from jfsl.errors import unknown

_PRETRAINED = {"init": "baseline", "pretrain_steps": 1500}
RECIPES: dict[str, dict[str, Any]] = {
    "baseline": {"steps": 3000, "check_every": 1000},
    "baseline_pp": {"steps": 3000, "check_every": 1000},
    "protonet": {"steps": 9000},
    "matchingnet": {"steps": 2000},
    "relationnet": {"steps": 2000},
    # With the inner rate of 0.01 that Chen et al. use, five steps hardly fit these small images.
    "maml": {"steps": 10_000, "inner_lr": 0.1},
    "meta_transfer": {"steps": 1000, **_PRETRAINED},
    "feat": {"steps": 1000, "lr": 2e-3, "backbone_lr_share": 0.1, **_PRETRAINED},
}


def get_config(method: str = "protonet") -> ConfigDict:
    if method not in RECIPES:
        raise unknown("method to train", method, RECIPES)
    config = default_config()
    config.datasets, config.methods = ("omniglot",), (method,)
    config.episodes.update(ways=(5,), shots=(1,))
    config.train.update(method=method, backbone="conv4", size=28, resize=0, batch_size=64)
    config.train.update(augment=False, rotations=True, test_share=0.2, check_every=500)
    config.train.update(RECIPES[method])
    return config
