"""The methods that users can name."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from jfsl import plugins
from jfsl.errors import InputError, unknown
from jfsl.learners import head, prototypes, ridge, span, sur
from jfsl.learners.base import Learner
from jfsl.learners.ensembles import ENSEMBLES, per_block
from jfsl.learners.settings import PUBLISHED, Settings, head_params
from jfsl.learners.trained import TRAINED


@dataclasses.dataclass(frozen=True)
class Method:
    """Methods with the same learner share its fits."""

    name: str
    learner: Learner
    ensemble: str = ""  # How a learner's fits per block are combined; if empty, they are not.
    built_in: bool = True
    head_settings: str = ""  # Where they come from, if not from the paper.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Ours are pickled by name."""
        if METHODS.get(self.name) is self:
            return find_method, (self.name,)
        return super().__reduce_ex__(protocol)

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


METHODS = head_methods(PUBLISHED) | {
    method.name: method
    for method in (
        Method("ridge", ridge.LEARNER),
        Method("sur", sur.LEARNER),
        Method("ncc", sur.NCC),
        Method("ncc_single", per_block(sur.NCC)),
        Method("nearest_mean", prototypes.NEAREST_MEAN),
        Method("finetune", prototypes.FINETUNE),
    )
}


def find_method(choice: Any) -> Method:
    """Takes a name, `package.module:name`, a Learner, or any object with `fit` and `score`."""
    if isinstance(choice, Method):
        return choice
    if not isinstance(choice, str):
        named = choice.fit if isinstance(choice, Learner) else choice
        return _adopt(getattr(named, "__name__", type(named).__name__), choice)
    if choice in METHODS:
        return METHODS[choice]
    if plugins.is_reference(choice):
        return _adopt(choice, plugins.resolve(choice))
    if choice in TRAINED:
        raise InputError(f"{choice} is a trained method, which only sweeps of images can run.")
    raise unknown(
        "method", choice, [*METHODS, *TRAINED], " Or give your own as package.module:name."
    )


def _adopt(name: str, own: Any) -> Method:
    if not all(callable(getattr(own, function, None)) for function in ("fit", "score")):
        raise InputError(f"Method {name} must be a jfsl.Learner, with functions fit and score.")
    if not isinstance(own, Learner):
        fields = [field.name for field in dataclasses.fields(Learner) if hasattr(own, field.name)]
        own = Learner(**{field: getattr(own, field) for field in fields})
    return Method(name, own, built_in=False)
