"""The texts that stand for classes: their names in a template, or a user's own descriptions."""

import csv
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jfsl.data.dataset import canonical
from jfsl.data.readers import sheets
from jfsl.errors import InputError, some
from jfsl.storage.paths import as_path

TEMPLATE = "this is a photo of {}."  # As SigLIP 2's authors give it.
_COLUMNS = {
    "label": ("labels", "class", "class name", "category", "name"),
    "description": ("descriptions", "prompt", "prompts", "text"),
}


class Wording(NamedTuple):
    """Prompts, once they have been read."""

    templates: list[str]
    described: dict[str, list[str]]  # By each class's readable name.


# One template or several, each class's descriptions, or a CSV file of those.
Prompts = (
    str | os.PathLike[str] | Sequence[str] | Mapping[str, str | Sequence[str]] | Wording | None
)


def readable(name: object) -> str:
    """`sweet_pea`, `SweetPea` and `004.Sweet_Pea` all read as "sweet pea"."""
    text = re.sub(r"^\d+\.(?=\D)", "", canonical(str(name)))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[_/]", " ", text)
    return " ".join(text.lower().split())


def split_names(text: str) -> list[str]:
    """Names with commas between them. A name that holds a comma goes in double quotes."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def read_prompts(prompts: Prompts) -> Wording:
    if isinstance(prompts, Wording):
        return prompts
    given = [prompts] if isinstance(prompts, str | os.PathLike) else prompts or ()
    described: dict[str, list[str]] = {}
    templates = []
    for prompt in () if isinstance(given, Mapping) else filter(None, map(str, given)):
        if "{}" in prompt:
            templates.append(prompt)
        elif prompt.lower().endswith(sheets.SUFFIXES):
            if not (rows := list(sheets.read_sheet(as_path(prompt), _COLUMNS, {}))):
                raise InputError(f"{prompt} describes no class.")
            for line, row in rows:
                if not (row["label"] and row["description"]):
                    raise InputError(f"{prompt}, line {line}, needs a label and a description.")
                text = " ".join(row["description"].split())
                described.setdefault(readable(row["label"]), []).append(text)
        else:
            raise InputError(
                f"The prompt '{prompt}' must hold {{}} for the class's name, or be a CSV file with "
                "the columns label and description."
            )
    for label, texts in given.items() if isinstance(given, Mapping) else ():
        described[readable(label)] = [texts] if isinstance(texts, str) else list(texts)
    return Wording(templates, described)


def texts_of(classes: Sequence[str], prompts: Prompts, names: Mapping[str, str]) -> list[list[str]]:
    """Each class's texts. `names` are for labels that are only numbers."""
    templates, described = read_prompts(prompts)
    own = [(readable(label), readable(names.get(label, label))) for label in classes]
    _check_described(described, own)
    return [
        described.get(label)
        or described.get(name)
        or [template.replace("{}", name) for template in templates or [TEMPLATE]]
        for label, name in own
    ]


def _check_described(described: Mapping[str, object], classes: Sequence[tuple[str, str]]) -> None:
    """A file may describe further classes, but not miss these by a slip."""
    plain = [name for label, name in classes if not {label, name} & described.keys()]
    strangers = sorted(described.keys() - {name for pair in classes for name in pair})
    for stranger in strangers:
        if close := difflib.get_close_matches(stranger, plain, n=1, cutoff=0.8):
            raise InputError(f"The prompts describe '{stranger}'. Did you mean '{close[0]}'?")
    if strangers and len(plain) == len(classes):
        raise InputError(
            f"The prompts describe {some(strangers)}, but the classes are {some(plain)}."
        )
