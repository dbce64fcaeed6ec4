"""Trains and tests the library paper's whole table of baselines (tables 2 to 5 of its supplement).

That is 26 runs on ILSVRC-2012, each in a subfolder, and then one report on the eight test sets.
It includes 40-way MAML, which the paper leaves out. We have never run it to the end.

    jfsl data --config=train_table
    python -m jfsl.main --config=train_table --workdir=RUNS
"""

from ml_collections import ConfigDict

from jfsl.config import default_config, paper_config
from jfsl.experiment.recipes import paper_training
from jfsl.learners.registry import TRAINED

SETTINGS = ((5, 1), (20, 1), (40, 1), (40, 5))


def get_config() -> ConfigDict:
    config = default_config()
    config.train.test_on = paper_config().datasets
    config.cells = tuple(
        paper_training(method, *setting) for method in TRAINED for setting in SETTINGS
    )
    return config
