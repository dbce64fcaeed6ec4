"""What a learner is, and the few operations that most of them share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsl.errors import InputError, unknown

Labels = Int[Array, " support"]
Blocks = tuple[Float[Array, "image _dim"], ...]
Scores = Float[Array, "query way"]
# Unit vectors, for the blocks that have a text tower.
Texts = tuple[Float[Array, "way _dim"] | None, ...]
Input = Literal["features", "blocks", "products", "block_products", "pixels"]


class Mask(NamedTuple):
    """Says which parts of an episode are real. False marks padding.

    Attributes:
        support: One flag per support image.
        classes: One flag per class.
        ways: The number of classes, with the padding.
    """

    support: Bool[Array, " support"]
    classes: Bool[Array, " way"]

    @property
    def ways(self) -> int:
        """The number of scores per query, padding included."""
        return len(self.classes)


class Validation(NamedTuple):
    """Further labelled images of an episode's classes, in the form of its queries."""

    images: PyTree
    labels: Int[Array, " image"]


class Extras(NamedTuple):
    """What only some learners take."""

    texts: Texts = ()
    validation: Validation | None = None


class Task(NamedTuple):
    """What a learner's settings may depend on.

    Attributes:
        ways: The number of classes.
        blocks: The names of the blocks of features.
        trusted: The blocks whose extractors are marked as trusted.
    """

    ways: int
    blocks: tuple[str, ...]
    trusted: frozenset[str] = frozenset()


def _no_params(task: Task) -> None:
    return None


def _unchanged(block: Array) -> Array:
    return block


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """Two pure functions of one episode. Callers add `vmap` and `jit`.

    Attributes:
        fit: `(params, key, support, labels, mask) -> state`, where state is any pytree of arrays.
        score: `(params, state, queries) -> scores`, one per query and class; the highest wins.
            With a fourth argument, it also gets a mask that is False for padded queries.
            It may return a pair: the scores, and its confidence that each query is of any class.
        params: Gives the static `params` for a task.
        input: What `support` and `queries` are. "features" is the concatenation of the blocks,
            `[image, dim]`, and "products" its inner products with the support images,
            `[image, support]`. "blocks" and "block_products" are tuples of those, one per block.
            "pixels" is the normalised images, `[image, size, size, 3]`. Then `params` arrives as
            a pair with the extractor's Flax network, and each extractor gets its own result.
        backbones: With "pixels", the types of network that it can adapt.
        transform: Applied to each block's rows beforehand, once per image.
        selection: `(params, state) -> [block]`, how much each block (or else each feature) counts.
        transductive: Whether a query's scores depend on the other queries.
        score_alone: For a transductive learner, a `score` of each query by itself. A classifier
            needs one, to review its examples.
        per_block: Whether the scores are `[block, query, way]`. See `ensembles.per_block`.
        variants: If given, the scores are `[variant, query, way]`, with a result under each name.
        weights: A pytree of arrays that takes the place of `params`, and is not compiled in.
        on_products: A learner of inner products that ranks the classes alike. Sweeps run it in
            this one's place where a dataset's Gram matrix fits and pays.
        reads_names: Whether `fit` takes a sixth argument, the classes' text embeddings. That is a
            tuple with a `[way, dim]` array for each block, or None where it has no text tower.
        views: If this is a number, the learner gets only the first block that has a text tower,
            followed by the same on so many augmented views of each support image.
        tunes: Whether `fit` takes a seventh argument, a `Validation`. That is None unless the
            protocol has validation images. The learner must also read names.
        adapts: Whether it trains a network or a map of the features in each episode. Tables group
            such methods.
        forms: Other learners, which the setting `form` chooses by name.
        name: Its name in results, when it is passed as an object.
    """

    fit: Callable[..., Any]
    score: Callable[..., Any]
    params: Callable[[Task], Any] = _no_params
    input: Input = "features"
    transform: Callable[[Array], Array] = _unchanged
    selection: Callable[..., Float[Array, " block"]] | None = None
    transductive: bool = False
    per_block: bool = False
    variants: tuple[str, ...] = ()
    weights: PyTree = None
    on_products: "Learner | None" = None
    reads_names: bool = False
    views: int | None = None
    tunes: bool = False
    adapts: bool = False
    score_alone: Callable[..., Array] | None = None
    backbones: tuple[type, ...] = (nnx.Module,)
    forms: Mapping[str, "Learner"] = dataclasses.field(default_factory=dict)
    name: str = ""

    def __post_init__(self) -> None:
        if self.input not in get_args(Input):
            raise unknown("input of a learner", self.input, get_args(Input))
        if (self.views is not None or self.tunes) and not self.reads_names:
            raise InputError("A learner with views or tunes must also set reads_names.")
        if self.tunes and self.takes_products:
            raise InputError("A learner that tunes takes features, not their products.")
        if not callable(self.params):
            raise InputError("A learner's params must be a function, such as lambda task: {...}.")

    @property
    def takes_products(self) -> bool:
        return self.input in ("products", "block_products")

    @functools.cached_property
    def takes_query_mask(self) -> bool:
        arguments = inspect.signature(self.score).parameters.values()
        positional = [each for each in arguments if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return any(each.default is each.empty or "mask" in each.name for each in positional[3:4])

    def fitted(
        self, params: Any, key: Array, support: PyTree, labels: Labels, mask: Mask, extras: Extras
    ) -> PyTree:
        """Calls `fit` for sweeps and the classifier alike."""
        return self.fit(
            params, key, support, labels, mask, *extras[: self.reads_names + self.tunes]
        )

    def scores(
        self, params: Any, state: PyTree, queries: Any, real: Bool[Array, " query"], task: Task
    ) -> tuple[Array, Array | None]:
        """Calls `score` for sweeps and the classifier alike. `task.ways` counts padding too."""
        found = self.score(params, state, queries, *[real] * self.takes_query_mask)
        scores, confidence = found if isinstance(found, tuple) else (found, None)
        several = len(task.blocks) if self.per_block else len(self.variants)
        if scores.shape != (expected := (*[several] * bool(several), len(real), task.ways)):
            raise ValueError(f"score returned shape {scores.shape}, not {expected} (queries, ways)")
        return scores, confidence

    def present(self, blocks: Blocks, support: Blocks) -> PyTree:
        """Turns transformed blocks into this learner's input."""
        if self.takes_products:
            products = tuple(block @ other.T for block, other in zip(blocks, support, strict=True))
            return sum(products) if self.input == "products" else products
        return jnp.concatenate(blocks, axis=-1) if self.input == "features" else blocks


def one_hot(labels: Labels, mask: Mask) -> Float[Array, "support way"]:
    """Targets whose padded rows are zero."""
    return jax.nn.one_hot(labels, mask.ways) * mask.support[:, None]


def shot_numbers(labels: Labels, mask: Mask) -> Float[Array, " support"]:
    """Each image's place in its class, from 1. Padding has 0."""
    members = one_hot(labels, mask)
    return (members.cumsum(0) * members).sum(1)


def has_classmate(labels: Labels, mask: Mask) -> Bool[Array, " support"]:
    members = one_hot(labels, mask)
    return members @ members.sum(0) > 1


def class_means(rows: Float[Array, "support ..."], labels: Labels, mask: Mask) -> Array:
    members = one_hot(labels, mask).T
    return jnp.tensordot(members / jnp.maximum(members.sum(1, keepdims=True), 1), rows, 1)


def cross_entropy(logits: Float[Array, "support way"], labels: Labels, mask: Mask) -> Array:
    """The mean over the real support images, among the real classes."""
    log_probabilities = jax.nn.log_softmax(jnp.where(mask.classes, logits, -1e30))
    return -jnp.sum(one_hot(labels, mask) * log_probabilities) / mask.support.sum()


def log_odds(scores: Float[Array, "*result query way"]) -> Float[Array, "*result query"]:
    """Of the best class. It ranks as that class's probability does, which would round to 1."""
    best = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool)
    return scores.max(-1) - jax.nn.logsumexp(jnp.where(best, -jnp.inf, scores), -1)


@jax.custom_vjp
def mix(weights: Float[Array, " block"], stack: Float[Array, "block ..."]) -> Array:
    """A weighted sum. XLA's gradient of `tensordot` would transpose the stack at every step."""
    return functools.reduce(jnp.add, (weights[index] * part for index, part in enumerate(stack)))


def _mix_backward(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    weights, stack = saved
    return (stack * slope).reshape(len(stack), -1).sum(1), jnp.tensordot(weights, slope, 0)


mix.defvjp(lambda *inputs: (mix(*inputs), inputs), _mix_backward)


def inverse_root(squared_norm: Array) -> Array:
    """1/√x, but 0 with a finite gradient at 0, so that an all-zero feature scores 0."""
    empty = squared_norm == 0
    return jnp.where(empty, 0, jax.lax.rsqrt(jnp.where(empty, 1, squared_norm)))


def l2_normalise(rows: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    # Scaling to a peak of 1 first keeps the squares inside float32's range.
    peak = jnp.abs(rows).max(-1, keepdims=True)
    rows = rows / jnp.where(peak == 0, 1, peak)
    return rows * inverse_root(jnp.sum(rows * rows, axis=-1, keepdims=True))
