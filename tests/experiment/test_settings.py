"""Methods' settings from a config, the search among them, and scikit-learn's classifiers."""

import numpy as np
import pytest
from conftest import clusters, make_folder, read_csv, training_arguments
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import jfsl
from jfsl import main
from jfsl.learners import overrides
from jfsl.models import runs


@pytest.fixture
def stored(tmp_path):
    def write(name, first=0, **options):
        features, labels = clusters(**options)
        np.savez(tmp_path / f"{name}.npz", labels=[f"c{n + first}" for n in labels], **features)
        return tmp_path / f"{name}.npz"

    return write


def test_commas_part_values_as_well_as_settings():
    parsed = overrides.parse(
        ["tim.lr=1e-4", "1e-3", "tim.form = adm", "a.b:C.kernel=rbf, a.b:C.p=True"]
    )
    assert parsed == {
        "tim": [{"lr": 1e-4, "form": "adm"}, {"lr": 1e-3, "form": "adm"}],
        "a.b:C": [{"kernel": "rbf", "p": True}],
    }


@pytest.mark.slow
def test_settings_reach_both_forms_of_a_learner():
    def accuracies(method, episodes, **settings):
        return jfsl.evaluate(
            *clusters(), method, 4, 2, episodes=episodes, settings=settings
        ).accuracies.tolist()

    for episodes in (2, 60):  # Only the second repays a Gram matrix.
        assert accuracies("sur", episodes, lr_times_ways=0) == accuracies("ncc", episodes)
    assert accuracies("sur", 60) != accuracies("ncc", 60)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"settings": "sur.step=3"}, "Did you mean 'steps'"),
        ({"settings": "surr.steps=3"}, "Did you mean 'sur'"),
        ({"settings": "sur.steps=2.5"}, "takes a whole number"),
        ({"settings": "sur.scale=-1"}, "0 or more"),
        ({"settings": "sur.scale=0"}, "more than 0"),
        ({"settings": "sur.steps=1,sur.steps=2"}, "must not be done on the test"),
        ({"settings": "steps=3"}, "METHOD.NAME=VALUE"),
        ({"settings": "tim.form=easy", "methods": "tim"}, "Did you mean 'easyfsl'"),
        ({"settings": "nearest_mean.a=1", "methods": "nearest_mean"}, "has no settings"),
        ({"settings": "sur.steps=1,2"}, "must not be done on the test"),
        ({"settings": "sur.steps=1,2", "search__share": 0.3}, "Raise search.share"),
    ],
)
def test_bad_settings_are_refused_before_any_work(photos, sweep, embedded, fields, cause):
    assert cause in sweep(photos, fails=True, **{"methods": "sur"} | fields) and not embedded


@pytest.mark.large
def test_a_search_goes_by_the_validation_classes_alone(stored, sweep):
    tested, other = stored("tested"), stored("other", 8, seed=1)
    fields = {"methods": "finetune,ncc", "settings": "finetune.lr=30,1e-4", "search__count": 30}
    searched, plain = sweep(tested, search__on=other, **fields)
    trials = read_csv(sweep.workdir / "trials.csv")
    assert [(t["dataset"], t["chosen"]) for t in trials] == [("other", "False"), ("other", "True")]
    assert (searched["settings"], searched["searched_on"], plain["searched_on"]) == (
        "lr=0.0001",
        "other",
        "",
    )
    assert "searched on" in (sweep.workdir / "report.tex").read_text()
    assert searched["accuracy"] == sweep(tested, methods="finetune")[0]["accuracy"]
    narrow = stored("narrow", 8, widths=(24,))
    assert "other blocks" in sweep(tested, search__on=narrow, fails=True, **fields)
    for leaking in (tested, stored("copy")):
        assert "would overstate" in sweep(tested, search__on=leaking, fails=True, **fields)
    assert {r["subset"] for r in sweep(tested, search__share=0.5, **fields)} == {"search.share=0.5"}


@pytest.mark.large
def test_a_trained_methods_settings_are_searched_and_kept_in_its_run(tmp_path, sweep):
    folder, run = make_folder(tmp_path / "many", "abcdefghijkl"), tmp_path / "run"
    command = training_arguments(
        folder, run, "train_omniglot:maml", settings="maml.inner_lr=1e-9,0.1", train__steps=4
    )
    assert main.main(command) == 0
    (row,) = read_csv(run / "results.csv")
    assert row["settings"] == "inner_lr=0.1" and "validation classes" in row["searched_on"]
    assert runs.load(str(run / "inner_lr_1e-09")).recipe.inner_lr == 1e-9
    fields = {
        "methods": "maml",
        "extractors": row["extractors"] + "=own:Trainable",
        "held_out": row["extractors"],
    }
    (slow,) = sweep(folder, settings="maml.inner_lr=1e-9", episodes__queries=2, **fields)
    assert float(slow["accuracy"]) < float(row["accuracy"]) - 10


def test_a_mistyped_setting_is_refused_before_training(tmp_path, capsys):
    folder = make_folder(tmp_path / "many", "abcdefghijkl")
    for typo, meant in (("sur.step=1", "steps"), ("protonet.lrr=1", "lr")):
        assert (
            main.main(training_arguments(folder, tmp_path / "run", settings=typo, methods="sur"))
            == 1
        )
        assert (
            f"Did you mean '{meant}'" in capsys.readouterr().err and not (tmp_path / "run").exists()
        )


@pytest.mark.parametrize("classifier", [KNeighborsClassifier(1), SVC(C=3)], ids=["knn", "svc"])
def test_a_classifier_of_scikit_learn_gets_the_same_episodes(classifier, tmp_path):
    features, labels = clusters(widths=(24,))
    result, x = jfsl.evaluate(features, labels, classifier, 4, 3, episodes=5), features["block0"]
    drawn = result.setting.sample(np.full(8, 20), 0, range(5))
    expected = [
        100 * classifier.fit(x[support], own).score(x[queries], answers)
        for support, own, _, queries, answers, *_ in zip(*drawn, strict=True)
    ]
    assert result.accuracies == pytest.approx(expected)


@pytest.mark.large
def test_scikit_learns_settings_tell_records_apart_and_its_seed_is_the_episodes(stored, sweep):
    name, file = "sklearn.neighbors:KNeighborsClassifier", stored("data")
    (one,) = sweep(file, methods=name, settings=f"{name}.n_neighbors=1", episodes__shots=2)
    (six,) = sweep(
        file,
        methods=name,
        settings=f"{name}.n_neighbors=6",
        episodes__shots=2,
        workdir=sweep.workdir,
    )
    assert float(one["accuracy"]) > 60 and float(six["accuracy"]) == pytest.approx(
        100 / 3, abs=0.01
    )
    assert "n_neighbors" in sweep(file, methods=name, fails=True)
    first, again = (jfsl.evaluate(*clusters(), RandomForestClassifier(3), episodes=4) for _ in "ab")
    assert first.accuracies.tolist() == again.accuracies.tolist()
    features, labels = clusters(widths=(24,))
    fitted = jfsl.FewShotClassifier(method=SVC()).fit(features["block0"][::2], labels[::2])
    expected = SVC().fit(features["block0"][::2], labels[::2]).predict(features["block0"])
    assert fitted.predict(features["block0"]).tolist() == expected.tolist()
