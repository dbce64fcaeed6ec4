"""The datasets that have names: where they come from, and how they are laid out.

SHA-256 sums are those that tensorflow-datasets 4.9.10 records, and MD5 sums are CIFAR's own. A
file has none where neither they nor its publisher gives one.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jfsl.data.benchmarks import image_splits, layouts


class Download(NamedTuple):
    url: str
    checksum: str | None = None  # As `algorithm:digest`.

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2].partition("?")[0]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A dataset in `<data_dir>/<name>/`. If no marker is found there, it is read as class folders.

    Attributes:
        classes, images: The size of a whole copy, as it is read.
        markers: Patterns, one of which finds the file or folder that `read` takes.
        manual: What to do if there is nothing to download.
        aliases: Folder names that mean the same data, for comparisons with published figures.
        whole: Whether images are seen whole, with no centre crop.
        most_per_class: How many images of one class an episode may take, if that is limited.
        splits: Reads the published splits of its images, if it has any.
    """

    classes: int
    images: int
    markers: tuple[str, ...]
    read: Callable[[Path], layouts.Listing] = layouts.class_folders
    downloads: tuple[Download, ...] = ()
    gigabytes: float = 0
    manual: str = ""
    aliases: tuple[str, ...] = ()
    whole: bool = False
    most_per_class: int = 0
    splits: Callable[[Path], image_splits.SplitOf] | None = None


def _sha256(url: str, digest: str) -> Download:
    return Download(url, f"sha256:{digest}")


def listed_downloads(base: str, file: str) -> tuple[Download, ...]:
    lines = (Path(__file__).parent / "checksums" / file).read_text().splitlines()
    return tuple(_sha256(f"{base}/{line[66:]}", line[:64]) for line in lines)


_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_TORONTO = "https://www.cs.toronto.edu/~kriz"
_GTSRB = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
_CIFAR100 = Entry(
    100,
    60_000,
    ("cifar-100-python/meta", "meta"),
    layouts.cifar100,
    (Download(f"{_TORONTO}/cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"),),
    0.2,
    splits=image_splits.by_file,
)

DATASETS = {
    "aircraft": Entry(
        100,
        10_000,
        tuple(f"{top}images_variant_test.txt" for top in ("*/data/", "data/", "")),
        layouts.aircraft,
        (Download(f"{_OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"),),
        2.8,
        aliases=("fgvc-aircraft-2013b",),
        splits=image_splits.aircraft,
    ),
    "fc100": dataclasses.replace(_CIFAR100, aliases=("cifar100",)),
    "omniglot": Entry(
        964,
        19_280,
        ("images_background",),
        downloads=listed_downloads(
            "https://github.com/brendenlake/omniglot/raw/master/python", "omniglot"
        ),
        gigabytes=0.02,
        aliases=("images_background",),
    ),
    "texture": Entry(
        47,
        5_640,
        ("dtd/images",),
        downloads=listed_downloads(f"{_OXFORD}/dtd/download", "texture"),
        gigabytes=0.6,
        aliases=("dtd",),
        splits=image_splits.texture,
    ),
    "traffic": Entry(
        43,
        39_209,
        ("GTSRB/Final_Training/Images", "Final_Training/Images"),
        downloads=(Download(f"{_GTSRB}/GTSRB_Final_Training_Images.zip"),),
        gigabytes=0.3,
        aliases=("gtsrb",),
    ),
    "fungi": Entry(
        1394,
        89_760,
        ("train.json",),
        layouts.fungi,
        manual="Its host has refused downloads since 2024 (issue 6 of "
        "https://github.com/visipedia/fgvcx_fungi_comp), and its terms forbid copies. Ask its "
        "authors for fungi_train_val.tgz and train_val_annotations.tgz, and unpack both into "
        "{folder}, so that it holds images/, train.json and val.json.",
        most_per_class=6,  # Its smallest class. The paper takes 5 queries at 1 shot, and 1 at 5.
    ),
    "quickdraw": Entry(
        345,
        345 * layouts.QUICKDRAW_PER_CLASS,
        ("[!.]*.npy",),
        layouts.quickdraw,
        listed_downloads(
            "https://storage.googleapis.com/quickdraw_dataset/full/numpy_bitmap", "quickdraw"
        ),
        40,
        whole=True,
    ),
    "flowers": Entry(
        102,
        8_189,
        ("imagelabels.mat",),
        layouts.flowers,
        listed_downloads(f"{_OXFORD}/flowers/102", "flowers"),
        0.3,
        aliases=("flowers102", "oxford_flowers102"),
    ),
    "cub": Entry(
        200,
        11_788,
        ("CUB_200_2011/images",),
        downloads=(
            _sha256(
                "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz?download=1",
                "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
            ),
        ),
        gigabytes=1.2,
        splits=image_splits.cub,
    ),
    "ilsvrc": Entry(
        1000,
        1_281_167,
        ("ILSVRC2012_img_train.tar", "n*.tar", "ILSVRC2012_img_train/n*.tar"),
        layouts.ilsvrc,
        manual="Register at https://image-net.org, and put ILSVRC2012_img_train.tar in {folder}.",
    ),
    "mini_imagenet": Entry(
        100,
        60_000,
        ("train.csv",),
        layouts.mini_imagenet,
        manual="It is cut from ilsvrc, so fetch that. Or put train.csv, val.csv, test.csv and "
        "images/ in {folder}.",
    ),
    "mscoco": Entry(
        80,
        860_001,
        ("annotations/instances_train2017.json",),
        layouts.mscoco,
        listed_downloads("http://images.cocodataset.org", "mscoco"),
        20,
    ),
    "mnist": Entry(
        10,
        70_000,
        ("train-images-idx3-ubyte.gz",),
        layouts.mnist,
        listed_downloads("https://storage.googleapis.com/cvdf-datasets/mnist", "mnist"),
        0.01,
        splits=image_splits.by_file,
    ),
    "cifar10": Entry(
        10,
        60_000,
        ("cifar-10-batches-py/batches.meta", "batches.meta"),
        layouts.cifar10,
        (Download(f"{_TORONTO}/cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"),),
        0.2,
        splits=image_splits.by_file,
    ),
    "cifar100": _CIFAR100,
}
