"""What a learner is, and the few operations that most of them share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsl.errors import InputError, unknown

Labels = Int[Array, " support"]
Blocks = tuple[Float[Array, "image _dim"], ...]
Scores = Float[Array, "query way"]
Texts = tuple[
    Float[Array, "way _dim"] | None, ...
]  # Unit vectors, for blocks that have a text tower.
Input = Literal["features", "blocks", "products", "block_products"]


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
        params: Gives the static `params` for a task.
        input: What `support` and `queries` are. "features" is the concatenation of the blocks,
            `[image, dim]`, and "products" its inner products with the support images,
            `[image, support]`. "blocks" and "block_products" are tuples of those, one per block.
        transform: Applied to each block's rows beforehand, once per image.
        selection: `(params, state) -> [block]`, how much each block (or else each feature) counts.
        transductive: Whether a query's scores depend on the other queries.
        per_block: Whether the scores are `[block, query, way]`. See `ensembles.per_block`.
        variants: If given, the scores are `[variant, query, way]`, with a result under each name.
        weights: A pytree of arrays that takes the place of `params`, and is not compiled in.
        on_products: A learner of inner products that ranks the classes alike. Sweeps run it in
            this one's place where a dataset's Gram matrix fits and pays.
        reads_names: Whether `fit` takes a sixth argument, the classes' text embeddings. That is a
            tuple with a `[way, dim]` array for each block, or None where it has no text tower.
        views: If this is a number, the learner gets only the first block that has a text tower,
            followed by the same on so many augmented views of each support image.
        name: Its name in results, when it is passed as an object.
    """

    fit: Callable[..., Any]
    score: Callable[..., Array]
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
    name: str = ""

    def __post_init__(self) -> None:
        if self.input not in get_args(Input):
            raise unknown("input of a learner", self.input, get_args(Input))
        if self.views is not None and not self.reads_names:
            raise InputError("A learner with views must also set reads_names.")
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
        self, params: Any, key: Array, support: PyTree, labels: Labels, mask: Mask, texts: Texts
    ) -> PyTree:
        """Calls `fit` for sweeps and the classifier alike."""
        return self.fit(params, key, support, labels, mask, *[texts] * self.reads_names)

    def scores(
        self, params: Any, state: PyTree, queries: Any, real: Bool[Array, " query"], task: Task
    ) -> Array:
        """Calls `score` for sweeps and the classifier alike. `task.ways` counts padding too."""
        scores = self.score(params, state, queries, *[real] * self.takes_query_mask)
        several = len(task.blocks) if self.per_block else len(self.variants)
        if scores.shape != (expected := (*[several] * bool(several), len(real), task.ways)):
            raise ValueError(f"score returned shape {scores.shape}, not {expected} (queries, ways)")
        return scores

    def present(self, blocks: Blocks, support: Blocks) -> PyTree:
        """Turns transformed blocks into this learner's input."""
        if self.takes_products:
            products = tuple(block @ other.T for block, other in zip(blocks, support, strict=True))
            return sum(products) if self.input == "products" else products
        return jnp.concatenate(blocks, axis=-1) if self.input == "features" else blocks


def one_hot(labels: Labels, mask: Mask) -> Float[Array, "support way"]:
    """Targets whose padded rows are zero."""
    return jax.nn.one_hot(labels, mask.ways) * mask.support[:, None]


def class_means(rows: Float[Array, "support ..."], labels: Labels, mask: Mask) -> Array:
    members = one_hot(labels, mask).T
    return jnp.tensordot(members / jnp.maximum(members.sum(1, keepdims=True), 1), rows, 1)


def cross_entropy(logits: Float[Array, "support way"], labels: Labels, mask: Mask) -> Array:
    """The mean over the real support images, among the real classes."""
    log_probabilities = jax.nn.log_softmax(jnp.where(mask.classes, logits, -1e30))
    return -jnp.sum(one_hot(labels, mask) * log_probabilities) / mask.support.sum()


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
