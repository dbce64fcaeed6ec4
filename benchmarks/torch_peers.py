"""The same work in tuned PyTorch. speed.py runs this in a process of its own.

    python benchmarks/torch_peers.py head|sur FEATURES.npz WAYS SHOTS EPISODES
    python benchmarks/torch_peers.py extract FOLDER resnet18,resnet34
    python benchmarks/torch_peers.py train protonet|baseline FOLDER STEPS

It prints seconds per episode, image or step, and the mean accuracy. One run beforehand warms it up.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torchvision import transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUERIES = 15


def head(blocks, support, labels, queries, ways):
    """The full library's settings at 40 ways, with fused Adam."""
    x = torch.cat([block[support] for block in blocks], 1)
    first, second = torch.nn.Linear(x.shape[1], 1024), torch.nn.Linear(1024, ways)
    model = torch.nn.Sequential(first, torch.nn.Tanh(), second).to(DEVICE)
    adam = torch.optim.Adam(model.parameters(), 5e-4, fused=True)
    for _ in range(100):
        adam.zero_grad()
        penalty = first.weight.norm() + second.weight.norm()
        (F.cross_entropy(model(x), labels) + 0.1 * penalty).backward()
        adam.step()
    with torch.no_grad():
        return model(torch.cat([block[queries] for block in blocks], 1))


def sur(blocks, support, labels, queries, ways):
    """Cosines as matrix products, on blocks that were normalised once."""
    x, averaging = blocks[support], F.normalize(F.one_hot(labels).T.float(), 1, 1)
    alpha = torch.zeros(x.shape[1], 1, device=DEVICE, requires_grad=True)
    adadelta = torch.optim.Adadelta([alpha], 3000 / ways)

    def logits(images=None):
        selected = (x * alpha.sigmoid()).flatten(1)
        asked = selected if images is None else (images * alpha.sigmoid()).flatten(1)
        return 10 * F.normalize(asked) @ F.normalize(averaging @ selected).T

    for _ in range(40):
        adadelta.zero_grad()
        F.cross_entropy(logits(), labels).backward()
        adadelta.step()
    with torch.no_grad():
        return logits(blocks[queries])


def episodes(method, file, ways, shots, count):
    arrays, rng = dict(np.load(file)), np.random.default_rng(0)
    classes = arrays.pop("labels")
    members = [np.flatnonzero(classes == label) for label in np.unique(classes)]
    blocks = [torch.tensor(array, device=DEVICE) for array in arrays.values()]
    if method is sur:
        blocks = F.normalize(torch.stack(blocks, 1), dim=2)
    labels = torch.arange(ways, device=DEVICE)

    def episode():
        chosen = rng.choice(len(members), ways, replace=False)
        rows = np.stack([rng.choice(members[c], shots + QUERIES, replace=False) for c in chosen], 1)
        scores = method(
            blocks, rows[:shots].ravel(), labels.repeat(shots), rows[shots:].ravel(), ways
        )
        return 100 * (scores.argmax(1) == labels.repeat(QUERIES)).float().mean().item()

    episode()
    started = time.perf_counter()
    accuracy = np.mean([episode() for _ in range(count)])
    return {"seconds": (time.perf_counter() - started) / count, "accuracy": accuracy}


@torch.inference_mode()
def extract(folder, names):
    """Float32, channels last, each image decoded once for all networks. Speed needs no weights."""
    layout = {"device": DEVICE, "memory_format": torch.channels_last}
    models = [torchvision.models.get_model(name).eval().to(**layout) for name in names]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    images = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    timings = []
    for batch, workers in ((4, 0), (16, 1)) if DEVICE == "cpu" else ((128, 8),):
        for model in models:
            model(torch.zeros(batch, 3, 224, 224).to(**layout))
        started = time.perf_counter()
        for pixels, _ in torch.utils.data.DataLoader(images, batch, num_workers=workers):
            for model in models:
                model(pixels.to(**layout)).cpu()
        timings.append((time.perf_counter() - started) / len(images))
    return {"seconds": min(timings)}


def conv4():
    def block(inputs):
        conv = torch.nn.Conv2d(inputs, 64, 3, padding=1, bias=False)
        return conv, torch.nn.BatchNorm2d(64), torch.nn.MaxPool2d(2), torch.nn.ReLU(inplace=True)

    return torch.nn.Sequential(*(layer for inputs in (3, 64, 64, 64) for layer in block(inputs)))


def train(method, folder, steps):
    """ProtoNet with Conv4 on images in memory, or Baseline with ResNet18 on augmented JPEGs."""
    layout = {"device": DEVICE, "memory_format": torch.channels_last}
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    if method == "protonet":
        model, pixels = conv4(), torch.randint(256, (2000, 3, 28, 28), dtype=torch.uint8)
        answers = torch.arange(5).repeat(QUERIES)
        draws = (pixels[torch.randint(len(pixels), [80])] for _ in itertools.count())
        batches = ((normalise(drawn / 255), answers) for drawn in draws)
    else:
        model = torchvision.models.resnet18(num_classes=len([*Path(folder).iterdir()]))
        jitter, flip = transforms.ColorJitter(0.4, 0.4, 0.4), transforms.RandomHorizontalFlip()
        augment = [
            transforms.RandomResizedCrop(224),
            jitter,
            flip,
            transforms.ToTensor(),
            normalise,
        ]
        images = torchvision.datasets.ImageFolder(folder, transforms.Compose(augment))
        sampler = torch.utils.data.RandomSampler(images, num_samples=16 * (steps + 3))
        workers = 0 if DEVICE == "cpu" else 8
        batches = iter(
            torch.utils.data.DataLoader(images, 16, sampler=sampler, num_workers=workers)
        )
    adam = torch.optim.Adam(model.to(**layout).parameters(), fused=True)
    for step, (x, y) in zip(range(-3, steps), batches, strict=False):
        if not step:
            started = time.perf_counter()
        logits = model(x.to(**layout)).flatten(1)
        if method == "protonet":
            logits = -torch.cdist(logits[5:], logits[:5]).square()
        adam.zero_grad()
        (loss := F.cross_entropy(logits, y.to(DEVICE))).backward()
        adam.step()
    return {"loss": loss.item(), "seconds": (time.perf_counter() - started) / steps}


if __name__ == "__main__":
    work, source, *rest = sys.argv[1:]
    if work == "extract":
        print(json.dumps(extract(source, rest[0].split(","))))
    elif work == "train":
        print(json.dumps(train(source, rest[0], int(rest[1]))))
    else:
        print(json.dumps(episodes({"head": head, "sur": sur}[work], source, *map(int, rest))))
