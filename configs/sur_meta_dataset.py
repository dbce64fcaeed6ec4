"""SUR on Meta-Dataset (Dvornik et al. 2020): eight ResNet18s at 84 pixels, and 13 test sets.

A variant is one of the paper's tables. They share their networks if they share a workdir, and with
no variant it runs all three. We have never run it to the end.

    table1   Each network alone.
    table2   SUR and SUR-pf.
    tableA3  ImageNet-F, Union-F, Concat-F, SUR and SUR (5/8).
    library  SUR as Chowdhury et al. 2021 test it: fixed episodes, and no network of the test's own.

    jfsl data --config=sur_meta_dataset
    python -m jfsl.main --config=sur_meta_dataset --workdir=BANK
    python -m jfsl.main --config=sur_meta_dataset:table2 --config.bank.trained=IMPORTED
"""

from ml_collections import ConfigDict

from jfsl.config import default_config, paper_config
from jfsl.data.benchmarks.meta_dataset import DOMAINS
from jfsl.errors import unknown

VARIANTS = {
    "all": (("networks", "film", "union", "reduced"), ("ncc_single", "ncc", "sur")),
    "table1": (("networks",), ("ncc_single",)),
    "table2": (("networks", "film"), ("sur",)),
    "tableA3": (("networks", "union", "reduced"), ("ncc_single", "ncc", "sur")),
    "library": (("others",), ("sur",)),
}


def get_config(variant: str = "all") -> ConfigDict:
    if variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    config = default_config()
    config.bank.compare, config.methods = VARIANTS[variant]
    config.bank.without = ("cub", "texture", "flowers")
    config.datasets = tuple(f"md:{name}:train" for name in DOMAINS)
    config.train.update(backbone="sur_resnet18", size=84, resize=0, aligned=True)
    # At 0, these four take the paper's value for each domain.
    config.train.update(lr=0.0, steps=0, check_every=0, batch_size=0, valid_episodes=300)
    if variant == "library":
        config.train.test_on = paper_config().datasets
        config.episodes.update(ways=(5, 20, 40), shots=(1, 5))
    else:
        split = (f"md:{name}:test" for name in (*DOMAINS, "traffic", "mscoco"))
        config.train.test_on = (*split, "md:mnist", "md:cifar10", "md:cifar100")
        config.episodes.sampler = "meta_dataset"
    return config
