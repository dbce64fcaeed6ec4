"""The library paper's comparison with Big Transfer (table 6 of its supplement).

The paper's head runs on the nine ILSVRC-2012 extractors together, and on each of three BiT
networks, which were trained on ImageNet-21k. BiT R152x4 alone has 3.7 GB of weights.

    python -m jfsl.main --config=library_vs_bit
"""

from ml_collections import ConfigDict

from jfsl.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.cells = (
        {"methods": "library"},
        {"methods": "single", "extractors": ("bit_r50x1", "bit_r101x3", "bit_r152x4")},
    )
    return config
