"""Turns a config with a bank into its trainings, and the cells that compare them."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from jfsl.config import complete
from jfsl.curriculum import Curriculum, open_domains
from jfsl.data import named
from jfsl.data.catalogue import DATASETS
from jfsl.data.variable import Variable
from jfsl.errors import InputError, some, unknown
from jfsl.evaluation.plan import settings_of
from jfsl.learners.methods import find_method
from jfsl.models import runs
from jfsl.models.trainable import BACKBONES, FILM
from jfsl.training.course import Course, Domain
from jfsl.training.protocol import bank_recipe

COMPARISONS = ("networks", "film", "union", "reduced", "others")


def plan_bank(config: ConfigDict, workdir: str) -> Curriculum:
    """The first dataset's network is the one that FiLM modulates."""
    _check_fields(config)
    root, sources = config.bank.trained or workdir, list(map(str, config.datasets))
    if config.bank.trained:
        names, courses = [domain_name(source) for source in sources], []
    else:
        domains = open_domains([config])[0]
        names = [domain_name(domain.data.name) for domain in domains]
        courses = list(_courses(config, dict(zip(names, domains, strict=True)), root))
    for course in courses if config.train.test_share else ():
        for setting, part in itertools.product(settings_of(config), course.parts["test"]):
            setting.check(part)
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"Each network is named after its dataset, but two are {some(repeated)}.")
    if "reduced" in config.bank.compare and (strangers := set(config.bank.without) - set(names)):
        raise unknown("domain in bank.without", min(strangers), names)

    tests: list[tuple[str, dict[str, Any]]] = [
        (domain_name(source), {"datasets": (source,), "max_classes": 0, "max_per_class": 0})
        for source in map(str, config.train.test_on)
    ]
    for name, source in zip(names, sources, strict=True) if config.train.test_share else ():
        tests.append((name, {"datasets": (source,), "held_out": runs.member_folder(root, name)}))
    cells = [
        fields | cell for own, fields in tests for cell in _comparisons(config, root, names, own)
    ]
    return Curriculum.of(config, courses, cells, _share(courses, config.bank.job, config.bank.jobs))


def domain_name(source: str) -> str:
    name = named.parse(source).name
    return name if name in DATASETS else source.rstrip("/").rpartition("/")[2]


def _courses(config: ConfigDict, domains: dict[str, Domain], root: str) -> Iterator[Course]:
    compare, (base, *others) = set(config.bank.compare), domains
    course = functools.partial(Course, setting=Variable())  # For validation, whatever the test.
    # Held-out tests read the classes that each domain's own network has seen.
    everyone = compare - {"film", "union"} or config.train.test_share
    for name in domains if everyone else [base] * ("film" in compare):
        folder = runs.member_folder(root, name)
        yield course(_recipe(config, name), [domains[name]], folder=folder, title=name)
    for name in others if "film" in compare else ():
        folder, start = runs.member_folder(root, name, film=True), runs.member_folder(root, base)
        own = _recipe(config, name, film=True)
        yield course(own, [domains[name]], folder=folder, title=name + FILM, builds_on=start)
    if "union" in compare:
        all_domains = list(domains.values())
        yield course(_recipe(config, base), all_domains, folder=f"{root}/union", title="union")


def _recipe(config: ConfigDict, domain: str, film: bool = False) -> ConfigDict:
    """Where the config leaves a field at 0, the paper's recipe for the domain fills it."""
    own = complete(config)
    own.train.update(method="film" if film else "domain", backbone=own.train.backbone + FILM * film)
    for field in ("lr", "steps", "check_every", "batch_size"):
        own.train[field] = own.train[field] or bank_recipe(domain, film)[field]
    return own


def _comparisons(
    config: ConfigDict, root: str, names: Sequence[str], own: str
) -> Iterator[dict[str, Any]]:
    def networks(*left_out: str) -> tuple[str, ...]:
        return tuple(runs.member_folder(root, name) for name in names if name not in left_out)

    films = (runs.member_folder(root, name, film=True) for name in names[1:])
    cells: dict[str, dict[str, Any]] = {
        "networks": {"extractors": networks()},
        "film": {"extractors": (networks()[0], *films)},
        "union": {"extractors": (f"{root}/union",), "methods": ("ncc",)},
        "reduced": {"extractors": networks(*config.bank.without), "methods": ("sur",)},
        "others": {"extractors": networks(own), "methods": ("sur",)},
    }
    return (cells[name] for name in dict.fromkeys(config.bank.compare))


def _share(courses: Sequence[Course], job: int, jobs: int) -> list[Course]:
    """Deals the longest trainings first. FiLM stays with its network, so that no job waits."""
    chains = collections.defaultdict(list)
    for course in courses:
        chains[course.builds_on or course.folder].append(course)

    def images(own: Sequence[Course]) -> int:
        return sum(course.steps * course.config.train.batch_size for course in own)

    shares: list[list[Course]] = [[] for _ in range(jobs)]
    for chain in sorted(chains.values(), key=images, reverse=True):
        min(shares, key=images).extend(chain)
    return shares[job]


def _check_fields(config: ConfigDict) -> None:
    bank, train = config.bank, config.train
    if config.cells or train.method or train.init or config.study:
        raise InputError("A config with a bank takes no cells, study, train.method or train.init.")
    for name in bank.compare:
        if name not in COMPARISONS:
            raise unknown("comparison", name, COMPARISONS)
    if not 0 <= bank.job < bank.jobs:
        raise InputError(f"bank.job must be 0 to {bank.jobs - 1}, not {bank.job}.")
    if len(config.datasets) < 2:
        raise InputError("A bank needs two or more datasets, one for each domain.")
    if "film" in bank.compare and train.backbone + FILM not in BACKBONES:
        usable = [name for name in BACKBONES if name + FILM in BACKBONES]
        raise unknown("backbone for FiLM", train.backbone, usable)
    if not bank.trained and train.backbone not in BACKBONES:
        raise unknown("backbone for a bank", train.backbone, BACKBONES)
    for method in config.methods:
        find_method(method)
