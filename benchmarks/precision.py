"""How far mixed precision moves accuracy, in points, on the same episodes as float32.

    python benchmarks/precision.py extractors FOLDER [NAME ...] [--precision bfloat16]
    python benchmarks/precision.py learners FOLDER [METHOD ...] [--episodes N]
    python benchmarks/precision.py training FOLDER [METHOD ...] [--steps N]

It runs on any device. A CPU rounds where an accelerator would, to 16 bits or to TF32.
"""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from common import sweep

import jfsl
from jfsl.config import default_config
from jfsl.data import images
from jfsl.data.sources import open_dataset
from jfsl.evaluation.results import half_interval
from jfsl.models import specs
from jfsl.report import stored

SETTINGS = ((5, 1), (40, 1), (40, 5))
TITLES = [f"{ways}-way {shots}-shot" for ways, shots in SETTINGS]
FIRST_RUN = default_config().default_extractors


def in_precision(precision, function, *arguments, **options):
    with mock.patch.dict(os.environ, JFSL_PRECISION=precision):
        return function(*arguments, **options)


def moved(exact, fast):
    difference = fast.accuracies - exact.accuracies
    return f"{difference.mean():+.3f} ± {half_interval(difference):.3f}"


def peak_activation(name, files):
    """The largest value that the network holds in float16, whose own largest is 65,504."""
    extractor = specs.parse([name])[0].load()
    pixels = np.stack([extractor.view(images.decode(file.read_bytes())) for file in files])
    closed = jax.make_jaxpr(extractor)(pixels[:1])
    narrow = [v for eqn in closed.eqns for v in eqn.outvars if v.aval.dtype == jnp.float16]
    jaxpr = closed.jaxpr.replace(outvars=narrow, debug_info=closed.jaxpr.debug_info)

    @jax.jit
    def peak(weights, image):
        values = jax.core.eval_jaxpr(jaxpr, weights, image[None])
        return jnp.stack([jnp.abs(each).max() for each in values]).max()

    return f"{max(float(peak(closed.consts, image)) for image in pixels):,.0f}" if narrow else ""


def extractors(dataset, flags):
    """Each network's features go to the span head, in float32."""
    names = flags.names or FIRST_RUN
    yield "Extractor", *TITLES, "Features move by", "Largest activation"
    exact, fast = (
        in_precision(precision, jfsl.extract, dataset.examples, names)
        for precision in ("float32", flags.precision)
    )
    for name in names:
        results = (
            [
                in_precision(
                    "float32", jfsl.evaluate, own, dataset.labels, "library_span", *setting
                )
                for own in (exact[name], fast[name])
            ]
            for setting in SETTINGS
        )
        distance = np.linalg.norm(fast[name] - exact[name]) / np.linalg.norm(exact[name])
        some = dataset.examples[:: max(len(dataset.labels) // 40, 1)]
        peak = in_precision(flags.precision, peak_activation, name, some)
        yield f"`{name}`", *(moved(*pair) for pair in results), f"{distance:.2%}", peak


def learners(dataset, flags):
    """The features are float32's, from the extractors of the first run."""
    features = in_precision("float32", jfsl.extract, dataset.examples, FIRST_RUN)
    yield "Method", *TITLES
    for name in flags.names or ("library", "ridge", "sur", "ncc", "nearest_mean", "finetune"):
        work = jfsl.evaluate, features, dataset.labels, name
        results = (
            [
                in_precision(precision, *work, *setting, episodes=flags.episodes)
                for precision in ("float32", flags.precision)
            ]
            for setting in SETTINGS
        )
        yield f"`{name}`", *(moved(*pair) for pair in results)


def training(dataset, flags):
    """Any change of rounding sends training down another path, as the control shows."""

    def trained(method, seed, precision, lr=1e-3):
        with tempfile.TemporaryDirectory() as workdir:
            fields = {"seed": seed, "train.steps": flags.steps, "train.lr": lr}
            config = f"train_omniglot:{method}"
            in_precision(precision, sweep, flags.folder, workdir, config, **fields)
            return stored.load(Path(workdir))[0][0]

    yield "Method", "Seed", "float32", "bfloat16", "float32 at a rate 0.01% higher"
    for method in flags.names or ["protonet"]:
        for seed in range(flags.seeds):
            exact = trained(method, seed, "float32")
            others = trained(method, seed, "mixed"), trained(method, seed, "float32", 1.0001e-3)
            yield f"`{method}`", seed, f"{exact.accuracy:.2f}", *(moved(exact, o) for o in others)


def main():
    parts = {part.__name__: part for part in (extractors, learners, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--precision", default="float16", choices=("float16", "bfloat16"))
    parser.add_argument("--episodes", type=int, default=600, help="for the learners")
    parser.add_argument("--steps", type=int, default=1000, help="of a training")
    parser.add_argument("--seeds", type=int, default=2, help="of a training")
    parser.add_argument("--classes", type=int, help="take only the first so many")
    flags = parser.parse_args()
    jfsl.tune_process()
    dataset = open_dataset(flags.folder)
    classes = dict(list(dataset.classes.items())[: flags.classes])
    rows = parts[flags.part](dataclasses.replace(dataset, classes=classes), flags)
    for number, row in enumerate(rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if not number:
            print(f"|---{'|--:' * (len(row) - 1)}|")


if __name__ == "__main__":
    main()
