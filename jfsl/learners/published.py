"""The head's settings from the supplement of Chowdhury et al. 2021, searched on CUB at one shot."""

from typing import NamedTuple

from jfsl.learners.base import Task


class HeadParams(NamedTuple):
    steps: int
    hidden: int
    lr: float
    gamma: float  # The weight of the penalty.


_WAYS = (5, 20, 40)
_SETTINGS = {
    "densenet121": ((200, 1024, 1e-3, 0.2), (100, 1024, 5e-4, 0.2), (100, 2048, 5e-4, 0.1)),
    "densenet161": ((100, 1024, 5e-4, 0.2), (100, 512, 1e-3, 0.1), (100, 512, 5e-4, 0.1)),
    "densenet169": ((300, 1024, 5e-4, 0.5), (300, 512, 5e-4, 0.1), (100, 512, 1e-3, 0.2)),
    "densenet201": ((100, 512, 5e-4, 0.5), (200, 1024, 5e-4, 0.1), (100, 1024, 5e-4, 0.1)),
    "resnet18": ((200, 512, 1e-3, 0.2), (200, 2048, 5e-4, 0.1), (100, 512, 1e-3, 0.1)),
    "resnet34": ((100, 1024, 5e-4, 0.2), (100, 1024, 5e-4, 0.1), (100, 2048, 5e-4, 0.2)),
    "resnet50": ((300, 2048, 5e-4, 0.1), (100, 1024, 5e-4, 0.1), (100, 512, 5e-4, 0.1)),
    "resnet101": ((100, 512, 1e-3, 0.1), (200, 2048, 5e-4, 0.2), (100, 512, 5e-4, 0.1)),
    "resnet152": ((300, 512, 5e-4, 0.1), (100, 512, 5e-4, 0.2), (100, 1024, 5e-4, 0.1)),
    "library": ((300, 1024, 5e-4, 0.1), (100, 512, 5e-4, 0.1), (100, 1024, 5e-4, 0.1)),
    "bit_r101x3": ((300, 4096, 1e-3, 0.7), (300, 2048, 5e-4, 0.5), (300, 512, 5e-4, 0.7)),
    "bit_r152x4": ((300, 2048, 5e-4, 0.7), (300, 1024, 5e-4, 0.5), (200, 1024, 5e-4, 0.5)),
    "bit_r50x1": ((200, 2048, 5e-4, 0.5), (100, 2048, 5e-4, 0.9), (300, 1024, 5e-4, 0.5)),
}


def published_params(task: Task, block: str = "library") -> HeadParams:
    """The settings for the nearest number of ways. Other blocks take the full library's."""
    nearest = min(_WAYS, key=lambda ways: abs(ways - task.ways))
    return HeadParams(*_SETTINGS.get(block, _SETTINGS["library"])[_WAYS.index(nearest)])
