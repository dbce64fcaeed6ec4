"""Runs a case with jfsl. As a script it times cases through Python, in one process."""

import dataclasses
import functools
import json
import os
import shutil
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from cases import Case


def forget_features():
    for folder in ("features", "files"):
        shutil.rmtree(Path(os.environ["JFSL_CACHE"], folder), ignore_errors=True)


def command(case, workdir):
    fields = dict(case.fields)
    workdir = fields.pop("workdir", workdir)
    if case.kind == "fit":
        return "jfsl.cli", "fit", fields["folder"], f"--output={fields['model']}"
    if case.kind == "predict":
        return "jfsl.cli", "predict", fields["model"], fields["folder"]
    if case.kind == "report":
        return "jfsl.cli", "report", workdir, f"--output={workdir}/again.html"
    flags = (f"--config.{name}={value}" for name, value in fields.items())
    return "jfsl.main", f"--config={case.config}", f"--workdir={workdir}", *flags


def call(case, workdir):
    """Prepares the input. Returns a call, which gives the seconds of work alone and an accuracy."""
    import jfsl
    from jfsl import cli, config, experiment

    fields = dict(case.fields)
    if case.kind == "episodes":
        blocks = dict(np.load(fields["datasets"]))
        names = ("ways", "shots", "sampler")
        options = {n: fields[f"episodes.{n}"] for n in names if f"episodes.{n}" in fields}
        if "settings" in fields:
            options["settings"] = {"form": fields["settings"].partition("=")[2]}
        labels, method = blocks.pop("labels"), fields["methods"]
        return lambda: _summary(
            jfsl.evaluate(blocks, labels, method, episodes=case.count, **options)
        )
    if case.kind == "extract":
        return lambda: jfsl.extract(fields["datasets"], fields["extractors"]) and None
    if case.kind == "fit":
        return lambda: jfsl.FewShotClassifier().fit(fields["folder"]).save(fields["model"])
    if case.kind == "predict":
        return lambda: (
            jfsl.FewShotClassifier.load(fields["model"]).predict(fields["folder"])[0] and None
        )
    if case.kind == "report":
        return lambda: cli.main(command(case, workdir)[1:]) or None
    workdir = fields.pop("workdir", workdir)
    loaded = config.load_config(case.config, [(name, str(value)) for name, value in fields.items()])

    def run():
        experiment.run(loaded, workdir)
        return _training_seconds(workdir, case.count) if case.kind == "train" else None

    return run


def _summary(result):
    result = next(iter(result.values())) if isinstance(result, dict) else result
    accuracies = result.accuracies.tolist()
    return {"seconds": result.seconds, "accuracy": result.accuracy, "accuracies": accuracies}


def _training_seconds(workdir, steps):
    """TensorBoard frames each event with its length and two checksums."""
    from tensorboardX.proto.event_pb2 import Event

    (log,) = Path(workdir, "tensorboard").iterdir()
    records, times = log.read_bytes(), {}
    while records:
        end = 12 + int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12:end]), records[end + 4 :]
        times.setdefault(event.step, event.wall_time)
    middle = min(step for step in times if step >= steps)
    return {"seconds": (times[2 * steps] - times[middle]) * steps / (2 * steps - middle)}


@functools.lru_cache(1)
def _networks(names):
    from jfsl.features.network import load_networks

    return load_networks(names)


def _extraction_seconds(case):
    """With the networks loaded. It includes listing and hashing the files, and the cache."""
    from jfsl.data.sources import image_sources
    from jfsl.features.extraction import features_of

    forget_features()
    networks = [dataclasses.replace(each) for each in _networks(case.fields["extractors"])]
    features_of(networks, [np.zeros((8, 8, 3), np.uint8)])
    started = time.perf_counter()
    features_of(networks, image_sources(case.fields["datasets"]))
    return {"seconds": time.perf_counter() - started}


def _network_seconds(case):
    """On pixels that are already on the device."""
    import jax

    program = _networks(case.fields["extractors"])[0].program
    shape = program.batch_size, program.view.size, program.view.size, 3
    pixels = jax.device_put(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    batches = range(case.count // len(pixels))
    runs = timeit.repeat(
        lambda: jax.block_until_ready([program(pixels) for _ in batches]), number=1, repeat=2
    )
    return {"seconds": min(runs)}


def measure(case, runs):
    walls = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as workdir:
            forget_features()
            run, started = call(case, workdir), time.perf_counter()
            work = run()
            walls.append(time.perf_counter() - started)
    apart = {"extract": _extraction_seconds, "network": _network_seconds}.get(case.kind)
    return {"walls": walls, **(apart(case) if apart else work or {})}


if __name__ == "__main__":
    import jfsl

    jfsl.tune_process()
    cases, short = json.loads(sys.argv[1])
    for case in map(Case._make, cases):
        once = short and (
            case.kind in ("extract", "train") or case.fields.get("methods") == "library"
        )
        print("\nRESULT", json.dumps(measure(case, 1 if once else 2)), flush=True)
