"""Named datasets: synthetic copies of each publisher's layout, and real files where we can."""

import gzip
import io
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from conftest import accuracies, make_folder, picture, tarred

import jfsl
from jfsl.data import examples
from jfsl.data.benchmarks import splits
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.sources import open_dataset

CELLS = [(label, number) for label in range(3) for number in range(6)]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def pixels(label, number, side=32):
    return np.asarray(picture(label, number, (side, side)))


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    examples.images.decode(array).save(path, "PNG")  # Lossless, whatever the name.


def folders(inner, name=str):
    def write(root):
        for c, n in CELLS:
            save(root / inner / name(c) / f"{n}.jpg", pixels(c, n))

    return write


def aircraft(root):
    root /= "fgvc-aircraft-2013b/data"
    for c, n in CELLS:
        save(root / f"images/{c}{n}.jpg", np.pad(pixels(c, n), ((0, 20), (0, 0), (0, 0))))
        with (root / f"images_variant_{'test' if n > 3 else 'trainval'}.txt").open("a") as file:
            file.write(f"{c}{n} F/A {c}\r\n")


def flowers(root):
    for index, cell in enumerate(CELLS, 1):
        save(root / f"jpg/image_{index:05}.jpg", pixels(*cell))
    scipy.io.savemat(root / "imagelabels.mat", {"labels": np.uint8([c + 1 for c, _ in CELLS])})


def coco_json(cells, name, **annotation):
    return json.dumps(
        {
            "images": [
                {"id": 10 * c + n, "file_name": f"{name}{c}{n}.jpg", "width": 50, "height": 32}
                for c, n in cells
            ],
            "annotations": [
                {"id": n, "image_id": 10 * c + n, "category_id": c, **annotation} for c, n in cells
            ],
            "categories": [{"id": c, "name": "same" if name else f"c{c}"} for c in range(3)],
        }
    )


def fungi(root):
    for c, n in CELLS:
        save(root / f"images/{c}{n}.jpg", pixels(c, n))
    (root / "train.json").write_text(coco_json(CELLS[:15], "images/"))
    (root / "val.json").write_text(coco_json(CELLS[15:], "images/"))


def mscoco(root):
    for c, n in CELLS:
        save(root / f"train2017/{c}{n}.jpg", np.pad(pixels(c, n), ((0, 0), (10, 8), (0, 0))))
    (root / "annotations").mkdir()
    # Enlarged, this box spans 10.4 to 41.6 across, and more than the image downwards.
    text = coco_json(CELLS, "", bbox=[13, 0, 26, 32])
    (root / "annotations/instances_train2017.json").write_text(text)


def quickdraw(root):
    for c in range(3):
        np.save(root / f"class {c}.npy", [pixels(c, n, 28)[..., 0].ravel() for n in range(6)])


def mnist(root):
    for part, cells in (("t10k", CELLS[:5]), ("train", CELLS[5:])):
        rows = b"".join(pixels(*cell, 28)[..., 0].tobytes() for cell in cells)
        (root / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + rows))
        labels = bytes(8) + bytes(c for c, _ in cells)
        (root / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def cifar(inner, meta, batches, kind):
    def write(root):
        (root / inner).mkdir()
        (root / inner / meta).write_bytes(pickle.dumps({f"{kind}_names": list("abc")}, 2))
        for index, name in enumerate(batches):
            cells = CELLS[index :: len(batches)]
            batch = {"data": np.stack([pixels(*cell).transpose(2, 0, 1).ravel() for cell in cells])}
            batch[f"{kind}s"] = [c for c, _ in cells]
            batch["coarse_labels"] = [(1, 8, 0)[c] for c, _ in cells]
            (root / inner / name).write_bytes(pickle.dumps(batch, 2))

    return write


def ilsvrc(root):
    def png(c, n):
        examples.images.decode(pixels(c, n)).save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()

    inner = ({f"n{c}_{7 * n}.JPEG": png(c, n) for n in range(6)} for c in range(3))
    archive = tarred({f"n{c}.tar": tarred(files) for c, files in enumerate(inner)})
    (root / "ILSVRC2012_img_train.tar").write_bytes(archive)


def mini_imagenet(root, numbers=range(6)):
    for c, part in enumerate(("train", "val", "test")):
        rows = "".join(f"n{c}{n + 1:08}.jpg,n{c}\n" for n in numbers)
        (root / f"{part}.csv").write_text(f"filename,label\n{rows}")
    for c, n in CELLS if len(numbers) == 6 else ():
        save(root / f"images/n{c}{n + 1:08}.jpg", pixels(c, n))


BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
LAYOUTS = {
    **{f.__name__: f for f in (aircraft, flowers, fungi, mscoco, quickdraw, mnist, ilsvrc)},
    **dict.fromkeys(
        ("fc100", "cifar100"), cifar("cifar-100-python", "meta", ("train", "test"), "fine_label")
    ),
    "cifar10": cifar("cifar-10-batches-py", "batches.meta", BATCHES, "label"),
    "mini_imagenet": mini_imagenet,
    "omniglot": folders("images_background", lambda c: f"alphabet{c // 2}/character{c % 2}"),
    "texture": folders("dtd/images"),
    "traffic": folders("GTSRB/Final_Training/Images"),
    "cub": folders("CUB_200_2011/images"),
}


def write(name, data_dir):
    (data_dir / name).mkdir(parents=True)
    LAYOUTS[name](data_dir / name)
    return str(data_dir)


def decoded(example):
    return np.asarray(examples.decode(example, examples.load(example), None))


@pytest.mark.parametrize("name", DATASETS)
def test_a_publishers_layout_and_class_folders_give_the_right_images(name, tmp_path):
    def expected(*cell):
        grey = name in ("mnist", "quickdraw")
        return pixels(*cell, 28)[..., [0, 0, 0]] if grey else pixels(*cell)

    dataset = open_dataset(name, write(name, tmp_path))
    found = [{decoded(e).tobytes() for e in own.values()} for own in dataset.classes.values()]
    assert found == [{expected(c, n).tobytes() for n in range(6)} for c in range(3)]
    assert "a whole copy has" in dataset.describe()
    make_folder(tmp_path / "plain" / name)
    assert list(open_dataset(name, str(tmp_path / "plain")).sizes) == [6] * 4


@pytest.mark.slow
def test_the_papers_config_runs_its_eight_protocols(tmp_path, sweep, embedded):
    for name in DATASETS:
        write(name, tmp_path)
    fields = {"datasets": None, "config": "library_40way:paper", "data_dir": tmp_path}
    rows = sweep("", **fields, episodes__shots="1,2", episodes__queries=4, methods="ncc")
    assert len({row["dataset"] for row in rows}) == 8
    assert min(float(row["accuracy"]) for row in rows) > 70
    whole = jfsl.View(16, None)(examples.images.decode(pixels(0, 0, 28)[..., 0]))
    assert ("own:small", whole.tobytes()) in embedded
    rows = sweep("fungi", data_dir=tmp_path, episodes__shots="1,5", episodes__queries=15)
    assert [row["queries"] for row in rows] == ["5", "1"]


def test_real_files_in_mnists_format(tmp_path):
    if not FASHION.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    (tmp_path / "mnist").symlink_to(FASHION)
    dataset = open_dataset("mnist", str(tmp_path))
    assert list(dataset.sizes) == [7000] * 10 and not dataset.layout
    trousers = np.mean([decoded(e) for e in list(dataset.classes["1"].values())[:50]], (0, 3))
    assert trousers[20, 11] > 3 * max(trousers[20, 14], trousers[20, 4])


def test_mini_imagenet_takes_ilsvrcs_files_by_rank(tmp_path):
    (tmp_path / "mini_imagenet").mkdir()
    mini_imagenet(tmp_path / "mini_imagenet", numbers=[1, 2])
    dataset = open_dataset("mini_imagenet:test", write("ilsvrc", tmp_path))
    assert [example.place[0] for example in dataset.examples] == ["n2_7.JPEG", "n2_14.JPEG"]


def test_a_class_in_two_splits_is_refused_by_name(tmp_path):
    write("mini_imagenet", tmp_path)
    with (tmp_path / "mini_imagenet/train.csv").open("a") as file:
        file.write("n200000001.jpg,n2\n")
    with pytest.raises(jfsl.InputError, match="n2 in both its train and test splits"):
        open_dataset("mini_imagenet:test", str(tmp_path))


def test_fc100_is_split_by_coarse_label(tmp_path):
    write("fc100", tmp_path)
    found = [list(open_dataset(f"fc100:{s}", str(tmp_path)).classes) for s in splits.SPLITS]
    assert found == [["a"], ["b"], ["c"]]


def test_the_published_splits_have_their_published_sizes(reference, real_images, tmp_path):
    sizes = {
        "omniglot": [883, 81, 659],
        "ilsvrc": [712, 158, 130],
        "mini_imagenet": [64, 16, 20],
        "fungi": [994, 200, 200],
        "flowers": [71, 15, 16],
    }
    for name, downloads in splits.FILES.items():
        files = [next((reference / "spec/splits").rglob(file.name)) for file in downloads]
        published = splits.read_splits(name, files)
        everything = [label for own in published.values() for label in own]
        found = [
            len(own and splits.classes_in(published, s, everything, name))
            for s, own in published.items()
        ]
        assert found == sizes.get(name, found)
        assert sum(found) == (1623 if name == "omniglot" else DATASETS[name].classes)


def test_a_damaged_copy_or_a_pickle_with_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in ("cifar100", "aircraft"):
        write(name, tmp_path)
    (tmp_path / "cifar100/cifar-100-python/test").write_bytes(pickle.dumps(Payload()))
    next(tmp_path.rglob("*trainval.txt")).unlink()
    for name, cause in (("cifar100", r"would run \w+\.mkdir"), ("aircraft", "trainval.txt")):
        with pytest.raises(jfsl.InputError, match=f"not a whole copy of {name}.*{cause}"):
            open_dataset(name, str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_tfds_records_give_the_results_of_the_same_files(photos, tmp_path, sweep):
    tfds = pytest.importorskip("tensorflow_datasets")
    records = pytest.importorskip("array_record.python.array_record_module")
    picture(0, 0).convert("P").save(photos / "ant/0.png")
    names = sorted(folder.name for folder in photos.iterdir())
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=names)}
    )
    folder = tmp_path / "data/toy/1.0.0"
    folder.mkdir(parents=True)
    for split, pattern in (("test", "*/[01].png"), ("train", "*/[2-5].png")):
        path = folder / f"toy-{split}.array_record-00000-of-00001"
        writer = records.ArrayRecordWriter(str(path), "group_size:1")
        for file in sorted(photos.glob(pattern), key=lambda file: file.name):
            writer.write(
                features.serialize_example({"image": file.read_bytes(), "label": file.parent.name})
            )
        writer.close()
    infos = [tfds.core.SplitInfo(s, [n], num_bytes=0) for s, n in (("test", 8), ("train", 16))]
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=infos, check_data=False
    )

    assert list(open_dataset("tfds:toy@train", str(tmp_path / "data")).sizes) == [4] * 4
    dataset = open_dataset("tfds:toy", str(tmp_path / "data"))
    for label, members in dataset.classes.items():
        for number, example in enumerate(members.values()):
            save(tmp_path / "same" / label / f"{number}.png", decoded(example))
        own = {decoded(example).tobytes() for example in members.values()}
        assert own == {decoded(file).tobytes() for file in (photos / label).iterdir()}
    from_records = sweep("tfds:toy", data_dir=tmp_path / "data")
    assert accuracies(from_records) == accuracies(sweep(tmp_path / "same"))
    shutil.rmtree(folder)
    assert "tfds build toy" in sweep("tfds:toy", fails=True, data_dir=tmp_path / "data")


def test_meta_dataset_prepares_each_dataset_in_its_own_way(tmp_path):
    for name in ("omniglot", "aircraft", "mnist", "cifar100", "texture"):
        write(name, tmp_path)
    boxes = "".join(f"{c}{n} 1 2 30 20\n" for c, n in CELLS)
    (tmp_path / "aircraft/fgvc-aircraft-2013b/data/images_box.txt").write_text(boxes)
    enlarged = picture(0, 1, (32, 32)).resize((84, 84), examples.Image.Resampling.LANCZOS)
    for name, count, first in (
        ("omniglot", 18, 255 - pixels(0, 0)),
        ("aircraft", 18, pixels(0, 0)[2:20, 1:30]),
        ("cifar100", 9, enlarged),
        ("texture", 18, pixels(0, 0)),
    ):
        prepared = open_dataset(f"md:{name}", str(tmp_path)).examples
        assert len(prepared) == count
        np.testing.assert_array_equal(decoded(prepared[0]), first)
    assert open_dataset("md:mnist", str(tmp_path)).sizes.sum() == 5
    both = [open_dataset(name, str(tmp_path)).examples[0] for name in ("omniglot", "md:omniglot")]
    assert np.ptp(jfsl.extract(both, "own:small")["own:small"], axis=0).max() > 0.1
    make_folder(tmp_path / "cifar10")
    for source, cause in (("md:cifar10", "publisher's own files"), ("md:fc100", "part of Meta")):
        with pytest.raises(jfsl.InputError, match=cause):
            open_dataset(source, str(tmp_path))


def test_meta_datasets_imagenet_has_its_hierarchy_and_no_duplicates(reference, tmp_path):
    published, own = reference / "spec/splits/meta-dataset", tmp_path / "splits/ilsvrc"
    own.mkdir(parents=True)
    for file in (*published.glob("*_duplicates.txt"), *published.glob("*/ilsvrc_2012_dataset_*")):
        shutil.copy(file, own)
    listed = set(
        re.findall(r"(?m)^n\d+/(n\d+_\d+.JPEG)", "\n".join(map(Path.read_text, own.glob("*.txt"))))
    )
    classes = splits.read_splits("ilsvrc", [*own.glob("*.json")])["train"]
    files = [*(f"{name}_0.JPEG" for name in classes), *listed]
    (tmp_path / "ilsvrc").mkdir()
    (tmp_path / "ilsvrc/ILSVRC2012_img_train.tar").write_bytes(tarred(dict.fromkeys(files, b"x")))
    plain, prepared = (open_dataset(p + "ilsvrc:train", str(tmp_path)) for p in ("", "md:"))
    assert len(listed) == 403 and plain.sizes.sum() > prepared.sizes.sum() == 712
    assert max(map(len, prepared.nodes)) == 712
