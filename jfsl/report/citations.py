"""Each method's paper, and where its default settings come from."""

import re
from collections.abc import Iterable
from pathlib import Path

OPENING = "% jfsl report. These are the papers of its methods."
_PAPERS = {
    "chowdhury2021": r"(library|single|soft_ensemble|hard_ensemble)(_span)?",
    "dvornik2020": "sur|ncc|ncc_single",
    "snell2017": "protonet|nearest_mean",
    "vinyals2016": "matchingnet",
    "sung2018": "relationnet",
    "finn2017": "maml",
    "chen2019": "baseline|baseline_pp|finetune",
    "sun2019": "meta_transfer",
    "ye2020": "feat",
    "wang2019": "simpleshot",
    "tian2020": "logistic",
    "liu2020": "bdcspn",
    "ziko2020": "laplacianshot",
    "boudiaf2020": "tim",
    "veilleux2021": "alpha_tim",
    "hu2021": "ptmap",
    "dhillon2020": "transductive_finetune",
    "boudiaf2023": "oslo",
    "li2021": "url",
    "li2022": "tsa",
    "basu2023": "ln_tune",
    "radford2021": "zero_shot",
    "zhang2022": "tip_adapter",
    "wang2024": "gda",
    "pedregosa2011": r"sklearn\..*",
}
# The first that matches counts. The other methods that have a paper take its settings.
_DEFAULTS = {
    "jfsl": r"ridge(_text|_transductive)?|ln_tune|\w+_span",
    "easyfsl": "finetune",
    "tuned per episode": "tip_adapter|gda",
    "its own": r"sklearn\..*",
}


def paper(method: str) -> str:
    """Its key in the bibliography, or nothing."""
    return next((key for key, names in _PAPERS.items() if re.fullmatch(names, method)), "")


def defaults_from(method: str) -> str:
    found = (source for source, names in _DEFAULTS.items() if re.fullmatch(names, method))
    return next(found, "paper" if paper(method) else "its own")


def bibliography(methods: Iterable[str]) -> str:
    entries = Path(__file__).with_name("references.bib").read_text("utf-8").strip().split("\n\n")
    keys = set(map(paper, methods))
    used = (entry for entry in entries if re.split("[{,]", entry)[1] in keys)
    return "\n\n".join([OPENING, *used]) + "\n"
