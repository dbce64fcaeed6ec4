"""jfsl data: lists the named datasets, and gathers datasets, splits and weights in one folder."""

import functools
from collections.abc import Sequence
from pathlib import Path

from jfsl.config import Options, load_config, parse, parse_overrides
from jfsl.data.benchmarks import downloads, named, splits
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.sources import open_dataset
from jfsl.errors import InputError, all_of, unknown
from jfsl.experiment.sweeps import image_extractors
from jfsl.models.specs import BuiltIn
from jfsl.models.text import TOKENIZER
from jfsl.report.terminal import print_table
from jfsl.storage.files import copy_file
from jfsl.training.plan import ported_start


def run(
    names: Sequence[str],
    data_dir: str,
    config: str | None,
    mirror: str,
    overrides: Sequence[str],
) -> None:
    names = [name for given in names for name in given.split(",")]
    for name in names:
        if named.parse(name).name not in DATASETS:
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
        for options in parse(whole):
            for source in (*options.datasets, *options.train.test_on):
                task = functools.partial(_dataset, source, options.data_dir, mirror)
                tasks[source, options.data_dir] = task
            if not all(source.endswith(".npz") for source in options.datasets):
                folder = named.weights_folder(options.data_dir)
                for spec in _needed_weights(options):
                    tasks[spec.source, str(folder)] = functools.partial(_weights, spec, folder)
    all_of(tasks.values())


def _needed_weights(options: Options) -> list[BuiltIn]:
    ported = [ported_start(options.train, options.data_dir)]
    chosen = ported if options.trains else image_extractors(options)
    return [spec for spec in chosen if isinstance(spec, BuiltIn)]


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
    (name, _, prepared), root = named.parse(source), named.data_folder(data_dir)
    if name in DATASETS:
        entry, folder = DATASETS[name], root / name
        if entry.downloads and not named.is_present(name, root):
            print(f"Downloading {name} ({entry.gigabytes:g} GB) into {folder}", flush=True)
            downloads.install(entry.downloads, folder, functools.partial(named.read, name), mirror)
        if named.is_present(name, root):
            splits.split_files(name, root, mirror, duplicates=prepared)
    print(open_dataset(source, str(root) if name in DATASETS else data_dir).describe())


def _weights(spec: BuiltIn, folder: Path) -> None:
    spec.check_available()
    spec.load()  # This downloads the weights, and checks every tensor.
    tokenizer = spec.tokenizer() if spec.whole.text_tower else None
    if not (file := spec.file()):
        return print(f"{spec.name}: in the cache of the Hugging Face hub")
    # Weights that the config gives by their path are the user's to move.
    if not spec.location:
        original, file = file, folder / f"{spec.name}{file.suffix}"
        copy_file(original, file)
        if tokenizer:
            copy_file(tokenizer, folder / f"{spec.name}.{TOKENIZER}")
    print(f"{spec.name}: {file}")
