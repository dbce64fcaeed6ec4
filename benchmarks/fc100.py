"""The paper's head on CIFAR-100's images, as they are and saved as JPEG, beside its FC100 figures.

python benchmarks/fc100.py CIFAR100_FOLDER [--episodes 34]
"""

import argparse
import io

from PIL import Image

import jfsl
from jfsl.data.sources import open_dataset
from jfsl.report.quoted import Cell, figures
from jfsl.report.terminal import print_table


def as_jpeg(file):
    Image.open(file).save(saved := io.BytesIO(), "JPEG", quality=75)  # Pillow's default.
    return Image.open(saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--episodes", type=int, default=34)
    flags, rows = parser.parse_args(), []
    jfsl.tune_process()
    dataset = open_dataset(flags.folder).cut(seed=0, max_per_class=20)
    for title, images in (("PNG", dataset.examples), ("JPEG", map(as_jpeg, dataset.examples))):
        work = jfsl.extract(list(images), "resnet18"), dataset.labels, "single", 40
        results = (jfsl.evaluate(*work, n, episodes=flags.episodes)["resnet18"] for n in (1, 5))
        rows.append((title, *(f"{each.accuracy:.1f} ± {each.ci95:.1f}" for each in results)))
    paper = (figures("chowdhury")[Cell("single", "resnet18", "fc100", 40, n)] for n in (1, 5))
    print_table(("resnet18", "40-way 1-shot", "40-way 5-shot"), [*rows, ("paper", *paper)])


if __name__ == "__main__":
    main()
