import csv
import functools
import io
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

import jfsl
from jfsl import cli, main
from jfsl.classifier.related import THUMBNAILS
from jfsl.evaluation import runner
from jfsl.features.program import Program
from jfsl.learners.registry import LEARNERS
from jfsl.models import specs
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.storage.paths import as_path

TESTS = Path(__file__).parent
REFERENCE = TESTS.parent.parent / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # The default tests compile many programs and hardly run them, so optimising does not pay.
    if config.option.markexpr == "not slow and not large":
        os.environ["XLA_FLAGS"] = (
            "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        )


@pytest.fixture(scope="session", autouse=True)
def _programs(tmp_path_factory):
    """All tests share compiled programs, and none writes to the user's cache."""
    os.environ["JFSL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("JFSL_WEIGHTS", None)
    os.environ["JFSL_DATA"] = str(tmp_path_factory.mktemp("data"))
    jfsl.tune_process()


@pytest.fixture(autouse=True)
def _own_features(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JFSL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def reference():
    if not REFERENCE.is_dir():
        pytest.skip("the reference images and golden values are not beside the checkout")
    return REFERENCE


@pytest.fixture(scope="session")
def real_images(reference, tmp_path_factory):
    """Flowers, and the other datasets' files that have golden features."""
    folder = tmp_path_factory.mktemp("real")
    wanted = set(np.load(reference / "golden/features.npz")["files"])
    for path in (reference / "data").glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            members = (m for m in archive if m.name in wanted or m.name.startswith("flowers"))
            archive.extractall(folder, members, filter="data")
    return folder


# The methods that need nothing but features.
WITHOUT_NAMES = [
    name
    for name, method in LEARNERS.items()
    if not method.learner.reads_names and method.learner.input != "pixels"
]


FOR_CLASSIFIERS = [n for n in WITHOUT_NAMES if not LEARNERS[n].learner.transductive]


def _marked_but(mark, quick, cases):
    return [pytest.param(case, marks=[mark] * (case not in quick)) for case in cases]


slow_but = functools.partial(_marked_but, pytest.mark.slow)
large_but = functools.partial(_marked_but, pytest.mark.large)


def pretrained(name):
    try:
        return specs.parse([name])[0].load()
    except jfsl.InputError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")


class RandomWeights(Checkpoint):
    """Has every tensor that a network asks for."""

    def __init__(self, rng, scale=1):
        super().__init__({}, "random weights")
        self._rng, self._scale = rng, scale

    def take(self, name, *shape):
        noise = self._rng.standard_normal(shape, np.float32) / np.prod(shape[1:]) ** 0.5
        return np.float32(1 + abs(noise) if "var" in name else self._scale * noise)


def picture(label, number, size=(40, 32)):
    """A synthetic image: a class's coarse pattern, under noise of its own."""
    pattern = np.random.default_rng(label).uniform(40, 215, (4, 4, 3))
    noisy = pattern + np.random.default_rng([label, number]).normal(0, 30, pattern.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).resize(
        size, Image.Resampling.BICUBIC
    )


def make_folder(root, classes=("ant", "bee", "cat", "dog"), count=6, first=0):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + count):
            picture(label, number).save(root / name / f"{number}.png")
    return root


@pytest.fixture
def photos(tmp_path):
    return make_folder(tmp_path / "photos")


def clusters(classes=8, count=20, widths=(24, 40), signal=0.5, seed=0):
    """Synthetic features: a Gaussian blob per class, off the origin as real features are."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), count)
    blocks = {
        f"block{i}": 1
        + signal * rng.normal(size=(classes, w))[labels]
        + rng.normal(size=(len(labels), w))
        for i, w in enumerate(widths)
    }
    return {name: block.astype(np.float32) for name, block in blocks.items()}, labels


def read_csv(path):
    with as_path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def sweep_arguments(dataset, workdir, config="library_40way", **fields):
    small = {"episodes.ways": 3, "episodes.shots": 1, "episodes.queries": 3, "episodes.count": 20}
    if Path(dataset).suffix != ".npz":
        small["extractors"] = "own:small"
    small |= {"datasets": dataset, "methods": "ncc"}
    fields = small | {name.replace("__", "."): value for name, value in fields.items()}
    flags = [f"--config.{field}={value}" for field, value in fields.items() if value is not None]
    return [f"--config={config}", f"--workdir={workdir}", *flags]


@pytest.fixture
def sweep(tmp_path_factory, capsys):
    """Runs a small sweep. Returns its rows or, with `fails`, its error message."""

    def run(dataset, fails=False, workdir=None, **fields):
        run.workdir = workdir or tmp_path_factory.mktemp("run")
        capsys.readouterr()
        status = main.main(sweep_arguments(dataset, run.workdir, **fields))
        run.output, errors = capsys.readouterr()
        assert bool(status) == fails, errors
        return errors if fails else read_csv(run.workdir / "results.csv")

    return run


def accuracies(rows):
    return [(row["method"], row["extractors"], row["accuracy"], row["ci95"]) for row in rows]


@pytest.fixture
def embedded(monkeypatch):
    """Lists every image that reaches a network, as (extractor, pixels)."""
    seen, call = [], Program.__call__

    def spy(self, pixels):
        if self.name != THUMBNAILS.name:
            seen.extend((self.name, each.tobytes()) for each in np.asarray(pixels) if each.any())
        return call(self, pixels)

    monkeypatch.setattr(Program, "__call__", spy)
    return seen


@pytest.fixture
def computed(monkeypatch):
    """Counts the episodes that are really run."""
    counts, outcomes = [], runner.Runner.outcomes

    def spy(self, episodes, *rest):
        counts.append(len(episodes.seeds))
        return outcomes(self, episodes, *rest)

    monkeypatch.setattr(runner.Runner, "outcomes", spy)
    return counts


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page()
        tab.problems, tab.requests = [], []
        tab.on("request", lambda request: tab.requests.append(request.url))
        for event in ("pageerror", "dialog", "requestfailed"):
            tab.on(event, lambda problem: tab.problems.append(problem))
        yield tab


@pytest.fixture(name="jfsl")
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, extractors=("--extractors", "own:small")):
        capsys.readouterr()
        actual = cli.main([*map(str, arguments), *extractors])
        output, errors = capsys.readouterr()
        assert actual == status, errors
        return errors if status else output

    return run


@pytest.fixture
def fitted(jfsl, photos, tmp_path):
    jfsl("fit", photos, "--output", "model")
    return make_folder(tmp_path / "new", count=2, first=50)


def child_environment(cwd=None):
    """Lets a new process import this checkout, and share the tests' compiled programs."""
    return {
        "PYTHONPATH": os.pathsep.join(map(str, (TESTS.parent, TESTS, cwd or TESTS))),
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def start_python(*arguments, cwd=None, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | child_environment(cwd) | environment,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """Returns the output. A status of None stands for any failure."""
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode if status is None else process.returncode == status, output
    return output


def start_cluster(arguments, tmp_path, program=("-m", "jfsl.main"), extra=((), ()), **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
    return [
        start_python(
            *(*program, *arguments, *flags, f"--process_id={index}", *extra[index]),
            JFSL_CACHE=str(tmp_path / uuid.uuid4().hex),
            **environment,
        )
        for index in range(2)
    ]


def tarred(files):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def training_arguments(dataset, workdir, config="train_omniglot:protonet", **fields):
    small = {"datasets": dataset, "episodes.ways": 3, "episodes.queries": 2, "episodes.count": 20}
    small |= {"train.backbone": "own:Trainable", "train.size": 16, "train.steps": 12}
    small |= {"train.check_every": 4, "train.valid_episodes": 4, "train.pretrain_steps": 2}
    fields = small | {name.replace("__", "."): value for name, value in fields.items()}
    flags = [f"--config.{name}={value}" for name, value in fields.items() if value is not None]
    return [f"--config={config}", f"--workdir={workdir}", *flags]
