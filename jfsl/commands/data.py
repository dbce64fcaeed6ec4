"""jfsl data: lists the named datasets, and gathers datasets, splits and weights in one folder."""

import functools
from collections.abc import Sequence
from pathlib import Path

from jfsl import storage
from jfsl.config import load_config, parse_overrides, sweeps_of
from jfsl.data import downloads, named, splits
from jfsl.data.catalogue import DATASETS
from jfsl.data.sources import open_dataset
from jfsl.errors import InputError, all_of, unknown
from jfsl.models import extractors
from jfsl.models.extractors import with_weights_from
from jfsl.planning import image_extractors, weights_folder
from jfsl.report.terminal import print_table


def run(
    names: Sequence[str],
    data_dir: str,
    config: str | None,
    mirror: str,
    overrides: Sequence[str],
) -> None:
    names = [name for given in names for name in given.split(",")]
    for name in names:
        if name.partition(":")[0] not in DATASETS:
            raise unknown("dataset", name, DATASETS)
    fields = parse_overrides(overrides)
    if fields and not config:
        raise InputError("--config.FIELD needs a --config.")
    if not (names or config):
        return _print_list(named.data_folder(data_dir))
    tasks = {
        (name, data_dir): functools.partial(_dataset, name, data_dir, mirror) for name in names
    }
    if config:
        whole = load_config(config, [*fields, *[("data_dir", data_dir)] * bool(data_dir)])
        for sweep in sweeps_of(whole):
            for source in map(str, (*sweep.datasets, *sweep.train.test_on)):
                task = functools.partial(_dataset, source, sweep.data_dir, mirror)
                tasks[source, sweep.data_dir] = task
            if not all(str(source).endswith(".npz") for source in sweep.datasets):
                folder = weights_folder(sweep)
                ported = with_weights_from(folder, ["resnet18"] * (sweep.train.init == "resnet18"))
                for choice in ported if sweep.train.method else image_extractors(sweep):
                    tasks[repr(choice), str(folder)] = functools.partial(_weights, choice, folder)
    all_of(tasks.values())


def _print_list(data_dir: Path) -> None:
    def state(name: str) -> str:
        entry = DATASETS[name]
        if named.is_present(name, data_dir):
            return "present"
        return f"{entry.gigabytes:g} GB to download" if entry.downloads else "fetch by hand"

    print(f"Datasets in {data_dir}")
    rows = ((name, state(name), f"{e.classes:,}", f"{e.images:,}") for name, e in DATASETS.items())
    print_table(("name", "state", "classes", "images"), rows, words=2)
    print("jfsl data NAME downloads one, or says how to fetch it.")


def _dataset(source: str, data_dir: str, mirror: str) -> None:
    name, root = source.partition(":")[0], named.data_folder(data_dir)
    if name in DATASETS:
        entry, folder = DATASETS[name], root / name
        if entry.downloads and not named.is_present(name, root):
            print(f"Downloading {name} ({entry.gigabytes:g} GB) into {folder}", flush=True)
            downloads.install(entry.downloads, folder, functools.partial(named.read, name), mirror)
        if named.is_present(name, root):
            splits.split_files(name, root, mirror)
    print(open_dataset(source, str(root) if name in DATASETS else data_dir).describe())


def _weights(choice: object, folder: Path) -> None:
    name = extractors.extractor_name(choice)
    if name not in extractors.PRETRAINED:
        return
    extractors.check_available([choice])
    extractors.load_extractor(choice)  # This downloads the weights, and checks every tensor.
    file = extractors.weights_file(choice)
    assert file
    # Weights that the config gives by their path are the user's to move.
    if choice == name:
        original, file = file, folder / f"{name}{file.suffix}"
        storage.copy_file(original, file)
    print(f"{name}: {file}")
