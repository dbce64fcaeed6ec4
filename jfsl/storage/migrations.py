"""One step from each earlier version of a format to the next. A step changes what it is given."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

Header = dict[str, Any]
Arrays = MutableMapping[str, np.ndarray]


def classifier_1_to_2(header: Header, arrays: Arrays) -> None:
    """Adds the method's settings, a threshold per class, and what was held out."""
    # No other setting of version 0.2.0 has a part in a prediction.
    scale = {"scale": 10.0}
    settings = {"sur": scale, "ncc": scale, "ncc_single": dict.fromkeys(header["widths"], scale)}
    header.update(settings=settings.get(header["method"]), trusted=[], held_out=None)
    header["with_text"] = []
    arrays["thresholds"] = np.full(len(header["classes"]), header.pop("threshold"))
    arrays["example_rows"] = np.zeros((0, 16), np.uint8)


def results_1_to_2(header: Header, arrays: Arrays) -> None:
    """Adds the precision, the leaks and the mark of class names, and renames `draw`."""
    for result in header["results"]:
        result.update(precision="float32", left_out=0, seen_classes=False, variant="")
        result["class_names"] = False
        result["sampling_key"] = result.pop("draw")


def run_1_to_2(header: Header, arrays: Arrays) -> None:
    """Adds what SUR's banks need."""
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    header.update(title="", aligned=False, normalisation=imagenet, members=1)


def run_2_to_3(header: Header, arrays: Arrays) -> None:
    """Adds the settings of an episode's own fit, where 0 stands for the published ones."""
    header.update(inner_steps=0, inner_lr=0.0, searched={})
