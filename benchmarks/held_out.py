"""Whether `fit`'s held-out accuracy and its flags hold on new photos, with no groups given.

    python benchmarks/held_out.py CIFAR100 FLOWERS OMNIGLOT TILES [--draws 20] [--skip 80]

Each is a folder of class folders. Settings were chosen on the classes that it skips.
"""

import argparse
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import jfsl
from jfsl.classifier import embedder, fitting, presets, related
from jfsl.data import images
from jfsl.data.sources import open_path
from jfsl.features.extraction import features_of
from jfsl.features.network import load_networks
from jfsl.models import specs
from jfsl.report.terminal import print_table

CLASSES, ORIGINALS = 16, 6
COUNTS = ((1, 1, 1, 1, 1), (5, 1, 1, 1, 1), (14, 1, 1, 1, 1), (14, 14, 1, 1, 1), (14, 2, 2, 2, 2))


class Pool(NamedTuple):
    features: dict
    thumbnails: np.ndarray
    labels: np.ndarray
    sources: np.ndarray  # What each image is a photo or a copy of.
    is_copy: np.ndarray

    @classmethod
    def of(cls, rows, extractors):
        pictures, *facts = zip(*rows, strict=True)
        networks = [
            *embedder.load(specs.parse(extractors), "whole")[0],
            *load_networks(related.THUMBNAILS),
        ]
        features = features_of(networks, pictures)
        return cls(
            features, np.asarray(features.pop(related.THUMBNAILS.name)), *map(np.array, facts)
        )

    def fit(self, rows, enough=np.inf):
        features = {name: block[rows] for name, block in self.features.items()}
        given = features, self.labels[rows], fitting.Choices(enough=enough)
        return fitting.fit_features(*given, thumbnails=self.thumbnails[rows])

    def blocks(self, rows):
        return tuple(np.asarray(block[rows]) for block in self.features.values())


def copies(image):
    width, height = image.size
    cropped = image.crop((0.06 * width, 0.13 * height, 0.88 * width, 0.95 * height))
    ImageEnhance.Brightness(cropped).enhance(0.6).save(file := io.BytesIO(), "JPEG", quality=80)
    return ImageOps.mirror(image), image.rotate(12), image.rotate(90, expand=True), Image.open(file)


def photos(folder, flags, per_class, augmented=0):
    classes = list(open_path(folder).classes.items())[flags.skip : flags.skip + flags.classes]
    for label, members in classes:
        for number, file in enumerate(itertools.islice(members.values(), per_class)):
            yield file, label, str(file), False
            for copy in copies(images.decode(file.read_bytes())) if number < augmented else ():
                yield copy, label, str(file), True


def tiles(folder):
    """Files of a class whose numbers follow within 400 are taken as exposures of one tile."""
    for label, members in open_path(folder / "*/*/*.jpg").classes.items():
        numbered = sorted((int(re.findall(r"\d+", f.stem)[-1]), f) for f in members.values())
        starts = np.diff([number for number, _ in numbered], prepend=-1000) > 400
        for (_, file), tile in zip(numbered, starts.cumsum(), strict=True):
            yield file, label, f"{label} {tile}", False


def estimate(pool, ways, shots, with_copies, rng):
    """Fits on so many sources of each class. The photos of the other sources are the new ones."""
    classes, chosen = rng.permutation(np.unique(pool.labels))[:ways], []
    for label in classes:
        sources = np.unique(pool.sources[(pool.labels == label) & (pool.is_copy >= with_copies)])
        chosen += list(rng.permutation(sources)[: min(shots, len(sources) - 1)])
    used = np.isin(pool.sources, chosen)
    fitted = pool.fit(used & (pool.is_copy <= with_copies))
    new = np.isin(pool.labels, classes) & ~used & ~pool.is_copy
    right = fitted.classes[fitted.probabilities(pool.blocks(new)).argmax(1)] == pool.labels[new]
    true = np.mean([right[pool.labels[new] == label].mean() for label in classes])
    return fitted.held_out.accuracy, true, fitted.held_out.low <= true <= fitted.held_out.high


def flagged(pool, counts, rng):
    classes, originals = rng.permutation(np.unique(pool.labels))[: len(counts)], ~pool.is_copy
    members = (np.flatnonzero((pool.labels == label) & originals) for label in classes)
    rows = np.hstack([rng.permutation(own)[:n] for own, n in zip(members, counts, strict=True)])
    fitted, listed = pool.fit(rows, enough=0), np.isin(pool.labels, classes)
    flags = fitted.unfamiliar(pool.blocks(slice(None)))
    originals[rows] = False
    good = np.mean([flags[originals & (pool.labels == label)].mean() for label in classes])
    return good, flags[originals & ~listed].mean()


def pools(flags):
    listings = {
        "CIFAR-100": photos(flags.cifar100, flags, 30, ORIGINALS),
        "Flowers": photos(flags.flowers, flags, 20),
        "Omniglot": photos(flags.omniglot, flags, 20),
        "Tiles": tiles(flags.tiles),
    }
    return {name: Pool.of(rows, flags.extractors) for name, rows in listings.items()}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cifar100", "flowers", "omniglot", "tiles"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--classes", type=int, default=CLASSES)
    parser.add_argument("--skip", type=int, default=5 * CLASSES)
    parser.add_argument("--extractors", default=presets.PRESETS["default"].extractors)
    return parser.parse_args()


def main():
    flags, rows = parse(), []
    jfsl.tune_process()
    found, rng = pools(flags), np.random.default_rng(0)
    cases = [("CIFAR-100", 3, True), *((name, 3, False) for name in found), ("CIFAR-100", 5, False)]
    for name, shots, with_copies in cases:
        draws = [estimate(found[name], 8, shots, with_copies, rng) for _ in range(flags.draws)]
        held_out, true, holds = np.mean(draws, axis=0)
        title = f"{name}, {shots} a class" + ", each with four copies" * with_copies
        rows.append((title, f"{held_out:.1%}", f"{true:.1%}", f"{holds * flags.draws:.0f}"))
    print_table(("examples", "held out", "on new photos", "intervals that hold"), rows)
    del found["Tiles"]
    rows = [
        (
            ", ".join(map(str, counts)),
            *(
                "{:.1%} / {:.0%}".format(
                    *np.mean([flagged(pool, counts, rng) for _ in range(flags.draws)], 0)
                )
                for pool in found.values()
            ),
        )
        for counts in (*COUNTS, (5,) * 5)
    ]
    print_table(("flagged: listed / unlisted", *found), rows)


if __name__ == "__main__":
    main()
