"""Finds a user's own object from its `package.module:name`."""

import functools
import importlib
import re
import sys
from typing import Any

from jfsl.errors import InputError


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", text) is not None


def resolve(reference: str) -> Any:
    module, name = reference.split(":")
    if "" not in sys.path:  # The jfsl command, unlike `python -m`, leaves the working folder out.
        sys.path.append("")
    if module.endswith(".py"):
        raise InputError(f"Leave out the .py, and write {module.removesuffix('.py')}:{name}.")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:
        raise InputError(f"Cannot import {reference}: {type(error).__name__}: {error}") from error
