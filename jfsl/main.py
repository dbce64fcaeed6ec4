"""python -m jfsl.main --config=NAME_OR_FILE [--workdir=DIR] [--config.FIELD=VALUE ...]"""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from jfsl.config import default_config, load_config, parse, parse_overrides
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
    parser.add_argument("--workdir", help="a folder or URL for results (default: one under runs/)")
    parser.add_argument(
        "--dry_run", "--dry-run", action="store_true", help="check the plan and print it"
    )
    several = parser.add_argument_group("several processes")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num_processes", type=int, metavar="N")
    several.add_argument("--process_id", type=int, metavar="I")
    several.add_argument("--distributed", action="store_true", help="detect Slurm or a TPU pod")
    flags, rest = parser.parse_known_args(arguments)
    return run_command(lambda: _run(flags, parse_overrides(rest)))


def _run(flags: argparse.Namespace, overrides: list[tuple[str, str]]) -> None:
    from jfsl.cli.process import tune_process  # Importing JAX would slow --help down.

    tune_process()
    from jfsl import experiment
    from jfsl.runtime import cluster

    config = load_config(flags.config, overrides)
    if flags.dry_run:
        return experiment.dry_run(config)
    trains = any(options.trains for options in parse(config))
    place = (flags.coordinator, flags.num_processes, flags.process_id)
    if None not in place:
        cluster.join(flags.coordinator, flags.num_processes, flags.process_id, trains)
    elif place != (None, None, None):
        raise InputError("Give all of --coordinator, --num_processes and --process_id, or none.")
    elif flags.distributed:
        cluster.detect(trains)
    if config.bank.jobs > 1 and not flags.workdir:
        raise InputError("The jobs of one bank need the same --workdir.")
    mark = hashlib.sha256(ascii(config.to_dict()).encode()).hexdigest()[:8]
    default = f"runs/{Path(flags.config.partition(':')[0]).stem}-{mark}"
    if experiment.run(config, flags.workdir or default) and config.datasets == ("synthetic",):
        print(_NEXT_STEPS)


if __name__ == "__main__":
    sys.exit(main())
