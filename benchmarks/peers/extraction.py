"""JPEG files through torchvision's networks, each image decoded once for all of them."""

import functools
from pathlib import Path

import safetensors.torch
import torch
import torchvision
from torchvision import transforms

from peers.timing import CORES, DEVICE, GPU, compiled, flops, timed

LAYOUT = {"memory_format": torch.channels_last, "dtype": torch.float16 if GPU else torch.float32}


def build(name):
    if name == "dinov2_small":
        import transformers

        sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
        return transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    if name == "siglip2_base":
        import transformers

        return transformers.SiglipVisionModel(transformers.SiglipVisionConfig())
    if name == "bit_r50x1":
        import timm

        return timm.create_model("resnetv2_50x1_bit.goog_in21k", num_classes=0)
    return torchvision.models.get_model(name)


def write_random_weights(folder, names):
    Path(folder).mkdir(exist_ok=True)
    for name in (name for name in names if not any(Path(folder).glob(f"{name}*"))):
        model = build(name)
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(Path(folder, name))
            continue
        with torch.no_grad():  # Statistics of real activations keep deep networks from overflowing.
            torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], model)
        safetensors.torch.save_file(model.state_dict(), Path(folder, f"{name}.safetensors"))


def normalise(pixels, dtype=torch.float32):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    images = transforms.functional.normalize(pixels.to(DEVICE, non_blocking=True) / 255, mean, std)
    return images.to(dtype, memory_format=torch.channels_last)


@functools.cache
def _network(name, short):
    model = build(name).eval().requires_grad_(False)
    work = flops(lambda: model(torch.zeros(1, 3, 224, 224)))
    if GPU and "net" in name:
        from torch.fx.experimental.optimization import fuse

        model = fuse(model)
    model = model.to(DEVICE, **LAYOUT)
    return model if short else compiled(model), work


def measure(case, short):
    """The short form leaves out torch.compile, which takes minutes for the DenseNets."""
    names = case.fields["extractors"].split(",")
    models, work = zip(*(_network(name, short) for name in names), strict=True)

    @torch.inference_mode()
    def embed(pixels):
        x = normalise(pixels, LAYOUT["dtype"])
        outputs = (getattr(output := model(x), "pooler_output", output) for model in models)
        return [output.to("cpu", non_blocking=True) for output in outputs]

    if case.kind == "network":
        size = 256 if GPU else 2
        pixels = torch.randint(256, (size, 224, 224, 3), dtype=torch.uint8, device=DEVICE)
        pixels, batches = pixels.permute(0, 3, 1, 2), range(case.count // size)
        seconds = min(timed(lambda: [embed(pixels) for _ in batches])[0] for _ in range(2))
        return {"seconds": seconds / case.count}
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    images = torchvision.datasets.ImageFolder(case.fields["datasets"], transforms.Compose(steps))

    def trial(batch, workers):
        loader = torch.utils.data.DataLoader(
            images, batch, num_workers=workers, pin_memory=GPU, persistent_workers=workers > 0
        )
        for pixels, _ in loader if GPU else [next(iter(loader))]:  # This also starts the workers.
            embed(pixels)
        return timed(lambda: [embed(pixels) for pixels, _ in loader])[0] / len(images)

    choices = [(125, CORES)] if GPU else [(4, 0), (10, 1)]
    return {"seconds": min(trial(*c) for c in choices), "flops": sum(work), "narrow": True}
