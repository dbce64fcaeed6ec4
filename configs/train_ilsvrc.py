"""The library paper's protocol for its baselines: ResNet18 at 224 pixels, on ILSVRC-2012.

The variant is a method, then perhaps its ways and shots, which set the paper's budget and queries.
It takes days on a GPU, and we have never run it to the end.

    python -m jfsl.main --config=train_ilsvrc:protonet --config.data_dir=DATA --workdir=RUN
    python -m jfsl.main --config=train_ilsvrc:maml,40,5 --config.datasets=FOLDER --workdir=RUN
"""

from ml_collections import ConfigDict

from jfsl.config import default_config
from jfsl.errors import InputError
from jfsl.experiment.recipes import paper_training


def get_config(variant: str = "protonet") -> ConfigDict:
    method, *setting = variant.split(",")
    if len(setting) not in (0, 2) or not all(number.isdigit() for number in setting):
        raise InputError(f"The variant is METHOD or METHOD,WAYS,SHOTS, not '{variant}'.")
    config = default_config()
    config.update_from_flattened_dict(paper_training(method, *map(int, setting)))
    return config
