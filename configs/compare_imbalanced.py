"""Inductive and transductive methods, on balanced and imbalanced queries (Veilleux et al. 2021).

    python -m jfsl.main --config=compare_imbalanced --config.datasets=FOLDER --workdir=RUN

The variant `small` is sized for two cores. `full` is for an accelerator. It has 10,000
episodes of 75 queries on five datasets, and chooses LaplacianShot's weight on CUB.
"""

from ml_collections import ConfigDict

from jfsl.config import comparison_config


def get_config(variant: str = "small") -> ConfigDict:
    config = comparison_config(variant)
    config.methods = (
        *("simpleshot", "logistic", "ridge", "bdcspn", "laplacianshot", "tim", "alpha_tim"),
        *("ptmap", "transductive_finetune", "ridge_transductive"),
    )
    config.episodes.imbalance = (0, 2)
    if variant == "full":
        config.episodes.imbalance = (0, 5, 2, 1)
        config.settings = ("laplacianshot.weight=0.1,0.3,0.5,0.7,1",)
        config.search.on = ("cub",)
    return config
