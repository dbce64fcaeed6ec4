"""Times the input pipeline alone, with a network that does nothing, beside PyTorch's DataLoader.

    python benchmarks/pipeline.py [FOLDER] [--repeats N]

Both sides list a folder of class folders, and decode, resize and crop each JPEG to uint8 pixels, in
an accelerator's batches. jfsl also checks and hashes each file, and writes its cache. Each runs on
one core and on all, and the best of the repeats counts. Start-up and compilation are left out.
"""

import argparse
import functools
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import photo_folder, python

BATCH = 256


def ours(folder, precision="float16"):
    import jfsl
    from jfsl.data.sources import image_sources
    from jfsl.features.extraction import features_of
    from jfsl.features.network import load_networks
    from jfsl.runtime import devices

    jfsl.tune_process()
    nothing = jfsl.Extractor("nothing", lambda images: images[:, 0, 0], mixed_precision=True)
    target = devices.Target("gpu", "none", precision)
    with tempfile.TemporaryDirectory() as cache, devices.targeting(target):
        os.environ["JFSL_CACHE"] = cache
        (network,) = load_networks(nothing)
        network.program.prepare()
        assert network.program.batch_size == BATCH
        started = time.perf_counter()
        count = len(features_of([network], image_sources(folder))["nothing"])
        return count / (time.perf_counter() - started)


def in_float32(folder):
    return ours(folder, "float32")


def data_loader(folder, steps=None, **options):
    """With a worker per core or with none, whichever is faster."""
    import torch
    from torchvision import datasets, transforms

    crop = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]

    def rate(workers):
        started = time.perf_counter()
        images = datasets.ImageFolder(folder, transforms.Compose(steps or crop), **options)
        loader = torch.utils.data.DataLoader(images, BATCH, num_workers=workers)
        return sum(len(pixels) for pixels, _ in loader) / (time.perf_counter() - started)

    cores = len(os.sched_getaffinity(0))
    return max(map(rate, [0, 1] if cores == 1 else [cores]))


def without_pillow(folder):
    """torchvision's own decoder and resizing are faster, but do not give the papers' pixels."""
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    steps = [v2.Resize(256), v2.CenterCrop(224)]
    return data_loader(folder, steps, loader=functools.partial(decode_image, mode="RGB"))


SIDES = {
    "jfsl, in mixed precision": ours,
    "jfsl, in float32": in_float32,
    "DataLoader": data_loader,
    "DataLoader without Pillow": without_pillow,
}


def measure(side, folder, cores):
    """In a new process, whose libraries size their pools by the cores that it may use."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        code = f"import sys, pipeline; print(pipeline.{side.__name__}(sys.argv[1]))"
        run = python("-c", code, folder, PYTHONPATH=str(Path(__file__).parent), TQDM_DISABLE="1")
        return float(run.output.split()[-1])
    finally:
        os.sched_setaffinity(0, allowed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="by default, 2,000 synthetic photos")
    parser.add_argument("--repeats", type=int, default=3)
    flags, most = parser.parse_args(), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.folder or photo_folder(Path(scratch), 100, 20)
        cases = list(itertools.product(SIDES.values(), (1, most)))
        runs = [[measure(side, folder, n) for side, n in cases] for _ in range(flags.repeats)]
    best = dict(zip(SIDES, np.max(runs, axis=0).reshape(-1, 2), strict=True))
    print(f"| Images a second | 1 core | {most} cores | Scaling | Against the DataLoader |")
    print("|---|--:|--:|--:|--:|")
    for name, (one, every) in best.items():
        ratio = every / best["DataLoader"][1]
        print(f"| {name} | {one:,.0f} | {every:,.0f} | {every / one:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
