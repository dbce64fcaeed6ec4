"""python -m jfsl.main --config=NAME_OR_FILE [--workdir=DIR] [--config.FIELD=VALUE ...]"""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from jfsl.config import default_config, load_config
from jfsl.errors import InputError, run_command

_NEXT_STEPS = """
That dataset was synthetic. For your own folder of class folders, and for the paper's setting:
  python -m jfsl.main --config=library_40way --config.datasets=FOLDER
  python -m jfsl.main --config=library_40way:paper --config.datasets=FOLDER"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        usage=__doc__,
        description="Runs a few-shot sweep. Fields with several values take a,b.",
        epilog=f"fields and their defaults:\n{default_config()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a file, or a name such as library_40way")
    parser.add_argument("--workdir", help="where results go (default: a folder under runs/)")
    flags, rest = parser.parse_known_args(arguments)
    return run_command(lambda: _run(flags.config, _overrides(rest), flags.workdir))


def _overrides(arguments: Sequence[str]) -> list[tuple[str, str]]:
    overrides, remaining = [], iter(arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            raise InputError(f"Unknown argument '{argument}'. Set a field as --config.FIELD=VALUE.")
        field, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{argument} needs a value.")
        overrides.append((field, value))
    return overrides


def _run(choice: str, overrides: list[tuple[str, str]], workdir: str | None) -> None:
    from jfsl import experiment  # Importing JAX would slow --help down.

    config = load_config(choice, overrides)
    if workdir is None:
        mark = hashlib.sha256(ascii(config.to_dict()).encode()).hexdigest()[:8]
        workdir = f"runs/{Path(choice.partition(':')[0]).stem}-{mark}"
    experiment.run(config, workdir)
    if config.datasets == ("synthetic",):
        print(_NEXT_STEPS)


if __name__ == "__main__":
    sys.exit(main())
