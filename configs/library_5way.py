"""The library paper's 5-way 1-shot table (table 2 of its supplement), and the full library.

python -m jfsl.main --config=library_5way
"""

from ml_collections import ConfigDict

from jfsl.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.methods = ("library", "single")
    config.episodes.ways = (5,)
    return config
