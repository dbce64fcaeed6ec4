"""Scientific images, awkward trees and tables of labels."""

import collections
import importlib.util
import io
import pickle
import struct
import tarfile

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from conftest import make_folder, picture
from PIL import Image

import jfsl
from jfsl import FewShotClassifier, cli
from jfsl.data import images
from jfsl.data.sources import image_sources, open_dataset
from jfsl.learners.settings import HeadParams, read_settings
from jfsl.models.porting.torch_files import read_state_dict

RGB = np.asarray(picture(0, 0, (96, 64)), float)
RGB = np.rint((RGB - RGB.min()) * 255 / np.ptp(RGB)).astype(np.uint8)
GREY = RGB[..., :1].repeat(3, 2)
GREY = np.rint((GREY - GREY.min()) * (255 / np.ptp(GREY))).astype(np.uint8)


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep(pixels, white, offset=0):
    return np.rint(pixels * (white / 255) + offset).astype(np.uint16)


FILES = {
    "12 bits": (tiff(deep(GREY[..., 0], 4095)), GREY),
    "10 bits in colour, LZW": (tiff(deep(RGB, 1023), compression="lzw"), RGB),
    "8 bits in 16": (tiff(deep(RGB, 255)), RGB),
    "a narrow range": (tiff(deep(GREY[..., 0], 900, 30_000)), GREY),
    "12 bits in a PNG": (imagecodecs.png_encode(deep(RGB, 4095)), RGB),
    "signed": (tiff(GREY[..., 0].astype(np.int16) * 8 - 1024), GREY),
    "float colour": (tiff(RGB / 255, photometric="rgb"), RGB),
    "planes": (
        tiff(RGB.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        RGB,
    ),
    "pages": (tiff(RGB.transpose(2, 0, 1), photometric="minisblack"), RGB),
    "infrared": (tiff(np.dstack([RGB, GREY[..., 0]]), photometric="rgb", extrasamples=[0]), RGB),
    "turned": (tiff(np.rot90(deep(RGB, 4095)), extratags=[(274, "H", 1, 6)]), RGB),
    "white drawing": (saved(np.dstack([np.full_like(RGB, 255), GREY[..., 0]]), "PNG"), GREY),
    "large metadata": (saved(RGB, "PNG", icc_profile=bytes(2_000_000)), RGB),
    "empty EXIF": (saved(RGB, "PNG", exif=b"Exif" + bytes(10)), RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_decodes_to_its_picture(name):
    data, shown = FILES[name]
    images.check(data)
    assert np.abs(np.asarray(images.decode(data), int) - shown).mean() < 1.5


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("trailer", [b"", b"ftypmp42" + np.random.default_rng(0).bytes(5000)])
def test_a_jpeg_needs_all_rows_but_no_end_marker(progressive, trailer):
    data = saved(RGB, "JPEG", quality=95, progressive=progressive)
    assert images.decode(data[:-2] + trailer).tobytes() == images.decode(data).tobytes()
    with pytest.raises(images.UnreadableImage):
        images.decode(data[: len(data) * 3 // 4])


def test_what_cannot_be_shown_is_refused_with_its_cause(tmp_path):
    picture(0, 0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as closed:
        pass
    bands = tiff(np.zeros((8, 8, 13), np.uint16), photometric="minisblack", planarconfig="contig")
    stack = tiff(np.zeros((9, 8, 8), np.uint8), photometric="minisblack")
    for source, cause in (
        (bands, "13 bands of uint16"),
        (stack, "9 pages"),
        (closed, "was closed"),
    ):
        with pytest.raises(images.UnreadableImage, match=cause):
            images.decode(source)
    with pytest.raises(jfsl.InputError, match="channels first"):
        image_sources(RGB.transpose(2, 0, 1))


@pytest.fixture(scope="module")
def cases(reference):
    spec = importlib.util.spec_from_file_location("cases", reference / "cases/inputs.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.CASES


@pytest.mark.parametrize(
    ("name", "error"),
    [
        *[(name, 0.5) for name in ("declared_twelve_bits", "near_infrared_as_alpha")],
        *[
            (name, 3)
            for name in ("multiband_tiff", "png_with_large_metadata", "few_bits_in_sixteen")
        ],
        *[(name, 20) for name in ("wide_gamut", "phone_panorama", "sloppy_exif")],
    ],
)
def test_the_reference_cases_match_their_clean_twins(cases, tmp_path, name, error):
    cases[name](tmp_path)
    bad, clean = (
        images.decode(image_sources(tmp_path / f)[0].read_bytes()) for f in ("bad", "clean")
    )
    assert np.abs(np.asarray(bad, int) - np.asarray(clean)).mean() < error
    assert np.abs(np.asarray(bad).mean((0, 1)) - np.asarray(clean).mean((0, 1))).max() < 4


def counts(source):
    return {name: len(members) for name, members in open_dataset(str(source)).classes.items()}


@pytest.mark.parametrize(
    ("paths", "pattern", "expected"),
    [
        (["Training Data/a", "Training Data/b", "Testing Data/a"], "", {"a": 2, "b": 1}),
        (["x/character01", "x/character02", "y/character01", "y/character02"], "", 4),
        (["train/a", "train/b", "test/c", "test/d"], "", 4),
        (["valid", "invalid"], "", 2),
        (["a/p1", "a/p2", "b/p3"], "{class}", {"a": 2, "b": 1}),
        (["mon/a", "mon/b", "tue/a", "tue/b"], "*/{class}", {"a": 2, "b": 2}),
        (["a", "b", "c"], "[ab]/*.PNG", {"a": 1, "b": 1}),
        (["mon/a", "mon/b", "tue/a", "tue/b"], "", "same names"),
        (["x/0", "x/1", "y/0", "y/1"], "", "same names"),
        (["train/a", "train/b", "test/A", "test/B"], "", "differently: A and a"),
        (["train/a", "train/b", "test/unknown"], "", "may be unlabelled"),
        (["cat", "dog", "test"], "", "may hold unlabelled"),
        (["train_images", "test1"], "", "no class folders"),
    ],
)
def test_a_tree_is_judged_by_its_structure(tmp_path, paths, pattern, expected):
    source = make_folder(tmp_path, paths, count=1) / pattern
    if isinstance(expected, str):
        with pytest.raises(jfsl.InputError, match=expected):
            counts(source)
    else:
        assert expected in (counts(source), len(counts(source)))


def test_masks_and_folders_of_unknown_files_are_named(photos):
    (photos / "notes").mkdir()
    (photos / "notes/a.txt").touch()
    assert "no images in notes" in open_dataset(str(photos)).describe()
    (photos / "notes/IM0001").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(jfsl.InputError, match=r"notes holds files \(IM0001\)"):
        counts(photos)
    for file in list(photos.glob("*/*.png")):
        picture(0, 0).save(file.with_suffix(".jpg"))
    with pytest.raises(jfsl.InputError, match=r"\.jpg and \.png\. One may be a mask.*\*/\*\.jpg"):
        counts(photos)
    assert set(counts(photos / "*/*.jpg").values()) == {6}


def test_a_folder_is_scored_under_the_classifiers_names(tmp_path):
    nested = make_folder(tmp_path / "all", ["g0/ant", "g0/bee", "g1/cat"])
    fitted = FewShotClassifier("own:small", "ncc").fit(nested)
    assert fitted.score(make_folder(tmp_path / "part", ["g0/ant", "g0/bee"])) == 1
    assert fitted.score(nested / "g1") == 1
    with pytest.raises(jfsl.InputError, match="has the classes x, y"):
        fitted.score(make_folder(tmp_path / "other", "xy"))


def test_a_missing_label_is_refused_however_it_is_held(photos):
    table = pd.DataFrame({"path": image_sources(photos)[:4], "label": ["a", "b", "a", np.nan]})
    for labels in (table.label, table.label.tolist(), table.label.astype("string"), [*"aba", " "]):
        with pytest.raises(jfsl.InputError, match="missing in row 3"):
            FewShotClassifier("own:small").fit(table[["path"]], labels)


SAVED_AS = {
    "plain": lambda text: text.encode(),
    "semicolons": lambda text: text.replace(",", ";").replace("0.", "0,").encode("cp1252"),
    "tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "padded": lambda text: text.replace("oak", "oak\0", 1).replace("library", "library\0").encode(),
    "capitals": lambda text: (text[:15].upper() + text[15:]).encode(),
    "title": lambda text: ("My table, 2026\n\n" + text.replace("\n", "\n,,\n\n")).encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, way):
    make_folder(tmp_path / "images", "ab", 2, first=1)
    text = "path,label,group\nimages/a/1.png,été,x\nb/2.png,oak,x\nimages\\b\\1.png,oak,\n"
    (tmp_path / "t.csv").write_bytes(SAVED_AS[way](text))
    dataset = open_dataset(str(tmp_path / "t.csv"))
    rows = zip(dataset.examples, dataset.labels, dataset.groups_of(dataset.examples), strict=True)
    found = {(f"{file.parent.name}{file.stem}", label, group) for file, label, group in rows}
    assert found == {("a1", "été", "x"), ("b2", "oak", "x"), ("b1", "oak", None)}
    text = "ways,extractor,steps,hidden,lr,gamma\n5,library,100,1024,0.001,0.2\n"
    (tmp_path / "t.csv").write_bytes(SAVED_AS[way](text))
    assert read_settings(tmp_path / "t.csv")[0] == {
        "library": {5: HeadParams(100, 1024, 1e-3, 0.2)}
    }


def test_commands_take_a_table_and_name_its_faults(photos, tmp_path, capsys):
    def run(*rows, command=("fit", "-o", tmp_path / "model")):
        (tmp_path / "t.csv").write_text("\n".join(["image,class", *rows]))
        status = cli.main([*map(str, command), str(tmp_path / "t.csv"), "--extractors=own:small"])
        return capsys.readouterr()[status]

    rows = [f"{file.relative_to(photos)},{file.parent.name}" for file in image_sources(photos)]
    assert "4 classes, 12 images" in run(*rows[::2])
    assert "(12 of 12)" in run(*rows, command=("evaluate", tmp_path / "model"))
    message = run(*rows, "ant/0.png,bee", "ant/1.png,", "absent.png,ant", "2.png,ant")
    causes = "second label in line 26", "missing in line 27", "No file matches", "Several files"
    assert all(cause in message for cause in causes)


def test_pytorchs_first_format_loads_as_pytorch_loads_it(tmp_path):
    torch = pytest.importorskip("torch")

    class Weight:
        def __reduce__(self):
            return torch.nn.Parameter, (key,)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "7" if value is key else None

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    key, values = object(), np.arange(8, dtype=np.float32)
    Pickler(content := io.BytesIO(), 2).dump(collections.OrderedDict(weight=Weight()))
    storage = dumps(1, (5, "cpu", torch.FloatStorage)) + struct.pack("<q", 8) + values.tobytes()
    layout = dumps(1, (7, 5, torch.FloatTensor)) + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 1)
    members = {"storages": storage + dumps([]), "tensors": layout, "pickle": content.getvalue()}
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    expected = torch.load(tmp_path / "old.pth", weights_only=False)["weight"].detach()
    np.testing.assert_array_equal(read_state_dict(tmp_path / "old.pth")["weight"], expected)
