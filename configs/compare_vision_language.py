"""Methods that read class names, with all classes and the whole test split (Zhou et al. 2022).

    python -m jfsl.main --config=compare_vision_language --config.datasets=FOLDER --workdir=RUN

The variant `small` keeps five classes of 16 images, and is sized for two cores. Give it
a dataset, since the synthetic one's names mean nothing. `full` is for an accelerator.
"""

from ml_collections import ConfigDict

from jfsl.config import comparison_config


def get_config(variant: str = "small") -> ConfigDict:
    config = comparison_config(variant)
    config.default_extractors = ("siglip2_base",)
    config.methods = ("logistic", "ridge", "zero_shot", "tip_adapter", "gda", "ridge_text")
    config.episodes.update(sampler="split", shots=(1, 2, 4, 8, 16), count=3)
    if variant == "full":
        config.datasets = ("aircraft", "texture", "flowers", "cub", "cifar100")
    else:
        config.update(max_classes=5, max_per_class=16)
        config.episodes.update(shots=(1, 4), count=20)
    return config
