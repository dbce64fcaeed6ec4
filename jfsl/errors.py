"""The error that users can act on, and helpers that word it."""

import difflib
import errno
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path


class InputError(ValueError):
    """Something that the user supplied is wrong. Commands print it without a traceback."""


def unknown(kind: str, name: str, choices: Iterable[str], hint: str = "") -> InputError:
    """Refuses a mistyped name, offering the closest valid one."""
    choices = list(choices)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean '{close[0]}'?" if close else ""
    return InputError(f"Unknown {kind} '{name}'.{guess} Choose from: {', '.join(choices)}.{hint}")


def some(items: Iterable[object], most: int = 5) -> str:
    """Lists the first few items and counts the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def located(error: Exception) -> str:
    """Describes an error with its place: the last line of the user's own code, if there is one."""
    others = (*map(sysconfig.get_path, ("purelib", "stdlib")), str(Path(__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    place = ([frame for frame in frames if not frame.filename.startswith(others)] or frames)[-1]
    cause = str(error).strip().partition("\n")[0]
    if cause.endswith("(most recent call last):"):  # JAX quotes the traceback of a callback.
        return next(line for line in str(error).splitlines()[1:] if line[:1].strip())
    return f"{type(error).__name__}: {cause} ({place.filename}, line {place.lineno})"


def all_of[Result](attempts: Iterable[Callable[[], Result]]) -> list[Result]:
    """Makes every attempt, so that one message can list all that is wrong."""
    results, problems = [], []
    for attempt in attempts:
        try:
            results.append(attempt())
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return results


def run_command(command: Callable[[], object]) -> int:
    """Returns a command's exit status. What the user can mend is printed without a traceback."""
    try:
        command()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 141
    except (InputError, OSError, MemoryError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Free some space, and run the same command to carry on." if full else ""
        print(f"Error: {error}{advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to carry on from here.", file=sys.stderr)
        return 130
    return 0
