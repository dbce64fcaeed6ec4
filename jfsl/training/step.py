"""One update of a model, data-parallel over every device of every process."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jfsl.learners.trained.base import Batch, Model
from jfsl.models.extractors import normalise
from jfsl.models.state import Weights, weights_of, with_weights
from jfsl.runtime import programs
from jfsl.training.augmentation import distort, jitter
from jfsl.training.batches import HostBatch
from jfsl.training.plan import Training
from jfsl.training.precision import computing_in, default_precision


class State(NamedTuple):
    params: Weights
    statistics: Weights
    moments: optax.OptState
    step: Array


class Input(NamedTuple):
    pixels: Array
    labels: Array
    teacher: Weights


class Stepper:
    """Batch statistics span the whole batch, so the number of devices changes only the rounding."""

    def __init__(self, training: Training, model: Model) -> None:
        method, recipe, train = training.method, training.recipe, training.options
        self._method, self._model, self._seed = method, model, training.seed
        self._loss, self._normalisation = (
            training.loss or method.training_loss,
            recipe.normalisation,
        )
        self._episode = (recipe.ways * recipe.shots, recipe.ways) if method.episodic else (0, 0)
        self._optimiser = method.optimiser(train, training.steps)
        self._augment = train.augment and (distort if method.in_bank else jitter)
        self.precision = train.precision or default_precision(model, recipe.size)
        self.mesh = jax.sharding.Mesh(jax.devices(), ("image",))
        self._teacher = training.teacher()
        self.taught = self._replicated(weights_of(self._teacher) if self._teacher else {})

    def start(self) -> State:
        params = self._method.extend(weights_of(self._model, nnx.Param))
        statistics = weights_of(self._model, nnx.Not(nnx.Param))
        state = State(params, statistics, self._optimiser.init(params), jnp.zeros((), jnp.int32))
        return self._replicated(state)

    def weights(self, state: State) -> Weights:
        """The model's weights, on the host."""
        params, statistics = jax.device_get((state.params, state.statistics))
        return jax.device_get(self._method.fold(params)) | statistics

    def to_devices(self, batch: HostBatch) -> Input:
        pixels, labels = self._place(batch.pixels, None, "image"), self._place(batch.labels)
        return Input(pixels, labels, self.taught)

    def lower(self, state: State, batch: Input) -> jax.stages.Lowered:
        """The program overwrites the state that it is given."""
        return programs.lower(self.steps, state, batch, donated=0)

    def _replicated(self, arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda array: self._place(np.asarray(array)), arrays)

    def _sharding(self, *axes: str | None) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(*axes))

    def _place(self, array: np.ndarray, *axes: str | None) -> Array:
        return jax.make_array_from_process_local_data(self._sharding(*axes), array)

    def steps(self, state: State, batch: Input) -> tuple[State, Float[Array, " step"]]:
        """As many steps as the batch has episodes for."""
        count = len(batch.labels) // self._method.episodes_per_step
        parts = [each.reshape(count, -1, *each.shape[1:]) for each in batch[:2]]
        result = jax.lax.scan(
            lambda state, part: self._step(state, Input(part[0], part[1], batch.teacher)),
            state,
            parts,
            unroll=count == 1,
        )
        return jax.lax.with_sharding_constraint(result, self._sharding())

    def _step(self, state: State, batch: Input) -> tuple[State, Array]:
        gradient, statistics, loss = self.gradient(state, batch)
        updates, moments = self._optimiser.update(gradient, state.moments, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        return State(params, statistics, moments, state.step + 1), loss

    def gradient(self, state: State, batch: Input) -> tuple[Weights, Weights, Array]:
        """Sums over the step's episodes one at a time, so that memory holds only one."""
        key = jax.random.fold_in(jax.random.key(self._seed % 2**32), state.step)
        episodes = (batch.pixels, batch.labels, jax.random.split(key, len(batch.labels)))
        derive: Callable[..., Any] = jax.value_and_grad(self._episode_loss, has_aux=True)

        def add(carry: tuple[Weights, Weights], episode: tuple[Array, ...]) -> tuple[PyTree, Array]:
            (loss, statistics), gradient = derive(state.params, carry[1], batch.teacher, episode)
            return (jax.tree.map(jnp.add, carry[0], gradient), statistics), loss

        start = jax.tree.map(jnp.zeros_like, state.params), state.statistics
        (gradient, statistics), losses = jax.lax.scan(
            add, start, episodes, unroll=len(batch.labels) == 1
        )
        return gradient, statistics, losses.mean()

    def _episode_loss(
        self, params: Weights, statistics: Weights, taught: Weights, episode: tuple[Array, ...]
    ) -> tuple[Array, Weights]:
        pixels, labels, key = episode
        model = with_weights(self._model, self._method.fold(params) | statistics)
        model.train()
        first, second = jax.random.split(key)
        images = pixels[: len(labels)].astype(jnp.float32)
        images = jax.lax.with_sharding_constraint(images, self._sharding("image"))
        images = self._augment(first, images) if self._augment else images
        images = normalise(images, *self._normalisation).astype(self.precision)
        teacher = self._teacher and with_weights(self._teacher, taught)
        with computing_in(self.precision):
            loss = self._loss(model, Batch(images, labels, *self._episode, teacher), second)
        return loss, weights_of(model, nnx.Not(nnx.Param))
