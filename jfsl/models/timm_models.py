"""Any model of timm as an extractor. PyTorch runs it, called from inside jfsl's program."""

import jax
import numpy as np
from PIL import Image

from jfsl.data.images import View
from jfsl.errors import InputError
from jfsl.models.extractors import Extractor, pretraining
from jfsl.models.layers import Features, Maps
from jfsl.runtime.hashing import digest
from jfsl.storage.files import local_copy
from jfsl.storage.paths import as_path

PREFIX = "timm:"


def check_available(name: str) -> None:
    try:
        import timm
    except ImportError as error:
        raise InputError(f"{name} needs PyTorch and timm: pip install 'jfsl[torch]'") from error
    if not timm.is_model(name.removeprefix(PREFIX)):
        raise InputError(
            f"timm has no model '{name.removeprefix(PREFIX)}'. See timm.list_models()."
        )


def repository(name: str) -> str:
    """Where timm gets its weights on the Hugging Face hub, or nothing."""
    import timm

    try:
        return getattr(timm.get_pretrained_cfg(name.removeprefix(PREFIX)), "hf_hub_id", "") or ""
    except RuntimeError as error:  # The name has a tag that timm does not know.
        raise InputError(f"Cannot load {name}: {error}") from error


def load(name: str, location: str) -> Extractor:
    import timm
    import torch

    own = {"file": str(local_copy(as_path(location)))} if location else None
    try:
        model = timm.create_model(
            name.removeprefix(PREFIX), pretrained=True, num_classes=0, pretrained_cfg_overlay=own
        )
    except Exception as error:  # timm, the hub and PyTorch each raise their own types.
        raise InputError(f"Cannot load {name}: {error!s:.300}") from error
    identity = digest(*(tensor.numpy() for tensor in model.state_dict().values())).hex()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = model.eval().requires_grad_(False).to(device)

    def run(images: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            batch = torch.tensor(np.asarray(images), device=device).permute(0, 3, 1, 2)
            return model(batch).float().cpu().numpy()

    def network(images: Maps) -> Features:
        width = run(np.zeros((1, *images.shape[1:]), np.float32)).shape[1]
        return jax.pure_callback(
            run, jax.ShapeDtypeStruct((len(images), width), np.float32), images
        )

    data = timm.data.resolve_model_data_config(model)
    size, resample = data["input_size"][-1], Image.Resampling[data["interpolation"].upper()]
    squeezed = data["crop_mode"] == "squash"
    view = View(size, int(size / data["crop_pct"]), resample=int(resample), squeezed=squeezed)
    return Extractor(
        name, network, view, data["mean"], data["std"], identity, trained_on=pretraining(name)
    )
