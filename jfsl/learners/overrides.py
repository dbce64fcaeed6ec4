"""A method's settings as users give them, such as `tim.lr=1e-4,1e-3`."""

import ast
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jfsl.errors import InputError, located, unknown
from jfsl.learners.base import Learner, Task

Values = Mapping[str, Any]  # By the settings' names.
FORM = "form"
_POSITIVE = r"c|knn|penalty|power|prior_width|scale|sharpness|\w*temperature"
_ANY_TASK = Task(5, ("block",))


def parse(given: Sequence[str]) -> dict[str, list[Values]]:
    """Each method's candidates, which are all combinations of its values."""
    grids: dict[str, dict[str, list[Any]]] = {}
    for method, name, texts in _entries(given):
        values = grids.setdefault(method, {}).setdefault(name, [])
        values += [own for own in map(_literal, dict.fromkeys(texts)) if own not in values]
    return {
        method: [dict(zip(grid, own, strict=True)) for own in itertools.product(*grid.values())]
        for method, grid in grids.items()
    }


def without(given: Sequence[str], methods: Collection[str]) -> tuple[str, ...]:
    entries = (entry for entry in _entries(given) if entry[0] not in methods)
    return tuple(f"{method}.{name}={','.join(texts)}" for method, name, texts in entries)


def _entries(given: Sequence[str]) -> list[tuple[str, str, list[str]]]:
    """Commas part one setting's values as well as the settings."""
    entries = []
    for part in filter(None, map(str.strip, ",".join(given).split(","))):
        if found := re.fullmatch(r"([^=\s]+)\.(\w+)\s*=\s*(\S.*)", part):
            entries.append((found[1], found[2], [found[3]]))
        elif entries and "=" not in part:
            entries[-1][2].append(part)
        else:
            raise InputError(
                f"Write a setting as METHOD.NAME=VALUE, such as tim.lr=0.001, not '{part}'."
            )
    return entries


def describe(values: Values) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(values.items()))


def checked(method: str, values: Values, defaults: Values, ours: bool = True) -> dict[str, Any]:
    """The values in their defaults' types. None of our own settings is negative."""
    if values and not defaults:
        raise InputError(f"{method} has no settings.")
    typed = dict(values)
    for name, value in values.items():
        if name not in defaults:
            raise unknown(f"setting of {method}", name, defaults)
        if not ours:
            continue
        kind = type(defaults[name])
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not (isinstance(value, str) if kind is str else is_number and kind(value) == value):
            wanted = {int: "a whole number, 0 or more", float: "a number, 0 or more", str: "text"}
            raise InputError(
                f"{method}.{name} takes {wanted.get(kind, 'true or false')}, not {value!r}."
            )
        if not value and re.fullmatch(_POSITIVE, name):
            raise InputError(f"{method}.{name} must be more than 0.")
        typed[name] = kind(value)
    return typed


def with_values(method: str, learner: Learner, values: Values, ours: bool) -> Learner:
    values, forms = dict(values), learner.forms
    if forms and (form := values.pop(FORM, "paper")) != "paper":
        if form not in forms:
            raise unknown(f"form of {method}", str(form), ["paper", *forms])
        learner = forms[form]
    try:
        defaults = _settable(learner.params(_ANY_TASK), ours) | ({FORM: "paper"} if forms else {})
    except Exception as error:
        raise InputError(f"Cannot list the settings of {method}. {located(error)}") from error
    values = checked(method, values, defaults, ours)

    def changed(own: Learner) -> Learner:
        twin = own.on_products and changed(own.on_products)
        return dataclasses.replace(
            own, params=lambda task: _replaced(own.params(task), values), on_products=twin
        )

    return changed(learner)


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    return text


def _fields(params: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(params):
        return dict(vars(params))
    return dict(
        params._asdict()
        if hasattr(params, "_asdict")
        else params
        if isinstance(params, Mapping)
        else {}
    )


def _is_per_block(params: Any) -> bool:
    return isinstance(params, dict) and all(hasattr(own, "_asdict") for own in params.values())


def _settable(params: Any, ours: bool) -> dict[str, Any]:
    fields = _fields(next(iter(params.values()), None) if _is_per_block(params) else params)
    return {k: v for k, v in fields.items() if isinstance(v, int | float | str) or not ours}


def _replaced(params: Any, values: Values) -> Any:
    if _is_per_block(params):
        return {block: _replaced(own, values) for block, own in params.items()}
    own = {name: value for name, value in values.items() if name in _fields(params)}
    if not own:
        return params
    if isinstance(params, Mapping):
        return {**params, **own}
    return (
        params._replace(**own)
        if hasattr(params, "_replace")
        else dataclasses.replace(params, **own)
    )
