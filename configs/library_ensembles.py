"""The library paper's comparison of the full library with ensembles (table 7 of its supplement).

python -m jfsl.main --config=library_ensembles
"""

from ml_collections import ConfigDict

from jfsl.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.methods = ("library", "soft_ensemble", "hard_ensemble", "single")
    return config
