"""The library paper's study of which features matter, at one shot and with whole classes.

python -m jfsl.main --config=library_importance
"""

from ml_collections import ConfigDict

from jfsl.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.study = "importance"
    config.episodes.update(ways=(40,), shots=(1,), queries=1, count=50)
    return config
