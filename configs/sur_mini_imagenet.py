"""SUR over the layers of one ResNet12 (Dvornik et al. 2020), which is trained in three ways.

`ncc` on layer 12 is the paper's "last", and on several layers its "concat". With no variant this is
table 3, and `ablation` is table A4. We have never run those to the end.

    python -m jfsl.main --config=sur_mini_imagenet:ablation --config.data_dir=DATA --workdir=RUN

`small` is a quarter as wide, at 32 pixels, with an ensemble of four. It holds out classes of any
folder, and takes about half an hour on two cores.

    python -m jfsl.main --config=sur_mini_imagenet:small --config.datasets=FOLDER --workdir=RUN
"""

from ml_collections import ConfigDict

from jfsl.config import default_config
from jfsl.errors import unknown

VARIANTS = ("table3", "ablation", "small")


def get_config(variant: str = "table3") -> ConfigDict:
    if variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    config = default_config()
    config.methods = ("ncc", "sur")
    config.episodes.update(ways=(5,), shots=(5, 1), count=1000)
    config.cells = tuple({"train.method": name} for name in ("cls", "dense_cls", "robust_dist"))
    train = config.train
    train.layers = (
        ("12", "7-12") if variant == "table3" else ("12", "10-12", "7-12", "4-12", "1-12")
    )
    if variant == "small":
        config.datasets = ("cifar100",)
        train.update(backbone="resnet12_small", size=32, resize=32, test_share=0.2, members=4)
        train.update(lr=3e-3, steps=1500, batch_size=64, check_every=500)
    else:
        config.datasets, train.test_on = ("mini_imagenet:train",), ("mini_imagenet:test",)
        train.update(backbone="resnet12", size=84, resize=96)
        train.update(lr=0.1, epochs=48, batch_size=200, check_every=192)  # An epoch is 192 steps.
    return config
