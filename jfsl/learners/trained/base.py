"""What a trained method is, and how one becomes a learner."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from jfsl.learners.base import Labels, Learner, Mask, Scores
from jfsl.learners.options import TrainOptions
from jfsl.models.extractors import normalise
from jfsl.models.layers import Dense, Features, Maps
from jfsl.models.runs import Recipe
from jfsl.models.state import Weights, weights_of, with_weights
from jfsl.runtime.products import tensor_cores


class Model(nnx.Module):
    def __init__(self, backbone: Any, head: Any) -> None:
        self.backbone, self.head = backbone, head
        self.inner_steps, self.inner_lr = 0, 0.0

    def maps(self, images: Maps) -> Maps:
        output = self.backbone(images).astype(jnp.float32)
        return output if output.ndim == 4 else output[:, None, None]

    def features(self, images: Maps) -> Features:
        return self.maps(images).mean((1, 2))


class Batch(NamedTuple):
    """An episode, with its support images first. A plain batch has no support, and no ways."""

    images: Maps
    labels: Int[Array, " image"]
    support: int = 0
    ways: int = 0
    teacher: Model | None = None

    @property
    def mask(self) -> Mask:
        return Mask(jnp.ones(self.support, bool), jnp.ones(self.ways, bool))

    def split(self, rows: Array) -> tuple[Array, Array]:
        return rows[: self.support], rows[self.support :]


Loss = Callable[[Model, Batch, PRNGKeyArray], Array]
Optimiser = Callable[[TrainOptions, int], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Trained:
    """A method with weights of its own.

    Attributes:
        fit, score: As a `Learner`'s, with the model in place of `params`.
        head: `(recipe, shape of one map, rngs) -> module`.
        loss: `(model, batch, key) -> scalar`. By default, the queries' cross-entropy.
        input: What `fit` and `score` see of an image.
        optimiser: Takes the `train` fields of the config, and the number of steps.
        inner: The published `inner_steps` and `inner_lr`, if each episode has a fit of its own.
        episodic: Whether it trains on episodes, or on plain batches.
        keeps_last: Whether its run holds the last model, and not the best in validation.
        in_bank: Whether it normalises and augments images as SUR's banks do.
        fixed_ways: Whether its head has one output per way.
        has_rule: Whether sweeps can name its `fit` and `score`. If not, they only validate it.
        modulates: Whether it trains layers of its own on another run's frozen network.
        ensemble: Whether its backbone is `train.members` networks.
        teacher: The method of a run that is trained first, for it to learn from.
        title: Its runs' name, if that is not its own. It may hold `{members}`.
        name: The registry sets this.
        extend, fold: Add weights that exist only in training, and fold them into the model's.
    """

    fit: Callable[..., Any]
    score: Callable[..., Scores]
    head: Callable[[Recipe, tuple[int, ...], nnx.Rngs], Any] = lambda recipe, shape, rngs: None
    loss: Loss | None = None
    input: Literal["features", "maps", "pixels"] = "features"
    optimiser: Optimiser = lambda train, steps: optax.adam(train.lr)
    inner: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    episodes_per_step: int = 1
    episodic: bool = True
    keeps_last: bool = False
    in_bank: bool = False
    fixed_ways: bool = False
    transductive: bool = False
    has_rule: bool = True
    modulates: bool = False
    ensemble: bool = False
    teacher: str = ""
    title: str = ""
    name: str = ""
    extend: Callable[[Weights], Weights] = lambda params: params
    fold: Callable[[Weights], Weights] = lambda params: params

    def model(self, recipe: Recipe, backbone: Any, rngs: nnx.Rngs) -> Model:
        head = self.head(recipe, map_shape(recipe, backbone), rngs)
        return self.with_inner(Model(backbone, head), recipe)

    def with_inner(self, model: Model, recipe: Recipe) -> Model:
        """A copy whose episodes are fitted with the recipe's settings."""
        copy = nnx.clone(model)
        for name, value in {**self.inner, **recipe.inner}.items():
            setattr(copy, name, value)
        return copy

    def embed(self, model: Model, images: Maps) -> Array:
        if self.input == "pixels":
            return images
        return model.maps(images) if self.input == "maps" else model.features(images)

    def training_loss(self, model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
        if self.loss:
            return self.loss(model, batch, key)
        support, queries = batch.split(self.embed(model, batch.images))
        labels, answers = batch.split(batch.labels)
        state = self.fit(model, key, support, labels, batch.mask)
        return mean_cross_entropy(self.score(model, state, queries), answers)

    def input_shape(self, recipe: Recipe, model: Model) -> tuple[int, ...]:
        maps = map_shape(recipe, model.backbone)
        shapes = {"features": maps[-1:], "maps": maps, "pixels": (recipe.size, recipe.size, 3)}
        return shapes[self.input]

    def learner(self, recipe: Recipe, model: Model) -> Learner:
        """The test-time rule, on flat rows. Its weights are those that it needs of the model's."""
        shape = self.input_shape(recipe, model)

        def shaped(rows: Array) -> Array:
            rows = rows.reshape(len(rows), *shape)
            return normalise(rows, *recipe.normalisation) if self.input == "pixels" else rows

        @tensor_cores()
        def fit(weights: Weights, key: PRNGKeyArray, support: Array, *rest: Any) -> Any:
            return self.fit(frozen(model, weights), key, shaped(support), *rest)

        @tensor_cores()
        def score(weights: Weights, state: Any, queries: Array) -> Scores:
            return self.score(frozen(model, weights), state, shaped(queries))

        weights = self.test_weights(weights_of(model))
        return Learner(fit, score, transductive=self.transductive, weights=weights)

    def test_weights(self, weights: Weights) -> Weights:
        needed = "" if self.input == "pixels" else "head/"
        return {name: array for name, array in weights.items() if name.startswith(needed)}


def frozen(model: Model, weights: Weights) -> Model:
    """A copy that uses running statistics and no dropout."""
    copy = with_weights(model, weights)
    copy.eval()
    return copy


def map_shape(recipe: Recipe, backbone: Any) -> tuple[int, ...]:
    images = jax.ShapeDtypeStruct((2, recipe.size, recipe.size, 3), jnp.float32)
    return jax.eval_shape(lambda x: frozen(Model(backbone, None), {}).maps(x), images).shape[1:]


def mean_cross_entropy(logits: Scores, labels: Labels) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def closeness(queries: Features, centres: Features) -> Scores:
    """Minus the squared distances."""
    return 2 * queries @ centres.T - (queries**2).sum(1, keepdims=True) - (centres**2).sum(1)


def uniform(key: PRNGKeyArray, fan_in: int, *shape: int) -> Array:
    """PyTorch's default for dense layers and LSTMs."""
    return jax.random.uniform(key, shape, minval=-1, maxval=1) / fan_in**0.5


def fresh_dense(rngs: nnx.Rngs, inputs: int, outputs: int) -> Dense:
    kernel = uniform(rngs.params(), inputs, inputs, outputs)
    return Dense(kernel, uniform(rngs.params(), inputs, outputs))


def by_part(
    backbone: optax.GradientTransformation, rest: optax.GradientTransformation
) -> optax.GradientTransformation:
    def labels(params: Weights) -> dict[str, str]:
        return {name: "rest" if name.startswith("head/") else "backbone" for name in params}

    return optax.partition({"backbone": backbone, "rest": rest}, labels)
