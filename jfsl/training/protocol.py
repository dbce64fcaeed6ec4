"""How Chowdhury et al. 2021 train their baselines, as config fields."""

from typing import Any

from jfsl.errors import unknown
from jfsl.learners.trained import TRAINED

_PORTED = {"init": "resnet18", "augment": False, "valid_episodes": 600}
# They give no lengths for the last two, so those are the methods' authors'.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "baseline": {"steps": -1, "check_every": 5000},
    "baseline_pp": {"steps": -1, "check_every": 5000},
    "meta_transfer": {"steps": 10_000, **_PORTED},
    "feat": {"steps": 20_000, "lr": 2e-3, "backbone_lr_share": 0.1, **_PORTED},
}


def paper_training(method: str, ways: int = 5, shots: int = 1) -> dict[str, Any]:
    if method not in TRAINED:
        raise unknown("method to train", method, TRAINED)
    long = ways <= 5 or (ways <= 20 and shots == 1)
    train = {"method": method, "steps": 150_000 if long else 50_000} | _EXCEPTIONS.get(method, {})
    return {
        "datasets": ("ilsvrc",),
        "methods": (method,),
        "episodes.ways": (ways,),
        "episodes.shots": (shots,),
        "episodes.queries": 15 if ways <= 5 else 10 if ways <= 20 else 5,
        **{f"train.{name}": value for name, value in train.items()},
    }
