"""Reads what tensorflow-datasets has prepared as ArrayRecord files, without TensorFlow."""

import os
import re
import threading
from pathlib import Path
from typing import Any

from jfsl.data.dataset import Dataset
from jfsl.data.examples import Container, Member
from jfsl.data.readers.levels import split_in_path
from jfsl.errors import InputError, unknown
from jfsl.runtime.hashing import digest
from jfsl.storage.memo import remembered
from jfsl.storage.paths import as_path, file_stamp, listed

PREFIX = "tfds:"
_DEFAULT_SPLITS = {"omniglot": "train+test"}  # Its other two splits repeat these.


def open_tfds(source: str, data_dir: str) -> Dataset:
    """Opens `tfds:NAME[/CONFIG][:VERSION][@SPLIT+SPLIT]`, pooling all splits if none is named."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"{source} needs a package: pip install 'jfsl[tfds]'") from error
    name, _, chosen = source.removeprefix(PREFIX).partition("@")
    default = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    folder = _prepared(name, as_path(data_dir or default))
    # Looking a name up could fetch an index of datasets. Opening its folder cannot.
    builder = tfds.builder_from_directory(str(folder))
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(f"{folder} cannot be read at random. {_how_to_prepare(name)}")
    image = _feature(builder.info, tfds.features.Image, 0, source)
    label = _feature(builder.info, tfds.features.ClassLabel, 1, source)
    decoders = {
        key: tfds.decode.SkipDecoding()  # Their decoder garbles CMYK and palette images.
        for key, feature in builder.info.features.items()
        if isinstance(feature, tfds.features.Image)
    }
    stamps = [file_stamp(folder / file) for file in listed(folder)]
    stamp = "" if "" in stamps else digest(stamps).hex()

    classes: dict[str, dict[str, Member]] = {}
    unlabelled = 0
    chosen = chosen or _DEFAULT_SPLITS.get(name, "")
    for split in sorted(set(chosen.split("+") if chosen else builder.info.splits)):
        if split not in builder.info.splits:
            raise unknown(f"split of {name}", split, builder.info.splits)
        records = builder.as_data_source(split, decoders=decoders)
        container, numbers = _index(records, f"{folder.absolute()}@{split}", stamp, image, label)
        unlabelled += numbers.count(-1)
        for row, number in enumerate(numbers):
            if number >= 0:
                members = classes.setdefault(builder.info.features[label].int2str(number), {})
                members[f"{split}/{row}"] = Member(container, row)
    remark = f"{unlabelled:,} images have no label and are not used" if unlabelled else ""
    return Dataset(source, dict(sorted(classes.items())), layout=remark, split_of=split_in_path)


def _index(records: Any, name: str, stamp: str, image: str, label: str) -> tuple[Container, Any]:
    lock = threading.Lock()  # A source opens its readers lazily, without one.

    def read(row: int) -> bytes:
        with lock:
            return bytes(records[row][image])

    def labels() -> list[int]:
        pages = (range(len(records))[start : start + 256] for start in range(0, len(records), 256))
        return [int(record[label]) for page in pages for record in records.__getitems__(list(page))]

    return Container(name, stamp, read), remembered(labels, name, stamp, label)


def _prepared(name: str, data_dir: Path) -> Path:
    name, _, version = name.partition(":")
    patterns = (f"{config}{version or '*'}/dataset_info.json" for config in ("", "*/"))
    found = [file.parent for pattern in patterns for file in (data_dir / name).glob(pattern)]
    found = [folder for folder in found if re.fullmatch(r"\d+\.\d+\.\d+", folder.name)]
    if not found:
        raise InputError(f"tfds:{name} is not prepared in {data_dir}. {_how_to_prepare(name)}")
    if len(configs := sorted({folder.parent.name for folder in found})) > 1:
        raise InputError(f"tfds:{name} has the configs {', '.join(configs)}. Use {name}/CONFIG.")
    return max(found, key=lambda folder: tuple(map(int, folder.name.split("."))))


def _how_to_prepare(name: str) -> str:
    return f"Prepare it with: tfds build {name} --file_format=array_record --data_dir=DATA_DIR"


def _feature(info: Any, kind: type, place: int, source: str) -> str:
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    preferred = [(info.supervised_keys or (None, None))[place], ("image", "label")[place]]
    key = next((key for key in preferred if key in keys), keys[0] if len(keys) == 1 else None)
    if key is None:
        raise InputError(f"{source} must have one {kind.__name__} feature, but has {keys}.")
    return str(key)
