"""Synthetic inputs, and commands timed in processes of their own."""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

LIBRARY_WIDTHS = (512, 512, 2048, 2048, 2048, 1024, 2208, 1664, 1920)


class Run(NamedTuple):
    seconds: float
    gigabytes: float  # The peak of resident memory.
    output: str


def python(*arguments, **environment):
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        if status:
            raise SystemExit(output.read())
        return Run(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output.read())


def sweep(dataset, workdir, config="library_40way", **fields):
    flags = [f"--config.{name.replace('__', '.')}={value}" for name, value in fields.items()]
    flags += [f"--config={config}", f"--config.datasets={dataset}", f"--workdir={workdir}"]
    return python("-m", "jfsl.main", *flags)


def features_file(path, widths, classes=100, per_class=30, unit=False):
    """Rectified Gaussian clusters, written a block at a time."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(classes), per_class)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("labels.npy", "w") as member:
            np.save(member, labels)
        for index, width in enumerate(widths):
            with archive.open(f"block{index}.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(labels), width)}
                np.lib.format.write_array_header_1_0(member, header)
                for _ in range(classes):
                    noise = rng.standard_normal((per_class, width), np.float32)
                    centre = 0.25 * rng.standard_normal(width, np.float32)
                    rows = np.maximum(centre + noise, 0)
                    member.write((rows / np.linalg.norm(rows, axis=1)[:, None] ** unit).tobytes())
    return path


def load_features(path):
    """The blocks that features.py stored, with their specs, and their labels."""
    from jfsl.data.readers.stored import read_blocks
    from jfsl.data.sources import open_path

    dataset = open_path(path)
    return {"labels": dataset.labels, **read_blocks(dataset)}


def photo_folder(root, classes, per_class, size=(667, 500), seed=0):
    """JPEG files of smooth shapes under grain, which decode about as slowly as photos."""
    grain = np.random.default_rng(seed).integers(0, 24, (*size[::-1], 3), np.uint8)

    def write(label):
        rng = np.random.default_rng([seed, label])
        (root / f"class{label}").mkdir(parents=True)
        for number in range(per_class):
            shapes = Image.fromarray(rng.integers(0, 230, (12, 16, 3), np.uint8)).resize(size)
            photo = Image.fromarray(np.asarray(shapes) + grain)
            photo.save(root / f"class{label}/{number}.jpg", quality=88)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(classes)))
    return root
