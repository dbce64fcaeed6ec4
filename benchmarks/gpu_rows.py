"""The rows of first_gpu.py, and what each side does for one. Each side imports only its own."""

import contextlib
import functools
import os
from unittest import mock

import numpy as np
from cases import LIBRARY, episodes_case, extraction_case, training_case
from common import LIBRARY_WIDTHS, features_file, photo_folder


def rows(scratch, gpu):
    """Yields a title, a target, a function that makes the case, and a setting to try."""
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
        return training_case("baseline", "", config, photos(), 200 if gpu else 10, **fields)

    def conv4():
        return training_case("protonet", "", "train_omniglot", small(), 500 if gpu else 10)

    nine = "The nine networks, from JPEG files"
    yield "Exact head, 40-way 1-shot", "3×, 12 s", episodes("library", 1, "head"), {}
    yield nine, "2×, 1,500", networks(*LIBRARY), {}
    yield "Exact head, 40-way 5-shot", "2×", episodes("library", 5, "head"), {}
    yield "A step of baseline, ResNet18 from JPEG files", "2×", resnet18, {}
    for shots in (5, 1):
        yield (
            f"Span head, 40-way {shots}-shot",
            "2×, 1 s",
            episodes("library_span", shots, "span"),
            {},
        )
        for name in ("ridge", "sur"):
            yield f"{name}, 40-way {shots}-shot", "2×, 1 s", episodes(name, shots, name, bank), {}
    yield "A step of protonet, Conv4", "2×", conv4, {}
    yield "dinov2_small", "2×", networks("dinov2_small"), {}
    for size in (2, 24):
        title = f"Tuning: the exact head in chunks of {size} GB, not 8"
        yield title, "", episodes("library", 1, ""), {"chunk": size * 2**30}
    for size in (64, 128, 256):
        title = f"Tuning: resnet50 and densenet121 in batches of {size}"
        yield title, "", networks("resnet50", "densenet121"), {"batch": size if gpu else size // 32}
    # torch.compile takes minutes over them, so this comes last.
    yield f"{nine}, against torch.compile", "2×, 1,500", networks(*LIBRARY), {"compile": True}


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

    extraction.write_random_weights(
        os.environ["JFSL_WEIGHTS"], case.fields["extractors"].split(",")
    )


def theirs(case, setting):
    import peers.cases

    return peers.cases.measure(case, short=not setting.get("compile"))


def ours(case, setting):
    """Times it, and says how its fast paths fared against float32."""
    import ours

    from jfsl.evaluation.results import half_interval
    from jfsl.features import program
    from jfsl.learners import runner
    from jfsl.runtime import first_use

    before = set(first_use.faults)
    with contextlib.ExitStack() as stack:
        if chunk := setting.get("chunk"):
            stack.enter_context(mock.patch.object(runner, "_ACCELERATOR_BYTES", chunk))
        if batch := setting.get("batch"):
            stack.enter_context(mock.patch.object(program, "preferred_batch", lambda view: batch))
        # A second run leaves out the libraries' own start, as the peer's warming up does.
        quick = case.kind == "episodes" and case.fields["methods"] != "library"
        result = ours.measure(case, runs=0 if case.kind == "extract" else 1 + quick)
    new = {key[1]: fault for key, fault in first_use.faults.items() if key not in before}
    checks = [f"{name} FAILS: it {fault}" for name, fault in new.items() if fault]
    checks += [f"{len(new)} check(s) at first use pass"] * (bool(new) and not checks)
    if case.kind == "episodes" and not setting:
        with mock.patch.dict(os.environ, JFSL_PRECISION="float32"):
            exact = ours.measure(case._replace(count=min(case.count, 40)), runs=1)
        moved = np.subtract(result["accuracies"][:40], exact["accuracies"])
        mean, half = float(moved.mean()), half_interval(moved)
        checks.append(f"accuracy {mean:+.3f} ± {half:.3f}" + " FAILS" * (abs(mean) > 0.1 + half))
    return result | {"check": "; ".join(checks) or "checked in an earlier row"}
