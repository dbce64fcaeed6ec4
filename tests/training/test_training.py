"""The training loop, and its runs in sweeps."""

import json
import shutil
import time

import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import (
    accuracies,
    finish,
    large_but,
    make_folder,
    picture,
    pretrained,
    read_csv,
    start_cluster,
    start_python,
    training_arguments,
)
from hypothesis import given
from hypothesis import strategies as st

import jfsl
from jfsl import main
from jfsl.config import load_config, parse
from jfsl.data.dataset import Dataset
from jfsl.data.images import random_box
from jfsl.experiment.trainings import plan_trainings
from jfsl.features.network import load_networks
from jfsl.learners.registry import TRAINED
from jfsl.models import runs
from jfsl.runtime import devices
from jfsl.training.batches import Batches
from jfsl.training.plan import split_classes
from jfsl.training.step import Input, Stepper


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("data") / "many", [f"c{n}" for n in range(16)])


@pytest.fixture
def train(many, tmp_path, capsys):
    def run(config="train_omniglot:protonet", workdir=tmp_path / "run", fails=False, **fields):
        capsys.readouterr()
        status = main.main(training_arguments(many, workdir, config, **fields))
        output, errors = capsys.readouterr()
        assert bool(status) == fails, errors
        return errors if fails else output

    return run


def latest(workdir):
    from orbax.checkpoint import v1 as ocp

    (folder,) = (workdir / "checkpoints").glob("[0-9]*")
    with ocp.Context(array_options=ocp.options.ArrayOptions()):
        shapes = ocp.checkpointables_metadata(folder).metadata["state"]["params"]
    target = {
        "state": {"params": {name: np.zeros(leaf.shape, "f4") for name, leaf in shapes.items()}}
    }
    with ocp.Context(
        pytree_options=ocp.options.PyTreeOptions(
            loading=ocp.options.PyTreeOptions.Loading(partial_load=True)
        )
    ):
        return int(folder.name), ocp.load_checkpointables(folder, target)["state"]["params"]


@pytest.mark.parametrize("method", large_but(("protonet",), TRAINED))
def test_every_method_trains_and_is_tested_on_unseen_classes(train, tmp_path, method):
    train(
        f"train_omniglot:{method}",
        train__steps=240,
        episodes__count=100,
        train__check_every=120,
        train__lr=0.01,
        train__batch_size=16,
    )
    (row,) = read_csv(tmp_path / "run/results.csv")
    assert (row["method"], row["subset"]) == (method, "held out")
    # Chance is 33. MAML's five small steps need far longer training to get much further.
    assert float(row["accuracy"]) > (42 if method == "maml" else 55)
    assert row["transductive"] == str(method in ("maml", "relationnet"))
    assert list((tmp_path / "run/tensorboard").glob("events*"))


@pytest.mark.large
def test_a_killed_run_ends_on_the_same_weights_and_two_processes_follow_one(train, many, tmp_path):
    fields = {"train__steps": 150, "train__check_every": 25, "train__augment": True}
    process = start_python(
        "-m", "jfsl.main", *training_arguments(many, tmp_path / "killed", **fields)
    )
    while not list(tmp_path.glob("killed/checkpoints/[0-9]*[0-9]")) and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    finish(process, status=-9)
    assert not (tmp_path / "killed/results.csv").exists()
    two = start_cluster(
        training_arguments(many, tmp_path / "two", **fields), tmp_path, JAX_NUM_CPU_DEVICES="2"
    )
    for name in ("killed", "whole"):
        train(workdir=tmp_path / name, **fields)
    list(map(finish, two))
    (step, whole), (_, resumed), (_, shared) = (
        latest(tmp_path / n) for n in ("whole", "killed", "two")
    )
    assert step == 150
    for name, weight in whole.items():
        np.testing.assert_array_equal(resumed[name], weight)
        np.testing.assert_allclose(shared[name], weight, atol=2e-3)
    assert "is trained" in train(workdir=tmp_path / "whole", **fields)
    assert "other train.lr" in train(
        workdir=tmp_path / "whole", fails=True, train__lr=0.1, **fields
    )


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path):
    message = train(
        fails=True,
        train__loss="own:runaway",
        train__steps=200,
        train__lr=0.01,
        train__check_every=10,
    )
    step, params = latest(tmp_path / "run")
    assert f"NaN or infinite by step {step + 10}" in message and step >= 10
    assert all(np.isfinite(weight).all() for weight in params.values())


@pytest.mark.large
def test_a_run_serves_any_sweep_but_never_its_own_training_classes(
    train, sweep, many, tmp_path, embedded
):
    train("train_omniglot:maml", train__precision="bfloat16")
    run = f"{tmp_path}/run=own:Trainable"
    elsewhere = tmp_path / "elsewhere"
    for label in range(50, 54):
        (elsewhere / f"new{label}").mkdir(parents=True)
        for number in range(5):
            picture(label, number).save(elsewhere / f"new{label}/{number}.png")
    rows = sweep(elsewhere, methods="maml,ridge", extractors=f"{run},own:small")
    assert [row["extractors"].count("+") for row in rows] == [0, 1] and "maml with" in rows[0][
        "training"
    ]
    held = sweep(
        many, methods="maml", extractors=run, held_out=tmp_path / "run", episodes__queries=2
    )
    assert accuracies(held) == accuracies(read_csv(tmp_path / "run/results.csv"))

    embedded.clear()
    trained_on = runs.load(str(tmp_path / "run")).recipe.classes["train"][0]
    for dataset, fields, cause in (
        (many, {"methods": "ncc"}, f"--config.held_out={tmp_path}/run"),
        (elsewhere, {"episodes__ways": 4}, "3-way head, and cannot take 4"),
        (elsewhere, {"methods": "protonet"}, "is a run of maml"),
        (elsewhere, {"extractors": tmp_path / "run"}, "not built in"),
    ):
        assert cause in sweep(
            dataset, fails=True, **{"methods": "maml", "extractors": run} | fields
        )
    shutil.copytree(many / trained_on, elsewhere / "renamed")
    assert "trained on 6 of the images" in sweep(elsewhere, fails=True, extractors=run)
    assert not embedded


@pytest.mark.large
def test_one_image_that_two_classes_share_is_reported_and_stops_nothing(
    train, sweep, many, tmp_path
):
    train(train__steps=0, train__test_share=0)
    trained_on = runs.load(str(tmp_path / "run")).recipe.classes["train"][0]
    other = make_folder(tmp_path / "other", "xyz", count=80, first=10)
    shutil.copy(many / trained_on / "0.png", other / "z/stray.png")
    sweep(other, extractors=f"{tmp_path}/run=own:Trainable", episodes__queries=79)
    assert "was trained on 1 of the images" in sweep.output


@pytest.mark.large
def test_an_accelerators_choices_run_too(train, tmp_path, monkeypatch):
    """On a CPU, but with plain convolutions, bfloat16, and episodes in large batches."""
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setenv("JFSL_PRECISION", "mixed")
    monkeypatch.setattr(devices, "memory_budget", lambda: 2**30)
    train(train__backbone="conv4", train__size=17, methods="protonet,sur")
    assert all(float(row["accuracy"]) > 55 for row in read_csv(tmp_path / "run/results.csv"))


@pytest.mark.large
@pytest.mark.parametrize("method", ["protonet", "baseline"])
def test_several_steps_in_one_call_equal_single_steps(train, tmp_path, monkeypatch, method):
    for count in (1, 4):
        monkeypatch.setattr(Batches, "steps_per_call", lambda *_, count=count: count)
        train(f"train_omniglot:{method}", tmp_path / str(count), train__steps=8)
    (steps, single), (same_steps, several) = latest(tmp_path / "1"), latest(tmp_path / "4")
    assert steps == same_steps == 8
    # A bias before BatchNorm has no gradient, so Adam follows its rounding errors.
    for name in (name for name in single if "kernel" in name):
        np.testing.assert_allclose(several[name], single[name], atol=1e-4)


@pytest.mark.large
def test_one_config_trains_and_tests_a_table(train, tmp_path, photos):
    output = train("train_omniglot:baseline", episodes__ways="2,3", train__backbone="conv4")
    assert output.count("trained in") == 1 and len(read_csv(tmp_path / "run/results.csv")) == 2
    for name in ("ilsvrc", *load_config("library_5way").datasets):
        (tmp_path / name).mkdir()
        for label in range(90):
            (tmp_path / name / str(label)).symlink_to(
                make_folder(photos, ["x"], 16) / "x" if not label else photos / "x"
            )
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/resnet18.pth").touch()
    trainings, _, tests, _ = plan_trainings(
        parse(load_config("train_table", [("data_dir", str(tmp_path))])), "runs"
    )
    budgets = {training.folder: training.steps for training in trainings}
    assert (len(budgets), len(tests)) == (26, 32)
    assert (budgets["runs/maml_20way_1shot"], budgets["runs/protonet_40way_1shot"]) == (
        37_500,
        50_000,
    )


@pytest.mark.large
@pytest.mark.parametrize("method", TRAINED)
def test_the_ilsvrc_config_takes_real_steps(train, tmp_path, method):
    pretrained("resnet18")
    fields = dict.fromkeys(("train__backbone", "train__size"))
    train(
        f"train_ilsvrc:{method}",
        **fields,
        train__steps=2,
        episodes__ways=2,
        train__valid_episodes=1,
    )
    run = runs.load(str(tmp_path / "run"))
    assert run.recipe.size == 224 and run.steps > 0
    assert np.isfinite(jfsl.extract(picture(0, 0), str(tmp_path / "run"))[run.name]).all()


@pytest.mark.large
def test_a_40_way_5_shot_maml_step_needs_under_40_gb(tmp_path):
    make_folder(tmp_path / "ilsvrc", map(str, range(80)), count=10)
    (training,), *_ = plan_trainings(
        parse(load_config("train_ilsvrc:maml,40,5", [("data_dir", str(tmp_path))])), "run"
    )
    stepper = Stepper(training, training.new_model())
    batch = Input(
        jax.ShapeDtypeStruct((4, 400, 224, 224, 3), "u1"), jax.ShapeDtypeStruct((4, 400), "i4"), {}
    )
    memory = stepper.lower(stepper.start(), batch).compile().memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    print(f"{total / 1e9:.1f} GB")
    assert total < 40e9


def test_runs_of_formats_1_and_2_open(tmp_path):
    """Spelled out. Every later release must open these and give the same features."""
    header = {"version": 1, "steps": 3, "method": "protonet", "backbone": "conv4", "size": 16}
    header |= {"resize": None, "ways": 5, "shots": 1, "queries": 15, "dataset": "d", "outputs": 1}
    header |= {"classes": {"train": ["a"], "valid": [], "test": []}, "loss": "", "beta": 0.0}
    arrays = {"training_images": np.zeros(1, np.uint64)}
    for layer, inputs in enumerate((3, 64, 64, 64)):
        arrays[f"backbone/layers/{layer}/kernel"] = np.zeros((3, 3, inputs, 64), "f4")
        for name, value in {"scale": 2, "bias": 1, "mean": -3, "var": 4}.items():
            arrays[f"backbone/layers/{layer}/norm/{name}"] = np.full(64, value, "f4")
    text = json.dumps(header | {"temperatures": [1.0, 1.0]})
    safetensors.numpy.save_file(arrays, tmp_path / "run.safetensors", {"jfsl.run": text})
    np.testing.assert_allclose(jfsl.extract(picture(0, 0), str(tmp_path))[str(tmp_path)], 4, 1e-4)
    # Classifiers of release 0.1.0 know this run by this identity.
    assert load_networks(str(tmp_path))[0].weights_id == "c84ae36de780dc288c2f4dab00add61c"

    header |= {"version": 2, "title": "t", "aligned": True, "members": 1}
    text = json.dumps(header | {"normalisation": [[0.5] * 3] * 2, "temperatures": [1.0, 1.0]})
    safetensors.numpy.save_file(arrays, tmp_path / "run.safetensors", {"jfsl.run": text})
    np.testing.assert_allclose(jfsl.extract(picture(0, 0), str(tmp_path))["t"], 4, 1e-4)


def test_a_run_resumes_though_later_releases_add_fields(train, tmp_path):
    train(train__steps=4, train__test_share=0)
    record = json.loads((tmp_path / "run/training.json").read_text())
    del record["train.members"], record["train.aligned"]
    (tmp_path / "run/training.json").write_text(json.dumps(record))
    assert "is trained" in train(train__steps=4, train__test_share=0)


@given(st.lists(st.integers(5, 40), min_size=10, max_size=40), st.integers(0, 99))
def test_alphabets_are_held_out_whole(sizes, seed):
    classes = {f"{a}/{c}": {} for a, size in enumerate(sizes) for c in range(size)}
    parts = split_classes(Dataset("", classes), load_config("train_omniglot").train, 5, seed)
    alphabets = [{name.split("/")[0] for name in part.classes} for part in parts.values()]
    assert all(alphabets) and sum(map(len, alphabets)) == len(sizes)
    assert sorted(name for part in parts.values() for name in part.classes) == sorted(classes)


@given(st.integers(1, 4000), st.integers(1, 4000), st.integers(0, 999))
def test_random_crops_stay_inside_their_image(width, height, seed):
    left, top, right, bottom = random_box(np.random.default_rng(seed), width, height)
    assert 0 <= left < right <= width and 0 <= top < bottom <= height
    assert 0.74 < (right - left) / (bottom - top) < 1.34
