"""A training step with its input: Conv4 on images in memory, or ResNet18 on augmented JPEGs."""

import itertools

import torch
import torchvision
from torchvision import transforms

from peers import baselines
from peers.extraction import normalise
from peers.timing import CORES, DEVICE, GPU, compiled, flops, mixed_precision, timed

WARM_UP = 50 if GPU else 3


def _in_memory(size):
    pixels = torch.randint(256, (2000, 3, 28, 28), dtype=torch.uint8, device=DEVICE)
    labels = torch.arange(size, device=DEVICE) % baselines.WAYS
    while True:
        yield pixels[torch.randint(len(pixels), [size], device=DEVICE)], labels


def _from_files(folder):
    steps = [transforms.RandomResizedCrop(224), transforms.ColorJitter(0.4, 0.4, 0.4)]
    steps += [transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    images = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    sampler = torch.utils.data.RandomSampler(images, num_samples=10**6)
    options = {"sampler": sampler, "num_workers": CORES * GPU, "pin_memory": GPU}
    return iter(torch.utils.data.DataLoader(images, 16, **options))


def measure(case, short):
    method = case.fields["train.method"]
    if case.config.startswith("train_ilsvrc"):
        model = baselines.Classifier(torchvision.models.resnet18(num_classes=15))
        batches = ((pixels, labels % 15) for pixels, labels in _from_files(case.fields["datasets"]))
    else:
        model, batches = baselines.MODELS[method](), _in_memory(64 if "baseline" in method else 80)
    model = model.to(DEVICE, memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def step(loss):
        adam.zero_grad()
        for pixels, labels in itertools.islice(batches, 4 if method == "maml" else 1):
            with mixed_precision():
                value = loss(normalise(pixels), labels.to(DEVICE, non_blocking=True))
            value.backward()
        adam.step()

    # The counter's hooks do not survive gradients that are taken inside a forward pass.
    adapts = method in ("maml", "meta_transfer")
    work = 0 if adapts else flops(lambda: step(model))
    loss = model if adapts else compiled(model, mode="reduce-overhead")
    for _ in range(WARM_UP):
        step(loss)
    seconds, _ = timed(lambda: [step(loss) for _ in range(case.count)])
    return {"seconds": seconds / case.count, "flops": work, "narrow": True}
