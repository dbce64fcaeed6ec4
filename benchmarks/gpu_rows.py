"""The rows of first_gpu.py, and what each side does for one. Each side imports only its own."""

import collections
import functools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from cases import LIBRARY, Case, episodes_case, extraction_case, training_case
from common import LIBRARY_WIDTHS, features_file, photo_folder

_CHUNK = "jfsl.evaluation.runner._ACCELERATOR_BYTES"
_BATCH = "jfsl.features.tracing._ACCELERATOR_BATCH"


def rows(scratch, gpu):
    """Yields a title, a target, a function that makes the case, and constants to change."""
    widths = LIBRARY_WIDTHS if gpu else (48, 48)
    features = functools.cache(lambda: features_file(scratch / "features.npz", widths))
    bank = functools.cache(lambda: features_file(scratch / "bank.npz", [widths[0]] * 8))
    photos = functools.cache(
        lambda: photo_folder(scratch / "photos", *((200, 20) if gpu else (20, 2)), (500, 375))
    )
    small = functools.cache(lambda: photo_folder(scratch / "small", 20, 20, (105, 105)))

    def episodes(method, shots, peer, file=features):
        return lambda: episodes_case(method, file(), 0, 40, shots, 600 if gpu else 4, peer)

    def networks(*names):
        return lambda: extraction_case(
            photos(), names if gpu else ["resnet18"], 4000 if gpu else 40
        )

    def resnet18():
        fields = {"episodes__queries": 1, "train__size": 224 if gpu else 32}
        config = "train_ilsvrc:baseline"
        return training_case("baseline", "", config, photos(), 800 if gpu else 10, **fields)

    def conv4():
        return training_case("protonet", "", "train_omniglot", small(), 500 if gpu else 10)

    def on_device(name):
        return lambda: Case(name, "network", 2560 if gpu else 4, {"extractors": name}, "network")

    yield "The nine networks, from JPEG files", "2×, 1,500", networks(*LIBRARY), {}
    for shots, target in ((1, "3×, 12 s"), (5, "2×")):
        yield f"Exact head, 40-way {shots}-shot", target, episodes("library", shots, "head"), {}
    # torch.compile would take a quarter of an hour over all nine, so it gets one of each family.
    for name in ("densenet121", "resnet50", "dinov2_small") if gpu else ["resnet18"]:
        yield f"{name} on the device, against torch.compile", "2×", on_device(name), {}
    yield "A step of baseline, ResNet18 from JPEG files", "2×", resnet18, {}
    yield "A step of protonet, Conv4", "2×", conv4, {}
    for shots in (5, 1):
        span = episodes("library_span", shots, "span")
        yield f"Span head, 40-way {shots}-shot", "2×, 1 s", span, {}
        for name in ("ridge", "sur"):
            yield f"{name}, 40-way {shots}-shot", "2×, 1 s", episodes(name, shots, name, bank), {}
    yield "resnet18, from JPEG files", "2×", networks("resnet18"), {}
    dense, kernel = on_device("densenet121" if gpu else "resnet18"), "jfsl.runtime.hopper_dense"
    trials = {
        "DenseNet's kernel in bands of 128": (dense, {f"{kernel}.ROWS": 128}),
        "training in calls of 4 MB": (resnet18, {"jfsl.training.batches._BYTES_PER_CALL": 2**22}),
        "DenseNet in batches of 512": (dense, {_BATCH: 512 if gpu else 4}),
        "the exact head in chunks of 24 GB": (episodes("library", 1, ""), {_CHUNK: 24 * 2**30}),
    }
    for title, trial in trials.items():
        yield f"Tuning: {title}", "", *trial


def machine():
    from peers import timing

    return {"gpu": timing.GPU, "name": timing.name()}


def jax_device():
    import jfsl

    jfsl.tune_process()
    import jax

    return {"gpu": jax.default_backend() == "gpu", "name": f"jax {jax.__version__}"}


def write_weights(case):
    from peers import extraction

    if case.kind in ("extract", "network"):
        names = case.fields["extractors"].split(",")
        extraction.write_random_weights(os.environ["JFSL_WEIGHTS"], names)


def theirs(case):
    import peers.cases
    import peers.episodes

    peers.episodes.forget()
    return peers.cases.measure(case, short=case.kind == "extract")


def ours(case, setting):
    import ours

    return ours.measure(case, runs=0 if case.kind in ("extract", "network") else 1)


def profile(case, setting):
    """Runs it once more. Gives the device's milliseconds, in all and in its costliest kernels."""
    import jax

    options, spent, calls = jax.profiler.ProfileOptions(), *(collections.Counter() for _ in "ab")
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            ours(case, setting)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    streams = (line for plane in trace.planes for line in plane.lines if "Stream" in line.name)
    for event in (event for stream in streams for event in stream.events):
        spent[event.name[:120]] += event.duration_ns / 1e6
        calls[event.name[:120]] += 1
    kernels = [(name, calls[name], round(ms, 3)) for name, ms in spent.most_common(40)]
    return {"busy": spent.total(), "launches": calls.total(), "kernels": kernels}


def check(case, setting):
    """Runs it for the first time, and says how its fast paths fared against float32."""
    from jfsl.evaluation.results import half_interval
    from jfsl.runtime import first_use

    for name, value in setting.items():
        mock.patch(name, value).start()
    started, result = time.perf_counter(), ours(case, setting)
    first_call = time.perf_counter() - started
    checks = [f"{key[1]} FAILS: it {fault}" for key, fault in first_use.faults.items() if fault]
    checks = checks or [f"{len(first_use.faults)} check(s) at first use pass"]
    if case.kind == "episodes" and not setting:
        with mock.patch.dict(os.environ, JFSL_PRECISION="float32"):
            exact = ours(case._replace(count=min(case.count, 40)), setting)
        moved = np.subtract(result["accuracies"][:40], exact["accuracies"])
        mean, half = float(moved.mean()), half_interval(moved)
        checks.append(f"accuracy {mean:+.3f} ± {half:.3f}" + " FAILS" * (abs(mean) > 0.1 + half))
    return {"check": "; ".join(checks), "first_call": first_call}
