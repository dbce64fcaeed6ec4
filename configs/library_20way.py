"""The library paper's 20-way 1-shot table (table 3 of its supplement), and the full library.

python -m jfsl.main --config=library_20way
"""

from ml_collections import ConfigDict

from jfsl.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.methods = ("library", "single")
    config.episodes.ways = (20,)
    return config
