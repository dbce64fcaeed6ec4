"""How the two papers train their networks, as config fields."""

from typing import Any

from jfsl.errors import InputError, unknown
from jfsl.learners.registry import TRAINED

_PORTED = {"init": "resnet18", "augment": False, "valid_episodes": 600}
# They give no lengths for the last two, so those are the methods' authors'.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "baseline": {"steps": -1, "check_every": 5000},
    "baseline_pp": {"steps": -1, "check_every": 5000},
    "meta_transfer": {"steps": 10_000, **_PORTED},
    "feat": {"steps": 20_000, "lr": 2e-3, "backbone_lr_share": 0.1, **_PORTED},
}
# From Dvornik et al. 2020: the rate, the steps, the steps between restarts, and the batch.
_NETWORKS = {
    "ilsvrc": (0.03, 480_000, 48_000, 64),
    "omniglot": (0.03, 50_000, 3000, 16),
    "aircraft": (0.03, 50_000, 3000, 8),
    "cub": (0.03, 50_000, 3000, 16),
    "texture": (0.03, 50_000, 1500, 32),
    "quickdraw": (0.01, 480_000, 48_000, 64),
    "fungi": (0.03, 480_000, 15_000, 32),
    "flowers": (0.03, 50_000, 1500, 8),
}
_FILMS = {
    "omniglot": (0.03, 40_000, 3000, 16),
    "aircraft": (0.01, 30_000, 1500, 32),
    "cub": (0.03, 30_000, 1500, 16),
    "texture": (0.03, 40_000, 1500, 16),
    "quickdraw": (0.01, 400_000, 15_000, 32),
    "fungi": (0.01, 400_000, 15_000, 32),
    "flowers": (0.01, 30_000, 3000, 16),
}


def bank_recipe(domain: str, film: bool) -> dict[str, Any]:
    fields, recipes = ("lr", "steps", "check_every", "batch_size"), _FILMS if film else _NETWORKS
    if domain not in recipes:
        wanted = ", ".join(f"train.{field}" for field in fields)
        raise InputError(f"SUR's paper has no {'FiLM ' * film}recipe for {domain}. Set {wanted}.")
    return dict(zip(fields, recipes[domain], strict=True))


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
