"""jfsl beside OpenVINO, ONNX Runtime and PyTorch on a CPU, from JPEG files to features.

    python benchmarks/runtimes.py [--compile] [WORK ...]

A work is an extractor, a preset, or `one_photo`. The peers of a preset run the two networks of jfsl
0.2.0. Each peer's time is that of its best layout of batches and threads, and all take turns.
Photos are synthetic and weights random. Start-up and compilation are left out.
"""

import argparse
import dataclasses
import functools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from cases import LIBRARY
from common import photo_folder
from peers import extraction, runtimes, timing
from PIL import Image

import jfsl
from jfsl.classifier import embedder
from jfsl.classifier.presets import PRESETS
from jfsl.data.sources import image_sources
from jfsl.features.extraction import features_of
from jfsl.models import specs
from jfsl.report.terminal import print_table

EARLIER = ("dinov2_small", "resnet18")
WORKS = ("fast", "default", "one_photo", *LIBRARY, "dinov2_small", "siglip2_base")
PEERS = ("OpenVINO", "ONNX Runtime", "PyTorch", "torch.compile")
peers_of = functools.lru_cache(1)(lambda *own: list(runtimes.runners(*own)))


def in_turns(calls, rounds):
    """Each name's seconds in each round, by the call that was its fastest in a trial."""

    def seconds(call):
        time.sleep(0.1)  # The last one's threads stop spinning.
        return timing.timed(call)[0]

    trials = [(name, call, min(seconds(call), seconds(call))) for name, call in calls]
    best = {name: call for name, call, _ in sorted(trials, key=lambda trial: -trial[2])}
    times = np.array([[seconds(call) for call in best.values()] for _ in range(rounds)])
    return dict(zip(best, times.T, strict=True))


def pixels(view, file):
    with Image.open(file) as image:
        image.draft(None, view.least_side and (view.least_side,) * 2)
        return view(image)


def embedding(work, files, flags):
    names, view = (EARLIER, jfsl.View(224, None)) if work in PRESETS else ((work,), jfsl.View())
    extraction.write_random_weights(os.environ["JFSL_WEIGHTS"], names)
    chosen = specs.parse(PRESETS[work].extractors if work in PRESETS else work)
    networks = embedder.load(chosen, "whole" if work in PRESETS else "crop")[0]

    def ours():
        features_of([dataclasses.replace(each, cached=False) for each in networks], files)

    load = functools.partial(pixels, view)
    theirs = [(n, functools.partial(run, load, files)) for n, run in peers_of(names, flags.compile)]
    return [("jfsl", ours), *theirs]


def one_photo(files, scratch):
    """A decoded photo at a time, through a loaded classifier and through its exported file."""
    extraction.write_random_weights(os.environ["JFSL_WEIGHTS"], EARLIER)
    classifier = jfsl.FewShotClassifier().fit(files, [file.parent.name for file in files])
    classifier.export(scratch / "model.onnx")
    session = runtimes.onnxruntime.InferenceSession(scratch / "model.onnx")
    photos = [np.asarray(Image.open(file))[None] for file in files]
    return [
        ("jfsl", lambda: [classifier.predict_proba(photo) for photo in photos]),
        ("ONNX Runtime", lambda: [session.run(None, {"image": photo}) for photo in photos]),
    ]


def rows(flags, scratch):
    files = image_sources(photo_folder(scratch / "photos", 4, flags.photos // 4))
    for work in flags.works or WORKS:
        calls = one_photo(files, scratch) if work == "one_photo" else embedding(work, files, flags)
        times = in_turns(calls, flags.rounds)
        each = {name: f"{1e3 * np.median(own) / len(files):.0f}" for name, own in times.items()}
        # A machine's speed drifts, so ratios are taken within each round.
        ratio = min(np.median(times[name] / times["jfsl"]) for name in times.keys() & PEERS)
        yield work, *(each.get(name, "") for name in ("jfsl", *PEERS)), f"{ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    parser.add_argument("--photos", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(JFSL_CACHE=f"{scratch}/cache", JFSL_WEIGHTS=f"{scratch}/weights")
        jfsl.tune_process()
        print(f"{timing.name()}. OpenVINO computes in {runtimes.openvino_precision()}.")
        header = "ms a photo", "jfsl", *PEERS, "against the fastest"
        print_table(header, list(rows(flags, Path(scratch))))


if __name__ == "__main__":
    main()
