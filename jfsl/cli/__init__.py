"""The jfsl command's arguments. It imports nothing heavy until a command runs."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path

from jfsl.errors import run_command

_SOURCES = "class folders, a pattern such as 'DIR/{class}/*.jpg', a CSV of labels, or an .npz"
_PRESETS = ("fast", "default", "best")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    known, rest = parser.parse_known_args(arguments)
    flags = vars(known)
    name = flags.pop("command")
    if name == "data":
        flags["overrides"] = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return run_command(lambda: _run(name, flags))


def _run(name: str, flags: dict[str, object]) -> None:
    if name != "cache":
        importlib.import_module("jfsl.cli.process").tune_process()
    importlib.import_module(f"jfsl.cli.{name.replace('-', '_')}").run(**flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jfsl",
        description="Classifies photos from a few examples of each class.",
        epilog="For benchmark sweeps, see python -m jfsl.main --help.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    fit = command("fit", "learn from a folder with one subfolder of examples per class")
    fit.add_argument("support", type=_path, nargs="*", metavar="SOURCE", help=_SOURCES)
    fit.add_argument("--output", "-o", type=_path, required=True, metavar="MODEL")
    fit.add_argument("--preset", choices=_PRESETS, help="best also reads the classes' names")
    fit.add_argument("--classes", default="", metavar="A,B", help="classes that need no example")
    fit.add_argument(
        "--prompts",
        "--prompt",
        action="append",
        metavar="TEXT",
        help="a template such as 'a leaf of {}', or a CSV of label and description",
    )
    fit.add_argument("--extractors", metavar="A,B", help="default: the preset's")
    fit.add_argument("--method", help="default: the preset's")
    fit.add_argument(
        "--view",
        choices=("whole", "crop"),
        default="whole",
        help="see each photo whole (the default), or only its centre",
    )

    predict = command("predict", "label files and folders")
    evaluate = command("evaluate", "report precision, recall and confusions on labelled folders")
    export = command("export", "write one ONNX file, which runs without jfsl")
    for each in (predict, evaluate, export):
        each.add_argument("model", type=_path, metavar="MODEL", help="a file from jfsl fit")
        each.add_argument(
            "--extractors", metavar="A,B", help="NAME=WEIGHTS, or your own extractors"
        )
        each.add_argument("--method", help="your own method, if the classifier uses one")
    for each in (predict, evaluate):
        each.add_argument(
            "--min-accuracy",
            type=float,
            metavar="0.98",
            help="mark for review the photos that cannot be labelled so well",
        )
        each.add_argument(
            "--shares", metavar="A=0.9,B=0.1", help="how common the classes are, or 'estimate'"
        )
    predict.add_argument("paths", nargs="+", type=_path, metavar="PATH")
    predict.add_argument("--output", "-o", type=_path, metavar="FILE.csv", help="default: print it")
    predict.add_argument("--top", "--top-k", type=int, default=1, metavar="K", help="give K labels")
    predict.add_argument("--html", type=_path, metavar="FILE.html", help="write a contact sheet")
    predict.add_argument(
        "--sort-into", type=_path, metavar="DIR", help="copy the photos into a folder per class"
    )
    predict.add_argument("--link", action="store_true", help="sort links to them, and not copies")
    evaluate.add_argument("checked", type=_path, nargs="+", metavar="SOURCE", help=_SOURCES)
    evaluate.add_argument(
        "--output", "-o", type=_path, metavar="FILE.csv", help="write the confusion matrix"
    )

    export.add_argument("--output", "-o", type=_path, required=True, metavar="FILE.onnx")
    export.add_argument(
        "--check",
        type=_path,
        nargs="+",
        default=[],
        metavar="PATH",
        help="also compare it with predict on these photos",
    )

    suggest = command("suggest", "pick the photos that are most worth labelling")
    label = command("label", "label photos on a page that learns from each label")
    for each in (suggest, label):
        each.add_argument("paths", nargs="+", type=_path, metavar="PATH", help="photos or folders")
        each.add_argument("--preset", choices=_PRESETS)
        each.add_argument("--extractors", metavar="A,B", help="default: the preset's")
    suggest.add_argument("--count", "-n", type=int, required=True, metavar="N")
    suggest.add_argument("--output", "-o", type=_path, required=True, metavar="FILE.csv")
    suggest.add_argument("--model", type=_path, help="its examples count as labelled")
    suggest.add_argument("--method", help="your own method, if that classifier uses one")
    label.add_argument(
        "--labels", type=_path, required=True, metavar="FILE.csv", help="a new or an earlier table"
    )
    label.add_argument("--output", "-o", type=_path, metavar="MODEL", help="default: FILE.jfsl")
    label.add_argument("--port", type=int, default=0, metavar="N", help="default: any free one")
    label.add_argument(
        "--no-browser", dest="browser", action="store_false", help="only print the address"
    )

    data = command("data", "list the named datasets, or download some, or all that a config needs")
    data.add_argument("names", nargs="*", metavar="NAME")
    data.add_argument(
        "--data_dir", "--data-dir", default="", help="default: the user's data folder"
    )
    data.add_argument("--config", help="gather its data and weights; takes --config.FIELD=VALUE")
    data.add_argument(
        "--mirror", default="", metavar="URL", help="a folder of the publishers' files"
    )

    report = command("report", "build one page, with Markdown and LaTeX tables, from finished runs")
    report.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    report.add_argument("--output", "-o", metavar="FILE.html", help="default: report.html")

    cache = command("cache", "show the size of the cache, or prune it")
    cache.add_argument("--prune", metavar="SIZE", help="keep only so much, such as 2GB or 0")

    sur = command("import-sur", "turn the SUR authors' checkpoints into a bank of extractors")
    sur.add_argument("weights", metavar="FOLDER", help="their all_weights.zip, unpacked")
    sur.add_argument("--output", "-o", required=True, metavar="BANK")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()
