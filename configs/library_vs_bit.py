"""The library paper's comparison with Big Transfer (table 6 of its supplement).

The paper's head runs on the nine ILSVRC-2012 extractors together, and on each of three BiT
networks, which were trained on ImageNet-21k. BiT R152x4 alone has 3.7 GB of weights.

    python -m jfsl.main --config=library_vs_bit --config.datasets=FOLDER
"""

from ml_collections import ConfigDict

from jfsl.config import default_config
from jfsl.models.extractors import LIBRARY


def get_config() -> ConfigDict:
    config = default_config()
    config.episodes.ways = (5, 20, 40)
    config.episodes.shots = (1,)
    config.cells = (
        {"methods": "library", "default_extractors": LIBRARY},
        {"methods": "single", "extractors": ("bit_r50x1", "bit_r101x3", "bit_r152x4")},
    )
    return config
