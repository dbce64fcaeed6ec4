"""Five known classes, and five more that appear only among the queries (Boudiaf et al. 2023).

    python -m jfsl.main --config=compare_open_set --config.datasets=FOLDER --workdir=RUN

The variant `small` is sized for two cores. `full` is for an accelerator, and has 10,000
episodes on five datasets.
"""

from ml_collections import ConfigDict

from jfsl.config import comparison_config


def get_config(variant: str = "small") -> ConfigDict:
    config = comparison_config(variant)
    config.methods = (
        *("simpleshot", "logistic", "ridge", "bdcspn", "laplacianshot", "tim", "ptmap", "oslo"),
        "ridge_transductive",
    )
    config.episodes.unknown = 5
    return config
