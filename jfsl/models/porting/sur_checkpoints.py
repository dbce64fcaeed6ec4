"""Reads the networks that SUR's authors published, from their unpacked `all_weights.zip`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jfsl.data.benchmarks.meta_dataset import DOMAINS, PREFIX
from jfsl.errors import InputError
from jfsl.models import runs
from jfsl.models.architectures.trainable import BACKBONES, FILM
from jfsl.models.extractors import HALF
from jfsl.models.porting.checkpoint import Checkpoint, read_tensors
from jfsl.models.state import weights_of

_FILE = "model_best.pth.tar"
_THEIR_NAMES = {
    "ilsvrc": "imagenet",
    "cub": "birds",
    "texture": "textures",
    "flowers": "vgg_flower",
}
_BACKBONE = "sur_resnet18"


def read_bank(folder: Path, bank: str) -> Iterator[runs.Run]:
    """Yields a run for each checkpoint in the folder, named as in a bank that we train."""
    folder = folder / "weights" if (folder / "weights").is_dir() else folder
    files = {
        (domain, film): folder / f"{_THEIR_NAMES.get(domain, domain)}-{kind}" / _FILE
        for film, kind in ((False, "net"), (True, "film"))
        for domain in DOMAINS
    }
    base = files[DOMAINS[0], False]
    if not base.is_file():
        raise InputError(f"{folder} is not SUR's folder of weights: there is no {base}.")
    imagenet = read_tensors(base)
    for (domain, film), file in files.items():
        if file.parent.exists():
            # A FiLM checkpoint holds only what differs from the ImageNet network.
            tensors = (
                imagenet if file == base else {**(imagenet if film else {}), **read_tensors(file)}
            )
            # The authors fed their networks images with height and width swapped.
            swapped = {k: v.swapaxes(2, 3) if v.ndim == 4 else v for k, v in tensors.items()}
            yield _run(Checkpoint(swapped, str(file)), domain, film, bank)


def _run(checkpoint: Checkpoint, domain: str, film: bool, bank: str) -> runs.Run:
    backbone, title = _BACKBONE + FILM * film, domain + FILM * film
    weights = {f"backbone/{k}": v for k, v in weights_of(BACKBONES[backbone](checkpoint)).items()}
    checkpoint.close()
    recipe = runs.Recipe(
        "film" if film else "domain",
        backbone,
        size=84,
        resize=None,
        ways=0,
        shots=0,
        queries=0,
        dataset=f"{PREFIX}{domain}:train",
        classes={},
        outputs=0,
        title=title,
        aligned=True,
        normalisation=(HALF, HALF),
    )
    folder = runs.member_folder(bank, domain, film)
    return runs.Run(folder, recipe, 0, lambda: weights, np.zeros(0, np.uint64))
