"""Writes api.md from the docstrings: python docs/make_api.py"""

import ast
import inspect
import re
from pathlib import Path

import jfsl
from jfsl import config, experiment
from jfsl.data.features import Features
from jfsl.learners.base import Mask, Task

PAGE = Path(__file__).with_name("api.md")
PUBLIC = {
    **{f"jfsl.{name}": getattr(jfsl, name) for name in jfsl.__all__},
    "jfsl.config.load_config": config.load_config,
    "jfsl.experiment.run": experiment.run,
    **{kind.__name__: kind for kind in (Features, Mask, Task)},
}
OPENING = """# API reference

These are jfsl's public Python names, followed by three types that they return or pass to your code.
`python docs/make_api.py` builds this page from the docstrings, so change it there."""


def arguments(node):
    """Read from the source, since each version of Python prints a signature in its own way."""
    if isinstance(node, ast.FunctionDef):
        for argument in (*node.args.args, *node.args.kwonlyargs):
            argument.annotation = None
        return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    if constructors := [each for each in node.body if getattr(each, "name", "") == "__init__"]:
        return arguments(constructors[0])
    fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
    return ", ".join(f.target.id + (f"={ast.unparse(f.value)}" if f.value else "") for f in fields)


def prose(node):
    """Turns the sections of a docstring into lists."""
    text = re.sub(r"(?m)^(Args|Attributes|Returns|Raises):$", r"**\1**\n", ast.get_docstring(node))
    text = re.sub(r"(?m)^ {4}([\w, ]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(?! )", "", text))


def entry(name, thing):
    (node,) = ast.parse(inspect.getsource(thing)).body
    yield f"## {name}"
    # Only a result's attributes are public, and not how it is made.
    if (listed := arguments(node)) and thing is not jfsl.Result:
        yield f"`{node.name}({listed})`"
    yield prose(node)
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if thing in (jfsl.FewShotClassifier, Features) and getattr(member, "name", "_")[0] != "_":
            yield f"### {member.name}"
            yield f"`{member.name}({arguments(member)})`"
            yield prose(member)


def page():
    parts = (part for name, thing in PUBLIC.items() for part in entry(name, thing))
    return "\n\n".join([OPENING, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
