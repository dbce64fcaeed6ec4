"""40-way classification with a library of frozen extractors (Chowdhury et al. 2021).

With no arguments this is a first run on a synthetic dataset, with three extractors and the fast
methods. It takes a few minutes on two cores.

    python -m jfsl.main --config=library_40way
    python -m jfsl.main --config=library_40way --config.datasets=FOLDER

The variant `paper` is the paper's setting: its eight test sets, nine extractors and the exact head.
`single` is its head on each extractor alone, as in tables 4 and 5 of the supplement.

    jfsl data --config=library_40way:paper
    python -m jfsl.main --config=library_40way:paper --config.methods=library,single
"""

from ml_collections import ConfigDict

from jfsl.config import default_config, paper_config
from jfsl.errors import unknown


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "paper"):
        raise unknown("variant", variant, ["paper"])
    config = paper_config() if variant else default_config()
    config.episodes.update(ways=(40,), shots=(1, 5))
    return config
