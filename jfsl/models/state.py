"""An NNX module's arrays as one flat dictionary, which optimisers and files can take."""

import jax
from flax import nnx
from jax.tree_util import KeyPath
from jaxtyping import Array

Weights = dict[str, Array]


def weights_of(module: nnx.Module, *kinds: nnx.filterlib.Filter) -> Weights:
    """The module's arrays, or those of the given kinds, under names such as `layers/0/kernel`."""
    state = nnx.state(module, nnx.Any(*kinds) if kinds else ...)
    return {
        _name(path): jax.random.key_data(array) if _is_key(array) else array
        for path, array in jax.tree.leaves_with_path(state)
    }


def with_weights[Module: nnx.Module](module: Module, weights: Weights) -> Module:
    """A copy of the module, with those of its arrays that `weights` names replaced."""

    def pick(path: KeyPath, old: Array) -> Array:
        new = weights.get(_name(path), old)
        return jax.random.wrap_key_data(new) if _is_key(old) and new is not old else new

    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map_with_path(pick, state))


def under(prefix: str, weights: Weights) -> Weights:
    start = f"{prefix}/"
    return {name.removeprefix(start): w for name, w in weights.items() if name.startswith(start)}


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")


def _is_key(array: Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
