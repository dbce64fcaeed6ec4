"""A researcher's own backbone and learner, as in docs/extending.md. Small, to be quick."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jfsl
from jfsl.models.architectures.domain_resnet import DomainResNet
from jfsl.models.extractors import transformer


class Backbone(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.conv = nnx.Conv(3, 8, (4, 4), strides=4, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)

    def __call__(self, images):
        return jnp.tanh(self.norm(self.conv(images))).reshape(len(images), -1)


small = jfsl.Extractor("small", Backbone(), jfsl.View(size=16, resize=18))
other = jfsl.Extractor("other", Backbone(seed=1), jfsl.View(size=16, resize=18))


def fit(params, key, support, labels, mask):
    members = jax.nn.one_hot(labels, mask.ways) * mask.support[:, None]
    return members.T @ support / jnp.maximum(members.sum(0), 1)[:, None]


def score(params, means, queries):
    return 2 * queries @ means.T - jnp.sum(means**2, axis=1)


nearest_mean = jfsl.Learner(fit, score)
diverges = jfsl.Learner(fit, lambda params, means, queries: score(params, means, queries) / 0)
mistyped = jfsl.Learner(fit, lambda params, means, queries: queries.transposed)


def crash(params, means, queries):
    scores = score(params, means, queries)
    return jax.pure_callback(lambda _: 1 / 0, scores, scores, vmap_method="sequential")


crashes = jfsl.Learner(fit, crash)


class Trainable(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 128, (13, 13), padding="VALID", use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, images):
        return self.dropout(nnx.relu(self.norm(self.conv(images))))


def runaway(model, batch, key):
    """Pushes a weight down by the learning rate each step, until its logarithm is NaN."""
    return jnp.log(model.backbone.norm.bias[0] + 0.3)


def resnet():
    return jfsl.Extractor("resnet", DomainResNet(nnx.Rngs(0), (1, 1), 8, False), small.view)


def vit():
    from conftest import RandomWeights

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    network = transformer({"model_type": "dinov2", "image_size": 16} | sizes, None).build
    return jfsl.Extractor("vit", network(RandomWeights(np.random.default_rng(0))), small.view)
