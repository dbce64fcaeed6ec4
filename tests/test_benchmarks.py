"""Every benchmark still runs. CI runs gpu_compile.py itself, and speed.py has its own test."""

import importlib.util
import subprocess
import sys

import pytest
from conftest import TESTS, make_folder, picture, pretrained

pytestmark = pytest.mark.large
SMALL = "--extractors=resnet18"
DIGITS = "--datasets=digits", "--classes=2"
COMMANDS = {
    "accuracy": ("{features}", "--workdir={tmp}", "--episodes=1", "--parts=ridge"),
    "class_names": ("{tmp}", "--workdir={tmp}", *DIGITS),
    "fc100": ("{photos}", "--episodes=1"),
    "first_gpu": ("--output={tmp}", "Span head, 40-way 1-shot"),
    "held_out": (*["{photos}"] * 3, "{tiles}", "--draws=1", "--classes=8", "--skip=0", SMALL),
    "labelling": ("{tmp}", "--features={tmp}", "--datasets=digits", "--classes=5", "--draws=1"),
    "piles": ("--scale=0.01",),
    "limits": ("tall_fit",),
    "pipeline": ("{photos}", "--repeats=1"),
    "precision": ("extractors", "{photos}", "resnet18"),
    "runtimes": ("resnet18", "--photos=4", "--rounds=1"),
    "transduction": ("{features}", "--workdir={tmp}", "--episodes=2"),
    "presets": ("{tmp}", "--features={tmp}", *DIGITS),
}


def benchmark(name, *arguments):
    script = TESTS.parent / f"benchmarks/{name}.py"
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    pytest.importorskip("torchvision")
    for name in ("resnet18", "dinov2_small"):
        pretrained(name)
    root = tmp_path_factory.mktemp("inputs")
    make_folder(root / "photos", map(str, range(40)), 20)
    for label in range(2):
        (folder := root / f"tiles/{label}/Imgs").mkdir(parents=True)
        for number in range(8):
            picture(label, number).save(folder / f"num_{500 * number}.jpg")
    both = "--extractors=resnet18,dinov2_small"
    benchmark("features", root, f"--output={root}", "--datasets=photos", both)
    return {"photos": root / "photos", "tiles": root / "tiles", "features": root / "photos.npz"}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_benchmark_prints_its_figures(name, inputs, tmp_path):
    if name in ("class_names", "presets"):
        pretrained("siglip2_base")
    if name == "runtimes" and not importlib.util.find_spec("openvino"):
        pytest.skip("It needs the extra runtimes.")
    output = benchmark(name, *(part.format(tmp=tmp_path, **inputs) for part in COMMANDS[name]))
    assert sum(character.isdigit() for character in output) > 8 and "nan" not in output


def test_no_benchmark_is_left_out():
    scripts = (TESTS.parent / "benchmarks").glob("*.py")
    commands = {file.stem for file in scripts if "python benchmarks/" in file.read_text()}
    assert commands == {*COMMANDS, "features", "gpu_compile", "speed"}
