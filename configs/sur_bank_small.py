"""A small SUR bank on your own domains: one narrow ResNet for each folder of class folders.

Each folder needs 15 classes or more. They are split by the seed, and the bank is tested on
Meta-Dataset episodes of those held out. A network takes about three minutes on two cores.

    python -m jfsl.main --config=sur_bank_small --config.datasets=A,B,C --workdir=RUN

The variant `film` is SUR-pf beside it: FiLM layers for B and C on A's network. `all` also trains
one network on all domains together, and tests each domain without its own network.
"""

from ml_collections import ConfigDict

from jfsl.config import default_config
from jfsl.errors import unknown

VARIANTS = {
    "networks": ("networks",),
    "film": ("networks", "film"),
    "all": ("networks", "film", "union", "others"),
}


def get_config(variant: str = "networks") -> ConfigDict:
    if variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    config = default_config()
    config.datasets, config.methods = (), ("ncc_single", "ncc", "sur")
    config.episodes.sampler, config.bank.compare = "meta_dataset", VARIANTS[variant]
    config.train.update(backbone="sur_resnet10_small", size=32, resize=0, test_share=0.2)
    config.train.update(lr=0.03, steps=3000, check_every=1500, batch_size=64)
    # The best of 3000, 300, 100, 30 and 10 on validation classes. At the published 3000, SUR all
    # but picks one of such small networks.
    config.settings = ("sur.lr_times_ways=100",)
    return config
