"""40-way classification with a library of frozen extractors (Chowdhury et al. 2021).

With no arguments this is a first run on a synthetic dataset, with three extractors and the fast
methods. It takes a few minutes on two cores.

    python -m jfsl.main --config=library_40way
    python -m jfsl.main --config=library_40way --config.datasets=FOLDER

The variant `paper` is the paper's setting, with nine extractors and the exact head.

    python -m jfsl.main --config=library_40way:paper --config.datasets=FOLDER
"""

from ml_collections import ConfigDict

from jfsl.config import default_config
from jfsl.errors import unknown
from jfsl.models.extractors import LIBRARY


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()
    config.episodes = {"ways": (40,), "shots": (1, 5), "queries": 15, "count": 600}
    if variant == "paper":
        config.default_extractors = LIBRARY
        config.methods = ("library",)
    elif variant:
        raise unknown("variant", variant, ["paper"])
    return config
