"""Random changes of training images. They run on the device, on a scale of 255."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Images = Float[Array, "image size size 3"]

_JITTER = 0.4
_LUMA = (0.299, 0.587, 0.114)
_SHIFT = 8 / 84  # Of the side.


def jitter(key: PRNGKeyArray, pixels: Images) -> Images:
    """Random colours and flips, as Chen et al. 2019 have them."""
    first, second = jax.random.split(key)
    factors = 1 + _JITTER * jax.random.uniform(first, (3, len(pixels), 1, 1, 1), minval=-1)
    flipped = jax.random.bernoulli(second, shape=(len(pixels), 1, 1, 1))
    return enhance(jnp.where(flipped, pixels[:, :, ::-1], pixels), *factors)


def enhance(x: Array, brightness: Array, contrast: Array, colour: Array) -> Array:
    """Pillow's three enhancements, on a scale of 255."""

    def blend(start: Array | int, x: Array, factor: Array) -> Array:
        return jnp.clip(start + factor * (x - start), 0, 255)

    def grey(x: Array) -> Array:
        return jnp.asarray(sum(share * x[..., c : c + 1] for c, share in enumerate(_LUMA)))

    x = blend(0, x, brightness)
    x = blend(grey(x).mean((1, 2), keepdims=True), x, contrast)
    return blend(grey(x), x, colour)


def distort(key: PRNGKeyArray, pixels: Images) -> Images:
    """Random colours and shifts, as SUR's banks have them. There are no flips."""
    first, second = jax.random.split(key)
    draws = jax.random.uniform(first, (4, len(pixels), 1, 1, 1), minval=-1)
    pixels = recolour(
        pixels, 0.125 * draws[0], 1 + 0.2 * draws[1], 1 + 0.2 * draws[2], 0.03 * draws[3]
    )
    margin = round(_SHIFT * pixels.shape[1])
    padded = jnp.pad(pixels, ((0, 0), (margin, margin), (margin, margin), (0, 0)), "reflect")
    corners = jax.random.randint(second, (len(pixels), 2), 0, 2 * margin + 1)

    def crop(image: Array, corner: Array) -> Array:
        return jax.lax.dynamic_slice(image, (*corner, 0), pixels.shape[1:])

    return jax.vmap(crop)(padded, corners)


def recolour(x: Images, offset: Array, saturation: Array, contrast: Array, turns: Array) -> Images:
    """Changes brightness, then HSV's saturation, each channel's contrast, and the hue."""
    x += offset
    value, least = x.max(-1, keepdims=True), x.min(-1, keepdims=True)
    most = jnp.maximum(value, 0) / jnp.maximum(value - least, 1e-6)  # Saturation ends at 1.
    x = value + (x - value) * jnp.minimum(saturation, most)
    mean = x.mean((1, 2), keepdims=True)
    return _turn_hue(mean + contrast * (x - mean), turns)


def _turn_hue(x: Images, turns: Array) -> Images:
    red, green, blue = jnp.split(x, 3, axis=-1)
    value = jnp.maximum(red, jnp.maximum(green, blue))
    chroma = value - jnp.minimum(red, jnp.minimum(green, blue))
    sixths = jnp.select(
        [(red >= green) & (red >= blue), green >= blue],
        [green - blue, 2 * chroma + blue - red],
        4 * chroma + red - green,
    ) / jnp.maximum(chroma, 1e-6)
    place = (jnp.array([5, 3, 1]) + sixths + 6 * turns) % 6
    return value - chroma * jnp.clip(jnp.minimum(place, 4 - place), 0, 1)
