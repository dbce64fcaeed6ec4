"""The same work in tuned PyTorch. speed.py runs this in a process of its own.

    python benchmarks/torch_peers.py head|sur FEATURES.npz WAYS SHOTS EPISODES
    python benchmarks/torch_peers.py extract FOLDER resnet18,resnet34

It prints seconds per episode or image, and the mean accuracy. One run beforehand warms it up.
"""

import json
import sys
import time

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


if __name__ == "__main__":
    work, source, *rest = sys.argv[1:]
    if work == "extract":
        print(json.dumps(extract(source, rest[0].split(","))))
    else:
        print(json.dumps(episodes({"head": head, "sur": sur}[work], source, *map(int, rest))))
