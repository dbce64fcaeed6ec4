"""Turns a config with a bank into its trainings, and the cells that compare them."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jfsl.config import Options
from jfsl.data.benchmarks import named
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.samplers.variable import Variable
from jfsl.errors import InputError, some, unknown
from jfsl.experiment import tuning
from jfsl.experiment.recipes import bank_recipe
from jfsl.experiment.sweeps import settings_of
from jfsl.experiment.trainings import (
    Schedule,
    held_out_test,
    open_domains,
    outside_test,
    training_of,
)
from jfsl.learners.registry import find_method
from jfsl.models import runs
from jfsl.models.architectures.trainable import BACKBONES, FILM
from jfsl.training.plan import Domain, Training

COMPARISONS = ("networks", "film", "union", "reduced", "others")


def plan_bank(options: Options, workdir: str) -> Schedule:
    """The first dataset's network is the one that FiLM modulates."""
    _check_fields(options)
    bank, train, root = options.bank, options.train, options.bank.trained or workdir
    if bank.trained:
        names, trainings = [domain_name(source) for source in options.datasets], []
    else:
        domains = open_domains([options])[0]
        names = [domain_name(domain.data.name) for domain in domains]
        trainings = list(_trainings(options, dict(zip(names, domains, strict=True)), root))
    for training in trainings if train.test_share else ():
        for setting, part in itertools.product(settings_of(options), training.parts["test"]):
            setting.within(part)
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"Each network is named after its dataset, but two are {some(repeated)}.")
    if "reduced" in bank.compare and (strangers := set(bank.without) - set(names)):
        raise unknown("domain in bank.without", min(strangers), names)

    tests = [(domain_name(source), outside_test(options, [source])) for source in train.test_on]
    for name, source in zip(names, options.datasets, strict=True) if train.test_share else ():
        tests.append((name, held_out_test(options, source, runs.member_folder(root, name))))
    cells = [cell for own, test in tests for cell in _comparisons(test, root, names, own)]
    return Schedule(trainings, _share(trainings, bank.job, bank.jobs), cells)


def domain_name(source: str) -> str:
    name = named.parse(source).name
    return name if name in DATASETS else source.rstrip("/").rpartition("/")[2]


def _trainings(options: Options, domains: dict[str, Domain], root: str) -> Iterator[Training]:
    compare, (base, *others) = set(options.bank.compare), domains
    training = functools.partial(
        training_of, setting=Variable()
    )  # For validation, whatever the test.
    # Held-out tests read the classes that each domain's own network has seen.
    everyone = compare - {"film", "union"} or options.train.test_share
    for name in domains if everyone else [base] * ("film" in compare):
        folder = runs.member_folder(root, name)
        yield training(_recipe(options, name), [domains[name]], folder=folder, title=name)
    for name in others if "film" in compare else ():
        folder, start = runs.member_folder(root, name, film=True), runs.member_folder(root, base)
        own = _recipe(options, name, film=True)
        yield training(own, [domains[name]], folder=folder, title=name + FILM, builds_on=start)
    if "union" in compare:
        all_domains = list(domains.values())
        yield training(_recipe(options, base), all_domains, folder=f"{root}/union", title="union")


def _recipe(options: Options, domain: str, film: bool = False) -> Options:
    """Where the config leaves a field at 0, the paper's recipe for the domain fills it."""
    train, fields = options.train, ("lr", "steps", "check_every", "batch_size")
    own = {name: getattr(train, name) or bank_recipe(domain, film)[name] for name in fields}
    method, backbone = "film" if film else "domain", train.backbone + FILM * film
    return replace(options, train=replace(train, method=method, backbone=backbone, **own))


def _comparisons(test: Options, root: str, names: Sequence[str], own: str) -> Iterator[Options]:
    def networks(*left_out: str) -> tuple[str, ...]:
        return tuple(runs.member_folder(root, name) for name in names if name not in left_out)

    films = (runs.member_folder(root, name, film=True) for name in names[1:])
    cells = {
        "networks": replace(test, extractors=networks()),
        "film": replace(test, extractors=(networks()[0], *films)),
        "union": replace(test, extractors=(f"{root}/union",), methods=("ncc",)),
        "reduced": replace(test, extractors=networks(*test.bank.without), methods=("sur",)),
        "others": replace(test, extractors=networks(own), methods=("sur",)),
    }
    return (cells[name] for name in dict.fromkeys(test.bank.compare))


def _share(trainings: Sequence[Training], job: int, jobs: int) -> list[Training]:
    """Deals the longest trainings first. FiLM stays with its network, so that no job waits."""
    chains = collections.defaultdict(list)
    for training in trainings:
        chains[training.builds_on or training.folder].append(training)

    def images(own: Sequence[Training]) -> int:
        return sum(training.steps * training.options.batch_size for training in own)

    shares: list[list[Training]] = [[] for _ in range(jobs)]
    for chain in sorted(chains.values(), key=images, reverse=True):
        min(shares, key=images).extend(chain)
    return shares[job]


def _check_fields(options: Options) -> None:
    bank, train = options.bank, options.train
    if train.method or train.init or options.study:
        raise InputError("A config with a bank takes no study, train.method or train.init.")
    for name in bank.compare:
        if name not in COMPARISONS:
            raise unknown("comparison", name, COMPARISONS)
    if not 0 <= bank.job < bank.jobs:
        raise InputError(f"bank.job must be 0 to {bank.jobs - 1}, not {bank.job}.")
    if len(options.datasets) < 2:
        raise InputError("A bank needs two or more datasets, one for each domain.")
    if "film" in bank.compare and train.backbone + FILM not in BACKBONES:
        usable = [name for name in BACKBONES if name + FILM in BACKBONES]
        raise unknown("backbone for FiLM", train.backbone, usable)
    if not bank.trained and train.backbone not in BACKBONES:
        raise unknown("backbone for a bank", train.backbone, BACKBONES)
    for method in options.methods:
        find_method(method)
    tuning.check(options)
