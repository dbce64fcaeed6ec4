"""Settings of the whole process. Only jfsl's commands make them unasked."""

import logging

import jax
from PIL import Image

from jfsl.data import images
from jfsl.runtime import host
from jfsl.storage.paths import cache_dir, is_writable


def tune_process() -> None:
    """Sets the process up as jfsl's commands do. Call it before any other use of JAX.

    It keeps compiled programs in jfsl's cache, has glibc keep freed memory, raises Pillow's limit
    on pixels to jfsl's, and quiets the decoders' warnings.
    """
    host.allocator_is_ours = True
    host.keep_freed_memory()
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, images.MAX_PIXELS)
    for decoder in ("imagecodecs", "tifffile"):  # They warn of metadata that jfsl never reads.
        logging.getLogger(decoder).setLevel(logging.ERROR)
    folder = cache_dir() / "programs"
    if jax.config.values["jax_compilation_cache_dir"] is None and is_writable(folder):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
