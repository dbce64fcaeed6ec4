"""The library paper's search for the head's settings, on CUB at one shot.

It tries 270 settings for each extractor and for the full library. A sweep can then use the best:

    python -m jfsl.main --config=library_search --workdir=SEARCH
    python -m jfsl.main --config=library_40way:paper --config.head_settings=SEARCH
"""

from ml_collections import ConfigDict

from jfsl.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.study = "search"
    config.datasets = ("cub",)
    return config
