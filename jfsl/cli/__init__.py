"""The jfsl command's arguments. It imports nothing heavy until a command runs."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path

from jfsl.errors import run_command

_SOURCES = "class folders, a pattern such as 'DIR/{class}/*.jpg', a CSV of labels, or an .npz"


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
    fit.add_argument(
        "--preset", choices=("fast", "default", "best"), help="best also reads the classes' names"
    )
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
    evaluate = command("evaluate", "report accuracy per class and confusions on labelled folders")
    for each in (predict, evaluate):
        each.add_argument("model", type=_path, metavar="MODEL", help="a file from jfsl fit")
        each.add_argument(
            "--extractors", metavar="A,B", help="NAME=WEIGHTS, or your own extractors"
        )
        each.add_argument("--method", help="your own method, if the classifier uses one")
    predict.add_argument("paths", nargs="+", type=_path, metavar="PATH")
    predict.add_argument("--output", "-o", type=_path, metavar="FILE.csv", help="default: print it")
    predict.add_argument("--top", "--top-k", type=int, default=1, metavar="K", help="give K labels")
    predict.add_argument("--html", type=_path, metavar="FILE.html", help="write a contact sheet")
    evaluate.add_argument("checked", type=_path, nargs="+", metavar="SOURCE", help=_SOURCES)
    evaluate.add_argument(
        "--output", "-o", type=_path, metavar="FILE.csv", help="write the confusion matrix"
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
