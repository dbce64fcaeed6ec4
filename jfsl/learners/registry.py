"""The one table of the methods that users can name."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from jfsl.errors import InputError, unknown
from jfsl.learners import (
    adaptation,
    head,
    logistic,
    overrides,
    prototypes,
    ridge,
    ridge_text,
    scikit,
    span,
    sur,
    vision_language,
)
from jfsl.learners.base import Learner
from jfsl.learners.ensembles import ENSEMBLES, per_block
from jfsl.learners.settings import PUBLISHED, Settings, head_params
from jfsl.learners.trained import (
    baseline,
    domain,
    feat,
    layered,
    maml,
    matchingnet,
    meta_transfer,
    protonet,
    relationnet,
)
from jfsl.learners.trained.base import Trained
from jfsl.learners.transductive import alpha_tim, bdcspn, finetune, laplacianshot, oslo, ptmap, tim
from jfsl.learners.transductive import ridge as transductive_ridge
from jfsl.runtime import plugins


@dataclasses.dataclass(frozen=True)
class Method:
    """Methods with the same learner share its fits."""

    name: str
    learner: Learner
    ensemble: str = ""  # How a learner's fits per block are combined; if empty, they are not.
    built_in: bool = True
    head_settings: str = ""  # Where they come from, if not from the paper.
    settings: str = ""  # Those that are not its defaults.
    searched_on: str = ""
    candidate: bool = False  # Whether a search is still to choose between it and its namesakes.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Ours are pickled by name."""
        if LEARNERS.get(self.name) is self:
            return find_method, (self.name,)
        return super().__reduce_ex__(protocol)

    def with_values(self, values: overrides.Values, searched_on: str = "") -> "Method":
        if not values:
            return self
        learner = overrides.with_values(self.name, self.learner, values, self.built_in)
        settings = overrides.describe(values)
        return dataclasses.replace(
            self,
            learner=learner,
            settings=settings,
            searched_on=searched_on,
            candidate=bool(searched_on),
        )

    def check_inputs(self, text_tower: bool, images: bool) -> None:
        if self.learner.input == "pixels" and not images:
            raise InputError(f"{self.name} adapts a network, so it needs images, not features.")
        if self.learner.reads_names and not text_tower:
            raise InputError(
                f"{self.name} reads the classes' names, so it needs an extractor that has a text "
                "tower, such as siglip2_base."
            )
        if self.learner.views and not images:
            raise InputError(f"{self.name} crops its examples, so it needs images, not features.")

    @property
    def title(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name

    @property
    def identity(self) -> str:
        """Names its program. A user's own has none, since it may close over values that change."""
        return self.title if self.built_in else ""

    @property
    def one_per_block(self) -> bool:
        return self.learner.per_block and not self.ensemble


def _head_family(learner: Learner, params: Callable[..., Any], suffix: str) -> list[Method]:
    library, single = dataclasses.replace(learner, params=params), per_block(learner, params)
    ensembles = [Method(f"{kind}_ensemble{suffix}", single, kind) for kind in ENSEMBLES]
    return [Method(f"library{suffix}", library), Method(f"single{suffix}", single), *ensembles]


def head_methods(settings: Settings, origin: str = "") -> dict[str, Method]:
    """The methods that depend on the head's settings."""
    exact = _head_family(head.LEARNER, partial(head_params, settings=settings), "")
    fast = _head_family(span.LEARNER, partial(span.params_for, settings=settings), "_span")
    return {m.name: dataclasses.replace(m, head_settings=origin) for m in (*exact, *fast)}


_TABLE: dict[str, Learner | Trained] = {
    "ridge": ridge.LEARNER,
    "sur": sur.LEARNER,
    "ncc": sur.NCC,
    "ncc_single": per_block(sur.NCC),
    "nearest_mean": prototypes.NEAREST_MEAN,
    "finetune": prototypes.FINETUNE,
    "logistic": logistic.LEARNER,
    "simpleshot": prototypes.SIMPLESHOT,
    "bdcspn": bdcspn.LEARNER,
    "laplacianshot": laplacianshot.LEARNER,
    "tim": tim.LEARNER,
    "alpha_tim": alpha_tim.LEARNER,
    "ptmap": ptmap.LEARNER,
    "transductive_finetune": finetune.LEARNER,
    "oslo": oslo.LEARNER,
    "ridge_transductive": transductive_ridge.LEARNER,
    "url": adaptation.URL,
    "tsa": adaptation.TSA,
    "ln_tune": adaptation.LN_TUNE,
    "ridge_text": ridge_text.LEARNER,
    "zero_shot": vision_language.ZERO_SHOT,
    "tip_adapter": vision_language.TIP_ADAPTER,
    "gda": vision_language.GDA,
    "baseline": baseline.BASELINE,
    "baseline_pp": baseline.BASELINE_PP,
    "protonet": protonet.METHOD,
    "matchingnet": matchingnet.METHOD,
    "relationnet": relationnet.METHOD,
    "maml": maml.METHOD,
    "meta_transfer": meta_transfer.METHOD,
    "feat": feat.METHOD,
    "domain": domain.DOMAIN,
    "film": domain.FILM,
    "cls": layered.CLS,
    "dense_cls": layered.DENSE_CLS,
    "robust": layered.ROBUST,
    "robust_dist": layered.ROBUST_DIST,
}
# The table's parts: methods on frozen features, those that train, and of these the baselines.
LEARNERS = head_methods(PUBLISHED) | {
    name: Method(name, own) for name, own in _TABLE.items() if isinstance(own, Learner)
}
TRAINABLE = {n: dataclasses.replace(t, name=n) for n, t in _TABLE.items() if isinstance(t, Trained)}
TRAINED = {name: method for name, method in TRAINABLE.items() if method.has_rule}


def look_up(given: Any) -> Method | Trained:
    """Takes a name, `package.module:name`, a Learner or the like, or a scikit-learn classifier."""
    if isinstance(given, Method):
        return given
    if not isinstance(given, str):
        named = given.fit if isinstance(given, Learner) else given
        name = getattr(given, "name", "") or getattr(named, "__name__", type(named).__name__)
        return _adopt(name, given)
    if given in (known := LEARNERS | TRAINED):
        return known[given]
    if plugins.is_reference(given):
        return _adopt(given, plugins.resolve(given))
    raise unknown("method", given, known, " Or give your own as package.module:name.")


def find_method(given: Any) -> Method:
    """As `look_up`, where there is no training run to serve a trained method."""
    if isinstance(method := look_up(given), Trained):
        raise InputError(f"{given} is a trained method, which only sweeps of images can run.")
    return method


def find_trained(name: str) -> Trained:
    if name not in TRAINABLE:
        raise unknown("method to train", name, TRAINABLE)
    return TRAINABLE[name]


def _adopt(name: str, own: Any) -> Method:
    if (classifier := scikit.as_classifier(own)) is not None:
        own = scikit.learner(classifier)
    if not all(callable(getattr(own, function, None)) for function in ("fit", "score")):
        raise InputError(
            f"Method {name} must be a jfsl.Learner, with functions fit and score, or a classifier "
            "of scikit-learn."
        )
    if not isinstance(own, Learner):
        fields = [field.name for field in dataclasses.fields(Learner) if hasattr(own, field.name)]
        own = Learner(**{field: getattr(own, field) for field in fields})
    return Method(name, own, built_in=False)
