"""A model in the format of `transformers`, on the Hugging Face hub or in a folder."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub.errors
from PIL import Image

from jfsl.data.images import View
from jfsl.errors import InputError
from jfsl.models.porting import weights
from jfsl.storage.paths import as_path

PREFIX = "hf:"
_INDEX = f"{weights.HUB_FILE}.index.json"
# Older repositories, such as OpenAI's, have only the last. It is read without running any code.
_WEIGHTS = (weights.HUB_FILE, _INDEX, "pytorch_model.bin")


class Files(NamedTuple):
    """Once a model is in the hub's cache, no request is made, so it stays at that commit."""

    name: str
    folder: Path | None

    @classmethod
    def of(cls, name: str, location: str) -> "Files":
        path = as_path(location or name.removeprefix(PREFIX))
        if path.is_dir():
            return cls(name, path)
        if location or not re.fullmatch(rf"{PREFIX}\w[\w.-]*/\w[\w.-]*", name):
            raise InputError(
                f"There is no folder {path}. Write a model on the hub as hf:OWNER/NAME."
            )
        return cls(name, None)

    def at_hand(self, file: str) -> Path | None:
        if self.folder:
            return self.folder / file if (self.folder / file).is_file() else None
        return weights.cached(self._repository(file), file)

    def get(self, file: str) -> Path:
        if self.folder and not self.at_hand(file):
            raise InputError(f"{self.folder} has no {file}, which {self.name} needs.")
        return self.at_hand(file) or weights.download(self.name, self._repository(file), file)

    def read(self, file: str) -> dict[str, Any]:
        path = self.get(file)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error

    def weight_files(self) -> list[str]:
        found = next(filter(self.at_hand, _WEIGHTS), None) or next(
            filter(self._exists, _WEIGHTS), ""
        )
        if not found:
            raise InputError(f"{self.name} has no weights in {' or '.join(_WEIGHTS[::2])}.")
        if found != _INDEX:
            return [found]
        return sorted({Path(file).name for file in self.read(_INDEX)["weight_map"].values()})

    def bytes_to_download(self) -> int:
        missing = (file for file in self.weight_files() if not (self.folder or self.at_hand(file)))
        return sum(weights.size(self.name, self._repository(file), file) for file in missing)

    def _exists(self, file: str) -> bool:
        try:
            return not self.folder and bool(weights.size(self.name, self._repository(file), file))
        except InputError as error:
            if isinstance(error.__cause__, huggingface_hub.errors.EntryNotFoundError):
                return False
            raise

    def _repository(self, file: str) -> weights.Repository:
        """Every file comes from the commit of config.json."""
        commit = "main" if file == "config.json" else self.get("config.json").parent.name
        return weights.Repository(self.name.removeprefix(PREFIX), commit)


def preprocessing(content: Mapping[str, Any], model_type: str, size: int) -> dict[str, Any]:
    """An extractor's view, mean and deviation, from preprocessor_config.json."""
    kind = str(content.get("image_processor_type") or content.get("feature_extractor_type"))
    # Where one number is given, these scale the shorter side, and the others both.
    keeps_aspect = kind.startswith(("CLIP", "Bit")) or (kind == "None" and model_type == "clip")
    resize, squeezed = _side(content.get("size") or size, not keeps_aspect)
    crops = content.get("do_center_crop", keeps_aspect or kind.startswith("DeiT"))
    side = _side(content.get("crop_size") or resize, True)[0] if crops else resize
    is_bilinear = model_type in ("vit", "dinov3_vit", "siglip2")
    resample = Image.Resampling(content.get("resample", 2 if is_bilinear else 3))
    view = View(side, resize, resample=int(resample), squeezed=squeezed, rounds_down=True)
    scale = 255 * content.get("rescale_factor", 1 / 255) if content.get("do_rescale", True) else 255
    mean, std = content["image_mean"], content["image_std"]
    if not content.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    return {"view": view, "mean": [m / scale for m in mean], "std": [s / scale for s in std]}


def _side(given: int | Mapping[str, int], squeezed: bool) -> tuple[int, bool]:
    if isinstance(given, int):
        return given, squeezed
    if given.get("shortest_edge"):
        return given["shortest_edge"], False
    if given["height"] != given["width"]:
        raise InputError(
            f"jfsl takes only square images, not {given['height']} × {given['width']}."
        )
    return given["height"], True
