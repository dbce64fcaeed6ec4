"""SUR's banks, FiLM, layers as blocks, and the mini-ImageNet trainings."""

import colorsys
import dataclasses
import gc
import json

import jax
import numpy as np
import pytest
from conftest import accuracies, make_folder, picture, read_csv

import jfsl
from jfsl import main
from jfsl.config import load_config, parse
from jfsl.data.benchmarks.meta_dataset import DOMAINS
from jfsl.evaluation.results import Result
from jfsl.experiment.banks import plan_bank
from jfsl.experiment.trainings import plan_trainings
from jfsl.features.network import load_networks
from jfsl.models import runs
from jfsl.models.architectures import trainable
from jfsl.models.architectures.domain_resnet import DomainResNet
from jfsl.report import dvornik
from jfsl.runtime import host
from jfsl.training import augmentation
from jfsl.training.batches import Batches


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    """Two domains whose classes have the same names, and other images."""
    root = tmp_path_factory.mktemp("domains")
    for offset, name in enumerate(("left", "right")):
        for label in range(16):
            (root / name / f"class{label}").mkdir(parents=True)
            for number in range(6):
                picture(100 * offset + label, number).save(
                    root / name / f"class{label}/{number}.png"
                )
    return f"{root}/left,{root}/right"


@pytest.fixture
def launch(tmp_path, capsys, monkeypatch):
    jax.clear_caches()  # Earlier tests' programs would add gigabytes to the largest one's peak.
    gc.collect()
    host.keep_freed_memory()
    for film in (False, True):
        monkeypatch.setitem(
            trainable.BACKBONES,
            "tiny" + "_film" * film,
            lambda source, film=film: DomainResNet(source, (1,), 16, film),
        )

    def run(config, fails=False, workdir=tmp_path / "run", **fields):
        small = {"train.backbone": "tiny", "train.size": 12, "train.steps": 30}
        small |= {"train.batch_size": 8, "train.valid_episodes": 2, "episodes.count": 8}
        fields = small | {name.replace("__", "."): value for name, value in fields.items()}
        flags = [f"--config.{name}={value}" for name, value in fields.items() if value is not None]
        capsys.readouterr()
        status = main.main([f"--config={config}", f"--workdir={workdir}", *flags])
        output, errors = capsys.readouterr()
        assert bool(status) == fails, errors
        return errors if fails else output

    return run


@pytest.mark.large
def test_a_bank_trains_in_two_jobs_and_film_changes_only_its_own_weights(launch, domains, tmp_path):
    fields, bank = {"datasets": domains, "methods": "ncc_single,sur"}, tmp_path / "run"
    first = launch("sur_bank_small:film", **fields, bank__jobs=2, bank__job=1)
    assert first.count("trained in") == 1 and "Other jobs still train" in first
    assert launch("sur_bank_small:film", **fields, bank__jobs=2).count("trained in") == 2
    rows = read_csv(bank / "results.csv")
    assert [(r["dataset"], r["extractors"]) for r in rows] == [
        (dataset, extractors)
        for dataset in ("left", "right")
        for extractors in ("left", "right", "left+right", "right_film", "left+right_film")
    ]
    assert all(row["subset"] == "held out" and float(row["accuracy"]) > 25 for row in rows)
    assert {row["extractor"] for row in read_csv(bank / "selection.csv")} >= {"left", "right"}

    base, film = (runs.load(str(bank / name)) for name in ("networks/left", "film/right"))
    for name, weight in film.backbone_weights.items():
        if "film/" in name:
            assert np.ptp(weight) > 0
        else:
            same = np.array_equal(weight, base.backbone_weights[name])
            assert same != name.endswith(("/mean", "/var")), name

    family, images = [base.name, str(bank / "film")], [picture(0, n) for n in range(3)]
    assert len({network.program for network in load_networks(family)}) == 1
    together = jfsl.extract(images, family)
    for run in (base, film):
        alone = jfsl.extract(images, [run.name])[run.title]
        np.testing.assert_allclose(together[run.title], alone, atol=1e-4)
    assert np.abs(together["left"] - together["right_film"]).max() > 0.01

    launch("sur_bank_small:film", **fields, bank__trained=bank, workdir=tmp_path / "again")
    assert accuracies(read_csv(tmp_path / "again/results.csv")) == accuracies(rows)
    old = (bank / "film/right/run.safetensors").read_bytes()
    (bank / "film/right/training.json").write_text('{"frozen weights": "earlier ones"}')
    assert launch("sur_bank_small:film", **fields).count("trained in") == 1
    assert next(bank.glob("earlier/*/film/right/run.safetensors")).read_bytes() == old
    leak = {"bank__trained": bank, "train__test_on": domains, "fails": True}
    assert "was trained on 6 of the classes" in launch("sur_bank_small", **fields, **leak)


def test_the_union_draws_each_batch_from_one_domain_under_one_head(domains):
    config = load_config("sur_bank_small:all", [("datasets", domains), ("train.batch_size", "4")])
    trainings, _, tests, _ = plan_bank(*parse(config), "run")
    batches = Batches(trainings[-1])
    labels = np.array([batches[step].labels[0] for step in range(200)])
    assert trainings[-1].recipe.outputs == len(np.unique(labels)) == 12
    assert set((labels < 6).sum(1)) == {0, 4} and 80 < (labels[:, 0] < 6).sum() < 120
    others = [test.extractors for test in tests if test.methods == ("sur",)]
    assert others == [("run/networks/right",), ("run/networks/left",)]


def test_bad_banks_are_refused(launch, domains):
    left = domains.partition(",")[0]
    for fields, cause in (
        ({"datasets": left}, "two or more datasets"),
        ({"datasets": f"{left},{left}/"}, "two are left"),
        ({"bank__compare": "flim"}, "Did you mean 'film'"),
        ({"bank__compare": "film", "train__backbone": "conv4"}, "backbone for FiLM"),
        ({"bank__job": 1}, "0 to 0"),
        ({"train__lr": 0}, "no recipe for left"),
        ({"max_classes": 12}, "has 12"),
        ({"episodes__sampler": "fixed"}, "40 ways need 40 classes"),
        ({"methods": "sor"}, "Did you mean 'sur'"),
    ):
        assert cause in launch("sur_bank_small", fails=True, **{"datasets": domains} | fields)


def test_each_member_of_an_ensemble_sees_its_own_crop_of_the_same_images(domains):
    fields = [("datasets", domains.partition(",")[0]), ("episodes.queries", "1")]
    trainings, _, tests, _ = plan_trainings(
        parse(load_config("sur_mini_imagenet:small", fields)), "run"
    )
    pixels, labels = Batches(trainings[2])[0]
    assert np.ptp(labels.reshape(64, 4), axis=1).max() == 0
    assert len({image.tobytes() for image in pixels[0, :4]}) == 4
    assert tests[0].methods == ("ncc",) and tests[1].extractors == ("run/cls@10-12",)


@pytest.mark.large
@pytest.mark.parametrize("variant", ["small", "ablation"])
def test_the_three_trainings_take_real_steps(launch, domains, tmp_path, variant):
    """At full size but for the batch. The ensemble has all its members."""
    fields = {"datasets": domains.partition(",")[0], "train__backbone": None, "train__size": None}
    fields |= {"train__steps": 2, "train__batch_size": 1 if variant == "ablation" else 4}
    fields |= {"episodes__shots": 1, "episodes__queries": 1, "train__valid_episodes": 1}
    fields |= {"train__test_on": "", "train__test_share": 0.2, "train__layers": "12,7-12"}
    launch(f"sur_mini_imagenet:{variant}", **fields)
    student = "robust4_dist" if variant == "small" else "robust20_dist"
    rows = read_csv(tmp_path / "run/results.csv")
    assert [(row["method"], row["extractors"].split("+")[0]) for row in rows] == [
        (method, f"{name}@{layer}")
        for name in ("cls", "dense_cls", student)
        for method, layer in (("ncc", 12), ("ncc", 7), ("sur", 7))
    ]
    assert f"{student}@7-12" in (tmp_path / "run/report.md").read_text()


@pytest.mark.large
def test_the_full_size_bank_takes_real_steps(launch, domains, tmp_path):
    fields = {"datasets": domains, "train__backbone": None, "train__size": None}
    fields |= {
        "train__lr": 0.03,
        "train__steps": 2,
        "train__check_every": 2,
        "bank__without": "right",
    }
    launch("sur_meta_dataset", **fields, train__test_on="", train__test_share=0.2)
    rows = read_csv(tmp_path / "run/results.csv")
    assert {row["extractors"] for row in rows} >= {"union", "left+right_film", "left+right"}
    film = runs.load(str(tmp_path / "run/film/right"))
    assert sum(w.size for name, w in film.weights.items() if "/film/" in name) == 7686


@pytest.mark.large
def test_published_splits_serve_both_papers_tests_from_one_bank(launch, domains, tmp_path):
    classes = [f"class{label}" for label in range(16)]
    splits = {"train": classes[:6], "valid": classes[6:11], "test": classes[11:]}
    for folder, name, file in zip(
        domains.split(","), ("texture", "cub"), ("dtd", "cu_birds"), strict=True
    ):
        (tmp_path / name).symlink_to(folder)
        (tmp_path / "splits" / name).mkdir(parents=True)
        (tmp_path / "splits" / name / f"{file}_splits.json").write_text(json.dumps(splits))
    fields = {"datasets": "md:texture:train,md:cub:train", "data_dir": tmp_path}
    output = launch("sur_meta_dataset:table2", **fields, train__test_on="md:cub:test")
    assert output.count("(classes: 6 train, 5 valid, 0 test)") == 3
    words = " ".join((tmp_path / "run/report.md").read_text().split())
    assert "| CNAPs | | | 72.2 ± 0.9 ¶ |" in words
    fields |= {"episodes__ways": 5, "episodes__shots": 1, "episodes__queries": 2}
    assert (
        launch("sur_meta_dataset:library", **fields, train__test_on="cub").count("is trained") == 2
    )
    assert [row["extractors"] for row in read_csv(tmp_path / "run/results.csv")] == ["texture"]


def test_the_papers_recipes_fill_what_a_config_leaves_open(tmp_path):
    folders = [str(make_folder(tmp_path / name, map(str, range(10)), 2)) for name in DOMAINS]
    fields = [("datasets", ",".join(folders)), ("train.test_on", folders[0]), ("bank.jobs", "4")]
    jobs = [load_config("sur_meta_dataset", [*fields, ("bank.job", str(job))]) for job in range(4)]
    shares = [plan_bank(*parse(config), "b").own for config in jobs]
    trainings = {training.folder: training for share in shares for training in share}
    assert len(trainings) == sum(map(len, shares)) == 16
    film = trainings["b/film/fungi"]
    assert (film.steps, film.steps_between_checks, film.options.lr) == (400_000, 15_000, 0.01)
    assert trainings["b/union"].steps == trainings["b/networks/ilsvrc"].steps == 480_000


def test_results_are_set_beside_the_corrected_figures():
    def quoted(method, blocks, dataset="md:traffic:test", ways=0, shots=0, backbone="sur_resnet18"):
        trained_on = "mini_imagenet:train" if ways else "md:ilsvrc:train"
        result = Result(dataset, method, tuple(blocks), ways, shots, 15, np.zeros(1), {}, 0)
        return dvornik.figure(
            dataclasses.replace(result, training=f"with {backbone} on {trained_on}")
        )

    assert quoted("sur", DOMAINS) == "53.4 ± 1.0"
    assert quoted("sur", ["ilsvrc", *(f"{name}_film" for name in DOMAINS[1:])]) == "52.2 ± 0.8"
    assert quoted("ncc_single", ["ilsvrc"], backbone="conv4") == "63.1 ± 0.8 ‡¶"
    assert quoted("ncc", ["union"], "md:mnist") == "84.8 ± 0.6 ¶"
    assert quoted("sur", DOMAINS, "md:omniglot:valid") == quoted("sur", DOMAINS, "omniglot") == ""
    layers = [f"cls@{layer}" for layer in range(7, 13)]
    assert quoted("sur", layers, "mini_imagenet:test", 5, 5, "resnet12") == "79.25 ± 0.41"
    assert quoted("ncc", layers[-1:], "mini_imagenet:test", 5, 1, "resnet12") == "60.09 ± 0.61"


def test_colours_change_as_in_the_standard_librarys_hsv():
    image = np.random.default_rng(0).uniform(40, 215, (5, 5, 3))
    image[0, 0], image[0, 1] = 128, (200, 10, 30)

    def in_hsv(pixels, change):
        return np.apply_along_axis(
            lambda rgb: colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*rgb))), 2, pixels
        )

    expected = in_hsv(image + 0.1, lambda h, s, v: (h, min(1.2 * s, 1), v))
    expected = 0.8 * expected + 0.2 * expected.mean((0, 1))
    expected = in_hsv(expected, lambda h, s, v: ((h - 0.03) % 1, s, v))
    ours = augmentation.recolour(jax.numpy.asarray(image[None]), 0.1, 1.2, 0.8, -0.03)
    np.testing.assert_allclose(ours[0], expected, atol=1e-2)


def test_a_banks_images_are_shifted_by_up_to_eight_pixels_and_never_flipped():
    images = np.zeros((300, 84, 84, 3), np.float32)
    images[:, 30, 20] = 255
    moved = jax.jit(augmentation.distort)(jax.random.key(0), images)[..., 0].reshape(300, -1)
    rows, columns = np.divmod(np.asarray(moved.argmax(1)), 84)
    assert (set(rows), set(columns)) == (set(range(22, 39)), set(range(12, 29)))
