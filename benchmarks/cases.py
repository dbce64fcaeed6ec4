"""What speed.py times. Inputs are synthetic, and weights random."""

import itertools
from typing import NamedTuple

from common import LIBRARY_WIDTHS, features_file, photo_folder

LIBRARY = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *(f"densenet{depth}" for depth in (121, 161, 169, 201)),
)
OTHER_ARCHITECTURES = ("bit_r50x1", "dinov2_small", "siglip2_base")
BASELINES = (
    *("protonet", "baseline", "baseline_pp", "matchingnet"),
    *("relationnet", "maml", "meta_transfer", "feat"),
)
EASYFSL = {
    "nearest_mean": "PrototypicalNetworks",
    "finetune": "Finetune",
    "simpleshot": "SimpleShot",
    "bdcspn": "BDCSPN",
    "laplacianshot": "LaplacianShot",
    "ptmap": "PTMAP",
    "tim": "TIM",
    "transductive_finetune": "TransductiveFinetuning",
}
# With the episodes that are timed at five ways.
COMPARISONS = {
    **dict.fromkeys(("nearest_mean", "simpleshot", "bdcspn", "laplacianshot", "oslo"), 6000),
    **dict.fromkeys(("finetune", "ptmap", "transductive_finetune", "logistic"), 1000),
    **{"ridge_transductive": 600, "tim": 128, "alpha_tim": 64, "url": 16},
}


class Case(NamedTuple):
    """`fields` are a config's, for the kinds that sweep. Arithmetic is counted by the peer."""

    title: str
    kind: str
    count: int  # Of episodes, images, steps or commands.
    fields: dict
    peer: str = ""
    config: str = "library_40way"
    moved: float = 0  # The bytes that each must move.
    flops: float = 0  # If ours needs far less arithmetic than the peer's way.


def episodes_case(method, file, width, ways, shots, count, peer, **limits):
    fields = {"datasets": str(file), "methods": method, "episodes.count": count}
    if ways:
        fields |= {"episodes.ways": ways, "episodes.shots": shots}
        limits = {"moved": 4 * width * ways * (shots + 15)} | limits
    else:
        fields["episodes.sampler"] = "meta_dataset"
    setting = f"{ways}-way {shots}-shot" if ways else "Meta-Dataset"
    return Case(
        f"{method}, {width:,} features, {setting}", "episodes", count, fields, peer, **limits
    )


def heads(scratch, gpu, short):
    file, width = features_file(scratch / "library.npz", LIBRARY_WIDTHS), sum(LIBRARY_WIDTHS)
    for shots in (1, 5):
        count = (600 if shots == 1 else 192) if gpu else 4
        moved = 24 * width * 1024 * 100  # A step reads and writes each weight and its two moments.
        yield episodes_case("library", file, width, 40, shots, count, "head", moved=moved)
        once = {"moved": 4 * width * 3000 / 600, "flops": width * 3000**2 / 600}
        yield episodes_case("library_span", file, width, 40, shots, 600, "head", **once)
    if not short:
        yield episodes_case("single_span", file, width, 20, 3, 600, "", moved=0)
        search = {"search.steps": "50,100", "search.hidden": "0,256", "search.gamma": "0.1,0.5"}
        narrow = features_file(scratch / "narrow.npz", [384])
        fields = {"datasets": str(narrow), "episodes.ways": 5, "episodes.count": 20} | search
        yield Case("search, 16 settings", "sweep", 20, fields, config="library_search")


def learners(scratch, gpu, short):
    bank = features_file(scratch / "bank.npz", [512] * 8)
    for method, (ways, shots) in itertools.product(("ncc", "sur", "ridge"), ((5, 1), (40, 5))):
        count = 6000 if gpu or ways == 5 else 200 if method == "ridge" else 600
        yield episodes_case(method, bank, 4096, ways, shots, count, method)
    large_classes = features_file(scratch / "large_classes.npz", [512] * 8, 60, 120)
    yield episodes_case("sur", large_classes, 4096, 0, 0, 600, "sur")


def comparisons(scratch, gpu, short):
    """Against easyfsl in its form, on unit features, and against batched PyTorch in the paper's."""
    one = features_file(scratch / "one.npz", [512], unit=True)
    for (method, count), ways in itertools.product(COMPARISONS.items(), (5, 20)):
        sized = (method, one, 512, ways, 5, max(count * (10 if gpu else 1) * 25 // ways**2, 16))
        if method in EASYFSL and not gpu:
            case = episodes_case(*sized, "easyfsl")
            form = (
                {}
                if method in ("nearest_mean", "finetune")
                else {"settings": f"{method}.form=easyfsl"}
            )
            yield case._replace(fields=case.fields | form)
        if method not in ("nearest_mean", "finetune", "logistic", "ridge_transductive"):
            yield episodes_case(*sized, method)
        elif method not in EASYFSL:
            yield episodes_case(*sized, "")


def extraction(scratch, gpu, short):
    classes, per_class = (200, 20) if gpu else (5, 20)
    folder = photo_folder(scratch / "photos", classes, per_class, (500, 375))
    alone = ("resnet18", "resnet50", "densenet121") if short else (*LIBRARY, *OTHER_ARCHITECTURES)
    for names in (LIBRARY, *([name] for name in alone)):
        yield extraction_case(folder, names, classes * per_class)


def extraction_case(folder, names, count):
    fields = {"datasets": str(folder), "extractors": ",".join(names), "methods": "ncc"}
    fields |= {"episodes.ways": 5, "episodes.shots": 1, "episodes.queries": 19}
    title = "the whole library" if names is LIBRARY else names[0]
    return Case(f"JPEGs through {title}", "extract", count, fields, "extract")


def training_case(method, network, config, folder, steps, peer="train", **more):
    """A step's time is that of the second half of a run."""
    fields = {"datasets": str(folder), "methods": "ncc", "train.method": method}
    fields |= {"train.init": "", "train.test_share": 0, "train.test_on": "", "train.layers": ""}
    budget = 2 * steps * (4 if method == "maml" else 1)
    fields |= {"train.steps": budget, "train.check_every": budget, "train.valid_episodes": 1}
    fields |= {name.replace("__", "."): value for name, value in more.items()}
    return Case(f"a step of {method}, {network}", "train", steps, fields, peer, config)


def training(scratch, gpu, short):
    small = photo_folder(scratch / "small", 20, 20, (105, 105))
    large = photo_folder(scratch / "large", 20, 20, (500, 375))
    for method in BASELINES[:1] if short else BASELINES:
        steps = (100 if gpu else 10) * (1 if method == "maml" else 5)
        yield training_case(method, "Conv4", f"train_omniglot:{method}", small, steps)
    steps = 200 if gpu else 10
    yield training_case("baseline", "ResNet18 from JPEGs", "train_ilsvrc:baseline", large, steps)
    if not short:
        for method, backbone in (
            ("domain", "sur_resnet10_small"),
            *((method, "resnet12_small") for method in ("cls", "dense_cls", "robust")),
        ):
            own = {"train__backbone": backbone, "train__size": 32, "train__members": 4}
            own |= {"train__rotations": False, "train__augment": True}
            yield training_case(method, backbone, "train_omniglot", small, steps, "", **own)


def commands(scratch, gpu, short):
    sizes = {"25 photos of 12 MP": (5, 5, (4000, 3000)), "400 small photos": (20, 20, (320, 240))}
    for title, shape in list(sizes.items())[: 1 if short else 2]:
        folder = str(photo_folder(scratch / title, *shape))
        fields = {"folder": folder, "model": f"{folder}.jfsl"}
        yield Case(f"fit, {title}", "fit", 1, fields)
        yield Case(f"predict, {title}", "predict", 1, fields)
    file, workdir = features_file(scratch / "small.npz", [256] * 3), str(scratch / "finished")
    fields = {"datasets": str(file), "methods": "ncc,sur", "episodes.ways": "5,20"}
    yield Case("resuming a finished sweep", "resume", 1, fields | {"workdir": workdir})
    yield Case("the report", "report", 1, {"workdir": workdir})


PARTS = {
    part.__name__: part for part in (heads, learners, comparisons, extraction, training, commands)
}
